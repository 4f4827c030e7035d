"""The one training loop. It knows no task and no method by name."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tutee import processes, progress, tracking
from tutee.data.batching import ahead
from tutee.engine import checkpoint
from tutee.engine.objective import Objective, Step
from tutee.engine.optimizers import Recipe, Updater, lazy_embeddings
from tutee.errors import NotFiniteError, TuteeError, counted
from tutee.models.blocks import seeded
from tutee.models.hardware import Arithmetic
from tutee.models.memory import is_out_of_memory, release_memory
from tutee.models.sharding import Sharded, in_full

CURVE_POINTS, TRACKED_POINTS, CHECKPOINT_SECONDS = 20, 200, 60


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
    checkpoint_seconds: float | None = None,
    label: str = "Training",
    sharded_blocks: Sequence[nn.Module] = (),
) -> History:
    """Train, and leave the objective in eval mode with its best weights, which may be those it came with.

    `stop_at` ends the recipe early. With a `checkpoint_path`, a second call goes on where the first was cut off.
    With `sharded_blocks`, the objective is spread over the processes, and these are gathered one at a time.
    """
    last = recipe.steps if stop_at is None else stop_at
    interval = CHECKPOINT_SECONDS if checkpoint_seconds is None else checkpoint_seconds
    with seeded(recipe.seed), lazy_embeddings(objective, recipe), processes.talking():
        state = checkpoint.load(checkpoint_path) if checkpoint_path else None
        run = _Run(objective, recipe, arithmetic, validation, last, state, sharded_blocks)
        history, curve = run.history, tracking.curve(label)
        if state:
            progress.say(f"{label}: resuming after step {history.step:,} of {last:,}.")
        else:
            curve(0, run.validate())
        del state
        logged = _spaced(last, TRACKED_POINTS if tracking.is_on() else CURVE_POINTS)
        validated = _spaced(last, validation.times) if validation else set()
        saved_at = time.monotonic()
        with (
            progress.bar(label, last, history.step) as advance,
            checkpoint.deferred_signals(bool(checkpoint_path)) as signals,
        ):
            while history.step < last and not history.finished:
                run.train_step()
                advance(1)
                if history.step in logged or history.step in validated:
                    curve(history.step, {"loss": run.log_loss(), "learning rate": recipe.rate_at(history.step - 1)})
                if history.step in validated:
                    curve(history.step, run.validate())
                stop, due = processes.summed([len(signals), time.monotonic() - saved_at >= interval])
                if checkpoint_path and (stop or due):
                    checkpoint.save(checkpoint_path, run.state())
                    saved_at = time.monotonic()
                    if stop:
                        progress.say(f"Stopped after step {history.step:,}. The same command goes on from there.")
                        if not signals:  # another process got it
                            raise KeyboardInterrupt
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
        self,
        objective: Objective,
        recipe: Recipe,
        arithmetic: Arithmetic,
        validation: Validation | None,
        last: int,
        state: dict[str, Any] | None,
        sharded_blocks: Sequence[nn.Module],
    ) -> None:
        self.objective, self.recipe, self.arithmetic, self.validation = (
            objective.train(),
            recipe,
            arithmetic,
            validation,
        )
        self.last, self.history = last, History(**state["history"]) if state else History()
        if state:
            objective.load_state_dict(state["weights"], strict=False)
            objective.carry(state.get("carried", {}))
        processes.copy_from_first(objective.changing_state().values())
        self.sharded = Sharded(objective, sharded_blocks, arithmetic.device) if sharded_blocks else None
        objective.whole = self.sharded.whole if self.sharded else nullcontext
        self.scaler = torch.GradScaler(arithmetic.device.type) if arithmetic.precision == "fp16" else None
        self.updater = Updater(objective, recipe, self.scaler)
        self.best: dict[str, Tensor] = {}
        self.recent_loss, self.recent_steps = torch.zeros((), device=arithmetic.device), 0
        if state and not self.history.finished:
            self.updater.load_state_dict(state["optimizers"])
            loss, self.recent_steps = state["recent"]
            if processes.is_first():
                self.best, self.recent_loss = state["best"], self.recent_loss + loss
        self.clock, self._coming = time.perf_counter(), self._steps()

    def _steps(self) -> Iterator[Step]:
        steps: Iterator[Step] = map(self.objective.prepare, range(self.history.step, self.last))
        return ahead(steps) if self.objective.prefetches else steps

    def _next(self) -> Step:
        # Dropout follows from the step's number, so a resumed run draws what an unbroken one would.
        device, number = self.arithmetic.device, self.history.step + (processes.rank() << 40)
        generator = torch.default_generator if device.type == "cpu" else torch.get_device_module(device)
        generator.manual_seed((self.recipe.seed * 1_000_003 + number) % 2**63)
        return next(self._coming)

    def train_step(self) -> None:
        step = self._next()
        counts = processes.summed(step.counts.values())
        scales = {name: self.objective.weights[name] / count for name, count in zip(step.counts, counts, strict=True)}
        while (loss := self._accumulate(step, scales)) is None:
            step = self._in_smaller_passes(step)
        self.updater.step(self.history.step)
        self.objective.after_step(self.history.step)
        self.recent_loss += loss
        self.history.step += 1
        self.recent_steps += 1

    def _accumulate(self, step: Step, scales: dict[str, float]) -> Tensor | float | None:
        """The step's loss, or None if memory ran out."""
        total: Tensor | float = 0.0
        try:
            for batch, share in self._in_step(step.batches) if self.sharded else ((own, 1) for own in step.batches):
                with self.arithmetic.active():
                    terms = self.objective(batch)
                first, *others = (term * scales[name] for name, term in terms.items())
                loss = sum(others, first)
                total = total + loss.detach() if share else total
                loss = loss if share == 1 else loss * share
                (self.scaler.scale(loss) if self.scaler else loss).backward()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return None
        return total

    @staticmethod
    def _in_step(batches: Iterable[Any]) -> list[tuple[Any, int]]:
        """FSDP needs as many passes in each process, and takes the mean of their gradients."""
        own = list(batches)
        return [(batch, processes.count()) for batch in own] + [(own[-1], 0)] * (
            max(processes.gathered(len(own))) - len(own)
        )

    def _in_smaller_passes(self, step: Step) -> Step:
        rows = min(self.objective.max_rows or step.rows, step.rows)
        if rows <= 1 or self.sharded or processes.in_lockstep():
            remedy = "Lower --micro-batch-size." if rows > 1 else "Lower --max-length, or take a smaller student."
            raise TuteeError(f"The device has run out of memory on {counted(rows, 'row')}. {remedy}")
        self.updater.forget_gradients()
        release_memory()
        self.objective.limit(-(-rows // 2))
        progress.say(f"Memory ran out, so a pass now takes at most {counted(-(-rows // 2), 'row')}.")
        self._coming = self._steps()
        return self._next()

    def _diverged(self) -> TuteeError:
        return TuteeError(
            f"Training diverged by step {self.history.step:,}: the student's numbers are no longer finite. "
            f"Lower --learning-rate{', try --precision fp32' * bool(self.scaler)}, and check the rows for missing "
            f"values."
        )

    def _recent_loss(self) -> float:
        [loss] = processes.summed([float(self.recent_loss)])
        if not math.isfinite(loss):
            raise self._diverged()
        return loss

    def log_loss(self) -> float:
        self.history.losses.append({"step": self.history.step, "loss": self._recent_loss() / self.recent_steps})
        self.recent_loss, self.recent_steps = torch.zeros_like(self.recent_loss), 0
        return self.history.losses[-1]["loss"]

    def validate(self) -> dict[str, float | None]:
        if self.validation is None:
            return {}
        history, objective = self.history, self.objective
        with objective.whole():
            processes.copy_from_first(objective.eval().buffers())  # each has BatchNorm statistics of its own rows
            try:
                judgement = processes.agreed(self.validation.judge())
            except NotFiniteError:
                raise self._diverged() from None
            objective.train()
            earlier = [Judgement(point["score"], point["loss"]).rank for point in history.validations]
            history.validations.append({"step": history.step, **judgement._asdict()})
            if not earlier or judgement.rank > max(earlier):
                history.best_step = history.step
                if processes.is_first():
                    self.best = {name: own.to("cpu", copy=True) for name, own in objective.changing_state().items()}
            elif self.validation.patience is not None:
                history.finished = len(earlier) - earlier.index(max(earlier)) >= self.validation.patience
        return {"validation score": judgement.score, "validation loss": judgement.loss}

    def finish(self) -> None:
        del self.updater, self._coming
        if self.sharded:
            self.sharded.end()
            self.sharded, self.objective.whole = None, nullcontext
        if self.best:
            self.objective.load_state_dict(self.best, strict=False)
        elif not self.history.validations:
            self.history.best_step = self.history.step
        processes.copy_from_first(self.objective.eval().changing_state().values())
        self.history.finished = True
        self._tick()
        if not all(parameter.detach().sum().isfinite() for parameter in self.objective.parameters()):
            raise self._diverged()

    def _tick(self) -> None:
        earlier, self.clock = self.clock, time.perf_counter()
        self.history.seconds += self.clock - earlier

    def state(self) -> dict[str, Any]:
        recent, weights = (self._recent_loss(), self.recent_steps), self.objective.changing_state()
        self._tick()
        state: dict[str, Any] = {
            "weights": in_full(weights) if self.sharded else weights,
            "history": asdict(self.history),
        }
        trained = (state["weights"][name] for name, own in self.objective.named_parameters() if own.requires_grad)
        if processes.is_first() and not all(own.sum().isfinite() for own in trained):
            raise self._diverged()  # the last update shows in no loss yet, and must not replace a good checkpoint
        if self.history.finished:
            return state
        state["carried"] = self.objective.carried()
        return {**state, "optimizers": self.updater.state_dict(), "best": self.best, "recent": recent}
