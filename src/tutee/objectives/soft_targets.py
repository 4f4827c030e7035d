"""A classifier learns from labels and from a teacher's stored logits."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tutee.data.batching import Sampler
from tutee.engine.objective import Objective, Step
from tutee.losses import hard_term, is_labelled, soft_term, yes_no_logits
from tutee.losses.soft_targets import Loss


@dataclass(frozen=True)
class Targets:
    """What each row of the pool should teach."""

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

    def terms(self, logits: Tensor, rows: Tensor) -> dict[str, Tensor]:
        """Each term that has weight, for each row."""
        student, labels = self.shaped(logits.float()), self.labels[rows].to(logits.device)
        terms = {}
        if self.teacher_weight < 1:
            terms["hard"] = hard_term(student, labels)
        if self.teacher_weight > 0:
            teacher = self.shaped(self.teacher_logits[rows].to(logits.device))
            terms["soft"] = soft_term(student, teacher, self.temperature, self.loss, labels)
        return terms

    def mean_loss(self, logits: np.ndarray, rows: np.ndarray) -> float:
        index = torch.from_numpy(rows)
        counted = {"soft": self.row_weights[index], "hard": self.row_weights[index] * is_labelled(self.labels[index])}
        terms = self.terms(torch.from_numpy(logits), index)
        shares = self.weights()
        return float(
            sum(shares[name] * (terms[name] @ counted[name]) / counted[name].sum().clamp_min(1e-9) for name in terms)
        )


class Batch(NamedTuple):
    inputs: Any
    rows: Tensor
    weights: dict[str, Tensor]


class SoftTargets(Objective):
    def __init__(
        self,
        student: nn.Module,
        batches: Callable[[np.ndarray], Iterator[tuple[np.ndarray, Any]]],
        sampler: Sampler,
        targets: Targets,
    ) -> None:
        super().__init__()
        self.student, self.batches, self.sampler, self.targets = student, batches, sampler, targets
        self.weights = targets.weights()
        self._row_weights = targets.row_weights.numpy()
        has_label = np.arange(len(sampler.weights)) < sampler.labelled_per_step
        self._places = {"hard": has_label.astype(np.float32), "soft": sampler.weights}

    def prepare(self, step: int) -> Step:
        rows = self.sampler.at(step)
        weights = {name: self._places[name] * self._row_weights[rows] for name in self.weights}
        batches = [
            Batch(inputs, torch.from_numpy(rows[at]), {name: torch.from_numpy(w[at]) for name, w in weights.items()})
            for at, inputs in self.batches(rows)
        ]
        return Step(batches, {name: float(w.sum()) for name, w in weights.items()})

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        logits = self.student(batch.inputs)
        with torch.autocast(logits.device.type, enabled=False):
            terms = self.targets.terms(logits, batch.rows)
            return {name: values @ batch.weights[name].to(values) for name, values in terms.items()}
