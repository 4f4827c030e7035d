"""A teacher's targets for each supervised token, computed once where the disk allows."""

import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tutee import processes, progress
from tutee.data.examples import Example
from tutee.data.inputs import tensor_bytes
from tutee.errors import TuteeError
from tutee.losses import Head
from tutee.models.fingerprint import fingerprint
from tutee.models.hardware import sent
from tutee.teachers.cache import RaggedCache

STATES, DRAWS, LIKELIHOODS, LIKELIEST = "last hidden states", "sampled tokens", "likelihoods", "likeliest tokens"
ROW_BYTES = 24
BLOCK_TOKENS = {"cpu": 1 << 15, "cuda": 1 << 17}
"""A row's last digits depend on its neighbours. Blocks are stored whole, so after a kill the rest form as before."""


@dataclass(frozen=True)
class Form:
    """What is kept of the teacher's output for each supervised token."""

    name: str = STATES
    temperature: float = 1.0
    """At which tokens are drawn."""


class Targets(NamedTuple):
    values: Tensor
    features: Tensor | None = None


class TokenTeacher(ABC):
    name: str
    fingerprint: str
    head: Head

    def __init__(self, root: Path, device: torch.device) -> None:
        self.root, self.device, self.precision, self.stores = root, device, "", True
        self.reserve = 0
        """Bytes of the disk that the run needs for other things."""
        self.computed = self.generated = 0
        self.seconds = 0.0
        self._caches: dict[str, RaggedCache] = {}

    @abstractmethod
    def _layout(self, form: Form) -> tuple[torch.dtype, int]:
        """The type and the number of the values kept for a token."""

    @abstractmethod
    def _compute(self, examples: Sequence[Example], form: Form) -> Iterator[tuple[int, Targets]]: ...

    def _cache(self, holds: str, *settings: object) -> RaggedCache:
        if (name := fingerprint(self.fingerprint, holds, *settings)) not in self._caches:
            facts = {"name": self.name, "precision": self.precision, "paid": False, "holds": holds}
            self._caches[name] = RaggedCache.of(self.root, name, self.precision).keeping(facts, self._has_room)
        return self._caches[name]

    def cache(self, form: Form) -> RaggedCache:
        return self._cache(form.name, *((form.temperature, self.head.columns) if form.name == DRAWS else ()))

    def room(self) -> int:
        """The bytes that a cache may take: half of what the disk can spare."""
        return (shutil.disk_usage(self.root).free - self.reserve) // 2

    def _has_room(self, size: int) -> bool:
        return size <= self.room()

    def missing_bytes(self, examples: Iterable[Example], form: Form) -> int:
        (dtype, count), cache = self._layout(form), self.cache(form)
        return sum(len(e.places) * count * dtype.itemsize + ROW_BYTES for e in examples if e.key() not in cache)

    @contextmanager
    def _working(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self.seconds += time.perf_counter() - began

    def _refuse_not_finite(self, values: Tensor) -> Tensor:
        if values.is_floating_point() and not values.isfinite().all():
            raise TuteeError(f"{self.name} gives NaN or infinity. Try --teacher-precision fp32.")
        return values

    def _missing_blocks(
        self, examples: Iterable[Example], cache: RaggedCache, advance: Callable[[int], None]
    ) -> Iterator[dict[bytes, Example]]:
        """Of this process."""
        block, tokens = dict[bytes, Example](), 0
        for example in examples:
            if (key := example.key()) in cache or key in block or not processes.owns(np.frombuffer(key, np.uint8))[0]:
                advance(1)
                continue
            block[key], tokens = example, tokens + example.size
            if tokens >= BLOCK_TOKENS.get(self.device.type, BLOCK_TOKENS["cpu"]):
                yield block
                block, tokens = {}, 0
        yield from [block] * bool(block)

    def fill(self, examples: Iterable[Example], count: int, form: Form) -> bool:
        """Put these examples' targets in the cache. False if the disk ran short."""
        cache = self.cache(form)
        with self._working():
            with cache.writing(), progress.bar("Asking the teacher", count) as advance:
                for block in takewhile(lambda _: not cache.full, self._missing_blocks(examples, cache, advance)):
                    keys, found = list(block), {}
                    for index, targets in self._compute(list(block.values()), form):
                        found[keys[index]] = tensor_bytes(self._refuse_not_finite(targets.values)).tobytes()
                        advance(1)
                    cache.put(found)
            cache.full = any(processes.gathered(cache.full))
        return not cache.refreshed().full

    def targets(self, examples: Sequence[Example], form: Form, cached: bool = True) -> Targets:
        """For all supervised tokens in order: from the cache, or else computed now."""
        (dtype, count), found = self._layout(form), {}
        for index, example in enumerate(examples if cached and self.stores else ()):
            if (stored := self.cache(form).get(example.key())) is not None:
                found[index] = Targets(
                    sent(torch.frombuffer(bytearray(stored), dtype=dtype).view(-1, count), self.device)
                )
        if missing := [index for index in range(len(examples)) if index not in found]:
            with self._working():
                found |= {missing[at]: own for at, own in self._compute([examples[i] for i in missing], form)}
        values, features = zip(*(found[index] for index in range(len(examples))), strict=True)
        joined = torch.cat([part.long() for part in values] if form.name == DRAWS else values)
        return Targets(joined, None if features[0] is None else torch.cat(features))
