"""Memory: how much there is, keeping it for reuse, and going on when it runs out."""

import ctypes
import gc
import platform
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import numpy as np
import psutil
import torch

from tutee import processes
from tutee.errors import TuteeError, cause

TRIM_THRESHOLD, MMAP_THRESHOLD, MMAP_MAX = -1, -3, -4
"""glibc's numbers for these settings."""

Value = TypeVar("Value")


def free_memory(device: torch.device) -> int:
    return psutil.virtual_memory().available if device.type != "cuda" else torch.cuda.mem_get_info(device)[0]


def memory_for_batches(device: torch.device) -> int:
    """On the CPU it does not depend on what else runs, so neither do the batches and their last digits."""
    return psutil.virtual_memory().total // 2 // processes.count() if device.type == "cpu" else free_memory(device)


def release_memory() -> None:
    """Hand back what a dropped model held."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def is_out_of_memory(error: BaseException) -> bool:
    """MPS and the CPU raise no kind of their own."""
    words = ("out of memory", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(own in str(error) for own in words)
    )


@contextmanager
def naming_memory() -> Iterator[None]:
    """For what no smaller batch helps, such as the optimiser's moments."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        remedy = "Take a smaller student, or for a language model --lora or --shard."
        raise TuteeError(f"The device has run out of memory ({cause(error)}). {remedy}") from None


def within_memory(
    groups: Iterable[np.ndarray], run: Callable[[np.ndarray], Value]
) -> Iterator[tuple[np.ndarray, Value]]:
    """Each group of rows with its result. One that the device has no room for is halved."""
    for group in groups:
        try:
            result = [run(group)]
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            result = []
        if result:
            yield group, result[0]
        elif processes.in_lockstep():
            raise TuteeError(
                "The device has run out of memory beside a sharded teacher. Lower --micro-batch-size or --max-length."
            )
        elif len(group) > 1:
            release_memory()
            yield from within_memory(np.array_split(group, 2), run)
        else:
            raise TuteeError(
                "The device has run out of memory on one row. Lower --max-length, or take a smaller model."
            )


def _mallopt(settings: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for setting, value in settings.items():
            ctypes.CDLL(None).mallopt(setting, value)


@cache
def keep_freed_memory() -> None:
    """Stop glibc from handing each step's temporaries back to the kernel, only to fault them in again."""
    _mallopt({TRIM_THRESHOLD: 1 << 30, MMAP_THRESHOLD: 1 << 25})


@contextmanager
def reusing_memory(device: torch.device) -> Iterator[None]:
    """The same for temporaries of any size, such as a vocabulary's gradient, until the block ends."""
    if device.type != "cpu":
        yield
        return
    keep_freed_memory()
    _mallopt({TRIM_THRESHOLD: -1, MMAP_MAX: 0})
    try:
        yield
    finally:
        _mallopt({TRIM_THRESHOLD: 1 << 30, MMAP_MAX: 65536})
