"""Losses between a model and its own moving average, on two views of each row."""

from torch import Tensor
from torch.nn import functional


def dino_loss(
    student: Tensor,
    teacher: Tensor,
    centre: Tensor,
    student_temperature: float = 0.1,
    teacher_temperature: float = 0.04,
) -> Tensor:
    """Cross-entropy from the teacher's centred, sharpened scores (Caron et al., 2021): (..., prototypes) -> (...)."""
    targets = ((teacher.detach() - centre) / teacher_temperature).softmax(-1)
    return -(targets * (student / student_temperature).log_softmax(-1)).sum(-1)


def byol_loss(prediction: Tensor, projection: Tensor) -> Tensor:
    """2 - 2 cos between the student's prediction and the teacher's projection (Grill et al., 2020), for each row."""
    return 2 - 2 * functional.cosine_similarity(prediction, projection.detach(), dim=-1)
