"""Matching inner layers. Each function gives a value for each row.

A `mask` is (rows, tokens), true for real tokens. Padding counts neither as a token nor as one that is attended to.
"""

import torch
from torch import Tensor
from torch.nn import functional


def _over_tokens(values: Tensor, mask: Tensor | None) -> Tensor:
    """The mean of (rows, ..., tokens) over all but the rows."""
    values = values.reshape(len(values), -1, values.shape[-1]).mean(1) if values.ndim > 1 else values[:, None]
    if mask is None:
        return values.mean(-1)
    return torch.where(mask.bool(), values, 0).sum(-1) / mask.sum(-1).clamp_min(1)


def hint_loss(student: Tensor, teacher: Tensor, mask: Tensor | None = None) -> Tensor:
    """Mean squared error of (rows, [tokens,] width), as in FitNets and TinyBERT. Project the student first."""
    return _over_tokens((student - teacher.detach()).square().mean(-1), mask)


def cosine_loss(student: Tensor, teacher: Tensor, mask: Tensor | None = None) -> Tensor:
    """One less the cosine of (rows, [tokens,] width), as in DistilBERT."""
    return _over_tokens(1 - torch.cosine_similarity(student, teacher.detach(), -1), mask)


def same_grid(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Two (rows, channels, height, width) maps, the larger pooled to the size of the smaller."""
    size = min(first.shape[2], second.shape[2]), min(first.shape[3], second.shape[3])
    own, other = (x if x.shape[2:] == size else functional.adaptive_avg_pool2d(x, size) for x in (first, second))
    return own, other


def attention_transfer(student: Tensor, teacher: Tensor) -> Tensor:
    """For (rows, channels, height, width): where two maps are active (Zagoruyko and Komodakis, 2017)."""
    own, theirs = (functional.normalize(x.square().mean(1).flatten(1)) for x in same_grid(student, teacher.detach()))
    return (own - theirs).square().mean(1)


def attention_kl(student: Tensor, teacher: Tensor, mask: Tensor | None = None) -> Tensor:
    """KL(teacher ‖ student) of (rows, heads, tokens, tokens) attention scores before their softmax.

    Where the numbers of heads differ, each model's heads are averaged.
    """
    own, theirs = (_log_attention(scores, mask) for scores in (student, teacher.detach()))
    if own.shape[1] != theirs.shape[1]:
        own, theirs = (logs.logsumexp(1, keepdim=True).log_softmax(-1) for logs in (own, theirs))
    return _over_tokens((theirs.exp() * (theirs - own)).sum(-1), mask)


def _log_attention(scores: Tensor, mask: Tensor | None) -> Tensor:
    scores = scores if mask is None else scores.masked_fill(~mask.bool()[:, None, None], -torch.inf)
    return scores.clamp_min(-1e4).log_softmax(-1)


def relation_loss(student: Tensor, teacher: Tensor, heads: int, mask: Tensor | None = None) -> Tensor:
    """MiniLMv2, for the (rows, tokens, width) queries, keys or values of a layer. `heads` must divide both widths."""

    def relations(x: Tensor) -> Tensor:
        x = x.unflatten(-1, (heads, -1)).transpose(1, 2)
        return x @ x.mT * x.shape[-1] ** -0.5

    return attention_kl(relations(student), relations(teacher), mask)
