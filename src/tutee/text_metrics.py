"""Scores of written answers against references."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from rapidfuzz.distance import LCSseq

from tutee import extras
from tutee.tallies import Tally, ratio

# Scripts without spaces count character by character.
WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]|[^\W\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]+")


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


def answer_tallies(answers: Sequence[str], references: Sequence[str]) -> dict[str, Tally]:
    """ROUGE-L and exact match from 0 to 1 and, where sacrebleu is installed, BLEU and chrF from 0 to 100."""
    scorers = {"rouge-l": rouge_l, "exact-match": exact_match}
    tallies = {name: ratio(list(map(f, answers, references)), [1] * len(answers)) for name, f in scorers.items()}
    if extras.has("bleu"):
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
