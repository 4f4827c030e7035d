"""What the user's labels say about a teacher."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import scipy

from tutee.metrics import Metric, wilson_interval

AGREES_FROM = 0.95
MIN_LABELS = 10


@dataclass(frozen=True)
class Check:
    finding: Literal["unchecked", "agrees", "doubtful", "chance", "permuted"]
    rows: int = 0
    agreement: float | None = None
    chance: float | None = None
    """The agreement of a teacher that gives the same answers in random order."""
    confused: dict[int, int] | None = None
    """For a permuted teacher: its class, and the class that the labels have there."""

    @property
    def above_chance(self) -> bool:
        return self.agreement is not None and self.chance is not None and self.agreement > self.chance


def check_teacher(labels: np.ndarray, answers: np.ndarray, classes: int) -> Check:
    """Compare a teacher's answers with the labels of the same rows."""
    rows = len(labels)
    if rows < MIN_LABELS or len(np.unique(labels, axis=0)) < 2:
        return Check("unchecked", rows)
    multi_label = labels.ndim > 1
    # Rare classes weigh as much as common ones, so that naming the commonest class never passes.
    balanced = Metric("macro-f1" if multi_label else "balanced-accuracy", classes)(labels, answers)
    hits, trials = int((labels == answers).sum()), labels.size
    if multi_label:
        chance = float(np.mean(labels.mean(0) * answers.mean(0) + (1 - labels.mean(0)) * (1 - answers.mean(0))))
        confusion = answers.T @ labels
    else:
        confusion = np.bincount(answers * classes + labels, minlength=classes**2).reshape(classes, classes)
        chance = float(confusion.sum(0) @ confusion.sum(1)) / rows**2
    measured = (rows, hits / trials, chance)
    if hits / trials >= AGREES_FROM and balanced >= 2 * AGREES_FROM - 1:
        return Check("agrees", *measured)
    if confused := _permutation(confusion, labels.sum(0) if multi_label else None):
        return Check("permuted", *measured, confused)
    low, high = wilson_interval(hits, trials)
    # With few labels a good teacher may fail to prove itself. It is named only if it also cannot be good.
    hopeless = low <= chance and (high < (1 + chance) / 2 or hits / trials <= chance + 1e-9)
    return Check("chance" if hopeless else "doubtful", *measured)


def _permutation(confusion: np.ndarray, per_class: np.ndarray | None) -> dict[int, int]:
    """The classes whose rows the teacher mostly gives one other name, if renaming them is a clear gain."""
    said, meant = scipy.optimize.linear_sum_assignment(confusion, maximize=True)
    totals = confusion.sum(0) if per_class is None else per_class
    moved = {int(a): int(b) for a, b in zip(said, meant, strict=True) if a != b and confusion[a, b] > totals[b] / 2}
    after = sum(confusion[a, b] for a, b in moved.items())
    before = sum(confusion[a, a] for a in moved)
    return moved if len(moved) > 1 and after - before > 3 * np.sqrt(after + before) else {}
