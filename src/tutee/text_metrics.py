"""Scores that are functions of sums over rows, so that one paired bootstrap serves all."""

import math
import re
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
from rapidfuzz.distance import LCSseq
from scipy import stats

from tutee.errors import TuteeError
from tutee.metrics import MIN_DIFFERING, wilson_interval

RESAMPLES = 1000
# Scripts without spaces count character by character.
WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]|[^\W\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]+")


class Tally(NamedTuple):
    rows: np.ndarray
    """Some counts for each row."""
    of_sums: Callable[[Any], float]

    @property
    def score(self) -> float:
        return float(self.of_sums(self.rows.sum(0).tolist()))

    def resampled(self) -> np.ndarray:
        """Tallies of as many rows draw the same ones."""
        random, count = np.random.default_rng(0), len(self.rows)
        drawn = (np.bincount(random.integers(count, size=count), minlength=count) for _ in range(RESAMPLES))
        return np.array([self.of_sums((weights @ self.rows).tolist()) for weights in drawn])

    def interval(self) -> list[float]:
        hits, counts = self.rows[:, 0], self.rows[:, 1]
        if self.rows.shape[1] == 2 and (counts == 1).all() and np.isin(hits, (0, 1)).all() and self.score <= 1:
            return wilson_interval(int(hits.sum()), len(hits))  # which keeps its width at none and at all
        return _middle(self.resampled())


def _middle(values: np.ndarray) -> list[float]:
    return np.quantile(values, (0.025, 0.975)).tolist()


def difference(first: Tally, second: Tally) -> dict[str, Any]:
    """The first's score less the second's, with its 95% interval over the same resampled rows."""
    interval = _middle(first.resampled() - second.resampled())
    if (first.rows != second.rows).any(1).sum() < MIN_DIFFERING:
        interval = [min(interval[0], 0.0), max(interval[1], 0.0)]
    return {"value": first.score - second.score, "interval": interval, "clear": interval[0] > 0 or interval[1] < 0}


def ratio(above: Sequence[float] | np.ndarray, below: Sequence[float] | np.ndarray) -> Tally:
    return Tally(np.column_stack([above, below]).astype(float), lambda sums: sums[0] / max(sums[1], 1))


def correlation(first: np.ndarray, second: np.ndarray, ranked: bool = False) -> Tally:
    """Pearson's, or `ranked` Spearman's, whose resamples keep the ranks of the whole."""
    x, y = (stats.rankdata(values) if ranked else values.astype(float) for values in (first, second))
    x, y = x - x.mean(), y - y.mean()

    def of_sums(sums: Any) -> float:
        count, x, y, xx, yy, xy = sums
        spread = (count * xx - x * x) * (count * yy - y * y)
        return (count * xy - x * y) / math.sqrt(spread) if spread > 0 else 0.0

    return Tally(np.column_stack([np.ones(len(x)), x, y, x * x, y * y, x * y]), of_sums)


def perplexity(nats: np.ndarray, tokens: np.ndarray) -> Tally:
    return Tally(ratio(nats, tokens).rows, lambda sums: math.exp(min(sums[0] / max(sums[1], 1), 700)))


def rouge_l(answer: str, reference: str) -> float:
    """F1 of the longest common subsequence of words, without case."""
    own, theirs = (WORD.findall(text.casefold()) for text in (answer, reference))
    if not own or not theirs:
        return float(answer.strip() == reference.strip())
    return 2 * LCSseq.similarity(own, theirs) / (len(own) + len(theirs))


def exact_match(answer: str, reference: str) -> float:
    """Apart from case, spaces and a closing full stop."""
    own, theirs = (" ".join(text.casefold().split()).removesuffix(".") for text in (answer, reference))
    return float(own == theirs)


def require_scorer(metric: Any) -> None:
    if metric in ("bleu", "chrf") and not find_spec("sacrebleu"):
        raise TuteeError(f"--metric {metric} needs Tutee's `bleu` extra: pip install sacrebleu.")


def answer_tallies(answers: Sequence[str], references: Sequence[str]) -> dict[str, Tally]:
    """ROUGE-L and exact match from 0 to 1 and, where sacrebleu is installed, BLEU and chrF from 0 to 100."""
    scorers = {"rouge-l": rouge_l, "exact-match": exact_match}
    tallies = {name: ratio(list(map(f, answers, references)), [1] * len(answers)) for name, f in scorers.items()}
    if find_spec("sacrebleu"):
        from sacrebleu.metrics import BLEU, CHRF

        tallies |= {
            "bleu": _corpus_tally(BLEU(), answers, references),
            "chrf": _corpus_tally(CHRF(), answers, references),
        }
    return tallies


def _corpus_tally(metric: Any, answers: Sequence[str], references: Sequence[str]) -> Tally:
    # sacrebleu's own bootstrap works from these two methods, and has no public form for paired rows.
    counts = np.array(metric._extract_corpus_statistics(answers, [references]))
    return Tally(counts, lambda sums: metric._compute_score_from_stats(sums).score)
