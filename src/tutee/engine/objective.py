"""What the loop needs to know about a way of learning."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn


class Step(NamedTuple):
    batches: Iterable[Any]
    counts: dict[str, float]
    """For each term, the rows or tokens of the whole step. So splitting a step does not change its gradient."""
    rows: int = 0


class Objective(nn.Module, ABC):
    """Holds the student and all else that trains. The teacher stays outside, so it cannot be trained or saved."""

    weights: dict[str, float]
    """The share of each term in the loss."""
    prefetches = False
    """`prepare` is slow and does not read the weights, so it runs beside the step before."""

    max_rows: int | None = None
    """In one forward pass."""

    def passes(self, rows: int) -> list[np.ndarray]:
        """Which of a step's rows go through the model together."""
        return np.array_split(np.arange(rows), -(-rows // (self.max_rows or rows)))

    def mean_over_step(self, seen: list[Tensor]) -> Tensor:
        """Of the rows that the step's passes put in the list, which is emptied."""
        rows = torch.cat(seen)
        seen.clear()
        return rows.mean(0)

    def carried(self) -> dict[str, Any]:
        """Plain values that a checkpoint must keep beside the weights, such as samples drawn for later steps."""
        return {}

    def carry(self, values: dict[str, Any]) -> None:
        """Take back what `carried` gave."""

    def after_step(self, step: int) -> None:
        """The weights have been updated. A moving average follows them here."""

    def after_training(self) -> None:
        """Leave the models as ordinary ones."""

    def changing_state(self) -> dict[str, Tensor]:
        """The buffers and the weights that train, each once."""
        trained = {name for name, parameter in self.named_parameters() if parameter.requires_grad}
        others = {name for name, _ in self.named_parameters(remove_duplicate=False)} - trained
        return {name: value for name, value in self.state_dict().items() if name not in others}

    @abstractmethod
    def prepare(self, step: int) -> Step:
        """The micro-batches of a step, which follow from its number alone."""

    @abstractmethod
    def forward(self, batch: Any) -> dict[str, Tensor]:
        """Each term, summed over the micro-batch."""
