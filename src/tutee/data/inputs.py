"""What a model reads of each row: texts, a table, tensors, or objects that the user collates."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from xxhash import xxh3_128, xxh3_128_digest

from tutee.data.spool import SpooledTexts
from tutee.errors import TuteeError, listed, shorten

KEY, PART_ROWS = np.dtype("S16"), 8192


def hashed(contents: Iterable[Any], salt: str) -> np.ndarray:
    prefix = xxh3_128_digest(salt.encode())
    return np.fromiter((xxh3_128_digest(prefix + bytes(content)) for content in contents), KEY)


def varied(keys: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Another key for each number. The number 0 leaves a key as it is."""
    halves = np.frombuffer(keys.tobytes(), np.uint64).reshape(-1, 2)
    return (halves ^ pd.util.hash_array(numbers.astype(np.uint64))[:, None]).view(KEY).ravel()


def uniform(seeds: np.ndarray, stream: int = 0) -> np.ndarray:
    """A number between 0 and 1 for each seed."""
    return pd.util.hash_array(seeds + np.uint64(stream)) / 2.0**64


def tensor_bytes(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()


class Inputs(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, rows: np.ndarray) -> Self: ...

    @classmethod
    @abstractmethod
    def join(cls, parts: Sequence[Any]) -> Self: ...

    @abstractmethod
    def keys(self) -> np.ndarray:
        """A 16-byte hash of each row's content."""

    @abstractmethod
    def native(self) -> Any:
        """The rows in the form that a callable or a scikit-learn teacher expects."""

    def rows(self) -> list[Any]:
        """One object a row, for a `collate` function."""
        return list(self.native())

    def answer_counts(self) -> np.ndarray | None:
        """How many answers a model gives each row, if not one."""
        return None

    def answer_keys(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each answer's key and row."""
        return keys, np.arange(len(keys))

    def identities(self, keys: np.ndarray) -> np.ndarray:
        """Equal for rows that count as duplicates."""
        return keys

    def tensors(self) -> Tensor | dict[str, Tensor]:
        raise TuteeError("A plain module cannot read these rows as they are. Turn them into tensors with --collate.")

    def typical(self) -> Self:
        """One row, to time a model on."""
        return self.take(np.zeros(1, int))

    def show(self, row: int) -> str:
        """The row in words, if it has any."""
        return ""


@dataclass(frozen=True)
class Texts(Inputs):
    values: Any
    """Strings, (rows, 1) or, for pairs, (rows, 2): an array or, from a large file, `SpooledTexts`."""

    def __len__(self) -> int:
        return len(self.values)

    @property
    def folder(self) -> Path | None:
        """Where they are spooled."""
        return self.values.spool.folder if isinstance(self.values, SpooledTexts) else None

    def parts(self) -> Iterator[np.ndarray]:
        return (self.values[start : start + PART_ROWS] for start in range(0, len(self), PART_ROWS))

    def each(self) -> Iterator[list[str]]:
        return chain.from_iterable(part.tolist() for part in self.parts())

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(self.values.some(rows) if self.folder and len(rows) > PART_ROWS else self.values[rows])

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        if len(widths := {part.values.shape[1] for part in parts}) > 1:
            raise TuteeError("Some of the data has single texts and some has pairs. Settle it with --text-column.")
        if (spool := next((part.values.spool for part in parts if part.folder), None)) is None:
            return cls(np.concatenate([part.values for part in parts]))
        rows = [SpooledTexts.holding(spool, part.values).rows for part in parts]
        return cls(SpooledTexts(spool, np.concatenate(rows), widths.pop()))

    def keys(self) -> np.ndarray:
        return hashed((b"\xff".join([text.encode() for text in row]) for row in self.each()), "texts")

    def identities(self, keys: np.ndarray) -> np.ndarray:
        plain = (" \0 ".join(row).casefold().split() for row in self.each())
        return hashed((" ".join(words).encode() for words in plain), "words")

    def native(self) -> list[Any]:
        return [row[0] if len(row) == 1 else tuple(row) for row in self.each()]

    def typical(self) -> Self:
        sizes = np.fromiter((sum(map(len, row)) for row in self.each()), int)
        return self.take(np.argsort(sizes, kind="stable")[[len(sizes) // 2]])

    def show(self, row: int) -> str:
        return " ‖ ".join(shorten(text, 400) for text in self.values[row])


@dataclass(frozen=True)
class Table(Inputs):
    frame: pd.DataFrame

    def __len__(self) -> int:
        return len(self.frame)

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(self.frame.iloc[rows].reset_index(drop=True))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(pd.concat([part.frame for part in parts], ignore_index=True))

    def keys(self) -> np.ndarray:
        # Numbers hash as floats, so that a first missing value in a grown file changes no other row's key.
        numeric = [pd.api.types.is_numeric_dtype(kind) for kind in self.frame.dtypes]
        cells = [
            column.to_numpy(float, na_value=np.nan).view(np.uint64)
            if is_number
            else pd.util.hash_array(column.astype(object).map(repr, na_action="ignore").fillna("").to_numpy(object))
            for (_, column), is_number in zip(self.frame.items(), numeric, strict=True)
        ]
        return hashed(np.stack(cells, 1), repr([list(self.frame.columns), numeric]))

    def native(self) -> pd.DataFrame:
        return self.frame.copy()

    def rows(self) -> list[Any]:
        return self.frame.to_dict("records")

    def tensors(self) -> Tensor:
        frame = self.frame
        unfit = [name for name, cells in frame.items() if not pd.api.types.is_numeric_dtype(cells) or cells.hasnans]
        if unfit:
            raise TuteeError(
                f"A plain module reads numbers only, and these columns hold text or gaps: {listed(unfit)}. "
                "Choose others with --feature-columns, or prepare the rows with --collate."
            )
        return torch.tensor(frame.to_numpy(np.float32))

    def show(self, row: int) -> str:
        return listed(f"{name}={value}" for name, value in self.frame.iloc[row].items())


@dataclass(frozen=True)
class Tensors(Inputs):
    values: dict[str, Tensor]
    """By the name of the model's parameter; the empty name stands for one positional tensor."""
    as_numpy: bool = False
    """The user gave arrays, so a callable gets arrays."""

    def __len__(self) -> int:
        return len(next(iter(self.values.values())))

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return type(self)({name: change(tensor) for name, tensor in self.values.items()}, self.as_numpy)

    def take(self, rows: np.ndarray) -> Self:
        index = torch.as_tensor(rows)
        return self._map(lambda tensor: tensor[index])

    def first_row_with(self, test: Callable[[Tensor], Tensor]) -> int | None:
        found = torch.stack([test(tensor).reshape(len(self), -1).any(1) for tensor in self.values.values()]).any(0)
        return int(found.int().argmax()) if found.any() else None

    def _layout(self) -> dict[str, tuple[int, ...]]:
        return {name or "x": tuple(self.values[name].shape[1:]) for name in sorted(self.values)}

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        for part in parts:
            if part._layout() != parts[0]._layout():
                shapes = f"{parts[0]._layout()} and {part._layout()}"
                raise TuteeError(f"The data sets have rows of different shapes: {shapes}. Make them alike.")
        joined = {name: torch.cat([part.values[name] for part in parts]) for name in parts[0].values}
        return cls(joined, parts[0].as_numpy)

    def keys(self) -> np.ndarray:
        tensors = [self.values[name] for name in sorted(self.values)]
        contents = np.hstack([tensor_bytes(tensor).reshape(len(self), -1) for tensor in tensors])
        return hashed(contents, repr([self._layout(), [tensor.dtype for tensor in tensors]]))

    def native(self) -> Any:
        copies = {name: t.clone().numpy() if self.as_numpy else t.clone() for name, t in self.values.items()}
        return copies.get("", copies)

    def rows(self) -> list[Any]:
        rows = [dict(zip(self.values, cells, strict=True)) for cells in zip(*self.values.values(), strict=True)]
        return [row.get("", row) for row in rows]

    def tensors(self) -> Tensor | dict[str, Tensor]:
        values = self._map(lambda tensor: tensor.float() if tensor.is_floating_point() else tensor).values
        return values.get("", values)


@dataclass(frozen=True)
class Items(Inputs):
    """Rows of any shape, for a `collate` function."""

    values: list[Any]

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: np.ndarray) -> Self:
        return type(self)([self.values[row] for row in rows])

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls([value for part in parts for value in part.values])

    def keys(self) -> np.ndarray:
        return hashed(map(content_hash, self.values), "items")

    def native(self) -> list[Any]:
        return list(self.values)


def content_hash(value: Any) -> bytes:
    """A hash of nested containers of tensors, arrays, texts and numbers."""
    if isinstance(value, Tensor):
        digest = xxh3_128(repr((value.dtype, tuple(value.shape))).encode())
        digest.update(tensor_bytes(value).data)
        return digest.digest()
    if isinstance(value, np.ndarray | np.generic):
        return content_hash((str(value.dtype), value.tolist()))
    if isinstance(value, Mapping):
        return content_hash(sorted(value.items(), key=lambda item: str(item[0])))
    if isinstance(value, list | tuple):
        return xxh3_128_digest(b"[" + b"".join(map(content_hash, value)))
    if value is None or isinstance(value, str | bytes | int | float):
        return xxh3_128_digest(repr(value).encode())
    raise TuteeError(f"A row holds a {type(value).__name__}. Rows can hold tensors, arrays, texts and numbers.")
