"""The folder that holds one teacher's outputs at one precision.

It has `teacher.json`, and Arrow files that are each written once, whole, under their own checksum. So runs share a
folder without locks, and a damaged file is noticed.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from hashlib import file_digest
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
from pyarrow import compute
from xxhash import xxh3_128, xxh3_128_hexdigest

from tutee import files, progress

FORMAT = 1

INFO = "teacher.json"

_HASH = "[0-9a-f]{32}"


class Shards:
    """A folder of tables that each have the column `key`."""

    def __init__(self, folder: Path | None) -> None:
        """Without a folder, outputs are kept for this run only."""
        self.folder = folder
        self._shards: dict[str, pa.Table] = {}

    @classmethod
    def of(cls, root: Path, fingerprint: str | None, precision: str) -> Self:
        name = xxh3_128_hexdigest(f"{FORMAT} {fingerprint} {precision}".encode())
        return cls(root / "teachers" / name if fingerprint else None)

    @classmethod
    def all(cls, root: Path) -> list[Self]:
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

    def _tables(self) -> list[pa.Table]:
        for path in self.paths():
            if path.stem in self._shards:
                continue
            try:
                with path.open("rb") as file:  # read, not mapped, so that checking holds no memory
                    whole = file_digest(file, xxh3_128).hexdigest() == path.stem
                if whole:
                    self._map(path)
            except FileNotFoundError:  # another run has merged it into a larger file
                return self._tables()
            if not whole:
                progress.say(f"{path} is damaged, so the teacher answers its rows again.")
                with suppress(FileNotFoundError):  # another run saw it first
                    path.replace(path.with_suffix(".damaged"))
        return [self._shards[name] for name in sorted(self._shards)]

    def _map(self, path: Path) -> pa.Table:
        with pa.memory_map(str(path)) as mapped:
            self._shards[path.stem] = pa.ipc.open_file(mapped.read_buffer()).read_all()
        return self._shards[path.stem]

    def _table(self) -> pa.Table | None:
        return pa.concat_tables(tables) if (tables := self._tables()) else None

    def __len__(self) -> int:
        table = self._table()
        return 0 if table is None else compute.count_distinct(table["key"]).as_py()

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

    def clear(self) -> None:
        """Remove the files that the cache wrote, and no others."""
        self._shards = {}
        if self.folder is not None and self.folder.is_dir():
            for path in self.folder.iterdir():
                if re.fullmatch(rf"{_HASH}\.(arrow|jsonl|damaged)|\.{_HASH}\.partial|{INFO}", path.name):
                    path.unlink(missing_ok=True)
            if not any(self.folder.iterdir()):
                self.folder.rmdir()
