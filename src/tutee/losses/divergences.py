"""How far a student's logits are from a teacher's, row by row: (..., classes) -> (...).

None carries the factor T²; `soft_term` adds it. Half-precision logits are computed in float32.
"""

import math

import torch
from torch import Tensor


def widen(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _softened(logits: Tensor, temperature: float) -> Tensor:
    return widen(logits) if temperature == 1 else widen(logits) / temperature


def _log_probabilities(logits: Tensor, temperature: float) -> Tensor:
    # The floor turns a masked class (-inf) into probability 0 with a finite logarithm, so 0 * log 0 = 0.
    return _softened(logits, temperature).log_softmax(-1).clamp_min(-1e9)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def _log_mixture(log_p: Tensor, log_q: Tensor, share_of_p: float) -> Tensor:
    if not 0 < share_of_p < 1:
        raise ValueError(f"The teacher's share of the mixture must lie between 0 and 1, not {share_of_p}.")
    return torch.logaddexp(log_p + math.log(share_of_p), log_q + math.log1p(-share_of_p))


def forward_kl(student_logits: Tensor, teacher_logits: Tensor, temperature: float = 1.0) -> Tensor:
    """KL(teacher ‖ student): the student covers all that the teacher finds likely (Hinton et al., 2015)."""
    return _kl(_log_probabilities(teacher_logits, temperature), _log_probabilities(student_logits, temperature))


def reverse_kl(student_logits: Tensor, teacher_logits: Tensor, temperature: float = 1.0) -> Tensor:
    """KL(student ‖ teacher): the student avoids all that the teacher finds unlikely."""
    return forward_kl(teacher_logits, student_logits, temperature)


def jsd(student_logits: Tensor, teacher_logits: Tensor, temperature: float = 1.0, beta: float = 0.5) -> Tensor:
    """Jensen-Shannon divergence, with the teacher's share `beta` of the mixture."""
    student = _log_probabilities(student_logits, temperature)
    teacher = _log_probabilities(teacher_logits, temperature)
    mixture = _log_mixture(teacher, student, beta)
    return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)


def skew_kl(student_logits: Tensor, teacher_logits: Tensor, temperature: float = 1.0, skew: float = 0.1) -> Tensor:
    """KL(teacher ‖ skew · teacher + (1 - skew) · student), which is bounded (Ko et al., 2024)."""
    student = _log_probabilities(student_logits, temperature)
    teacher = _log_probabilities(teacher_logits, temperature)
    return _kl(teacher, _log_mixture(teacher, student, skew))


def draw_tokens(teacher_logits: Tensor, draws: int, offsets: Tensor, temperature: float = 1.0) -> Tensor:
    """Tokens from the teacher's distribution: (..., classes) -> (..., draws). `offsets` are uniform in [0, 1).

    The draws are evenly spaced along the cumulative distribution, so a token's expected count is `draws` times
    its probability, as with independent draws, and its real count is within one of that.
    """
    cumulative = _softened(teacher_logits, temperature).softmax(-1).cumsum(-1)
    shares = ((torch.arange(draws, device=offsets.device) + offsets[..., None]) / draws).clamp_max(1 - 2**-23)
    chosen = torch.searchsorted(cumulative, shares.to(cumulative) * cumulative[..., -1:], right=True)
    return chosen.clamp_max(cumulative.shape[-1] - 1)  # which only logits of NaN reach


def top_k_buckets(student_logits: Tensor, ids: Tensor, teacher_log_p: Tensor) -> tuple[Tensor, Tensor]:
    """Both models' logits over the teacher's k likeliest tokens and one bucket for all others: (..., k + 1) each.

    Any divergence between them, at a temperature of 1, is a lower bound on the whole one and is never negative.
    """
    rest = student_logits.scatter(-1, ids, -torch.inf).logsumexp(-1, keepdim=True)
    tail = (1 - teacher_log_p.exp().sum(-1, keepdim=True)).clamp_min(1e-7).log()
    return torch.cat([student_logits.gather(-1, ids), rest], -1), torch.cat([teacher_log_p, tail], -1)


def sampled_cross_entropy(student_logits: Tensor, drawn: Tensor, temperature: float = 1.0) -> Tensor:
    """Over the teacher's draws: the forward KL plus a constant, and its gradient (Anshumann et al., 2025)."""
    return -_softened(student_logits, temperature).log_softmax(-1).gather(-1, drawn).mean(-1)


def logit_mse(student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Half the mean squared difference of zero-mean logits: the limit of T² KL (Ba and Caruana, 2014)."""
    difference = widen(student_logits) - widen(teacher_logits)
    return (difference - difference.mean(-1, keepdim=True)).square().mean(-1) / 2


def standardised_kl(student_logits: Tensor, teacher_logits: Tensor, temperature: float = 2.0) -> Tensor:
    """Forward KL between z-scored logits (Sun et al., 2024). With two classes it erases confidence."""
    student, teacher = (
        torch.nn.functional.layer_norm(widen(logits), logits.shape[-1:], eps=1e-12)
        for logits in (student_logits, teacher_logits)
    )
    return forward_kl(student, teacher, temperature)


def dkd(
    student_logits: Tensor,
    teacher_logits: Tensor,
    temperature: float = 1.0,
    labels: Tensor | None = None,
    target_weight: float = 1.0,
    others_weight: float = 8.0,
) -> Tensor:
    """Decoupled KL: the target against the rest, plus the rest among themselves (Zhao et al., 2022).

    A row without a label (a negative one) takes the teacher's top class as its target.
    """
    target = teacher_logits.argmax(-1)
    if labels is not None:
        target = torch.where(labels >= 0, labels, target)
    target = target.unsqueeze(-1)
    others = torch.arange(teacher_logits.shape[-1] - 1, device=target.device)
    others = others + (others >= target)

    def decouple(logits: Tensor) -> tuple[Tensor, Tensor]:
        log_p = _log_probabilities(logits, temperature)
        rest = log_p.gather(-1, others)
        return torch.cat([log_p.gather(-1, target), rest.logsumexp(-1, keepdim=True)], -1), rest

    (student_pair, student_rest), (teacher_pair, teacher_rest) = map(decouple, (student_logits, teacher_logits))
    return target_weight * forward_kl(student_pair, teacher_pair) + others_weight * forward_kl(
        student_rest, teacher_rest
    )


def dist(student_logits: Tensor, teacher_logits: Tensor, temperature: float = 1.0) -> Tensor:
    """One minus the Pearson correlation of probabilities, along rows and along classes (Huang et al., 2022).

    Takes (rows, classes). The term along classes belongs to the whole batch and is added to every row;
    a single row has none.
    """
    student = _log_probabilities(student_logits, temperature).exp()
    teacher = _log_probabilities(teacher_logits, temperature).exp()

    def decorrelation(dim: int) -> Tensor:
        centred = [p - p.mean(dim, keepdim=True) for p in (student, teacher)]
        return 1 - torch.cosine_similarity(centred[0], centred[1], dim)

    return decorrelation(1) + (decorrelation(0).mean() if len(student) > 1 else 0.0)
