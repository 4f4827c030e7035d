"""All that the trainings of one run share. The student, the control, the trials and the study are calls of `train`."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from tutee import processes
from tutee.data.batching import Ragged, Sampler
from tutee.data.splits import Split
from tutee.engine.fit import History, Judgement, Validation, fit
from tutee.engine.objective import Objective
from tutee.engine.optimizers import Recipe
from tutee.models import specs
from tutee.models.blocks import seeded
from tutee.models.hardware import has_idle_cores
from tutee.models.predictor import gather
from tutee.objectives.features import Tutor, WithFeatures
from tutee.objectives.soft_targets import SoftTargets, Targets
from tutee.options import LOSSES, TrainOptions
from tutee.tasks.network import Encoded, Network

SAMPLE_ROWS = 16
Judge = Callable[[Network], Judgement]


class Trained(NamedTuple):
    model: Network
    history: History


@dataclass(frozen=True, kw_only=True)
class Teaching(ABC):
    options: TrainOptions
    student: Network
    encoded: Encoded
    split: Split
    tutor: Tutor | None = None
    words: Ragged | None = None

    @abstractmethod
    def has_label(self, rows: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def targets(self, teacher_weight: float) -> Targets: ...

    @abstractmethod
    def judge(self, teacher_weight: float) -> Judge | None:
        """How checkpoints are ranked."""

    @abstractmethod
    def clearly_better(self, first: Network, second: Network, rows: np.ndarray) -> bool: ...

    @property
    def loss(self) -> Any:
        return self.options.loss if self.options.loss in LOSSES else specs.function(self.options.loss, "loss")

    @property
    @abstractmethod
    def transfer_rows(self) -> np.ndarray:
        """The training rows and the mixtures."""

    def with_labels(self, rows: np.ndarray) -> np.ndarray:
        return rows[self.has_label(rows)]

    def changed(self, **options: Any) -> Self:
        return replace(self, options=self.options.replace(**options))

    def logits(self, model: Network, rows: np.ndarray, precision: str = "fp32") -> np.ndarray:
        own = np.array_split(rows, processes.count())[processes.rank()]
        parts = processes.gathered([gather(model.encoded_chunks(self.encoded, own, precision))] if len(own) else [])
        return np.concatenate([found for part in parts for found in part])

    def sampler(self, rows: np.ndarray, weight: float, options: TrainOptions) -> Sampler:
        assert options.batch_size
        has_label = self.has_label(rows) & (weight < 1)
        return Sampler(rows[has_label], rows[~has_label & (weight > 0)], options.batch_size, options.seed)

    def _objective(self, model: Network, rows: np.ndarray, weight: float, options: TrainOptions) -> Objective:
        sampler = self.sampler(rows, weight, options)
        batches = partial(self.encoded.batches, training=True)
        objective = SoftTargets(model, batches, sampler, self.targets(weight), options.views or 1, self.words)
        objective.prefetches = model.reads_images and has_idle_cores(model.device)
        return objective

    def train(
        self,
        rows: np.ndarray,
        teacher_weight: float,
        *,
        judge: Judge | None = None,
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
        model = copy.deepcopy(self.student)
        objective, arithmetic = (
            self._objective(model, rows, teacher_weight, options),
            model.arithmetic(options.precision),
        )
        if self.tutor and teacher_weight:
            with processes.alone():
                sample = self._objective(model, rows, teacher_weight, options.replace(batch_size=SAMPLE_ROWS)).prepare(
                    0
                )
            strength = teacher_weight * (options.feature_weight or 1)
            with seeded(options.seed):
                objective = WithFeatures(
                    objective,
                    model.model,
                    lambda batch: model.mask(batch.inputs),
                    self.tutor,
                    strength,
                    sample,
                    arithmetic,
                )
        # A validation row costs under a third of a training row, so this spends about 2% on validation.
        affordable = options.steps * options.batch_size // (15 * max(1, len(self.split.validation)))
        times = validations or int(np.clip(affordable, 3, 20))
        history = fit(
            objective.limit(options.micro_batch_size),
            Recipe.of(options),
            arithmetic,
            validation=Validation(partial(judge, model), times, patience) if judge else None,
            stop_at=stop_at,
            checkpoint_path=checkpoint,
            checkpoint_seconds=options.checkpoint_seconds,
            label=label,
        )
        return Trained(model, history)
