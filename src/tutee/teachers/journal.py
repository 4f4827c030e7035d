"""Paid answers, each on disk as it arrives.

A process appends to a JSON Lines file of its own, so runs share a folder without locks. Each line has a checksum,
so a kill or a damaged disk costs only the lines that it touched.
"""

import json
import re
import uuid
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from tutee import files, progress
from tutee.errors import counted
from tutee.teachers.shards import Shards

HOLDS = "answers of an API"
LINE = re.compile(rb'\{"key": "(\w{32})", "check": "(\w{16})", "reply": (.*)\}\n')


class Journal(Shards):
    _own: files.Appender | None = None

    def begin(self, name: str) -> None:
        """Find out before anything is bought whether it can be kept."""
        if self._own is None:
            assert self.folder
            with files.writing(self.folder):
                self.note(name=name, precision="api", paid=True, holds=HOLDS)
            self._own = files.Appender(self.folder / f"{uuid.uuid4().hex}.jsonl")

    def paths(self) -> Iterator[Path]:
        return iter(sorted(self.folder.glob("*.jsonl")) if self.folder else [])

    @cached_property
    def _replies(self) -> dict[str, bytes]:
        replies: dict[str, bytes] = {}
        for path in self.paths():
            damaged = 0
            with path.open("rb") as file:
                for line in file:
                    if (parts := LINE.fullmatch(line)) and _check(parts[1], parts[3]) == parts[2]:
                        replies.setdefault(parts[1].decode(), parts[3])
                    else:
                        damaged += line.endswith(b"\n")
            if damaged:
                progress.say(f"{path} has {counted(damaged, 'damaged answer')}, which will be asked for again.")
        return replies

    def __len__(self) -> int:
        return len(self._replies)

    def get(self, key: str) -> dict[str, Any] | None:
        stored = self._replies.get(key)
        return None if stored is None else json.loads(stored)

    def put(self, key: str, reply: dict[str, Any]) -> None:
        assert self._own
        content = json.dumps(reply).encode()
        line = b'{"key": "%s", "check": "%s", "reply": %s}\n' % (key.encode(), _check(key.encode(), content), content)
        self._own.write(line)
        self._replies[key] = content


def _check(key: bytes, content: bytes) -> bytes:
    return xxh3_64_hexdigest(key + content).encode()
