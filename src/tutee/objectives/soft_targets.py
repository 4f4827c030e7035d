"""A model learns from labels and from a teacher's stored outputs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tutee import processes
from tutee.data.batching import Ragged, Sampler
from tutee.engine.objective import Objective, Step
from tutee.losses import hard_term, is_labelled, soft_term, yes_no_logits
from tutee.losses.soft_targets import Loss
from tutee.models.hardware import sent


@dataclass(frozen=True)
class Targets:
    """What each answer should be: a row's, or a word's. The teacher's go on with those for each view of the rows."""

    teacher_logits: Tensor
    labels: Tensor
    row_weights: Tensor
    temperature: float
    loss: Loss
    teacher_weight: float

    def shaped(self, logits: Tensor) -> Tensor:
        return yes_no_logits(logits) if self.labels.ndim > 1 else logits

    def weights(self) -> dict[str, float]:
        shares = {"hard": 1 - self.teacher_weight, "soft": self.teacher_weight}
        return {name: share for name, share in shares.items() if share}

    def known(self, labels: Tensor) -> Tensor:
        return is_labelled(labels)

    def hard(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return hard_term(self.shaped(outputs), labels)

    def soft(self, outputs: Tensor, teacher: Tensor, labels: Tensor) -> Tensor:
        return soft_term(self.shaped(outputs), self.shaped(teacher), self.temperature, self.loss, labels)

    def terms(self, outputs: Tensor, rows: Tensor) -> dict[str, Tensor]:
        """Each term that has weight, for each answer."""
        outputs, labels = outputs.float(), sent(self.labels[rows % len(self.labels)], outputs.device)
        terms = {}
        if self.teacher_weight < 1:
            terms["hard"] = self.hard(outputs, labels)
        if self.teacher_weight > 0:
            terms["soft"] = self.soft(outputs, sent(self.teacher_logits[rows], outputs.device), labels)
        return terms

    def mean_loss(self, logits: np.ndarray, rows: np.ndarray) -> float:
        index = torch.from_numpy(rows)
        counted = {"soft": self.row_weights[index], "hard": self.row_weights[index] * self.known(self.labels[index])}
        terms = self.terms(torch.from_numpy(logits), index)
        shares = self.weights()
        return float(
            sum(shares[name] * (terms[name] @ counted[name]) / counted[name].sum().clamp_min(1e-9) for name in terms)
        )


class NumberTargets(Targets):
    """Scores or vectors. The loss is the squared error over the teacher's variance, and a missing label is NaN."""

    @cached_property
    def _variance(self) -> float:
        given = self.teacher_logits[: len(self.labels)][self.row_weights > 0]
        return float(given.var(0).sum().nan_to_num()) or 1.0

    def known(self, labels: Tensor) -> Tensor:
        return ~labels.isnan()

    def hard(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self.soft(outputs, labels.nan_to_num()[:, None], labels) * self.known(labels)

    def soft(self, outputs: Tensor, teacher: Tensor, labels: Tensor) -> Tensor:
        return (outputs - teacher).square().sum(-1) / self._variance


class Batch(NamedTuple):
    inputs: Any
    rows: np.ndarray
    answers: Tensor
    weights: dict[str, Tensor]


class SoftTargets(Objective):
    def __init__(
        self,
        student: nn.Module,
        batches: Callable[[np.ndarray, int | None], Iterator[tuple[np.ndarray, Any]]],
        sampler: Sampler,
        targets: Targets,
        views: int = 1,
        words: Ragged | None = None,
    ) -> None:
        """Each visit to an image shows the next of its `views`. A row with `words` has an answer for each."""
        super().__init__()
        self.student, self.batches, self.sampler, self.targets = student, batches, sampler, targets
        self.views, self.words = views, words
        self.weights = targets.weights()
        self._row_weights = targets.row_weights.numpy()
        has_label = np.arange(len(sampler.weights)) < sampler.labelled_per_step
        self._places = {"hard": has_label.astype(np.float32), "soft": sampler.weights}

    def prepare(self, step: int) -> Step:
        rows, pool = self.sampler.at(step), len(self._row_weights)
        if self.views > 1:
            view = self.sampler.visits(step) + rows % self.views
            # Labels hold for any view, so without a teacher none need repeat.
            rows = rows + pool * (view % self.views if self.targets.teacher_weight else view)
        batches, share = [], processes.share(len(rows))
        for positions, inputs in self.batches(rows[share], self.max_rows) if len(share) else ():
            at = share[positions]
            answers, places = rows[at], at
            if self.words:
                answers, places = self.words.items(rows[at]), at.repeat(self.words.sizes[rows[at]])
            weights = {name: self._places[name][places] * self._row_weights[answers % pool] for name in self.weights}
            tensors = {name: torch.from_numpy(own) for name, own in weights.items()}
            batches.append(Batch(inputs, rows[at], torch.from_numpy(answers), tensors))
        counts = {name: sum(float(batch.weights[name].sum()) for batch in batches) for name in self.weights}
        return Step(batches, counts, len(share))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        logits = self.student(batch.inputs)
        with torch.autocast(logits.device.type, enabled=False):
            terms = self.targets.terms(logits, batch.answers)
            return {
                name: values @ sent(batch.weights[name], values.device).to(values) for name, values in terms.items()
            }
