"""What the loop needs to know about a way of learning."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn


class Step(NamedTuple):
    batches: Sequence[Any]
    counts: dict[str, float]
    """For each term, the rows or tokens of the whole step. So splitting a step does not change its gradient."""


class Objective(nn.Module, ABC):
    """Holds the student and all else that trains. The teacher stays outside, so it cannot be trained or saved."""

    weights: dict[str, float]
    """The share of each term in the loss."""

    @abstractmethod
    def prepare(self, step: int) -> Step:
        """The micro-batches of a step, which follow from its number alone."""

    @abstractmethod
    def forward(self, batch: Any) -> dict[str, Tensor]:
        """Each term, summed over the micro-batch."""
