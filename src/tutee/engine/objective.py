"""What the loop needs to know about a way of learning."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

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

    def carried(self) -> dict[str, Any]:
        """Plain values that a checkpoint must keep beside the weights, such as samples drawn for later steps."""
        return {}

    def carry(self, values: dict[str, Any]) -> None:
        """Take back what `carried` gave."""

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
