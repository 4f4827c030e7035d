"""A run's curves and scores in TensorBoard or Weights & Biases, through Accelerate's trackers. They get no row."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from tutee import extras, processes
from tutee.errors import TuteeError, cause

PROJECT = "tutee"

Curve = Callable[[int, Mapping[str, float | None]], None]
"""Takes a step and the values at it."""


class _Trackers:
    def __init__(self, names: Sequence[str], out: Path | None) -> None:
        self.names, self.out, self.started = names, out, list[Any]()
        self.curves: Counter[str] = Counter()

    def start(self, settings: Mapping[str, Any]) -> None:
        from accelerate import PartialState
        from accelerate.tracking import TensorBoardTracker, WandBTracker

        PartialState()  # the trackers work only once it exists

        for name in self.names:
            if name == "wandb":
                tracker = WandBTracker(
                    os.environ.get("WANDB_PROJECT", PROJECT),
                    name=self.out and self.out.absolute().name,
                    config=dict(settings),
                    settings={"console": "off"},  # messages may quote a row
                )
            else:  # a folder for each start, so that a new run's curves do not run into an old one's
                tracker = TensorBoardTracker(time.strftime("%Y-%m-%d-%H%M%S"), Path(self.out or "", name))

            try:
                tracker.start()
            except Exception as error:  # each service raises its own kinds
                raise TuteeError(f"--track {name} cannot start ({cause(error)}). The teacher's work is kept.") from None
            self.started.append(tracker)

    def curve(self, label: str) -> Curve:
        self.curves[label] += 1
        name = label if self.curves[label] == 1 else f"{label} {self.curves[label]}"
        for tracker in (own for own in self.started if own.name == "wandb"):
            tracker.run.define_metric(f"{name}/*", step_metric=f"{name}/step")

        def log(step: int, values: Mapping[str, float | None]) -> None:
            named = {f"{name}/{key}": value for key, value in values.items() if value is not None}
            for tracker in self.started:
                # Its own steps only rise, and each training of a run counts from 0.
                tracker.log(*([named | {f"{name}/step": step}] if tracker.name == "wandb" else [named, step]))

        return log


_current: ContextVar[_Trackers | None] = ContextVar("trackers", default=None)


@contextmanager
def to(names: Sequence[str], out: Path | None = None) -> Iterator[None]:
    """The trackers of a block; with no names it has none. They wait for `start`, so a refused run leaves nothing."""
    for name in names:
        extras.require(name, f"--track {name}")
    if "tensorboard" in names and out is None:
        raise TuteeError("--track tensorboard writes into the run's folder. Give --out.")
    trackers = _Trackers(list(dict.fromkeys(names)), out)
    token = _current.set(trackers if names else None)
    try:
        yield
    finally:
        _current.reset(token)
        for tracker in trackers.started:
            tracker.finish()


def is_on() -> bool:
    return _current.get() is not None


def start(settings: Mapping[str, Any]) -> None:
    if trackers := _current.get():
        processes.once(trackers.start)(settings)


def curve(label: str) -> Curve:
    trackers = _current.get()
    return trackers.curve(label) if trackers else lambda step, values: None
