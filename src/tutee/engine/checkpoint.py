"""A run's state in one file, replaced atomically, and stopping cleanly on a signal."""

import pickle
import signal
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from tutee import files, processes, progress
from tutee.errors import TuteeError, cause

FORMAT = 1


@processes.once
def save(path: Path, state: dict[str, Any]) -> None:
    try:
        with files.replacing(path) as scratch:
            torch.save({"format": FORMAT, **state}, scratch)
    except (OSError, RuntimeError) as error:
        raise TuteeError(f"{path} cannot be written ({cause(error)}). Free some disk and run again.") from None


def load(path: Path) -> dict[str, Any] | None:
    """The state, or None where there is none to trust. Only tensors and plain values are unpickled."""
    if not path.exists():
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is None:
                state = torch.load(path, map_location="cpu", weights_only=True)
                files.refuse_newer(state["format"], FORMAT, path)
                return state
    except (zipfile.BadZipFile, pickle.UnpicklingError, zlib.error, RuntimeError, ValueError, EOFError, OSError):
        pass
    progress.say(f"{path} is damaged, so this training starts again.")
    return None


@contextmanager
def deferred_signals(enabled: bool) -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM in the list, and act on them when the block ends. A second one acts at once."""
    received: list[int] = []
    if not enabled or threading.current_thread() is not threading.main_thread():
        yield received
        return

    def collect(number: int, frame: Any) -> None:
        received.append(number)
        signal.signal(number, earlier[number])

    heeded = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) not in (signal.SIG_IGN, None)]
    earlier: dict[int, Any] = {number: signal.signal(number, collect) for number in heeded}
    try:
        yield received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
        raise KeyboardInterrupt  # the program's own handler returned, and the block's work is not done
