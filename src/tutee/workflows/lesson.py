"""All that the trainings of one run share. The student, the control, the trials and the study are calls of `train`."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from tutee.data.batching import Sampler
from tutee.data.labels import labelled
from tutee.data.splits import Split, Splitter
from tutee.engine.fit import History, Judgement, Validation, fit
from tutee.engine.optimizers import Recipe
from tutee.metrics import Metric, predictions
from tutee.models import specs
from tutee.models.predictor import gather
from tutee.objectives.soft_targets import SoftTargets, Targets
from tutee.options import LOSSES, TrainOptions
from tutee.tasks.classifier import Classifier, Encoded

WATCHED_LABELS = 500


class Trained(NamedTuple):
    model: Classifier
    history: History


@dataclass(frozen=True)
class Lesson:
    """Its arrays cover the scene's rows and then the mixtures."""

    options: TrainOptions
    student: Classifier
    encoded: Encoded
    teacher_logits: np.ndarray
    labels: np.ndarray
    row_weights: np.ndarray
    splitter: Splitter
    split: Split
    metric: Metric

    @property
    def multi_label(self) -> bool:
        return self.labels.ndim > 1

    @property
    def loss(self) -> Any:
        return self.options.loss if self.options.loss in LOSSES else specs.function(self.options.loss, "loss")

    def with_labels(self, rows: np.ndarray) -> np.ndarray:
        return rows[labelled(self.labels[rows])]

    @property
    def transfer_rows(self) -> np.ndarray:
        """The training rows and the mixtures."""
        return np.concatenate([self.split.train, np.arange(-(self.options.mixtures or 0), 0) + len(self.labels)])

    def changed(self, **options: Any) -> "Lesson":
        return replace(self, options=self.options.replace(**options))

    def targets(self, teacher_weight: float) -> Targets:
        assert self.options.temperature
        logits, labels, weights = map(torch.from_numpy, (self.teacher_logits, self.labels, self.row_weights))
        return Targets(logits, labels, weights, self.options.temperature, self.loss, teacher_weight)

    def logits(self, model: Classifier, rows: np.ndarray, precision: str = "fp32") -> np.ndarray:
        return gather(model.encoded_chunks(self.encoded, rows, precision))

    def train(
        self,
        rows: np.ndarray,
        teacher_weight: float,
        *,
        judge: Callable[[Classifier], Judgement] | None = None,
        validations: int | None = None,
        patience: int | None = None,
        stop_at: int | None = None,
        checkpoint: Path | None = None,
        label: str = "Training",
        **changes: Any,
    ) -> Trained:
        """A copy of the student, trained on `rows`. `changes` are to the recipe."""
        options = self.options.replace(**changes)
        assert options.batch_size and options.steps
        has_label = labelled(self.labels[rows]) & (teacher_weight < 1)
        sampler = Sampler(rows[has_label], rows[~has_label & (teacher_weight > 0)], options.batch_size, options.seed)
        model = copy.deepcopy(self.student)
        batches = partial(self.encoded.batches, max_rows=options.micro_batch_size, training=True)
        # A validation row costs under a third of a training row, so this spends about 2% on validation.
        affordable = options.steps * options.batch_size // (15 * max(1, len(self.split.validation)))
        times = validations or int(np.clip(affordable, 3, 20))
        history = fit(
            SoftTargets(model, batches, sampler, self.targets(teacher_weight)),
            Recipe.of(options),
            model.arithmetic(options.precision),
            validation=Validation(partial(judge, model), times, patience) if judge else None,
            stop_at=stop_at,
            checkpoint_path=checkpoint,
            checkpoint_seconds=60 if options.checkpoint_seconds is None else options.checkpoint_seconds,
            label=label,
        )
        return Trained(model, history)

    def judge(self, teacher_weight: float) -> Callable[[Classifier], Judgement] | None:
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

        def judgement(model: Classifier) -> Judgement:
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
