"""Deep to shallow (Zhang et al., 2019): early exits learn from the labels and from the last exit."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tutee.models.blocks import forwarding
from tutee.models.hardware import sent
from tutee.objectives.soft_targets import Batch, SoftTargets


class Exits(nn.Module):
    """Models that share their first layers, the shallowest first. A shared layer runs once for all of them."""

    def __init__(self, exits: Sequence[nn.Module]) -> None:
        super().__init__()
        self.exits = nn.ModuleList(exits)
        whole = set(exits[-1].modules())
        shared = {module for own in exits[:-1] for module in own.modules() if module in whole}
        self._shared = shared - {inner for module in shared for inner in module.modules() if inner is not module}

    @contextmanager
    def _once(self) -> Iterator[Callable[[], None]]:
        """Yield a function that starts the next exit, which gets what each shared layer first gave the one before."""
        outputs: dict[nn.Module, Any] = {}
        called: set[nn.Module] = set()

        def remembered(module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if module in called:  # it is used again, perhaps after the exits have parted
                return forward(*args, **kwargs)
            called.add(module)
            if module not in outputs:
                outputs[module] = forward(*args, **kwargs)
            # The next layer may work in place.
            return outputs[module].clone() if isinstance(outputs[module], Tensor) else outputs[module]

        with ExitStack() as undo:
            for module in self._shared:
                undo.enter_context(forwarding(module, partial(remembered, module, module.forward)))
            yield called.clear

    def forward(self, batch: Any) -> Tensor:
        """(exits, rows, classes)."""
        with self._once() as restart:
            return torch.stack([(restart(), own(batch))[1] for own in self.exits[::-1]][::-1])


class DeepToShallow(SoftTargets):
    def forward(self, batch: Batch) -> dict[str, Tensor]:
        targets, outputs = self.targets, self.student(batch.inputs).float()
        labels = sent(targets.labels[batch.answers], outputs.device)
        with torch.autocast(outputs.device.type, enabled=False):
            *early, last = outputs
            # The last exit has no teacher, so its labels count in full.
            hard = sum((targets.hard(own, labels) for own in early), targets.hard(last, labels) / self.weights["hard"])
            terms = {
                "hard": hard,
                "soft": torch.stack([targets.soft(own, last.detach(), labels) for own in early]).sum(0),
            }
            return {
                name: terms[name] @ sent(batch.weights[name], outputs.device) / len(outputs) for name in self.weights
            }
