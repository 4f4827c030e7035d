"""Scores, with intervals from a paired bootstrap over rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

RESAMPLES, CUSTOM_RESAMPLES = 2000, 200
MIN_DIFFERING = 6
"""Fewer rows than this can all favour one model by luck (sign test, 5%), whatever their resamples say."""
SKEW = 0.15


def probabilities(logits: np.ndarray, multi_label: bool) -> np.ndarray:
    wide = logits.astype(np.float64)
    return scipy.special.expit(wide) if multi_label else scipy.special.softmax(wide, -1)


def predictions(logits: np.ndarray, multi_label: bool) -> np.ndarray:
    return (logits > 0).astype(np.int64) if multi_label else logits.argmax(-1)


def confidences(logits: np.ndarray, multi_label: bool) -> np.ndarray:
    """The probability of the predicted class; for multi-label, of the least certain yes or no."""
    chances = probabilities(logits, multi_label)
    return np.maximum(chances, 1 - chances).min(-1) if multi_label else chances.max(-1)


def correct(truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    return (truth == predicted).reshape(len(truth), -1).all(1)


def is_skewed(truth: np.ndarray, classes: int) -> bool:
    """Always naming the commonest class would score well above chance."""
    return truth.ndim > 1 or np.bincount(truth).max() / len(truth) - 1 / classes > SKEW


def _indicators(labels: np.ndarray, classes: int) -> "scipy.sparse.csr_array":
    if labels.ndim > 1:
        return scipy.sparse.csr_array(labels)
    return scipy.sparse.csr_array((np.ones(len(labels)), (np.arange(len(labels)), labels)), (len(labels), classes))


def class_counts(truth: np.ndarray, predicted: np.ndarray, classes: int, weights: np.ndarray) -> list[np.ndarray]:
    """For each row of weights and each class: hits, true rows and predicted rows."""
    actual, named = _indicators(truth, classes), _indicators(predicted, classes)
    return [weights @ counts for counts in (actual.multiply(named), actual, named)]


def _mean_ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """The mean over the classes that occur."""
    return (above / np.maximum(below, 1)).sum(-1) / np.maximum((below > 0).sum(-1), 1)


_FROM_COUNTS: dict[str, Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]] = {
    "macro-f1": lambda hits, actual, named: _mean_ratio(2 * hits, actual + named),
    "micro-f1": lambda hits, actual, named: 2 * hits.sum(-1) / np.maximum((actual + named).sum(-1), 1),
    "balanced-accuracy": lambda hits, actual, named: _mean_ratio(hits, actual),
}


@dataclass(frozen=True)
class Metric:
    """A named metric, or a user's function of (labels, predictions) as class ids. Higher is better."""

    name: str
    classes: int
    custom: Callable[[np.ndarray, np.ndarray], Any] | None = None

    def __call__(self, truth: np.ndarray, predicted: np.ndarray) -> float:
        return float(self.weighted(truth, predicted, np.ones((1, len(truth)), int))[0])

    def weighted(self, truth: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """A score for each row of `weights`, which says how often each data row counts."""
        if self.custom is not None:
            return np.array([float(self.custom(truth.repeat(w, 0), predicted.repeat(w, 0))) for w in weights])
        if self.name == "accuracy":
            return weights @ correct(truth, predicted).astype(float) / weights.sum(-1)
        return _FROM_COUNTS[self.name](*class_counts(truth, predicted, self.classes, weights))

    def _resampled(self, truth: np.ndarray, *models: np.ndarray) -> Iterator[list[np.ndarray]]:
        # Rows with the same label and predictions are interchangeable, so only their numbers are drawn.
        table = np.column_stack([truth, *models])
        _, first, counts = np.unique(table, axis=0, return_index=True, return_counts=True)
        random = np.random.default_rng(0)
        for _ in range((CUSTOM_RESAMPLES if self.custom else RESAMPLES) // 100):
            weights = random.multinomial(len(truth), counts / len(truth), 100)
            yield [self.weighted(truth[first], model[first], weights) for model in models]

    def interval(self, truth: np.ndarray, predicted: np.ndarray) -> list[float]:
        """95%. Accuracy takes Wilson's interval, which keeps its width on few rows and at 100%."""
        if self.name == "accuracy" and self.custom is None:
            return wilson_interval(int(correct(truth, predicted).sum()), len(truth))
        return middle(np.concatenate([scores for (scores,) in self._resampled(truth, predicted)]))

    def difference(self, truth: np.ndarray, first: np.ndarray, second: np.ndarray) -> dict[str, Any]:
        """The first model's score less the second's, with its 95% interval over the same resampled rows."""
        resampled = np.concatenate([a - b for a, b in self._resampled(truth, first, second)])
        return paired(self(truth, first) - self(truth, second), resampled, int((~correct(first, second)).sum()))


def middle(resampled: np.ndarray) -> list[float]:
    return np.nanquantile(resampled, (0.025, 0.975)).tolist()


def paired(value: float, resampled: np.ndarray, differing_rows: int) -> dict[str, Any]:
    """A difference between two models, as a report holds it."""
    low, high = middle(resampled)
    if differing_rows < MIN_DIFFERING:
        low, high = min(low, 0.0), max(high, 0.0)
    return {"value": value, "interval": [low, high], "clear": low > 0 or high < 0, "differing_rows": differing_rows}


def frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Between the Gaussians of two sets of rows. It needs no matrix root, so it is exact for few rows too."""
    gap = first.mean(0, np.float64) - second.mean(0, np.float64)
    centred = ((rows - rows.mean(0, np.float64)) / np.sqrt(max(1, len(rows) - 1)) for rows in (first, second))
    a, b = (np.asarray(np.linalg.qr(rows, "r")) for rows in centred)
    return max(0.0, float(gap @ gap + np.square(a).sum() + np.square(b).sum() - 2 * np.linalg.norm(a @ b.T, "nuc")))


def wilson_interval(hits: int, rows: int, z: float = 1.959964) -> list[float]:
    centre, spread = hits + z * z / 2, z * np.sqrt(hits * (rows - hits) / rows + z * z / 4)
    return np.clip(np.array([centre - spread, centre + spread]) / (rows + z * z), 0, 1).tolist()


def per_class(truth: np.ndarray, predicted: np.ndarray, classes: int) -> dict[str, list[float | None]]:
    """Precision, recall and F1 of each class; None where it is undefined."""
    hits, actual, named = (c[0] for c in class_counts(truth, predicted, classes, np.ones((1, len(truth)))))
    ratios = {"precision": (hits, named), "recall": (hits, actual), "f1": (2 * hits, actual + named)}
    return {name: [float(a / b) if b else None for a, b in zip(*pair, strict=True)] for name, pair in ratios.items()}


def calibration(truth: np.ndarray, logits: np.ndarray, bins: int = 10) -> dict[str, Any]:
    """Confidence against accuracy in equal-width bins, and the expected calibration error."""
    if truth.ndim > 1:  # each yes or no is one answer
        truth, logits = truth.reshape(-1), np.stack([np.zeros(logits.size), logits.reshape(-1)], 1)
    confidence, right = confidences(logits, False), predictions(logits, False) == truth
    where = np.minimum((confidence * bins).astype(int), bins - 1)
    filled = [
        {"confidence": float(confidence[rows].mean()), "accuracy": float(right[rows].mean()), "rows": int(rows.sum())}
        for rows in (where == index for index in np.unique(where))
    ]
    error = sum(abs(b["confidence"] - b["accuracy"]) * b["rows"] for b in filled) / len(truth)
    return {"error": error, "bins": filled}


def held_out_errors(truth: np.ndarray, logits: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each row's Brier score, after the one rescaling of the logits that suits these rows best.

    It ranks models much as accuracy does with far less noise. Rescaling keeps mere confidence out of the
    ranking, and the score's bound keeps a few wrong labels out of it.
    """
    multi_label = truth.ndim > 1
    target = truth if multi_label else np.eye(logits.shape[1])[truth]
    tries = [np.square(probabilities(logits * s, multi_label) - target).sum(1) for s in np.geomspace(0.03, 30, 25)]
    return min(tries, key=lambda errors: errors @ weights)


def within_noise(shortfalls: np.ndarray, weights: np.ndarray) -> bool:
    """Whether the weighted mean of one model's shortfall on each row is at most its standard error."""
    mean = shortfalls @ weights
    return bool(mean <= np.sqrt(np.square((shortfalls - mean) * weights).sum()) + 1e-9)
