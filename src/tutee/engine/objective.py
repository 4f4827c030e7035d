"""What the loop needs to know about a way of learning."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor, nn

from tutee import processes


class Step(NamedTuple):
    batches: Iterable[Any]
    counts: dict[str, float]
    """For each term, this process's rows or tokens in the whole step. So splitting it does not change the gradient."""
    rows: int = 0


class Objective(nn.Module, ABC):
    """Holds the student and all else that trains. The teacher stays outside, so it cannot be trained or saved."""

    weights: dict[str, float]
    """The share of each term in the loss."""
    prefetches = False
    """`prepare` is slow and does not read the weights, so it runs beside the step before."""

    max_rows: int | None = None
    """In one forward pass."""
    whole: Callable[[], AbstractContextManager[Any]] = nullcontext
    """A block in which `prepare` may run the student. All processes must enter it, since its weights may be sharded."""

    def limit(self, rows: int | None) -> Self:
        self.max_rows = rows
        return self

    def passes(self, rows: int) -> list[np.ndarray]:
        """Which of a step's rows this process takes through the model together."""
        own = processes.share(rows)
        return np.array_split(own, -(-len(own) // (self.max_rows or rows))) if len(own) else []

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
        """This process's micro-batches of a step. They follow from its number alone, and may be asked for again."""

    @abstractmethod
    def forward(self, batch: Any) -> dict[str, Tensor]:
        """Each term, summed over the micro-batch."""
