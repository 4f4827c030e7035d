"""One stage of progressive distillation: a step of the student lands where two steps of the teacher do."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tutee import processes
from tutee.data.batching import Stream
from tutee.engine.objective import Objective, Step
from tutee.losses import Level, ddim_step, progressive_loss, progressive_target
from tutee.models.denoiser import Condition, Denoiser
from tutee.models.hardware import sent
from tutee.models.schedules import Grid


class Batch(NamedTuple):
    z: Tensor
    times: Tensor
    level: Level
    condition: Condition
    target: Tensor


def noise(shape: Sequence[int], seeds: Sequence[Sequence[int]]) -> Tensor:
    """A row's own, whichever rows are beside it."""
    return torch.from_numpy(
        np.stack([np.random.default_rng(seed).standard_normal(shape, np.float32) for seed in seeds])
    )


def target(teacher: Denoiser, z: Tensor, places: Tensor, grid: Grid, finer: Grid, condition: Condition) -> Tensor:
    """The x to predict."""
    start, end = grid.level(places, z), grid.level(places + 1, z)
    x = teacher.x(z, grid.times[places], start, condition)
    middle = finer.level(2 * places + 1, z)
    halfway = ddim_step(x, z, start, middle)
    x = teacher.x(halfway, finer.times[2 * places + 1], middle, condition)
    return progressive_target(z, ddim_step(x, halfway, middle, end), start, end)


class Progressive(Objective):
    def __init__(
        self,
        student: Denoiser,
        teacher: Denoiser,
        grids: tuple[Grid, Grid],
        rows: Callable[[np.ndarray], tuple[Tensor, Condition]],
        stream: Stream,
    ) -> None:
        """The student stays in eval mode, as dropout would blur targets that are exact."""
        super().__init__()
        self.network, self.student, self.teacher = student.network, student, teacher
        self.grids, self.rows, self.stream, self.weights = grids, rows, stream, {"denoising": 1.0}

    def train(self, mode: bool = True) -> "Progressive":
        return super().train(False)

    def prepare(self, step: int) -> Step:
        rows, grid = self.stream.at(step), self.grids[0]
        # The times take turns, so every step sees them evenly.
        turns = (step * len(rows) + np.arange(len(rows))) % len(grid)
        places = np.random.default_rng((*self.stream.seed, 1, step)).permutation(turns)

        def batches() -> Iterator[Batch]:
            for slots in self.passes(len(rows)):
                x, condition = self.rows(rows[slots])
                own = torch.from_numpy(places[slots])
                level = grid.level(own, x)
                z = level.alpha * x + level.sigma * sent(
                    noise(x.shape[1:], [(*self.stream.seed, 2, step, n) for n in slots]), x.device
                )
                yield Batch(z, grid.times[own], level, condition, target(self.teacher, z, own, *self.grids, condition))

        return Step(batches(), {"denoising": (own := len(processes.share(len(rows))))}, own)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        output = self.student.output(batch.z, batch.times, batch.condition)
        return {
            "denoising": progressive_loss(output, batch.target, batch.z, batch.level, self.student.prediction).sum()
        }
