"""The trainings of a classifier that teaches itself. With a weight of 0, each is its own control."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from tutee.engine.objective import Objective
from tutee.models.blocks import seeded
from tutee.objectives.exits import DeepToShallow, Exits
from tutee.objectives.moving_average import MeanTeacher, Views
from tutee.options import TrainOptions
from tutee.students.exits import Stack
from tutee.tasks.network import Network
from tutee.workflows.lesson import Lesson
from tutee.workflows.teaching import Judge

PRIOR_LABELS = 20
"""Added to each class, as a few labels say little of the classes' shares."""


@dataclass(frozen=True, kw_only=True)
class AverageLesson(Lesson):
    """The control has the same views and is averaged too, so the two differ only in the teacher's term."""

    views: Views

    def judge(self, teacher_weight: float) -> Judge | None:
        return super().judge(0) if len(self.with_labels(self.split.validation)) else None

    def _objective(self, model: Network, rows: np.ndarray, weight: float, options: TrainOptions) -> Objective:
        assert options.momentum and options.steps
        sampler, labels = self.sampler(rows, weight, options), torch.from_numpy(self.labels)
        counts = torch.bincount(labels[self.with_labels(rows)], minlength=self.teacher_logits.shape[1]).to(model.device)
        objective = MeanTeacher(model, self.views, sampler, options.momentum, options.steps, options.seed)
        return objective.configure(
            labels, torch.from_numpy(self.row_weights), (counts + PRIOR_LABELS) / (counts + PRIOR_LABELS).sum(), weight
        )


def exit_of(model: Network, blocks: int, sample: Any, seed: int) -> Network:
    with seeded(seed):
        early = model.with_model(
            Stack(model.model, model.name).exit(blocks, lambda own: model.with_model(own).eval()(sample))
        )
    early.name, early.blocks = f"{model.name}, to its block {blocks}", blocks  # type: ignore[assignment]
    return early


@dataclass(frozen=True, kw_only=True)
class ExitLesson(Lesson):
    """The student that it trains is the whole model, and `exits` then has the early ones by their blocks."""

    depths: list[int]
    exits: dict[int, Network]

    def early(self, model: Network, blocks: int) -> Network:
        return exit_of(model, blocks, self.encoded.take(self.split.train[:2]), self.options.seed)

    def _objective(self, model: Network, rows: np.ndarray, weight: float, options: TrainOptions) -> Objective:
        self.exits.update({blocks: self.early(model, blocks) for blocks in self.depths})
        batches = partial(self.encoded.batches, training=True)
        sampler = self.sampler(rows, weight, options)
        return DeepToShallow(Exits([*self.exits.values(), model]), batches, sampler, self.targets(weight))

    def _plain(self, student: Network) -> Lesson:
        shared: dict[str, Any] = {name: getattr(self, name) for name in Lesson.__dataclass_fields__}
        return replace(Lesson(**shared), student=copy.deepcopy(student))

    def alone(self, blocks: int) -> Lesson:
        """The same exit from the same start, without the blocks after it."""
        return self._plain(self.early(self.student, blocks))

    def taught_by(self, whole: Network, early: Network) -> Lesson:
        """Blocks that serve every exit serve an early one less well, so the chosen one then learns on by itself."""
        return replace(self._plain(early), teacher_logits=self.logits(whole, np.arange(len(self.labels))))
