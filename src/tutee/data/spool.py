"""A list that lives on disk once it grows, so that a corpus need not fit in memory."""

import pickle
import tempfile
import weakref
from array import array
from pathlib import Path
from typing import Generic, TypeVar

from tutee.errors import TuteeError

IN_MEMORY_BYTES = 32 << 20
Item = TypeVar("Item")


class Spool(Generic[Item]):
    """Its file has no name, so nothing else can change what is unpickled, and a kill leaves nothing behind."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES, dir=str(folder))  # noqa: SIM115
        self._ends = array("q", [0])
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def append(self, item: Item) -> None:
        try:
            if self._file.tell() != self._ends[-1]:
                self._file.seek(self._ends[-1])
            self._ends.append(self._ends[-1] + self._file.write(pickle.dumps(item)))
        except OSError as error:
            raise TuteeError(
                f"The tokens cannot be kept in {self._folder} ({error.strerror}). See --cache-dir."
            ) from None

    def __getitem__(self, index: int) -> Item:
        self._file.seek(self._ends[index])
        return pickle.loads(self._file.read(self._ends[index + 1] - self._ends[index]))
