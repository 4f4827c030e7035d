"""A list that lives on disk once it grows, so that a corpus need not fit in memory."""

import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable
from io import BytesIO
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from tutee import files
from tutee.errors import TuteeError

IN_MEMORY_BYTES = 32 << 20
Item = TypeVar("Item")


class Spool(Generic[Item]):
    """Its file has no name, so nothing else can change what is unpickled, and a kill leaves nothing behind."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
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
            raise TuteeError(f"The rows cannot be kept in {self.folder} ({error.strerror}). See --cache-dir.") from None

    def __getitem__(self, index: int) -> Item:
        self._file.seek(self._ends[index])
        return pickle.loads(self._file.read(self._ends[index + 1] - self._ends[index]))


class SpooledTexts:
    """Stands in for an array of strings, (rows, columns), of which only the rows that are indexed come into memory."""

    def __init__(self, spool: Spool[list[str]], rows: np.ndarray, columns: int) -> None:
        self.spool, self.rows, self.shape = spool, rows, (len(rows), columns)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Any) -> np.ndarray:
        own = self.rows[rows]
        return np.array([self.spool[row] for row in own.ravel().tolist()], object).reshape(*own.shape, self.shape[1])

    def some(self, rows: np.ndarray) -> "SpooledTexts":
        return SpooledTexts(self.spool, self.rows[rows], self.shape[1])

    @classmethod
    def holding(cls, spool: Spool[list[str]], values: "np.ndarray | SpooledTexts") -> "SpooledTexts":
        if isinstance(values, SpooledTexts):
            return values
        for row in values.tolist():
            spool.append(row)
        return cls(spool, np.arange(len(spool) - len(values), len(spool)), values.shape[1])


class Growing:
    """An array that is built part by part, and lives in a file if it is given a folder."""

    def __init__(self, dtype: type, folder: Path | None) -> None:
        self._dtype, self._folder = dtype, folder
        self._file: Any = tempfile.TemporaryFile(dir=folder) if folder else BytesIO()  # noqa: SIM115

    def extend(self, values: Iterable[int]) -> None:
        with files.writing(self._folder):
            self._file.write(np.fromiter(values, self._dtype).data)
            self._file.flush()

    def finished(self) -> np.ndarray:
        if self._folder and self._file.tell():
            with self._file:
                return np.asarray(np.memmap(self._file, self._dtype, "r"))
        return np.frombuffer(b"" if self._folder else self._file.getbuffer(), self._dtype)
