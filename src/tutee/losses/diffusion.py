"""The mathematics of progressive distillation (Salimans and Ho, 2022), for diffusion and flow matching alike.

A noisy sample is z = α x + σ ε. A flow has α = 1 - σ, and for it a DDIM step is an Euler step.
"""

from typing import NamedTuple

from torch import Tensor


class Level(NamedTuple):
    """Both broadcast against a batch of samples."""

    alpha: Tensor
    sigma: Tensor


def _mixture(level: Level, prediction: str) -> tuple[Tensor | float, Tensor | float]:
    """The parts of x and of ε in a model's output."""
    parts: dict[str, tuple[Tensor | float, Tensor | float]] = {"epsilon": (0, 1), "sample": (1, 0), "flow": (-1, 1)}
    return (parts | {"v_prediction": (-level.sigma, level.alpha)})[prediction]


def denoised(output: Tensor, z: Tensor, level: Level, prediction: str) -> Tensor:
    """The x that a model's output stands for. `prediction` is epsilon, sample, v_prediction or flow."""
    of_x, of_noise = _mixture(level, prediction)
    return (of_noise * z - level.sigma * output) / (level.alpha * of_noise - level.sigma * of_x)


def as_prediction(x: Tensor, z: Tensor, level: Level, prediction: str) -> Tensor:
    """The output that stands for this x."""
    of_x, of_noise = _mixture(level, prediction)
    return of_x * x + of_noise * (z - level.alpha * x) / level.sigma


def ddim_step(x: Tensor, z: Tensor, start: Level, end: Level) -> Tensor:
    """Deterministic, and without clipping."""
    return end.alpha * x + end.sigma / start.sigma * (z - start.alpha * x)


def progressive_target(z: Tensor, landed: Tensor, start: Level, end: Level) -> Tensor:
    """The x with which one step from `z` lands where the teacher's two steps did."""
    ratio = end.sigma / start.sigma
    return (landed - ratio * z) / (end.alpha - ratio * start.alpha)


def progressive_loss(output: Tensor, x: Tensor, z: Tensor, level: Level, prediction: str) -> Tensor:
    """For each row, the mean squared error on v or the flow, or on x weighted by max(α²/σ², 1)."""
    if prediction in ("v_prediction", "flow"):
        return (output - as_prediction(x, z, level, prediction)).square().flatten(1).mean(1)
    weight = (level.alpha / level.sigma).square().clamp_min(1)
    return (weight * (denoised(output, z, level, prediction) - x).square()).flatten(1).mean(1)
