"""From a Python object to a `Source`."""

from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from tutee.data.delimited import plain_name
from tutee.data.images import Images, Picture, as_picture
from tutee.data.inputs import Items, Tensors
from tutee.data.source import Source, image_source, label_list
from tutee.errors import TuteeError, cause, listed

LABEL_KEYS = ("label", "labels", "y", "target")


@dataclass(frozen=True)
class ObjectReader:
    expected: set[str]
    """Plain names that a header is likely to have."""
    label_key: str | None = None
    group_key: str | None = None
    keep_items: bool = False
    """The user collates, so rows need not stack."""
    wants_columns: bool = False
    """The user named the columns to read, so a column of images is not the input."""
    words: bool = False
    """Rows are sentences to tag, so a .txt or .tsv file may be in CoNLL's form, and a list of texts is one row."""

    def _object(self, given: Any, name: str) -> Source:
        if getattr(given, "ndim", 1) == 0:
            raise TuteeError(f"{name} is one number. Give an array with a row for each case.")
        if isinstance(given, pd.Series):
            given = given.tolist()
        if isinstance(given, pd.DataFrame) and any(as_picture(cell, name) for cell in given.head(1).to_numpy().flat):
            given = given.to_dict("list")
        if isinstance(given, pd.DataFrame):
            return Source(name, given.reset_index(drop=True))
        if type(given).__module__.startswith("scipy.sparse"):
            raise TuteeError(f"{name} is a sparse matrix. Give the rows from before vectorising, or `.toarray()`.")
        if isinstance(given, np.ndarray) and given.dtype.kind in "OUS":
            given = given.tolist()
        if isinstance(given, np.ndarray | Tensor):
            return self._stacked({"": given}, name)
        if hasattr(given, "features") and hasattr(given, "with_format"):  # a datasets.Dataset
            source = self._object(given.with_format(None).to_dict() if hasattr(given, "to_dict") else list(given), name)
            for column, feature in (given.features or {}).items():
                if names := getattr(getattr(feature, "feature", feature), "names", None):
                    source.label_names[None if isinstance(source.content, Images) else column] = names
            return source
        if isinstance(given, Mapping):
            return self._columns(dict(given), name)
        if isinstance(given, torch.utils.data.DataLoader):
            given = given.dataset
        if isinstance(given, torch.utils.data.TensorDataset) and len(given.tensors) == 2:
            return self._stacked({"": given.tensors[0], self.label_key or "label": given.tensors[1]}, name)
        if hasattr(given, "__len__") and hasattr(given, "__getitem__"):
            return self._rows([given[row] for row in range(len(given))], name)
        if isinstance(given, Iterable):
            return self._rows(list(given), name)
        raise TuteeError(f"{name} is a {type(given).__name__}. Give a file, array, list, DataFrame or data set.")

    def _rows(self, rows: list[Any], name: str) -> Source:
        if not rows:
            raise TuteeError(f"{name} has no rows.")
        if as_picture(rows[0], name):
            return self._columns({"image": rows}, name)
        if self.words and isinstance(rows[0], list | tuple) and all(isinstance(word, str) for word in rows[0]):
            return self._columns({"tokens": rows}, name)
        if all(isinstance(row, Mapping) for row in rows):
            return self._columns(_by_column(rows), name)
        if is_chat(rows[0]):
            return self._columns({"messages": rows}, name)
        if all(isinstance(row, str) or pd.isna(row) is True for row in rows):
            return Source(name, pd.DataFrame({"text": rows}, dtype=object))
        if all(isinstance(row, tuple | list) and len(row) == 2 for row in rows):
            if all(isinstance(cell, str) for row in rows for cell in row):
                return Source(name, pd.DataFrame(rows, columns=["text", "text_pair"], dtype=object))
            if not isinstance(rows[0][0], int | float):
                source = self._rows([row[0] for row in rows], name)
                source.labels = label_list([row[1] for row in rows])
                return source
        for index, row in enumerate(rows):
            if isinstance(row, Mapping) != isinstance(rows[0], Mapping):
                raise TuteeError(f"{name}, row {index}, is not of the kind of the first. Write all rows alike.")
        if self.keep_items:
            return Source(name, Items(rows))
        return self._stacked({"": [row[0] if isinstance(row, tuple) and len(row) == 1 else row for row in rows]}, name)

    def _label_key(self, names: Iterable[Any]) -> Any:
        wanted = [plain_name(self.label_key)] if self.label_key else LABEL_KEYS
        return next((name for key in wanted for name in names if plain_name(name) == key), None)

    def _columns(self, columns: dict[Any, Any], name: str) -> Source:
        if any(hasattr(cells, "column_names") for cells in columns.values()):
            raise TuteeError(f"{name} holds several splits: {listed(columns)}. Give one of them.")
        listing = {key: isinstance(cells, Sized) and not isinstance(cells, str) for key, cells in columns.items()}
        if lone := [key for key, cells in columns.items() if not listing[key] or getattr(cells, "ndim", 1) == 0]:
            raise TuteeError(
                f"{name} has one value for {listed(lone)}. Give a list for each column, or a list of rows."
            )
        sizes = {key: len(cells) for key, cells in columns.items()}
        if len(set(sizes.values())) != 1 or not all(sizes.values()):
            raise TuteeError(f"{name} needs columns of one length. It has: {listed(sizes.items()) or 'none'}.")
        label = self._label_key(columns)
        firsts = [next(iter(cells)) for key, cells in columns.items() if key not in (label, self.group_key)]
        shown = next((cells for cells in columns.values() if as_picture(next(iter(cells)), name)), None)
        if shown is not None and not self.wants_columns and not (self.keep_items and len(firsts) > 1):
            names = [f"{name}, row {row}" for row in range(len(shown))]
            pictures = [as_picture(cell, own) or Picture(b"", own) for cell, own in zip(shown, names, strict=True)]
            labels = [None] * len(shown) if label is None else label_list(columns[label])
            return image_source(name, pictures, labels, [], columns.get(self.group_key))
        has_text = self.words or any(isinstance(cell, str) or is_chat(cell) for cell in firsts)
        if any(isinstance(cell, Tensor) for cell in firsts) or (
            not has_text and any(isinstance(cell, list | np.ndarray) for cell in firsts)
        ):
            return self._stacked(columns, name)
        as_given = {key: pd.Series(label_list(cells), dtype=object) for key, cells in columns.items()}
        return Source(name, pd.DataFrame(as_given).infer_objects())

    def _stacked(self, columns: dict[Any, Any], name: str) -> Source:
        label = self._label_key(columns)
        labels = None if label is None else label_list(columns.pop(label))
        groups = label_list(columns.pop(self.group_key)) if self.group_key in columns else None
        if self.keep_items and "" not in columns:
            rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
            return Source(name, Items(rows), labels, groups)
        as_numpy = not any(isinstance(c, Tensor) or isinstance(next(iter(c), 0), Tensor) for c in columns.values())
        if list(columns) == ["x"] and name.lower().endswith(".npz"):
            columns = {"": columns["x"]}
        try:
            tensors = {key: _stack(cells) for key, cells in columns.items()}
        except (ValueError, TypeError, RuntimeError) as error:
            raise TuteeError(
                f"The rows of {name} are not numbers of one shape ({cause(error)}). Pad them, or give --collate."
            ) from None
        return Source(name, Tensors(tensors, as_numpy), labels, groups)


def is_chat(value: Any) -> bool:
    first = next(iter(value), None) if isinstance(value, list) else None
    return isinstance(first, Mapping) and (first.keys() >= {"role", "content"} or first.keys() >= {"from", "value"})


def _stack(cells: Any) -> Tensor:
    if isinstance(cells, list) and isinstance(cells[0], Tensor):
        cells = torch.stack(cells)
    return cells.detach().cpu() if isinstance(cells, Tensor) else torch.from_numpy(np.array(cells, order="C"))


def _by_column(rows: list[Mapping[Any, Any]]) -> dict[Any, list[Any]]:
    """A key that rows spell in different ways is one column, unless a row has both spellings."""
    columns: dict[Any, list[Any]] = {}
    first_spelling: dict[str, Any] = {}
    for key in dict.fromkeys(key for row in rows for key in row):
        first = first_spelling.setdefault(plain_name(key), key)
        if first == key or any(key in row and first in row for row in rows):
            columns[key] = [row.get(key) for row in rows]
        else:
            columns[first] = [row.get(key, earlier) for row, earlier in zip(rows, columns[first], strict=True)]
    return columns
