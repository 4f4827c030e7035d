"""A student that hands its least confident rows to the teacher: the threshold, and what the pair scores."""

from typing import Any

import numpy as np

from tutee.data.labels import labelled
from tutee.metrics import Metric, confidences, predictions
from tutee.workflows.measure import reference

HAND_OVER_AGREEMENT = 0.99

SHARES = np.linspace(0, 1, 101)


class HandOver:
    def __init__(self, metric: Metric, labels: np.ndarray, student: np.ndarray, teacher: np.ndarray) -> None:
        multi_label = labels.ndim > 1
        self.metric, self.by_labels = metric, bool(labelled(labels).any())
        self.student, self.teacher = predictions(student, multi_label), predictions(teacher, multi_label)
        self.scored, self.truth = reference(labels, self.teacher)
        self.confidence = confidences(student, multi_label)
        self.thresholds = [0.0, *np.quantile(self.confidence, SHARES[1:-1]).tolist(), float(np.nextafter(1, 2))]

    def at(self, threshold: float) -> dict[str, float]:
        sent = self.confidence < threshold
        answers = self.student.copy()
        answers[sent] = self.teacher[sent]
        return {"share": float(sent.mean()), "score": self.metric(self.truth, answers[self.scored])}

    def threshold(self) -> float:
        """The lowest at which the pair scores what the teacher does, or without labels nearly always agrees."""
        goal = self.at(self.thresholds[-1])["score"] * (1 if self.by_labels else HAND_OVER_AGREEMENT)
        return min(1.0, next(threshold for threshold in self.thresholds if self.at(threshold)["score"] >= goal))

    def hand_over(self, threshold: float | None) -> dict[str, Any]:
        chosen = {"share": None, "score": None} if threshold is None else self.at(threshold)
        curve = [self.at(point) for point in self.thresholds[::2]]
        return {"threshold": threshold, **chosen, "curve": curve}
