"""Any network that takes a noisy sample, a time and a condition; and sampling with it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tutee.losses import Level, ddim_step, denoised
from tutee.models.hardware import Arithmetic, sent
from tutee.models.schedules import Grid


class Condition(NamedTuple):
    given: Any = None
    empty: Any = None
    """What guidance steers away from."""


Call = Callable[[nn.Module, Tensor, Tensor, Any], Tensor]
"""(the network, z, times, a condition) -> its output."""


@dataclass(frozen=True)
class Denoiser:
    network: nn.Module
    call: Call
    prediction: str
    arithmetic: Arithmetic
    guidance: float | None = None
    clip: float | None = None

    def output(self, z: Tensor, times: Tensor, condition: Condition) -> Tensor:
        times = sent(times, z.device)
        output = self.call(self.network, z, times, condition.given).to(z)
        if self.guidance is None:
            return output
        return torch.lerp(self.call(self.network, z, times, condition.empty).to(z), output, self.guidance)

    @torch.no_grad()
    def x(self, z: Tensor, times: Tensor, level: Level, condition: Condition) -> Tensor:
        """Only the network runs in lower precision."""
        with self.arithmetic.active():
            output = self.output(z, times, condition)
        x = denoised(output, z, level, self.prediction)
        return x if self.clip is None else x.clamp(-self.clip, self.clip)

    def sample(self, z: Tensor, grid: Grid, condition: Condition) -> Tensor:
        for place in torch.arange(len(grid))[:, None].expand(-1, len(z)):
            level = grid.level(place, z)
            z = ddim_step(self.x(z, grid.times[place], level, condition), z, level, grid.level(place + 1, z))
        return z
