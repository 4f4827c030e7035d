"""The soft-target loss: a hard term on the labelled rows and a soft term on all of them."""

import inspect
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor, nn

from tutee.losses import divergences

Loss = str | Callable[..., Tensor]

DIVERGENCES: dict[str, Callable[..., Tensor]] = {
    "forward-kl": divergences.forward_kl,
    "reverse-kl": divergences.reverse_kl,
    "jsd": divergences.jsd,
    "skew-kl": divergences.skew_kl,
    "logit-mse": divergences.logit_mse,
    "dkd": divergences.dkd,
    "dist": divergences.dist,
    "standardised-kl": divergences.standardised_kl,
}


def yes_no_logits(logits: Tensor) -> Tensor:
    """Multi-label logits as one two-way choice a class: (rows, classes) -> (rows, classes, 2)."""
    return torch.stack([torch.zeros_like(logits), logits], -1)


def is_labelled(labels: Tensor) -> Tensor:
    return labels >= 0 if labels.ndim == 1 else (labels >= 0).all(-1)


def _per_row(values: Tensor) -> Tensor:
    return values.flatten(1).mean(1) if values.ndim > 1 else values


@lru_cache(maxsize=64)
def _parameters(function: Callable[..., Tensor]) -> frozenset[str]:
    return frozenset(inspect.signature(getattr(function, "forward", function)).parameters)


def check_weight(teacher_weight: float) -> None:
    if not 0 <= teacher_weight <= 1:
        raise ValueError(f"The teacher's weight is a share from 0 to 1, not {teacher_weight}.")


def hard_term(student_logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy for each row; 0 for a row whose label is negative."""
    if labels.shape != student_logits.shape[:-1]:
        raise ValueError(f"Logits of shape {[*student_logits.shape]} cannot have labels of shape {[*labels.shape]}.")
    log_p = student_logits.log_softmax(-1, dtype=torch.promote_types(student_logits.dtype, torch.float32))
    chosen = log_p.gather(-1, labels.long().clamp_min(0).unsqueeze(-1)).squeeze(-1)
    return _per_row(torch.where(labels >= 0, -chosen, 0.0))


def soft_term(
    student_logits: Tensor,
    teacher_logits: Tensor,
    temperature: float = 1.0,
    loss: Loss = "forward-kl",
    labels: Tensor | None = None,
) -> Tensor:
    """The teacher's term for each row. A named loss that has a temperature is scaled by T².

    A callable gets the student's and the teacher's logits, and `temperature` and `labels` if it has
    parameters of those names. It returns a value for each row, or their mean, and is not scaled.
    """
    if isinstance(loss, str) and loss not in DIVERGENCES:
        raise ValueError(f"There is no loss {loss!r}. Choose from: {', '.join(DIVERGENCES)}.")
    if isinstance(loss, str) and student_logits.shape != teacher_logits.shape:
        raise ValueError(f"The logits differ in shape: {[*student_logits.shape]} and {[*teacher_logits.shape]}.")
    if not temperature > 0:
        raise ValueError(f"The temperature must be above 0, not {temperature}.")
    function = DIVERGENCES[loss] if isinstance(loss, str) else loss
    offered = {"temperature": temperature, "labels": labels}
    taken = {name: value for name, value in offered.items() if name in _parameters(function)}
    values = _per_row(function(student_logits, teacher_logits.detach(), **taken)).expand(len(student_logits))
    return values * temperature**2 if isinstance(loss, str) and "temperature" in taken else values


def soft_target_loss(
    student_logits: Tensor,
    teacher_logits: Tensor,
    labels: Tensor | None = None,
    *,
    temperature: float = 4.0,
    teacher_weight: float = 0.7,
    loss: Loss = "forward-kl",
) -> Tensor:
    """(1 - w) · mean cross-entropy over labelled rows + w · mean soft term over all rows.

    A negative label marks an unlabelled row. With `labels=None` it is the soft term alone.
    For multi-label models pass both sets of logits through `yes_no_logits`, and 0/1 labels.

    >>> loss = soft_target_loss(student(x), teacher_logits, y, temperature=4, teacher_weight=0.7)
    """
    check_weight(teacher_weight)
    soft = soft_term(student_logits, teacher_logits, temperature, loss, labels).mean()
    if labels is None:
        return soft
    hard = hard_term(student_logits, labels).sum() / is_labelled(labels).sum().clamp_min(1)
    return (1 - teacher_weight) * hard + teacher_weight * soft


class SoftTargetLoss(nn.Module):
    """`soft_target_loss` as a module that holds its settings."""

    def __init__(self, temperature: float = 4.0, teacher_weight: float = 0.7, loss: Loss = "forward-kl") -> None:
        super().__init__()
        self.temperature, self.teacher_weight, self.loss = temperature, teacher_weight, loss

    def forward(self, student_logits: Tensor, teacher_logits: Tensor, labels: Tensor | None = None) -> Tensor:
        return soft_target_loss(
            student_logits,
            teacher_logits,
            labels,
            temperature=self.temperature,
            teacher_weight=self.teacher_weight,
            loss=self.loss,
        )
