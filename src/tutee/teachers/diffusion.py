"""A diffusion teacher's samples, each drawn once."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tutee import files, processes, progress
from tutee.data.inputs import content_hash, hashed
from tutee.errors import NotFiniteError
from tutee.losses import as_prediction
from tutee.models.denoiser import Condition, Denoiser
from tutee.models.memory import within_memory
from tutee.models.schedules import Grid
from tutee.teachers.cache import Cache

CPU_VALUES, GPU_VALUES = 1 << 16, 1 << 19
"""Of the samples in one pass."""
BF16_TOLERANCE = 1e-3
"""The squared error in v, as a share of its square."""

Conditions = Callable[[np.ndarray], Condition]


def passes(noise: Tensor, device: torch.device) -> list[np.ndarray]:
    size = max(1, (CPU_VALUES if device.type == "cpu" else GPU_VALUES) // math.prod(noise.shape[1:]))
    return np.split(np.arange(len(noise)), range(size, len(noise), size))


def draw(model: Denoiser, grid: Grid, noise: Tensor, condition: Conditions) -> Tensor:
    device = model.arithmetic.device

    def sample(rows: np.ndarray) -> Tensor:
        return model.sample(noise[rows].to(device), grid, condition(rows)).cpu()

    samples = torch.cat([own for _, own in within_memory(passes(noise, device), sample)])
    if not samples.isfinite().all():
        raise NotFiniteError("The diffusion model gives NaN or infinity.")
    return samples


@processes.once
def survives_rounding(model: Denoiser, grid: Grid, z: Tensor, condition: Condition) -> bool:
    """At the noisiest time, where an error in ε grows most."""
    first = torch.zeros(len(z), dtype=torch.long)
    level, outputs = grid.level(first, z), []
    for precision in ("fp32", "bf16"):
        x = replace(model, arithmetic=replace(model.arithmetic, precision=precision)).x(
            z, grid.times[first], level, condition
        )
        outputs.append(as_prediction(x, z, level, "flow"))
    return bool((outputs[0] - outputs[1]).square().mean() <= BF16_TOLERANCE * outputs[0].square().mean())


class SampleCache:
    def __init__(self, model: Denoiser, name: str, fingerprint: str, root: Path) -> None:
        self.model, self.name, precision = model, name, model.arithmetic.precision
        self.cache, self.computed, self.seconds = Cache.of(root, fingerprint, precision), 0, 0.0
        with files.writing(root):
            self.cache.note(name=name, precision=precision, paid=False, holds="samples")

    def samples(self, grid: Grid, noise: Tensor, subjects: Sequence[object], condition: Conditions) -> Tensor:
        """`subjects` stand for the rows' conditions."""
        began = time.perf_counter()
        keys = hashed(map(content_hash, zip(noise, subjects, strict=True)), repr(grid.sigmas.tolist()))
        missing = np.flatnonzero(~self.cache.get(keys)[0] & processes.owns(keys))
        with (
            progress.bar(f"{self.name} draws in {len(grid)} steps", len(missing)) as advance,
            files.writing(self.cache.folder),
        ):
            for rows in (missing[part] for part in passes(noise[missing], self.model.arithmetic.device) if len(part)):
                drawn = draw(self.model, grid, noise[rows], lambda own, rows=rows: condition(rows[own]))  # type: ignore[misc]
                self.cache.put(keys[rows], drawn.flatten(1).numpy())
                advance(len(rows))
            self.cache.meet()
            self.cache.compact()
        self.computed, self.seconds = (
            self.computed + round(processes.summed([len(missing)])[0]),
            self.seconds + time.perf_counter() - began,
        )
        return torch.from_numpy(self.cache.get(keys)[1]).view(noise.shape)
