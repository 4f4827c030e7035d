"""Any objective, with terms that match the student's inner layers to the teacher's."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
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
            layers = nn.Linear(x.shape[1], y.shape[1]), nn.GELU(), nn.Linear(y.shape[1], y.shape[1])
            self.adapter: nn.Module = nn.Sequential(*layers).to(x.device)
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
    """The kinds of feature are weighted so that, at the start, they pull `strength` times as hard as the rest."""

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
        inner.train()
        with arithmetic.active():
            terms, own, theirs = self._read(*next(self._paired(sample)))
        self.matches = nn.ModuleList(Match(pair, tutor, own, theirs) for pair in tutor.pairs)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

        def pull(loss: Tensor) -> float:
            gradients = (
                torch.autograd.grad(loss, trained, retain_graph=True, allow_unused=True) if loss.requires_grad else ()
            )
            return float(nn.utils.get_total_norm([gradient for gradient in gradients if gradient is not None]))

        rest = pull(torch.stack([inner.weights[name] / sample.counts[name] * terms[name] for name in terms]).sum())
        pulls = [pull(term / sample.rows) for term in self._matched(own, theirs).values()]
        balance = [rest / own if own > 1e-6 * rest else 1.0 for own in pulls]
        self.register_buffer("balance", torch.tensor(balance, device=arithmetic.device))

    def _paired(self, step: Step) -> Iterator[tuple[Any, Any]]:
        return ((batch, self.tutor.reading(batch)) for batch in step.batches)

    def _read(self, batch: Any, reading: Any) -> tuple[dict[str, Tensor], Side, Side]:
        with recording(self._model[0], [pair.student for pair in self.tutor.pairs]) as read:
            terms = self.inner(batch)
        return terms, Side(read, self.mask(batch)), self.tutor.read(*reading)

    def _matched(self, own: Side, theirs: Side) -> dict[str, Tensor]:
        sums: dict[str, Any] = defaultdict(float)
        for pair, match in zip(self.tutor.pairs, self.matches, strict=True):
            sums[pair.kind] += match(own, theirs).sum()
        return sums

    def prepare(self, step: int) -> Step:
        own = self.inner.prepare(step)
        batches = list(self._paired(own)) if self.prefetches else self._paired(own)
        return Step(batches, own.counts | dict.fromkeys(self.kinds, own.rows), own.rows)

    def forward(self, batch: Any) -> dict[str, Tensor]:
        terms, own, theirs = self._read(*batch)
        with torch.autocast(self.balance.device.type, enabled=False):
            matched = self._matched(own, theirs)
        return terms | {kind: matched[kind] * weight for kind, weight in zip(self.kinds, self.balance, strict=True)}

    def carried(self) -> dict[str, Any]:
        return self.inner.carried()

    def carry(self, values: dict[str, Any]) -> None:
        self.inner.carry(values)
