"""The processes of one run. Each runs the whole workflow; these functions share out work and keep them of one mind.

In one process, each of them does the plain thing.
"""

import json
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor, distributed

from tutee import files
from tutee.errors import TuteeError, cause

FAILURE = "failure"

Given = ParamSpec("Given")
Value = TypeVar("Value")


@dataclass
class World:
    rank: int = 0
    count: int = 1
    group: Any = None
    """On the CPU, so that agreeing on a number never waits for a GPU."""
    store: Any = None
    alone: bool = False
    serve: Callable[[], None] | None = None
    """Lends this process's shards of a teacher to another's forward pass."""


_world = World()


@contextmanager
def joined(world: World) -> Iterator[None]:
    global _world
    earlier, _world = _world, world
    try:
        yield
        wait()
    except Exception as error:
        with suppress(RuntimeError):  # the first to fail tells the others why
            why = str(error) if isinstance(error, TuteeError) else cause(error)
            world.store.compare_set(FAILURE, "", json.dumps([world.rank, why]))
        raise
    finally:
        _world = earlier


def rank() -> int:
    return 0 if _world.alone else _world.rank


def count() -> int:
    return 1 if _world.alone else _world.count


def is_first() -> bool:
    return _world.rank == 0


@contextmanager
def alone() -> Iterator[None]:
    """Work as if there were no other process."""
    earlier, _world.alone = _world.alone, True
    try:
        yield
    finally:
        _world.alone = earlier


@contextmanager
def talking() -> Iterator[None]:
    """Say why the others no longer answer."""
    try:
        yield
    except RuntimeError as error:
        if _world.count == 1 or not (isinstance(error, distributed.DistError) or "gloo" in str(error).lower()):
            raise
        why = "Another process of this run has died."
        with suppress(RuntimeError):
            if _world.store.check([FAILURE]):
                why = "Process {} stopped: {}".format(*json.loads(_world.store.get(FAILURE)))
        raise TuteeError(f"{why} The same command goes on from the last checkpoint.") from None


def _anyone(wants: bool) -> bool:
    flag = torch.tensor([int(wants)])
    with talking():
        distributed.all_reduce(flag, group=_world.group)
    return bool(flag)


def serve_with(serve: Callable[[], None]) -> Callable[..., None]:
    """From now on a process that waits for the others serves them. Returns what to call before such a pass."""
    _world.serve = serve

    def announce(*_: Any) -> None:
        _anyone(True)

    return announce


def in_lockstep() -> bool:
    """A pass cannot be left halfway and begun again, since the others gather weights for it."""
    return _world.serve is not None


@contextmanager
def _meeting() -> Iterator[None]:
    while _world.serve and _anyone(False):
        _world.serve()
    with talking():
        yield


def summed(values: Iterable[float]) -> list[float]:
    if count() == 1:
        return list(values)
    total = torch.tensor(list(values), dtype=torch.float64)
    with _meeting():
        distributed.all_reduce(total, group=_world.group)
    return total.tolist()


def wait() -> None:
    summed([0])


def gathered(value: Value) -> list[Value]:
    """Every process's, in their order."""
    values = [value] * count()
    if count() > 1:
        with _meeting():
            distributed.all_gather_object(values, value, _world.group)
    return values


def once(function: Callable[Given, Value]) -> Callable[Given, Value]:
    """The first process calls it, and all get its value or its error. For what is timed, written or paid for."""

    @wraps(function)
    def shared(*args: Given.args, **kwargs: Given.kwargs) -> Value:
        if count() == 1:
            return function(*args, **kwargs)
        outcome: list[Any] = [None, None]
        if is_first():
            try:
                with alone():
                    outcome[0] = function(*args, **kwargs)
            except TuteeError as error:
                outcome[1] = error
        with _meeting():
            distributed.broadcast_object_list(outcome, 0, _world.group)
        if outcome[1]:
            raise outcome[1]
        return outcome[0]

    return shared


@once
def agreed(value: Value) -> Value:
    """The first process's. Two GPUs may round a number differently, and must still decide alike."""
    return value


def share(rows: int) -> np.ndarray:
    """This process's places among a step's rows."""
    return np.arange(rows)[rank() :: count()]


def owns(keys: Any) -> np.ndarray:
    """Which of these 16-byte keys fall to this process. It follows from the key alone, so also after a kill."""
    return np.frombuffer(np.ascontiguousarray(keys), np.uint64)[::2] % count() == rank()


def _flat(tensor: Tensor) -> Tensor:
    """Its memory, in whichever order its axes lie there."""
    return tensor if tensor.is_sparse or tensor.is_contiguous() else tensor.as_strided([tensor.numel()], [1])


def add_up(tensors: Sequence[Tensor]) -> None:
    """In place, on their device."""
    if count() > 1:
        with _meeting():
            for work in [distributed.all_reduce(_flat(tensor), async_op=True) for tensor in tensors]:
                work.wait()


def copy_from_first(tensors: Iterable[Tensor]) -> None:
    if count() > 1:
        with _meeting():
            for work in [distributed.broadcast(_flat(tensor.detach()), 0, async_op=True) for tensor in tensors]:
                work.wait()


def refuse_unshared(folder: Path, option: str) -> None:
    """All machines must see one folder."""
    if count() == 1:
        return
    mark = folder / agreed(f".{uuid.uuid4().hex}.partial")
    with files.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        once(mark.touch)()
        seen = gathered(mark.exists())
        once(mark.unlink)()
    if not all(seen):
        raise TuteeError(
            f"Process {seen.index(False)} does not see {folder}. Put {option} on a disk that all machines share."
        )
