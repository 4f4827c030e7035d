"""Comparing models with different tokenizers, by the likelihood that each gives to the same span of text."""

import torch
from torch import Tensor

from tutee.losses.soft_targets import Loss, soft_term, yes_no_logits


def span_divergence(
    student_log_p: Tensor,
    teacher_log_p: Tensor,
    student_spans: Tensor,
    teacher_spans: Tensor,
    temperature: float = 1.0,
    loss: Loss = "forward-kl",
) -> Tensor:
    """For each span that both models have, the divergence on "this span comes next" against "it does not".

    Takes each token's log-probability and the number of its span; a negative number leaves the token out.
    """
    count = 1 + max([-1, *(int(spans.max()) for spans in (student_spans, teacher_spans) if len(spans))])
    both = torch.ones(count, dtype=torch.bool, device=student_log_p.device)
    sums = []
    for log_p, spans in ((student_log_p, student_spans), (teacher_log_p, teacher_spans)):
        kept = spans >= 0
        both &= spans[kept].bincount(minlength=count) > 0
        sums.append(log_p.new_zeros(count).index_add(0, spans[kept], log_p[kept]).clamp_max(-1e-6))
    student, teacher = (yes_no_logits(own[both] - (-own[both].expm1()).log()) for own in sums)
    return soft_term(student, teacher, temperature, loss)
