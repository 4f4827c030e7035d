"""Messages and progress bars, all on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

from tutee.errors import printable

LOG_SECONDS = 15

_quiet = ContextVar("quiet", default=False)


@contextmanager
def silenced(quiet: bool = True) -> Iterator[None]:
    token = _quiet.set(quiet or _quiet.get())
    try:
        yield
    finally:
        _quiet.reset(token)


def say(message: str) -> None:
    if not _quiet.get():
        print(printable(message), file=sys.stderr, flush=True)


@contextmanager
def bar(label: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances by some units: a live bar on a terminal, spaced lines in a log."""
    if _quiet.get() or not (sys.stderr.isatty() or "ipykernel" in sys.modules):
        yield _log_lines(label, total, done)
        return
    from rich import console, progress

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        "left",
        console=console.Console(stderr=True),
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
    ) as live:
        task = live.add_task(printable(label), total=total, completed=done)
        yield lambda units: live.advance(task, units)


def _log_lines(label: str, total: int, start: int) -> Callable[[int], None]:
    began = shown = time.monotonic()
    done = start

    def advance(units: int) -> None:
        nonlocal done, shown
        done += units
        now = time.monotonic()
        if now - shown >= LOG_SECONDS and done > start:
            shown = now
            left = timedelta(seconds=round((now - began) / (done - start) * (total - done)))
            say(f"{label}: {done:,} of {total:,}, {left} left")

    return advance


class Notes(list[str]):
    """What the user is told at once, and the report says again."""

    def add(self, *notes: str) -> None:
        for note in notes:
            say(note)
        self.extend(notes)
