"""The one training loop. It knows no task and no method by name."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor

from tutee import progress
from tutee.data.batching import ahead
from tutee.engine import checkpoint
from tutee.engine.objective import Objective, Step
from tutee.engine.optimizers import Recipe, Updater, lazy_embeddings
from tutee.errors import NotFiniteError, TuteeError
from tutee.models.hardware import Arithmetic, seeded

CURVE_POINTS = 20


class Judgement(NamedTuple):
    score: float | None
    """Higher is better. Where scores are equal or there is none, the lower loss wins."""
    loss: float

    @property
    def rank(self) -> tuple[float, float]:
        return self.score or 0.0, -self.loss


@dataclass(frozen=True)
class Validation:
    judge: Callable[[], Judgement]
    times: int
    patience: int | None = None
    """Stop after this many validations without a new best."""


@dataclass
class History:
    step: int = 0
    best_step: int = 0
    finished: bool = False
    seconds: float = 0.0
    losses: list[dict[str, Any]] = field(default_factory=list)
    validations: list[dict[str, Any]] = field(default_factory=list)

    def figures(self) -> dict[str, Any]:
        """As a report holds it."""
        return {"steps": self.step} | {
            name: getattr(self, name) for name in ("best_step", "seconds", "losses", "validations")
        }


def fit(
    objective: Objective,
    recipe: Recipe,
    arithmetic: Arithmetic,
    *,
    validation: Validation | None = None,
    stop_at: int | None = None,
    checkpoint_path: Path | None = None,
    checkpoint_seconds: float = 60,
    label: str = "Training",
) -> History:
    """Train, and leave the objective in eval mode with its best weights, which may be those it came with.

    `stop_at` ends the recipe early. With a `checkpoint_path`, a second call goes on where the first was cut off.
    """
    last = recipe.steps if stop_at is None else stop_at
    with seeded(recipe.seed), lazy_embeddings(objective, recipe):
        run = _Run(objective, recipe, arithmetic, validation)
        history = run.history
        if checkpoint_path and (state := checkpoint.load(checkpoint_path)):
            history = run.restore(state)
            progress.say(f"{label}: resuming after step {history.step:,} of {last:,}.")
        else:
            run.validate()
        logged = _spaced(last, CURVE_POINTS)
        validated = _spaced(last, validation.times) if validation else set()
        saved_at = time.monotonic()
        with (
            progress.bar(label, last, history.step) as advance,
            checkpoint.deferred_signals(bool(checkpoint_path)) as stop,
        ):
            steps: Iterator[Step] = map(objective.prepare, range(history.step, last))
            steps = ahead(steps) if objective.prefetches else steps
            while history.step < last and not history.finished:
                run.train_step(steps)
                advance(1)
                if history.step in logged or history.step in validated:
                    run.log_loss()
                if history.step in validated:
                    run.validate()
                if checkpoint_path and (stop or time.monotonic() - saved_at >= checkpoint_seconds):
                    checkpoint.save(checkpoint_path, run.state())
                    saved_at = time.monotonic()
                    if stop:
                        progress.say(f"Stopped after step {history.step:,}. The same command goes on from there.")
                        break
        run.finish()
        if checkpoint_path:
            checkpoint.save(checkpoint_path, run.state())
    objective.after_training()
    return history


def _spaced(last: int, times: int) -> set[int]:
    return {math.ceil(last * (index + 1) / times) for index in range(times)}


class _Run:
    def __init__(
        self, objective: Objective, recipe: Recipe, arithmetic: Arithmetic, validation: Validation | None
    ) -> None:
        self.objective, self.recipe, self.arithmetic, self.validation = (objective, recipe, arithmetic, validation)
        self.accelerator = Accelerator(device_placement=False)
        self.prepared = self.accelerator.prepare_model(objective.train())
        self.updater = Updater(objective, recipe)
        self.history = History()
        self.best: dict[str, Tensor] = {}
        self.recent_loss, self.recent_steps = torch.zeros((), device=arithmetic.device), 0
        self.clock = time.perf_counter()

    def train_step(self, steps: Iterator[Step]) -> None:
        step = self.history.step
        # Dropout follows from the step's number, so a resumed run draws what an unbroken one would.
        device, seed = self.arithmetic.device, (self.recipe.seed * 1_000_003 + step) % 2**63
        (torch.default_generator if device.type == "cpu" else torch.get_device_module(device)).manual_seed(seed)
        self._accumulate(next(steps))
        self.updater.step(step)
        self.objective.after_step(step)
        self.history.step += 1
        self.recent_steps += 1

    def _accumulate(self, step: Step) -> None:
        scales = {name: self.objective.weights[name] / count for name, count in step.counts.items()}
        for batch in step.batches:
            with self.arithmetic.active():
                terms = self.prepared(batch)
            first, *others = (term * scales[name] for name, term in terms.items())
            loss = sum(others, first)
            self.accelerator.backward(loss)
            self.recent_loss += loss.detach()

    def _diverged(self) -> TuteeError:
        return TuteeError(
            f"Training diverged by step {self.history.step:,}: the student's numbers are no longer finite. "
            "Lower --learning-rate, and check the rows for missing values."
        )

    def _refuse_divergence(self, value: Tensor) -> None:
        if not value.isfinite().all():
            raise self._diverged()

    def log_loss(self) -> None:
        self._refuse_divergence(self.recent_loss)
        self.history.losses.append({"step": self.history.step, "loss": float(self.recent_loss) / self.recent_steps})
        self.recent_loss, self.recent_steps = torch.zeros_like(self.recent_loss), 0

    def validate(self) -> None:
        if self.validation is None:
            return
        history = self.history
        self.objective.eval()
        try:
            judgement = self.validation.judge()
        except NotFiniteError:
            raise self._diverged() from None
        self.objective.train()
        earlier = [Judgement(point["score"], point["loss"]).rank for point in history.validations]
        history.validations.append({"step": history.step, **judgement._asdict()})
        if not earlier or judgement.rank > max(earlier):
            history.best_step = history.step
            self.best = {name: value.to("cpu", copy=True) for name, value in self.objective.changing_state().items()}
        elif self.validation.patience is not None:
            history.finished = len(earlier) - earlier.index(max(earlier)) >= self.validation.patience

    def finish(self) -> None:
        if self.best:
            self.objective.load_state_dict(self.best, strict=False)
        elif not self.history.validations:
            self.history.best_step = self.history.step
        self.history.finished = True
        self._tick()
        self.objective.eval()
        for parameter in self.objective.parameters():
            self._refuse_divergence(parameter.detach().sum())

    def _tick(self) -> None:
        earlier, self.clock = self.clock, time.perf_counter()
        self.history.seconds += self.clock - earlier

    def state(self) -> dict[str, Any]:
        self._refuse_divergence(self.recent_loss)
        self._tick()
        state = {"weights": self.objective.changing_state(), "history": asdict(self.history)}
        if self.history.finished:
            return state
        recent = (float(self.recent_loss), self.recent_steps)
        state["carried"] = self.objective.carried()
        return {**state, "optimizers": self.updater.state_dict(), "best": self.best, "recent": recent}

    def restore(self, state: dict[str, Any]) -> History:
        self.objective.load_state_dict(state["weights"], strict=False)
        self.objective.carry(state.get("carried", {}))
        self.history = History(**state["history"])
        if not self.history.finished:
            self.updater.load_state_dict(state["optimizers"])
            self.best, (loss, self.recent_steps) = state["best"], state["recent"]
            self.recent_loss += loss
        return self.history
