"""A language model's output layer and its loss in one pass, so that no tokens-by-vocabulary tensor ever exists."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tutee.losses.divergences import sampled_cross_entropy, widen
from tutee.losses.soft_targets import Loss, check_weight, hard_term, soft_term

# Logits in one matrix product, and in one call of the divergence. On CPU the latter must fit the processor's cache.
CHUNK_LOGITS, CPU_PIECE_LOGITS = 1 << 25, 1 << 19
ROW_STEP, UNKNOWN_LOGIT = 32, -1e4


COMPILED_ON = {"cuda"}
"""Where a chunk's softmaxes, divergence and gradient become a few fused kernels."""


@dataclass(frozen=True)
class Head:
    """From last hidden states to logits: `soft_cap * tanh(scale * (states @ weight.T + bias) / soft_cap)`.

    Without a weight the states are logits already. `columns` reorders the result; -1 stands for a token it lacks.
    """

    weight: Tensor | None
    bias: Tensor | None = None
    scale: float = 1.0
    soft_cap: float | None = None
    columns: Tensor | None = None

    def __call__(self, states: Tensor) -> Tensor:
        return self.finish(self.project(states))

    def project(self, states: Tensor) -> Tensor:
        if self.weight is None:
            return states
        bias = self.bias if self.bias is None else self.bias.to(self.weight)
        return functional.linear(states.to(self.weight), self.weight, bias)

    def finish(self, projected: Tensor) -> Tensor:
        logits = widen(projected)
        if self.scale != 1:
            logits = logits * self.scale
        if self.soft_cap:
            logits = (logits / self.soft_cap).tanh() * self.soft_cap
        if self.columns is not None:
            logits = functional.pad(logits, (0, 1), value=UNKNOWN_LOGIT)[..., self.columns]
        return logits

    def for_products(self, device: torch.device) -> "Head":
        """Detached, and cast once to the type that autocast would cast it to for every chunk."""
        weight, bias = (part if part is None else part.detach() for part in (self.weight, self.bias))
        if weight is not None:
            low = torch.is_autocast_enabled(device.type)
            weight = weight.to(torch.get_autocast_dtype(device.type) if low else weight.dtype)
        return replace(self, weight=weight, bias=bias)


Outputs = tuple[Tensor, Head]
"""A model's states, (tokens, width), and the head that reads them."""
Term = Callable[[Tensor, Any, slice], Tensor]
"""(the student's logits, the teacher's or None, which tokens they are) -> a value or a row of values for each."""


def _slices(count: int, most: int) -> list[slice]:
    size = -(-count // max(1, -(-count // max(1, most))))
    return [slice(start, min(start + size, count)) for start in range(0, count, max(1, size))]


def _rounded(states: Tensor) -> Tensor:
    """With rows of zeros up to a round number, since the CPU compiles and keeps a kernel for each new shape."""
    return functional.pad(states, (0, 0, 0, -len(states) % ROW_STEP)) if len(states) > 2 * ROW_STEP else states


def _finished(outputs: Outputs | None) -> Any:
    return outputs and outputs[1].finish(outputs[0])


def _mixed_values(term: "MixedTerm", student: Outputs, teacher: Outputs | None) -> Tensor:
    return term.values(_finished(student), _finished(teacher))


@cache
def _compiled() -> Callable[..., Tensor]:
    return torch.compile(_mixed_values, dynamic=True)


def _piece(term: Term, student: Outputs, teacher: Outputs | None, tokens: slice) -> tuple[Tensor, Any]:
    """The values of some projected tokens, and their gradient if one is wanted."""

    def with_gradient(value: Tensor) -> tuple[Tensor, Any]:
        return value.detach(), torch.autograd.grad(value.sum(), student[0])[0] if student[0].requires_grad else None

    kind = student[0].device.type
    if kind in COMPILED_ON and isinstance(term, MixedTerm) and isinstance(term.loss, str) and student[0].requires_grad:
        from torch._dynamo.exc import TorchDynamoException

        try:
            return with_gradient(_compiled()(term.of(tokens), student, teacher))
        except TorchDynamoException:  # there is no compiler here
            COMPILED_ON.discard(kind)
    return with_gradient(term(_finished(student), _finished(teacher), tokens))


def _chunks(student: Outputs, teacher: Outputs | None) -> Iterator[tuple[slice, Tensor, Callable[..., Any]]]:
    """Each chunk's tokens, its projected states, and a function that applies a term to it piece by piece."""
    states, head = student
    vocabulary = states.shape[-1] if head.weight is None else len(head.weight)
    other = teacher[1].for_products(states.device) if teacher else None
    for chunk in _slices(len(states), CHUNK_LOGITS // vocabulary):
        own = head.project(_rounded(states[chunk].detach()))
        theirs = other.project(_rounded(teacher[0][chunk].detach())) if teacher and other else None

        def apply(term: Term, gradient: Tensor | None, own: Any = own, theirs: Any = theirs, at: slice = chunk) -> Any:
            values = []
            for piece in _slices(
                at.stop - at.start, (CPU_PIECE_LOGITS if own.is_cpu else CHUNK_LOGITS // 4) // vocabulary
            ):
                with torch.set_grad_enabled(gradient is not None), torch.autocast(own.device.type, enabled=False):
                    leaf = own[piece].detach().requires_grad_(gradient is not None)
                    tokens = slice(at.start + piece.start, at.start + piece.stop)
                    sides = (leaf, head), (theirs[piece], other) if other else None
                    value, slope = _piece(term, *sides, tokens)
                    if gradient is not None:
                        gradient[piece] = slope
                values.append(value)
            return torch.cat(values)

        yield chunk, own, apply


@torch.no_grad()
def map_logits(term: Term, student: Outputs, teacher: Outputs | None = None) -> Tensor:
    """The term's values for all tokens, without a gradient."""
    states, head = student
    return torch.cat([apply(term, None) for *_, apply in _chunks((states, head.for_products(states.device)), teacher)])


class _SumOverTokens(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Any, bias: Any, head: Head, teacher: Any, term: Term) -> Tensor:
        head = head.for_products(states.device)
        total = widen(states.new_zeros(()))
        for_states, for_bias = torch.empty_like(states), None
        for_weight: Any = total.new_empty(weight.shape) if ctx.needs_input_grad[1] else None
        for chunk, projected, apply in _chunks((states, head), teacher):
            # The gradient takes the place of the logits that it came from.
            gradient = for_states[chunk] if head.weight is None else projected
            total = total + apply(term, gradient).sum()
            if head.weight is not None:
                gradient[chunk.stop - chunk.start :] = 0
                for_states[chunk] = functional.linear(gradient, head.weight.t())[: chunk.stop - chunk.start]
            if ctx.needs_input_grad[1]:
                read = _rounded(states[chunk].to(gradient))
                for words in _slices(len(weight), CHUNK_LOGITS // 8 // weight.shape[1]):
                    part = functional.linear(gradient[:, words].t(), read.t())
                    (for_weight[words].add_ if chunk.start else for_weight[words].copy_)(part)
            if ctx.needs_input_grad[2]:
                for_bias = gradient.sum(0, dtype=total.dtype) + (0 if for_bias is None else for_bias)
        ctx.gradients = for_states, for_weight, for_bias
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.gradients is None:
            raise RuntimeError("The fused loss hands over its gradient once. Compute it again for another backward.")
        gradients, ctx.gradients = ctx.gradients, None
        return *(own if own is None else own.mul_(outer) for own in gradients), None, None, None


def sum_over_tokens(term: Term, student: Outputs, teacher: Outputs | None = None) -> Tensor:
    """The sum of the term's values. Its gradient for the student's states and head is computed on the way."""
    states, head = student
    if not len(states):
        return widen(states).sum()
    if not torch.is_grad_enabled():
        return map_logits(term, student, teacher).sum()
    return _SumOverTokens.apply(states, head.weight, head.bias, head, teacher, term)


def fused_loss(
    student_states: Tensor,
    student_head: Head,
    teacher_states: Tensor | None = None,
    teacher_head: Head | None = None,
    labels: Tensor | None = None,
    *,
    teacher_samples: Tensor | None = None,
    temperature: float = 1.0,
    teacher_weight: float = 0.5,
    loss: Loss = "forward-kl",
    reduction: str = "mean",
) -> Tensor:
    """(1 - w) · cross-entropy + w · T² · divergence, over the supervised tokens, from last hidden states.

    States are (..., width). `labels[i]` is the token that `states[i]` should predict, so shift them first; where it
    is negative, the position is left out of both terms. Without labels or without a teacher, the other term is all.
    `teacher_samples`, (..., draws), are tokens drawn from the teacher at `temperature`, in place of its states.

    >>> loss = fused_loss(states, Head(student.lm_head.weight), teacher_states, Head(teacher.lm_head.weight), labels)
    """
    check_weight(teacher_weight)
    if reduction not in ("mean", "sum"):
        raise ValueError(f"The reduction is 'mean' or 'sum', not {reduction!r}.")
    if teacher_samples is not None and loss != "forward-kl":
        raise ValueError("Tokens drawn from the teacher estimate only the forward KL.")
    if (teacher_states is None) != (teacher_head is None):
        raise ValueError("Give the teacher's states and its head together.")
    taught = teacher_states is not None or teacher_samples is not None
    if labels is None and not taught:
        raise ValueError("Give labels, a teacher, or both.")
    share = 1.0 if labels is None else teacher_weight if taught else 0.0
    kept = slice(None) if labels is None else labels.flatten() >= 0
    states, theirs, draws = (
        part if part is None else part.flatten(0, -2)[kept]
        for part in (student_states, teacher_states, teacher_samples)
    )
    assert states is not None
    targets = None if labels is None else labels.flatten()[kept]
    term = MixedTerm(targets, draws, temperature, share, loss)
    teacher = (theirs, teacher_head) if theirs is not None and teacher_head and share else None
    total = sum_over_tokens(term, (states, student_head), teacher)
    return total if reduction == "sum" else total / max(1, len(states))


@dataclass(frozen=True)
class MixedTerm:
    """The hard term and the teacher's, which has the given `share`."""

    labels: Tensor | None
    draws: Tensor | None
    temperature: float
    share: float
    loss: Loss

    def of(self, tokens: slice) -> "MixedTerm":
        labels, draws = (own if own is None else own[tokens] for own in (self.labels, self.draws))
        return replace(self, labels=labels, draws=draws)

    def values(self, logits: Tensor, teacher_logits: Any) -> Tensor:
        parts, share, temperature = [], self.share, self.temperature
        if self.labels is not None and share < 1:
            parts.append((1 - share) * hard_term(logits, self.labels))
        if share and self.draws is not None:
            parts.append(share * temperature**2 * sampled_cross_entropy(logits, self.draws, temperature))
        elif share:
            parts.append(share * soft_term(logits, teacher_logits, temperature, self.loss))
        return sum(parts[1:], parts[0])

    def __call__(self, logits: Tensor, teacher_logits: Any, tokens: slice) -> Tensor:
        return self.of(tokens).values(logits, teacher_logits)
