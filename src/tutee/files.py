"""Reading a user's text file, and writing a file so that a kill leaves the old one or the new one."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tutee.errors import TuteeError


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
            while text := file.read(size) + file.readline(-1 if whole_lines else size):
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
    except OSError as error:
        raise TuteeError(f"{place} cannot be written: {error.strerror}. Mend that, and run again.") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once it is whole and on disk."""
    scratch = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
