"""How hard the soft term really pulls on the student, which its nominal weight does not say."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from tutee.losses.soft_targets import Loss, hard_term, is_labelled, soft_term


@dataclass(frozen=True)
class GradientBalance:
    """One value for each temperature; `exponents` has one for each neighbouring pair."""

    temperatures: list[float]
    exponents: list[float]
    """κ, where the gradient of the divergence falls as T^-κ. The factor T² presumes 2."""
    overcompensation: list[float]
    """How many times harder the soft term, with its T², pulls than at T = 1."""
    pull_ratios: list[float]
    """The soft term's pull over the hard term's, at equal weights."""


def _pull(term: Callable[[Tensor], Tensor], student_logits: Tensor) -> float:
    """The root mean square, over rows, of the term's gradient in the student's logits."""
    with torch.enable_grad():
        logits = student_logits.detach().clone().requires_grad_()
        (gradient,) = torch.autograd.grad(term(logits).sum(), logits)
    return float(gradient.double().norm()) / math.sqrt(len(logits))


def _soft_pull(student_logits: Tensor, teacher_logits: Tensor, temperature: float, loss: Loss) -> float:
    return _pull(lambda logits: soft_term(logits, teacher_logits, temperature, loss), student_logits)


def pull_ratio(
    student_logits: Tensor,
    teacher_logits: Tensor,
    labels: Tensor | None = None,
    *,
    temperature: float = 4.0,
    loss: Loss = "forward-kl",
) -> float:
    """The size of the soft term's gradient over the hard term's. Without labels, the teacher's classes serve."""
    if labels is None or not is_labelled(labels).any():
        labels = teacher_logits.argmax(-1)
    known = is_labelled(labels)
    hard = _pull(lambda logits: hard_term(logits, labels[known]), student_logits[known])
    return _soft_pull(student_logits, teacher_logits, temperature, loss) / max(hard, 1e-30)


def balanced_weight(wanted_pull: float, measured_ratio: float) -> float:
    """The `teacher_weight` at which the soft term pulls `wanted_pull` times as hard as the hard term."""
    if wanted_pull in (0, math.inf):
        return min(wanted_pull, 1.0)
    return wanted_pull / (wanted_pull + measured_ratio)


def gradient_balance(
    student_logits: Tensor,
    teacher_logits: Tensor,
    labels: Tensor | None = None,
    *,
    temperatures: Sequence[float] = (1, 2, 4, 8, 16),
    loss: Loss = "forward-kl",
) -> GradientBalance:
    """Measure how the soft term's gradient in the student's logits changes with the temperature."""
    pulls = {t: max(_soft_pull(student_logits, teacher_logits, t, loss), 1e-30) for t in (1, *temperatures)}
    at_one = pull_ratio(student_logits, teacher_logits, labels, temperature=1, loss=loss)
    return GradientBalance(
        temperatures=list(temperatures),
        exponents=[2 - math.log(pulls[b] / pulls[a]) / math.log(b / a) for a, b in pairwise(temperatures)],
        overcompensation=[pulls[t] / pulls[1] for t in temperatures],
        pull_ratios=[at_one * pulls[t] / pulls[1] for t in temperatures],
    )
