"""A teacher's outputs on disk, found by the content of the row."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pyarrow import compute

from tutee import processes, progress
from tutee.teachers.shards import Shards

MAX_SHARDS = 64
SHARD_BYTES, SAVE_SECONDS = 64 << 20, 10.0


def _key_array(keys: np.ndarray) -> pa.Array:
    return pa.Array.from_buffers(pa.binary(keys.itemsize), len(keys), [None, pa.py_buffer(keys.tobytes())])


class Cache(Shards):
    """A classifier's logits."""

    def width(self) -> int | None:
        table = self._table()
        return None if table is None else table.schema.field("logits").type.list_size

    def get(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which keys are here, and the logits of those."""
        table = self._table()
        if table is None:
            return np.zeros(len(keys), bool), np.zeros((0, 0), np.float32)
        places = compute.index_in(_key_array(keys), table["key"].combine_chunks())
        logits = table["logits"].take(places.drop_null()).combine_chunks()
        found = places.is_valid().to_numpy(zero_copy_only=False)
        return found, logits.flatten().to_numpy().reshape(-1, logits.type.list_size).copy()

    def put(self, keys: np.ndarray, logits: np.ndarray) -> None:
        rows = pa.FixedSizeListArray.from_arrays(logits.ravel(), logits.shape[1])
        self._write(pa.table({"key": _key_array(keys), "logits": rows}))

    def meet(self) -> None:
        """Wait until every process has put its rows."""
        for shards in processes.gathered(self._shards if self.folder is None else {}):
            self._shards |= shards

    @processes.once
    def compact(self) -> None:
        """Merge many small files into one, which is written before they are removed."""
        table = self._table()
        if self.folder is not None and table is not None and len(self._shards) > MAX_SHARDS:
            merged = self._write(table.combine_chunks())
            old, self._shards = self._shards.keys() - {merged}, {}
            for name in old:
                (self.folder / f"{name}.arrow").unlink(missing_ok=True)


class RaggedCache(Shards):
    """Bytes of any length for each row. What is put is written within seconds, as long as the disk has room."""

    def keeping(self, facts: dict[str, Any], has_room: Callable[[int], bool]) -> Self:
        self._facts, self._has_room, self.full = facts, has_room, False
        self._waiting: dict[bytes, bytes] = {}
        self._learnt: set[str] = set()
        self.first: RaggedCache | None = None
        """A cache whose rows must be on disk before this one's."""
        self._waiting_bytes, self._written_at = 0, time.monotonic()
        self._index: dict[bytes, tuple[pa.ChunkedArray, int]] = {}
        return self.refreshed()

    def refreshed(self) -> Self:
        """With what other processes have written."""
        self._tables()
        for name in sorted(self._shards.keys() - self._learnt):
            self._learn(name)
        return self

    def _learn(self, name: str) -> None:
        table = self._shards[name]
        values = table["values"]
        self._index.update((key, (values, row)) for row, key in enumerate(table["key"].to_pylist()))
        self._learnt.add(name)

    def __contains__(self, key: bytes) -> bool:
        return key in self._index or key in self._waiting

    def get(self, key: bytes) -> bytes | None:
        place = self._index.get(key)
        return None if place is None else place[0][place[1]].as_py()

    def put(self, rows: Mapping[bytes, bytes]) -> None:
        """They are written together or not at all."""
        self._waiting |= rows
        self._waiting_bytes += sum(map(len, rows.values()))
        if self._waiting_bytes >= SHARD_BYTES or time.monotonic() - self._written_at >= SAVE_SECONDS:
            self._flush()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """What was put in the block is kept, however the block ends."""
        try:
            yield
        finally:
            self._flush()

    def _flush(self) -> None:
        if self.first is not None:
            self.first._flush()
        rows, size = self._waiting, self._waiting_bytes
        self._waiting, self._waiting_bytes, self._written_at = {}, 0, time.monotonic()
        self.full = self.full or (bool(rows) and not self._has_room(size))
        if rows and not self.full:
            assert self.folder is not None
            columns = {"key": pa.array(rows, pa.binary(16)), "values": pa.array(rows.values(), pa.large_binary())}
            try:
                self.note(**self._facts)
                self._map(self.folder / f"{(name := self._write(pa.table(columns)))}.arrow")
                self._learn(name)
            except OSError as error:
                progress.say(f"{self.folder} cannot be written ({error.strerror}), so no more is cached.")
                self.full = True
