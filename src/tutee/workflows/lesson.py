"""A classifier's lesson: the rows' labels and the teacher's logits, and how a model is judged on them."""

from dataclasses import dataclass

import numpy as np
import torch

from tutee.data.labels import labelled
from tutee.data.splits import Splitter
from tutee.engine.fit import Judgement
from tutee.metrics import Metric, predictions
from tutee.objectives.soft_targets import Targets
from tutee.tasks.network import Network
from tutee.workflows.teaching import Judge, Teaching

WATCHED_LABELS = 500


@dataclass(frozen=True, kw_only=True)
class Lesson(Teaching):
    """Its arrays cover the scene's rows and then the mixtures. The teacher's logits go on with the images' views."""

    teacher_logits: np.ndarray
    labels: np.ndarray
    row_weights: np.ndarray
    splitter: Splitter
    metric: Metric
    unanswered: np.ndarray
    """Rows for which an API gave no answer, and which therefore say nothing of the teacher."""

    def answered(self, rows: np.ndarray) -> np.ndarray:
        return rows[~np.isin(rows, self.unanswered)]

    @property
    def multi_label(self) -> bool:
        return self.labels.ndim > 1

    def has_label(self, rows: np.ndarray) -> np.ndarray:
        return labelled(self.labels[rows])

    @property
    def transfer_rows(self) -> np.ndarray:
        return np.concatenate([self.split.train, np.arange(-(self.options.mixtures or 0), 0) + len(self.labels)])

    def targets(self, teacher_weight: float) -> Targets:
        assert self.options.temperature
        logits, labels, weights = map(torch.from_numpy, (self.teacher_logits, self.labels, self.row_weights))
        return Targets(logits, labels, weights, self.options.temperature, self.loss, teacher_weight)

    def clearly_better(self, first: Network, second: Network, rows: np.ndarray) -> bool:
        answers = [predictions(self.logits(model, rows), self.multi_label) for model in (first, second)]
        return bool(self.metric.difference(self.labels[rows], *answers)["interval"][0] > 0)

    def judge(self, teacher_weight: float) -> Judge | None:
        """How checkpoints are ranked: by the metric on validation rows, then by the loss.

        Without any labels the teacher's answers stand in. With too few to hold any out there is only the loss,
        its hard term taken on training rows.
        """
        if self.options.validation_share == 0:
            return None
        rows = self.split.validation
        scored = labelled(self.labels[rows])
        truth = self.labels[rows][scored]
        if not scored.any() and teacher_weight == 1:
            scored, truth = ~scored, predictions(self.teacher_logits[rows], self.multi_label)
        elif not scored.any():
            rows = np.concatenate([rows, self.with_labels(self.split.train)[:WATCHED_LABELS]])
        if not len(rows):
            return None
        targets = self.targets(teacher_weight)

        def judgement(model: Network) -> Judgement:
            logits = self.logits(model, rows, self.options.precision)
            score = self.metric(truth, predictions(logits[scored], self.multi_label)) if scored.any() else None
            return Judgement(score, targets.mean_loss(logits, rows))

        return judgement

    def held_out_parts(self, folds: int, enough_rows: int) -> list[np.ndarray]:
        """Labelled rows to judge trials on: the validation rows, or else folds of the training rows."""
        if len(validation := self.with_labels(self.split.validation)):
            return [validation]
        parts = self.splitter.folds(self.with_labels(self.split.train), folds)
        sizes = np.cumsum([0, *map(len, parts)])
        return (
            [part for part, before in zip(parts, sizes, strict=False) if before < enough_rows] if len(parts) > 1 else []
        )

    def error_weights(self, rows: np.ndarray) -> np.ndarray:
        """Weights that sum to 1. Classes count alike where the metric counts them alike."""
        weights = self.row_weights[rows].astype(float)
        if self.metric.name in ("macro-f1", "balanced-accuracy") and not self.multi_label:
            weights = 1 / np.bincount(self.labels[rows])[self.labels[rows]]
        return weights / weights.sum()
