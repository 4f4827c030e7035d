"""Scores that are functions of sums over rows, so that one paired bootstrap serves all."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from tutee.metrics import middle, paired, wilson_interval

RESAMPLES = 1000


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
        return middle(self.resampled())


def difference(first: Tally, second: Tally) -> dict[str, Any]:
    """The first's score less the second's, with its 95% interval over the same resampled rows."""
    differing = int((first.rows != second.rows).any(1).sum())
    return paired(first.score - second.score, first.resampled() - second.resampled(), differing)


def ratio(above: Sequence[float] | np.ndarray, below: Sequence[float] | np.ndarray) -> Tally:
    return Tally(np.column_stack([above, below]).astype(float), lambda sums: sums[0] / max(sums[1], 1))


def correlation(first: np.ndarray, second: np.ndarray, ranked: bool = False) -> Tally:
    """Pearson's, or `ranked` Spearman's, whose resamples keep the ranks of the whole."""
    x, y = (scipy.stats.rankdata(values) if ranked else values.astype(float) for values in (first, second))
    x, y = x - x.mean(), y - y.mean()

    def of_sums(sums: Any) -> float:
        count, x, y, xx, yy, xy = sums
        spread = (count * xx - x * x) * (count * yy - y * y)
        return (count * xy - x * y) / math.sqrt(spread) if spread > 0 else 0.0

    return Tally(np.column_stack([np.ones(len(x)), x, y, x * x, y * y, x * y]), of_sums)


def perplexity(nats: np.ndarray, tokens: np.ndarray) -> Tally:
    return Tally(ratio(nats, tokens).rows, lambda sums: math.exp(min(sums[0] / max(sums[1], 1), 700)))
