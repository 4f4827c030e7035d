"""Starting a run's other processes, or joining those of torchrun; and noticing one that has gone silent."""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from itertools import count as counting
from pathlib import Path
from threading import Event, Thread
from typing import Any, TypeVar

import torch
from torch import distributed

from tutee import processes, progress
from tutee.errors import TuteeError, cause
from tutee.models.hardware import choose_device

PATIENCE = timedelta(days=30)
"""One process may buy answers for hours while the others wait. A dead one is noticed by its silence, not by this."""
BEAT_SECONDS, SILENT_SECONDS, GRACE_SECONDS = 2.0, 300.0, 10.0
WORKER = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); from tutee.workflows.launch import work; work()"
)

Value = TypeVar("Value")
_runs = counting()


def in_processes(job: Callable[[], Value], count: int | None, device: str) -> Value:
    """Every process runs the `job`. This one is the first, unless a launcher has said otherwise."""
    launched = (
        distributed.get_world_size()
        if distributed.is_available() and distributed.is_initialized()
        else int(os.environ.get("WORLD_SIZE", 1))
    )
    if (count or launched) == 1:
        return job()
    kind = choose_device(device).type
    if kind not in ("cpu", "cuda") or ":" in device:
        raise TuteeError("Several processes need --device cpu, cuda or auto. CUDA_VISIBLE_DEVICES chooses their GPUs.")
    if launched > 1:
        if count not in (None, launched):
            raise TuteeError(f"The launcher started {launched} processes. Leave --processes out.")
        return _join_launcher(job, kind)
    assert count
    if kind == "cuda" and count > torch.cuda.device_count():
        raise TuteeError(f"--processes {count} needs as many GPUs, and there are {torch.cuda.device_count()}.")
    return _lead(job, count, kind)


def _backend(kind: str, local_rank: int) -> str:
    if kind == "cuda":
        torch.cuda.set_device(local_rank)
    return "cpu:gloo,cuda:nccl" if kind == "cuda" else "gloo"


def _join_launcher(job: Callable[[], Value], kind: str) -> Value:
    if not distributed.is_initialized():
        distributed.init_process_group(_backend(kind, int(os.environ.get("LOCAL_RANK", 0))), timeout=PATIENCE)
        atexit.register(distributed.destroy_process_group)
    store = distributed.PrefixStore(f"tutee-{next(_runs)}", distributed.distributed_c10d._get_default_store())
    return _together(job, store, lambda: None)


def _together(job: Callable[[], Value], store: Any, abandon: Callable[[], None]) -> Value:
    group = distributed.new_group(backend="gloo", timeout=PATIENCE)
    world, done = processes.World(distributed.get_rank(), distributed.get_world_size(), group, store), Event()
    heard = dict.fromkeys(range(world.count), time.monotonic())
    threads = [Thread(target=_listen, args=(world, heard, done), daemon=True)]
    threads.append(Thread(target=_watch, args=(heard, done, abandon), daemon=True))
    for thread in threads:
        thread.start()
    try:
        with progress.silenced(world.rank > 0), processes.joined(world):
            return job()
    except BaseException:
        abandon()
        raise
    finally:
        done.set()
        for thread in threads:
            thread.join(GRACE_SECONDS)


def _listen(world: processes.World, heard: dict[int, float], done: Event) -> None:
    """A process that ends closes its connections, and the others see that at once. A machine that hangs does not."""
    beats = dict.fromkeys(heard, -1)
    while not done.wait(BEAT_SECONDS):
        with suppress(RuntimeError):
            for rank, before in beats.items():
                if (now := world.store.add(f"beats-{rank}", int(rank == world.rank))) != before:
                    beats[rank], heard[rank] = now, time.monotonic()


def _watch(heard: dict[int, float], done: Event, abandon: Callable[[], None]) -> None:
    """Apart from `_listen`, which itself hangs if the store's machine does."""
    while not done.wait(BEAT_SECONDS):
        if time.monotonic() - heard[silent := min(heard, key=heard.__getitem__)] > SILENT_SECONDS:
            print(
                f"Process {silent} has been silent for {SILENT_SECONDS:.0f} s, so the run ends.",
                file=sys.stderr,
                flush=True,
            )
            abandon()
            if not done.wait(GRACE_SECONDS):
                os._exit(2)  # the main thread waits inside a library, where nothing else reaches it


@contextmanager
def _local_group(path: str, rank: int, count: int, kind: str) -> Iterator[Any]:
    """On one machine the processes meet in a file, and listen on loopback only."""
    threads, store = torch.get_num_threads(), distributed.FileStore(path, count)
    names = [
        name for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if name not in os.environ and os.name == "posix"
    ]
    with ExitStack() as undo:
        for name in names:
            os.environ[name] = "lo0" if sys.platform == "darwin" else "lo"
            undo.callback(os.environ.pop, name)
        undo.callback(torch.set_num_threads, threads)
        torch.set_num_threads(max(1, threads // count))
        distributed.init_process_group(_backend(kind, rank), store=store, rank=rank, world_size=count, timeout=PATIENCE)
        undo.callback(distributed.destroy_process_group)
        yield store


def _lead(job: Callable[[], Value], count: int, kind: str) -> Value:
    import cloudpickle

    try:
        content = cloudpickle.dumps(job)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise TuteeError(
            f"An object among the options cannot be sent to other processes ({cause(error)}). Name it instead."
        ) from None
    workers: list[Any] = []

    def abandon() -> None:
        for worker in workers:
            worker.kill()

    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        path = str(Path(folder, "store"))
        for _ in range(1, count):
            workers.append(
                running.enter_context(
                    subprocess.Popen([sys.executable, "-c", WORKER], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
                )
            )
        running.callback(abandon)
        for rank, worker in enumerate(workers, 1):
            with suppress(BrokenPipeError):
                worker.stdin.write(pickle.dumps(sys.path) + pickle.dumps((path, rank, count, kind)) + content)
                worker.stdin.flush()
        if not all(worker.stdout.readline() == b"ready\n" for worker in workers):
            raise TuteeError("Another process of this run has died as it started. Its own message is above.")
        with _local_group(path, 0, count, kind) as store:
            return _together(job, store, abandon)


def work() -> None:
    """A process that `_lead` started. It leaves signals to that one, and ends with it."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    ready = os.dup(1)
    os.dup2(2, 1)
    place, job = pickle.load(sys.stdin.buffer), pickle.load(sys.stdin.buffer)

    def follow() -> None:
        os.read(0, 1)
        os._exit(1)

    Thread(target=follow, daemon=True).start()
    os.write(ready, b"ready\n")
    with _local_group(*place) as store, suppress(TuteeError, KeyboardInterrupt):  # the first process tells the user
        _together(job, store, lambda: None)
