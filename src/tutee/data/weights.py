"""How much each class counts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tutee.data.labels import ClassIndex, labelled
from tutee.errors import TuteeError


class ClassWeights:
    def __init__(self, given: Any, classes: Sequence[str], multi_label: bool) -> None:
        """`given` is None, "balanced", or weights by name."""
        if given is not None and multi_label:
            raise TuteeError("--class-weight needs rows of one class each. Leave it out for multi-label data.")
        self.given, self.weights = given, np.ones(len(classes))
        if isinstance(given, dict):
            self.weights[[ClassIndex(classes).require(name, "--class-weight") for name in given]] = list(given.values())

    def of_rows(self, labels: np.ndarray, answers: np.ndarray, train: np.ndarray) -> np.ndarray:
        """A row weighs as its class does: by its label, or else by the teacher's answer. The mean over `train` is 1."""
        if self.given is None:
            return np.ones(len(labels), np.float32)
        classes, weights = np.where(labelled(labels), labels, answers), self.weights
        if self.given == "balanced":
            weights = 1 / np.maximum(1, np.bincount(classes[train], minlength=len(weights)))
        return (weights[classes] / weights[classes[train]].mean()).astype(np.float32)
