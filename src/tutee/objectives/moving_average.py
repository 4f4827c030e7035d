"""A model learns from the moving average of its own weights: Mean Teacher, DINO and BYOL."""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from tutee import processes
from tutee.data.batching import Sampler
from tutee.engine.objective import Objective, Step
from tutee.losses import byol_loss, dino_loss, hard_term
from tutee.models.hardware import sent

HEAD_WIDTH, BOTTLENECK, PROTOTYPES, CENTRE_MOMENTUM = 512, 128, 1024, 0.9
SHARPENING, RAMP_SHARE = 0.5, 0.3

Views = Callable[[np.ndarray, np.ndarray, bool], Any]
"""(rows, a seed for each, whether strong) -> a model's input."""


class Batch(NamedTuple):
    views: tuple[Any, Any]
    rows: np.ndarray
    step: int


class MovingAverage(Objective):
    """`average` is the model that is kept. Its weights move here, so unlike other teachers it is checkpointed."""

    strong = (True, True)
    seen: list[Tensor]

    def __init__(
        self, average: nn.Module, views: Views, sampler: Sampler, momentum: float, steps: int, seed: int
    ) -> None:
        super().__init__()
        self.learner, self.average = copy.deepcopy(average), average
        self.views, self.sampler, self.momentum, self.steps, self.seed = views, sampler, momentum, steps, seed
        pairs = [
            (a, b) for a, b in zip(self.learner.parameters(), average.parameters(), strict=True) if a.requires_grad
        ]
        self._followed, self._following = map(list, zip(*pairs, strict=True))
        average.requires_grad_(False)

    def after_training(self) -> None:
        for parameter in self._following:
            parameter.requires_grad_()

    def train(self, mode: bool = True) -> Self:
        """The average has no dropout, and gathers BatchNorm statistics of its own, which therefore fit its weights."""
        super().train(mode)
        for module in self.average.eval().modules():
            if isinstance(module, _BatchNorm):
                module.train(mode)
        return self

    def changing_state(self) -> dict[str, Tensor]:
        return self.state_dict()

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        kept = 1 - (1 - self.momentum) * (1 + math.cos(math.pi * step / self.steps)) / 2
        torch._foreach_lerp_(self._following, self._followed, 1 - kept)

    def counts(self, rows: np.ndarray) -> dict[str, float]:
        return dict.fromkeys(self.weights, len(rows))

    def prepare(self, step: int) -> Step:
        rows = self.sampler.at(step)
        first = np.random.default_rng((self.seed, step)).integers(1 << 62, size=(2, len(rows)), dtype=np.uint64)

        def batch(slots: np.ndarray) -> Batch:
            one, other = (
                self.views(rows[slots], seeds[slots], own) for seeds, own in zip(first, self.strong, strict=True)
            )
            return Batch((one, other), rows[slots], step)

        self.seen, own = [], rows[processes.share(len(rows))]
        return Step(map(batch, self.passes(len(rows))), self.counts(own), len(own))

    def follow(self, mean: Tensor) -> None:
        """Move a running mean towards that of the rows which the step has `seen`, in all processes."""
        total = sum((rows.sum(0) for rows in self.seen), torch.zeros_like(mean))
        processes.add_up([total])
        mean.lerp_(total / processes.summed([sum(map(len, self.seen))])[0], 1 - CENTRE_MOMENTUM)


class MeanTeacher(MovingAverage):
    """Tarvainen and Valpola (2017). The average sees a mild view and the learner a strong one. Its answers are
    sharpened, and first scaled to the labels' shares of the classes, so that no class takes over.
    """

    strong = (False, True)
    said: Tensor

    def configure(self, labels: Tensor, row_weights: Tensor, shares: Tensor, teacher_weight: float) -> Self:
        self.labels, self.row_weights, self.shares = labels, row_weights, shares
        self.weights = {"hard": 1 - teacher_weight} | ({"soft": teacher_weight} if teacher_weight else {})
        self.register_buffer("said", shares.clone())
        return self

    def counts(self, rows: np.ndarray) -> dict[str, float]:
        return super().counts(rows) | {"hard": float(self.row_weights[rows] @ (self.labels[rows] >= 0).float())}

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            theirs = self.average(batch.views[0]).float().softmax(-1)
        logits = self.learner(batch.views[1]).float()
        labels, weights = (sent(own[batch.rows], logits.device) for own in (self.labels, self.row_weights))
        terms = {"hard": (hard_term(logits, labels) * weights).sum()}
        if "soft" in self.weights:
            self.seen.append(theirs)
            targets = functional.normalize(
                (theirs * self.shares / self.said.clamp_min(1e-6)) ** (1 / SHARPENING), 1, -1
            )
            ramp = min(1.0, batch.step / (RAMP_SHARE * self.steps))
            terms["soft"] = ramp * functional.cross_entropy(logits, targets, reduction="sum")
        return terms

    def after_step(self, step: int) -> None:
        super().after_step(step)
        if "soft" in self.weights:
            self.follow(self.said)


def _mlp(inputs: int, device: torch.device) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, HEAD_WIDTH, False), nn.BatchNorm1d(HEAD_WIDTH), nn.GELU(), nn.Linear(HEAD_WIDTH, BOTTLENECK)
    ).to(device)


class Projected(nn.Module):
    """A backbone and the head that only training needs."""

    def __init__(self, backbone: nn.Module, width: int, device: torch.device, prototypes: bool) -> None:
        super().__init__()
        self.backbone, self.head = backbone, _mlp(width, device)
        self.prototypes = nn.Parameter(torch.randn(PROTOTYPES, BOTTLENECK).to(device)) if prototypes else None

    def forward(self, batch: Any) -> Tensor:
        vectors = self.head(self.backbone(batch)).float()
        if self.prototypes is None:
            return vectors
        with torch.autocast(vectors.device.type, enabled=False):
            return functional.normalize(vectors) @ functional.normalize(self.prototypes).T


class Dino(MovingAverage):
    centre: Tensor

    def __init__(self, *settings: Any) -> None:
        super().__init__(*settings)
        self.weights = {"views": 0.5}
        self.register_buffer("centre", self._following[0].new_zeros(PROTOTYPES))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            theirs = torch.cat([self.average(view) for view in batch.views[::-1]])
        self.seen.append(theirs)
        return {"views": dino_loss(torch.cat([self.learner(view) for view in batch.views]), theirs, self.centre).sum()}

    def after_step(self, step: int) -> None:
        super().after_step(step)
        self.follow(self.centre)


class Byol(MovingAverage):
    def __init__(self, *settings: Any) -> None:
        super().__init__(*settings)
        self.weights, self.predictor = {"views": 0.5}, _mlp(BOTTLENECK, self._following[0].device)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            theirs = torch.cat([self.average(view) for view in batch.views[::-1]])
        own = torch.cat([self.predictor(self.learner(view)).float() for view in batch.views])
        return {"views": byol_loss(own, theirs).sum()}
