"""The student answers, and the teacher scores those answers (GKD, Agarwal et al., 2024; MiniLLM, Gu et al., 2023)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor

from tutee.data.examples import Pair
from tutee.engine.objective import Step
from tutee.losses import hard_term, soft_term
from tutee.losses.fused import Outputs, map_logits, sum_over_tokens
from tutee.objectives.token_targets import Batch, TokenTargets, joined

TEACHER_SHARE = 0.2
"""Of the mixture that MiniLLM draws from."""
MAX_IMPORTANCE = 1 / (1 - TEACHER_SHARE)
"""What a fresh draw can reach. Only a stale one is clipped."""

Drawn = tuple[int, list[int], list[float]]
"""A row, the student's answer to it, and for MiniLLM each token's log-probability when it was drawn."""


@dataclass(frozen=True)
class Rollouts:
    share: float
    steps_at_once: int
    last_step: int
    rows_at: Callable[[int], Sequence[int]]
    """The rows of the nth step on the student's own answers."""
    draw: Callable[[Sequence[int], Sequence[int]], list[Drawn]]
    """From rows and a seed for each."""
    pair: Callable[[Drawn], Pair]

    def before(self, step: int) -> int:
        """How many of the earlier steps were on the student's answers. They are evenly spaced."""
        return math.floor(step * self.share + 1e-9)

    def is_own(self, step: int) -> bool:
        return self.before(step + 1) > self.before(step)


class OnPolicy(TokenTargets):
    def __init__(self, rollouts: Rollouts, *settings: Any) -> None:
        super().__init__(*settings)
        self.rollouts, self.own_mix = rollouts, replace(self.mix.exact, teacher_weight=1.0, cached=False)
        self._ahead: dict[int, list[Drawn]] = {}

    def carried(self) -> dict[str, Any]:
        return {"ahead": self._ahead}

    def carry(self, values: dict[str, Any]) -> None:
        self._ahead = values.get("ahead", {})

    def prepare(self, step: int) -> Step:
        rollouts = self.rollouts
        if not rollouts.is_own(step):
            return super().prepare(step - rollouts.before(step))
        if step not in self._ahead:
            # Decoding costs little more for several steps' prompts than for one's.
            soon = islice(count(step), min(rollouts.steps_at_once, rollouts.last_step - step))
            asked = [(at, row) for at in soon if rollouts.is_own(at) for row in rollouts.rows_at(rollouts.before(at))]
            steps, rows = zip(*asked, strict=True)
            with self.whole():
                for at, drawn in zip(steps, rollouts.draw(rows, steps), strict=True):
                    self._ahead.setdefault(at, []).append(drawn)
        return self.step_of([rollouts.pair(drawn) for drawn in self._ahead[step]], self.own_mix)

    def after_step(self, step: int) -> None:
        self._ahead.pop(step, None)

    def token_loss(self, batch: Batch, student: Outputs, labels: Tensor) -> Tensor:
        chances = [pair.log_chances for pair in batch.pairs if pair.log_chances is not None]
        if not chances or batch.targets is None:
            return super().token_loss(batch, student, labels)
        teacher, mix = (batch.targets.values, self.teacher.head), batch.mix

        def both(logits: Tensor, theirs: Tensor, at: slice) -> Tensor:
            return -torch.stack([hard_term(logits, labels[at]), hard_term(theirs, labels[at])], 1)

        own, theirs = map_logits(both, student, teacher).unbind(1)
        importance = (own - joined(chances, own.device)).exp().clamp_max(MAX_IMPORTANCE)
        reward = torch.cat([mean_of_later(row) for row in (theirs - own).split([len(row) for row in chances])])

        def term(logits: Tensor, theirs: Tensor, at: slice) -> Tensor:
            surprise = hard_term(logits, labels[at])
            later = reward[at] * (surprise - surprise.detach())  # a gradient, and nothing in the logged loss
            return importance[at] * (soft_term(logits, theirs, mix.temperature, mix.loss) + later)

        return sum_over_tokens(term, student, teacher)


def mean_of_later(rewards: Tensor) -> Tensor:
    """For each token of one answer; 0 for the last."""
    later = torch.arange(len(rewards) - 1, -1, -1, device=rewards.device)
    return (rewards.sum() - rewards.cumsum(0)) / later.clamp_min(1) * (later > 0)
