"""A language model learns, at each supervised token, from the token itself and from the teacher's distribution."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tutee import processes
from tutee.data.examples import Pair
from tutee.engine.objective import Objective, Step
from tutee.losses import hard_term, soft_term, span_divergence, top_k_buckets
from tutee.losses.fused import MixedTerm, Outputs, Term, map_logits, sum_over_tokens
from tutee.losses.soft_targets import Loss
from tutee.models.hardware import sent
from tutee.models.language import LanguageModel
from tutee.teachers.targets import DRAWS, LIKELIEST, LIKELIHOODS, Form, Targets, TokenTeacher


@dataclass(frozen=True)
class Mix:
    teacher_weight: float
    temperature: float = 1.0
    loss: Loss = "forward-kl"
    cosine_weight: float = 0.0
    form: Form = Form()  # noqa: RUF009 - it is frozen
    cached: bool = True
    """False where an example is not seen again, so that the cache need not be searched."""

    @property
    def exact(self) -> "Mix":
        """The same objective, without the noise of sampled targets."""
        return replace(self, form=Form()) if self.form.name == DRAWS else self


class Batch(NamedTuple):
    pairs: Sequence[Pair]
    targets: Targets | None
    mix: Mix


def joined(parts: Sequence[np.ndarray], device: torch.device) -> Tensor:
    return sent(np.concatenate(parts), device)


class TokenTargets(Objective):
    def __init__(
        self,
        student: LanguageModel,
        teacher: TokenTeacher,
        mix: Mix,
        pairs_at: Callable[[int], Sequence[Pair]],
        max_rows: int | None,
    ) -> None:
        super().__init__()
        self.student, self.teacher, self.mix, self.pairs_at, self.max_rows = student, teacher, mix, pairs_at, max_rows
        # The hard and the soft term are over the same tokens, and are mixed inside the one pass over the logits.
        self.weights = {"tokens": 1.0} | ({"cosine": mix.cosine_weight} if mix.cosine_weight else {})

    def prepare(self, step: int) -> Step:
        return self.step_of(self.pairs_at(step), self.mix)

    def step_of(self, pairs: Sequence[Pair], mix: Mix) -> Step:
        pairs = [pairs[place] for place in processes.share(len(pairs))]
        examples = [pair.student for pair in pairs]
        counts = {"tokens": float(sum(len(example.places) for example in examples))}
        counts["cosine"] = float(sum(map(self.student.count_features, examples)))

        def batches() -> Iterator[Batch]:
            for group in self.student.passes(examples, self.max_rows) if examples else ():
                part, taught = [pairs[index] for index in group], mix.teacher_weight or mix.cosine_weight
                targets = self.teacher.targets([p.teacher for p in part], mix.form, mix.cached) if taught else None
                yield Batch(part, targets, mix)

        return Step(batches(), {name: counts[name] for name in self.weights}, len(pairs))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        pairs, targets, mix = batch
        states, features = self.student([pair.student for pair in pairs])
        labels = joined([pair.student.labels for pair in pairs], states.device)
        terms = {"tokens": self.token_loss(batch, (states, self.student.head), labels)}
        if mix.cosine_weight and targets:
            theirs = targets.values if targets.features is None else targets.features
            terms["cosine"] = (1 - torch.cosine_similarity(features.float(), theirs.float())).sum()
        return terms

    def token_loss(self, batch: Batch, student: Outputs, labels: Tensor) -> Tensor:
        _, targets, mix = batch
        if targets and mix.form.name == LIKELIHOODS:
            return _by_spans(batch, student, labels, targets.values[:, 0])
        if targets and mix.form.name == LIKELIEST:
            return sum_over_tokens(_by_buckets(labels, targets.values, mix), student)
        draws = targets.values if targets and mix.form.name == DRAWS else None
        teacher = (targets.values, self.teacher.head) if targets and draws is None and mix.teacher_weight else None
        return sum_over_tokens(
            MixedTerm(labels, draws, mix.temperature, mix.teacher_weight, mix.loss), student, teacher
        )

    @torch.no_grad()
    def mean_loss(self, pairs: Sequence[Pair], mix: Mix) -> float:
        step, total = self.step_of(pairs, mix.exact), 0.0
        counts = dict(zip(step.counts, processes.summed(step.counts.values()), strict=True))
        for batch in step.batches:
            with self.student.arithmetic.active():
                total += sum(
                    float(term) * self.weights[name] / counts[name] for name, term in self.forward(batch).items()
                )
        return processes.summed([total])[0]


def surprise(labels: Tensor, weights: Tensor | None = None) -> Term:
    def term(logits: Tensor, _: Any, at: slice) -> Tensor:
        return hard_term(logits, labels[at]) * (1 if weights is None else weights[at])

    return term


def _by_buckets(labels: Tensor, likeliest: Tensor, mix: Mix) -> Term:
    ids, log_p = likeliest.chunk(2, 1)

    def term(logits: Tensor, _: Any, at: slice) -> Tensor:
        soft = soft_term(*top_k_buckets(logits, ids[at].long(), log_p[at]), 1.0, mix.loss)
        return torch.lerp(hard_term(logits, labels[at]), soft, mix.teacher_weight)

    return term


def _by_spans(batch: Batch, student: Outputs, labels: Tensor, teacher_log_p: Tensor) -> Tensor:
    """A span's loss couples its tokens, so a first pass finds how much each token's log-probability matters."""
    mix, sides = batch.mix, [pair.spans for pair in batch.pairs if pair.spans]
    firsts = np.cumsum([0, *(1 + max(own.max(), theirs.max(initial=0)) for own, theirs in sides)])
    own, theirs = (
        joined(
            [np.where(spans < 0, -1, spans + first) for spans, first in zip(side, firsts, strict=False)], labels.device
        )
        for side in zip(*sides, strict=True)
    )
    learning = torch.is_grad_enabled()
    with torch.enable_grad():
        log_p = map_logits(surprise(labels), student).neg().requires_grad_()
        soft = span_divergence(log_p, teacher_log_p, own, theirs, mix.temperature, mix.loss).sum()
        loss = mix.teacher_weight * soft - (1 - mix.teacher_weight) * log_p.sum()
    if not learning:
        return loss.detach()
    alike = sum_over_tokens(surprise(labels, -torch.autograd.grad(loss, log_p)[0]), student)
    return loss.detach() + (alike - alike.detach())
