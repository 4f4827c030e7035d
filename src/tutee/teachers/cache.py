"""A teacher's outputs on disk, found by the content of the row.

One folder holds one teacher at one precision: `teacher.json`, and Arrow files that are each written once,
whole, under their own checksum. So runs share a folder without locks, and a damaged file is noticed.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute
from xxhash import xxh3_128_hexdigest

from tutee import files, progress

FORMAT = 1
INFO = "teacher.json"
MAX_SHARDS = 64
_HASH = "[0-9a-f]{32}"


def _key_array(keys: np.ndarray) -> pa.Array:
    return pa.Array.from_buffers(pa.binary(keys.itemsize), len(keys), [None, pa.py_buffer(keys.tobytes())])


class Cache:
    def __init__(self, folder: Path | None) -> None:
        """Without a folder, outputs are kept for this run only."""
        self.folder = folder
        self._shards: dict[str, pa.Table] = {}

    @classmethod
    def of(cls, root: Path, fingerprint: str | None, precision: str) -> "Cache":
        name = xxh3_128_hexdigest(f"{FORMAT} {fingerprint} {precision}".encode())
        return cls(root / "teachers" / name if fingerprint else None)

    @classmethod
    def all(cls, root: Path) -> list["Cache"]:
        return [
            cls(path.parent)
            for path in sorted(root.glob(f"teachers/*/{INFO}"))
            if re.fullmatch(_HASH, path.parent.name)
        ]

    @property
    def info(self) -> dict[str, Any]:
        try:
            return json.loads((self.folder / INFO).read_text(encoding="utf-8")) if self.folder else {}
        except (OSError, ValueError):
            return {}

    def note(self, **facts: Any) -> None:
        if self.folder is not None and not facts.items() <= (known := self.info).items():
            self.folder.mkdir(parents=True, exist_ok=True)
            files.write_text(self.folder / INFO, json.dumps({"format": FORMAT, **known, **facts}))

    def paths(self) -> Iterator[Path]:
        found = sorted(self.folder.glob("*.arrow")) if self.folder else []
        return (path for path in found if re.fullmatch(_HASH, path.stem))

    def _table(self) -> pa.Table | None:
        for path in self.paths():
            if path.stem in self._shards:
                continue
            try:
                with pa.memory_map(str(path)) as mapped:
                    content = mapped.read_buffer()
            except FileNotFoundError:  # another run has merged it into a larger file
                return self._table()
            if xxh3_128_hexdigest(memoryview(content)) == path.stem:
                self._shards[path.stem] = pa.ipc.open_file(content).read_all()
            else:
                progress.say(f"{path} is damaged, so the teacher answers its rows again.")
                path.replace(path.with_suffix(".damaged"))
        return pa.concat_tables(self._shards[name] for name in sorted(self._shards)) if self._shards else None

    def __len__(self) -> int:
        table = self._table()
        return 0 if table is None else compute.count_distinct(table["key"]).as_py()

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

    def _write(self, table: pa.Table) -> str:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, table.schema) as writer:
            writer.write_table(table)
        content = memoryview(sink.getvalue())
        name = xxh3_128_hexdigest(content)
        if self.folder is None:
            self._shards[name] = table
        else:
            with files.replacing(self.folder / f"{name}.arrow") as scratch:
                scratch.write_bytes(content)
        return name

    def compact(self) -> None:
        """Merge many small files into one, which is written before they are removed."""
        table = self._table()
        if self.folder is not None and table is not None and len(self._shards) > MAX_SHARDS:
            merged = self._write(table.combine_chunks())
            old, self._shards = self._shards.keys() - {merged}, {}
            for name in old:
                (self.folder / f"{name}.arrow").unlink(missing_ok=True)

    def clear(self) -> None:
        """Remove the files that the cache wrote, and no others."""
        self._shards = {}
        if self.folder is not None and self.folder.is_dir():
            for path in self.folder.iterdir():
                if re.fullmatch(rf"{_HASH}\.(arrow|damaged)|\.{_HASH}\.partial|{INFO}", path.name):
                    path.unlink(missing_ok=True)
            if not any(self.folder.iterdir()):
                self.folder.rmdir()
