"""The time that models take for one row."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tutee import processes

SECONDS, MIN_ROUNDS, MAX_ROUNDS = 0.5, 5, 100


@processes.once
def median_ms(
    calls: Sequence[Callable[[], Any]], min_rounds: int = MIN_ROUNDS, seconds: float = SECONDS
) -> list[float]:
    """Each call's median. They take turns, so that a busy moment of the machine hits all alike."""
    times: list[list[float]] = [[] for _ in calls]
    with torch.no_grad():
        deadline = time.perf_counter() + seconds * len(calls)
        for round_ in range(MAX_ROUNDS):
            for call, own in zip(calls, times, strict=True):
                call()  # as in service, where a model has the processor's caches to itself
                start = time.perf_counter()
                call()
                own.append(time.perf_counter() - start)
            if round_ + 1 >= min_rounds and time.perf_counter() > deadline:
                break
    return [1000 * statistics.median(own) for own in times]
