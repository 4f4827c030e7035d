"""Reading a user's text file, and writing a file so that a kill leaves the old one or the new one."""

import errno
import json
import os
import re
import time
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tutee.errors import TuteeError, cause

MAX_LINE, SYNC_SECONDS = 1 << 26, 2.0


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise TuteeError(f"{path} is not UTF-8 text (line {line}). Save it again as UTF-8.") from None
    except OSError as error:
        raise TuteeError(f"{path} cannot be read: {error.strerror}.") from None


def read_parts(path: Path, size: int, whole_lines: bool = True) -> Iterator[tuple[int, str]]:
    """The text in parts of about `size` characters, each with the number of its first line."""
    line = 1
    try:
        with path.open(encoding="utf-8-sig") as file:
            while text := file.read(size) + (rest := file.readline(MAX_LINE if whole_lines else size)):
                if len(rest) == MAX_LINE:
                    raise TuteeError(
                        f"{path}, line {line + text.count(chr(10))}, has over {MAX_LINE:,} characters. Split it."
                    )
                refuse_null_bytes(text, path)
                yield line, text
                line += text.count("\n")
    except UnicodeDecodeError:
        raise TuteeError(f"{path} is not UTF-8 text (from line {line} on). Save it again as UTF-8.") from None
    except OSError as error:
        raise TuteeError(f"{path} cannot be read: {error.strerror}.") from None


def refuse_null_bytes(text: str, path: Path) -> None:
    if "\0" in text:
        raise TuteeError(f"{path} holds null bytes, so it is not UTF-8 text. Save it again as UTF-8.")


@contextmanager
def writing(place: object) -> Iterator[None]:
    """Name the place where the disk fails."""
    try:
        yield
    except Exception as error:  # safetensors and tokenizers pass on the system's error in kinds of their own
        if isinstance(error, TuteeError) or not (isinstance(error, OSError) or "(os error" in str(error)):
            raise
        why = getattr(error, "strerror", None) or cause(error)
        raise TuteeError(f"{place} cannot be written: {why}. Mend that, and run again.") from None


class Appender:
    """Each line is one write, so threads need no lock, and a kill leaves every line that was written."""

    def __init__(self, path: Path) -> None:
        with writing(path):
            self.path, self._file = path, path.open("ab", buffering=0)
        weakref.finalize(self, self._file.close)
        self._synced_at = time.monotonic()

    def write(self, line: bytes) -> None:
        with writing(self.path):
            if self._file.write(line) < len(line):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if time.monotonic() - self._synced_at > SYNC_SECONDS:  # against a power cut
                self._synced_at = time.monotonic()
                os.fsync(self._file.fileno())


def sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def refuse_newer(found: object, known: int, path: object) -> None:
    if str(found).isdecimal() and int(str(found)) > known:
        raise TuteeError(f"{path} was written by a newer Tutee, in its format {found}. Upgrade to open it.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once it is whole and on disk."""
    scratch = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield scratch
        sync(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def encodable(text: str) -> str:
    """Half an emoji, as left by a cut in the wrong place, is not text that a file or a tokenizer accepts."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def read_json(path: Path) -> dict[str, Any]:
    """A saved model's or run's description; empty where there is none."""
    try:
        return dict(json.loads(read_text(path))) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise TuteeError(f"{path} is damaged ({cause(error)}).") from None


_ENCODE = json.JSONEncoder(
    ensure_ascii=False, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value)
).encode
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def json_line(row: dict[str, Any]) -> str:
    """Letters stay readable. What a terminal obeys, or some readers take for the end of a line, is escaped."""
    text = _ENCODE(row)
    return (
        text if text.isascii() and "\x7f" not in text else _UNSAFE.sub(lambda own: f"\\u{ord(own[0]):04x}", text)
    ) + "\n"
