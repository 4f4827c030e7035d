"""Any objective, with terms that match the student's inner layers to the teacher's."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tutee.engine.objective import Objective, Step
from tutee.losses import attention_kl, attention_transfer, cosine_loss, hint_loss, relation_loss
from tutee.losses.features import same_grid
from tutee.models.adapters import fitted_linear
from tutee.models.hardware import Arithmetic
from tutee.models.taps import Attended, Outline, Tap, recording
from tutee.objectives.pairing import LayerPair

MAX_RELATION_HEADS = 12
BALANCE_EVERY, MAX_WEIGHT = 32, 1e6


class Side(NamedTuple):
    """One model's view of a batch."""

    read: dict[Tap, Any]
    mask: Tensor | None


@dataclass(frozen=True)
class Tutor:
    """The teacher as features need it: alive. It is no module, so it is neither trained nor saved."""

    model: nn.Module
    pairs: Sequence[LayerPair]
    reading: Callable[[Any], tuple[Callable[[], Any], Tensor | None]]
    """For a batch of the objective: the call that runs the teacher on its rows, and the mask of its tokens."""
    aligned: bool
    """Both models read the same tokens, or no text."""
    same_space: bool
    """The student is cut from the teacher, so states of one width can be compared as they are."""
    outlines: Sequence[Outline]
    """The student's and the teacher's."""

    def read(self, call: Callable[[], Any], mask: Tensor | None) -> Side:
        with torch.no_grad(), recording(self.model, [pair.teacher for pair in self.pairs], then_stop=True) as read:
            call()
        return Side(read, mask)


def _as_map(x: Tensor) -> Tensor:
    """Tokens of an image lie in a square, after any class tokens."""
    if x.ndim == 4:
        return x
    side = math.isqrt(x.shape[1])
    return x[:, -side * side :].mT.unflatten(2, (side, side))


def _pooled(x: Tensor, mask: Tensor | None) -> Tensor:
    if x.ndim == 3 and mask is not None and mask.shape == x.shape[:2]:
        return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    return x.mean((2, 3)) if x.ndim == 4 else x.mean(1) if x.ndim == 3 else x


class Match(nn.Module):
    """One pair of layers. Its adapter is sized, and fitted by least squares, on the first batch that it is shown."""

    def __init__(self, pair: LayerPair, tutor: Tutor, own: Side, theirs: Side) -> None:
        super().__init__()
        self.pair, self.outlines = pair, tutor.outlines
        if pair.kind not in ("fitnet", "hidden"):
            return
        x, y = self._outputs(own, theirs)
        self.pools = x.ndim != y.ndim or (x.ndim == 3 and not (tutor.aligned and x.shape[1] == y.shape[1]))
        x, y, mask = self._states(own, theirs)
        x, y = (z.detach().flatten(0, -2) if mask is None else z.detach()[mask.bool()] for z in (x, y))
        self.cosine = pair.kind == "hidden" and tutor.same_space and x.shape == y.shape
        self.spread = float(y.var()) + 1e-12
        if self.pools:
            # It starts at the teacher's mean and ignores the student's scale. Else the student would blow its
            # states up to reach that mean, and drown what they carry.
            body = nn.Sequential(nn.LayerNorm(x.shape[1]), nn.Linear(x.shape[1], y.shape[1]), nn.GELU()).to(x.device)
            self.adapter: nn.Module = body.append(fitted_linear(body(x), y))
        elif not self.cosine:
            self.adapter = fitted_linear(x, y)

    def _outputs(self, own: Side, theirs: Side) -> list[Tensor]:
        outputs = own.read[self.pair.student], theirs.read[self.pair.teacher]
        return [outline.arranged(x) for outline, x in zip(self.outlines, outputs, strict=True)]

    def _states(self, own: Side, theirs: Side) -> tuple[Tensor, Tensor, Tensor | None]:
        x, y = self._outputs(own, theirs)
        if self.pools:
            return _pooled(x, own.mask), _pooled(y, theirs.mask), None
        if x.ndim == 4:
            x, y = (z.movedim(1, 3).flatten(1, 2) for z in same_grid(x, y))
        return x, y, own.mask if own.mask is not None and own.mask.shape == x.shape[:-1] else None

    def forward(self, own: Side, theirs: Side) -> Tensor:
        kind, student, teacher = self.pair.kind, own.read[self.pair.student], theirs.read[self.pair.teacher]
        if kind == "relations":
            return sum(_relations(x, y, own.mask) for x, y in zip(student[:3], teacher[:3], strict=True))  # type: ignore[return-value]
        if isinstance(student, Attended):
            return attention_kl(student.scores(), teacher.scores(), own.mask)
        if len(student) != len(teacher):  # a long sentence, which they read in different numbers of windows
            return student.flatten()[:1] * 0
        if kind == "attention":
            return attention_transfer(*map(_as_map, self._outputs(own, theirs)))
        x, y, mask = self._states(own, theirs)
        if self.cosine:
            return cosine_loss(x, y, mask)
        return hint_loss(self.adapter(x), y, mask) / self.spread


def _relations(student: Tensor, teacher: Tensor, mask: Tensor | None) -> Tensor:
    x, y = (z.float().transpose(1, 2).flatten(2) for z in (student, teacher))
    most = min(MAX_RELATION_HEADS, max(student.shape[1], teacher.shape[1]))
    return relation_loss(x, y, max(n for n in range(1, most + 1) if x.shape[2] % n == y.shape[2] % n == 0), mask)


class WithFeatures(Objective):
    """The kinds of feature are weighted so that together they pull `strength` times as hard as the rest."""

    balance: Tensor

    def __init__(
        self,
        inner: Objective,
        model: nn.Module,
        mask: Callable[[Any], Tensor | None],
        tutor: Tutor,
        strength: float,
        sample: Step,
        arithmetic: Arithmetic,
    ) -> None:
        """`model` is the student within `inner`, `mask` gives its real tokens, and `sample` is a small step."""
        super().__init__()
        self.inner, self._model, self.mask, self.tutor = inner, [model], mask, tutor
        self.prefetches = inner.prefetches
        self.kinds = list(dict.fromkeys(pair.kind for pair in tutor.pairs))
        self.weights = inner.weights | dict.fromkeys(self.kinds, strength / len(self.kinds))
        self.register_buffer("balance", torch.full([len(self.kinds)], MAX_WEIGHT, device=arithmetic.device))
        self._sample = sample._replace(batches=[batch := next(iter(sample.batches))])
        inner.train()
        with torch.no_grad(), arithmetic.active():
            own, self._theirs = self._read(batch)[1], tutor.read(*tutor.reading(batch))
        self.matches = nn.ModuleList(Match(pair, tutor, own, self._theirs) for pair in tutor.pairs)

    def _read(self, batch: Any) -> tuple[dict[str, Tensor], Side]:
        with recording(self._model[0], [pair.student for pair in self.tutor.pairs]) as read:
            terms = self.inner(batch)
        return terms, Side(read, self.mask(batch))

    def _matched(self, own: Side, theirs: Side) -> dict[str, Tensor]:
        sums: dict[str, Any] = defaultdict(float)
        with torch.autocast(self.balance.device.type, enabled=False):
            for pair, match in zip(self.tutor.pairs, self.matches, strict=True):
                sums[pair.kind] += match(own, theirs).sum()
        return sums

    def _rebalance(self) -> None:
        """By the gradients on the sample, matrix by matrix, since Adam steps each alike however small its gradient.

        A weight never rises, so a term that is met comes to rest.
        """
        sample, trained = self._sample, [p for p in self._model[0].parameters() if p.requires_grad and p.ndim > 1]
        terms, own = self._read(*sample.batches)

        def pulls(loss: Tensor) -> Tensor:
            found = (
                torch.autograd.grad(loss, trained, retain_graph=True, allow_unused=True) if loss.requires_grad else ()
            )
            return torch.tensor([0.0 if g is None or g.is_sparse else float(g.norm()) for g in found] or [0.0])

        rest = pulls(torch.stack([self.weights[name] / sample.counts[name] * terms[name] for name in terms]).sum())
        for kind, term in enumerate(self._matched(own, self._theirs).values()):
            ratios = rest / pulls(term / sample.rows)
            if len(ratios := ratios[ratios.isfinite() & (ratios > 0)]):
                self.balance[kind] = min(float(self.balance[kind]), float(ratios.median()))

    def after_step(self, step: int) -> None:
        self.inner.after_step(step)

    def prepare(self, step: int) -> Step:
        own = self.inner.limit(self.max_rows).prepare(step)
        due = step % BALANCE_EVERY == 0 or (step < BALANCE_EVERY and step.bit_count() == 1)
        batches = ((batch, self.tutor.reading(batch), due and not n) for n, batch in enumerate(own.batches))
        counts = own.counts | dict.fromkeys(self.kinds, own.rows)
        return Step(list(batches) if self.prefetches else batches, counts, own.rows)

    def forward(self, batch: Any) -> dict[str, Tensor]:
        inner, reading, balance_is_due = batch
        if balance_is_due:
            self._rebalance()
        terms, own = self._read(inner)
        matched = self._matched(own, self.tutor.read(*reading))
        return terms | {kind: matched[kind] * weight for kind, weight in zip(self.kinds, self.balance, strict=True)}

    def carried(self) -> dict[str, Any]:
        return self.inner.carried()

    def carry(self, values: dict[str, Any]) -> None:
        self.inner.carry(values)
