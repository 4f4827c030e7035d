"""From a file or a Python object to a `Source`: named columns, or tensors, and labels as they were written."""

import json
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from pyarrow import parquet
from scipy import sparse
from torch import Tensor

from tutee.data.delimited import parse_delimited, plain_name
from tutee.data.images import SUFFIXES as IMAGE_SUFFIXES
from tutee.data.images import Images, Picture, as_picture, folder_pictures, readable
from tutee.data.inputs import Inputs, Items, Tensors
from tutee.data.words import is_conll, parse_conll
from tutee.errors import TuteeError, cause, counted, listed
from tutee.files import read_parts, read_text, refuse_null_bytes

LABEL_KEYS = ("label", "labels", "y", "target")
CONLL_SUFFIXES = (".conll", ".iob", ".iob2", ".bio")
SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".txt", ".npy", ".npz", *CONLL_SUFFIXES)
MAX_NAMED = 50
STREAMED_FROM_BYTES, PART_CHARACTERS, PART_ROWS = 16 << 20, 1 << 20, 1024


@dataclass
class Source:
    name: str
    content: pd.DataFrame | Inputs
    labels: list[Any] | None = None
    """Labels that came apart from the columns."""
    groups: list[Any] | None = None
    lines: Sequence[int] | None = None
    first_row: int = 0
    untyped: bool = False
    """Every cell is text, so numbers are still to be recognised."""
    label_names: dict[Any, list[str]] = field(default_factory=dict)
    """For each column of class ids (None for `labels`), the names that their data set gives them."""
    notes: list[str] = field(default_factory=list)
    readable: np.ndarray | None = None
    """Of images, which were kept."""
    skipped: int = 0

    def place(self, row: int) -> str:
        if isinstance(self.content, Images):
            return str(self.content.pictures[row].name)
        return (
            f"{self.name}, row {self.first_row + row}" if self.lines is None else f"{self.name}, line {self.lines[row]}"
        )


@dataclass(frozen=True)
class Reader:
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

    def read(self, given: Any, option: str) -> Source:
        """`option` names data that has no file name."""
        if isinstance(given, str) and given.startswith("hf:"):
            source = self._object(_hub_data_set(given), given)
        elif isinstance(given, str | os.PathLike):
            source = self._file(Path(given).expanduser())
        elif isinstance(given, tuple) and len(given) == 2 and not isinstance(given[0], str):
            source = self._object(given[0], option)
            if isinstance(given[1], pd.DataFrame) and given[1].shape[1] > 1:
                source.labels, source.label_names[None] = _flagged(given[1], option), list(map(str, given[1].columns))
            elif given[1] is not None:
                source.labels = _label_list(given[1])
            if (
                source.readable is not None
                and source.labels
                and len(source.labels) == len(source.content) + source.skipped
            ):
                source.labels = [source.labels[row] for row in source.readable]
        else:
            source = self._object(given, option)
        if not len(source.content):
            raise TuteeError(f"{source.name} has no rows.")
        if source.labels is not None and len(source.labels) != len(source.content):
            counts = f"{counted(len(source.content), 'row')} and {counted(len(source.labels), 'label')}"
            raise TuteeError(f"{source.name} has {counts}. Mark a row without a label as None or -1.")
        return source

    def parts(self, given: Any, option: str) -> Iterator[Source]:
        """Like `read`, but a large text, JSON Lines or Parquet file, or a data set, comes in parts."""
        if isinstance(given, str) and given.startswith("hf:"):
            given, option = _hub_data_set(given), given
        path = Path(given).expanduser() if isinstance(given, str | os.PathLike) else Path()
        kind = path.suffix.lower() if path.is_file() and path.stat().st_size > STREAMED_FROM_BYTES else ""
        if kind in (".txt", ".jsonl", ".ndjson"):
            for line, text in read_parts(path, PART_CHARACTERS):
                if text.strip():
                    yield (_text_lines if kind == ".txt" else self._json)(text, str(path), line)
        elif kind == ".parquet" or (hasattr(given, "features") and hasattr(given, "iter")):
            for index, columns in enumerate(_parquet_parts(path) if kind else given.with_format(None).iter(PART_ROWS)):
                yield replace(self._object(columns, str(path) if kind else option), first_row=index * PART_ROWS)
        else:
            yield self.read(given, option)

    def _file(self, path: Path) -> Source:
        name, suffix = str(path), path.suffix.lower()
        if path.is_dir():
            return _images(name, *folder_pictures(path))
        if not path.is_file():
            raise TuteeError(f"{name} does not exist.")
        if suffix in IMAGE_SUFFIXES:
            return _images(name, [Picture(path, name)], [None], [])
        if suffix not in SUFFIXES:
            raise TuteeError(f"{name} is not a kind of file that Tutee reads: {listed(SUFFIXES)}. Save it as CSV.")
        if suffix in (".parquet", ".npy", ".npz"):
            try:
                loaded = pd.read_parquet(path) if suffix == ".parquet" else np.load(path, allow_pickle=False)
                loaded = dict(loaded) if isinstance(loaded, Mapping) else loaded
            except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
                raise TuteeError(f"{name} cannot be read as {suffix[1:]} ({cause(error)}).") from None
            return self._object(loaded, name)
        text = read_text(path)
        refuse_null_bytes(text, path)
        if suffix in CONLL_SUFFIXES or (self.words and suffix in (".txt", ".tsv") and is_conll(text)):
            sentences, lines = parse_conll(text, name)
            return Source(name, sentences, lines=lines)
        if suffix == ".txt":
            return _text_lines(text, name)
        if suffix not in (".csv", ".tsv"):
            return self._json(text, name)
        grid = parse_delimited(text, name, self.expected)
        passed_over = {"title row": grid.title_rows, "repeated header": grid.repeated_headers}
        notes = [f"{name}: passed over {counted(count, what)}." for what, count in passed_over.items() if count]
        frame = pd.DataFrame(grid.rows, columns=grid.header, dtype=object)
        return Source(name, frame, lines=grid.lines, untyped=True, notes=notes)

    def _json(self, text: str, name: str, first_line: int = 1) -> Source:
        values, lines = _json_values(text, name, first_line)
        if len(values) == 1 and isinstance(values[0], dict) and not any(map(_is_chat, values[0].values())):
            lists = [part for part in values[0].values() if isinstance(part, list)]
            if len(lists) == 1 and lists[0] and isinstance(lists[0][0], dict):  # such as {"data": [rows]}
                values = lists
            elif lists and len(lists) == len(values[0]) and not name.lower().endswith(("jsonl", "ndjson")):
                return self._object(values[0], name)
        if len(values) == 1 and isinstance(values[0], list) and not _is_chat(values[0]):
            return self._rows(values[0], name)
        source = self._rows(values, name)
        source.lines = lines
        return source

    def _object(self, given: Any, name: str) -> Source:
        if isinstance(given, pd.Series):
            given = given.tolist()
        if isinstance(given, pd.DataFrame) and any(as_picture(cell, name) for cell in given.head(1).to_numpy().flat):
            given = given.to_dict("list")
        if isinstance(given, pd.DataFrame):
            return Source(name, given.reset_index(drop=True))
        if sparse.issparse(given):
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
        if _is_chat(rows[0]):
            return self._columns({"messages": rows}, name)
        if all(isinstance(row, str) or pd.isna(row) is True for row in rows):
            return Source(name, pd.DataFrame({"text": rows}, dtype=object))
        if all(isinstance(row, tuple | list) and len(row) == 2 for row in rows):
            if all(isinstance(cell, str) for row in rows for cell in row):
                return Source(name, pd.DataFrame(rows, columns=["text", "text_pair"], dtype=object))
            if not isinstance(rows[0][0], int | float):
                source = self._rows([row[0] for row in rows], name)
                source.labels = _label_list([row[1] for row in rows])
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
        sizes = {key: len(cells) if hasattr(cells, "__len__") else 1 for key, cells in columns.items()}
        if len(set(sizes.values())) != 1 or not all(sizes.values()):
            raise TuteeError(f"{name} needs columns of one length. It has: {listed(sizes.items()) or 'none'}.")
        label = self._label_key(columns)
        firsts = [next(iter(cells)) for key, cells in columns.items() if key not in (label, self.group_key)]
        shown = next((cells for cells in columns.values() if as_picture(next(iter(cells)), name)), None)
        if shown is not None and not self.wants_columns and not (self.keep_items and len(firsts) > 1):
            names = [f"{name}, row {row}" for row in range(len(shown))]
            pictures = [as_picture(cell, own) or Picture(b"", own) for cell, own in zip(shown, names, strict=True)]
            labels = [None] * len(shown) if label is None else _label_list(columns[label])
            return _images(name, pictures, labels, [], columns.get(self.group_key))
        has_text = self.words or any(isinstance(cell, str) or _is_chat(cell) for cell in firsts)
        if any(isinstance(cell, Tensor) for cell in firsts) or (
            not has_text and any(isinstance(cell, list | np.ndarray) for cell in firsts)
        ):
            return self._stacked(columns, name)
        as_given = {key: pd.Series(_label_list(cells), dtype=object) for key, cells in columns.items()}
        return Source(name, pd.DataFrame(as_given).infer_objects())

    def _stacked(self, columns: dict[Any, Any], name: str) -> Source:
        label = self._label_key(columns)
        labels = None if label is None else _label_list(columns.pop(label))
        groups = _label_list(columns.pop(self.group_key)) if self.group_key in columns else None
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


def _images(name: str, pictures: list[Picture], labels: list[Any], notes: list[str], groups: Any = None) -> Source:
    kept, troubles = readable(pictures)
    if not len(kept):
        raise TuteeError(f"{name} has no image that can be read. {troubles[0]}")
    if troubles:
        notes = [*notes, f"Skipped {counted(len(troubles), 'unreadable image')}.", *troubles[:MAX_NAMED]]
    return Source(
        name,
        Images.of(pictures[row] for row in kept),
        [labels[row] for row in kept],
        None if groups is None else np.array(_label_list(groups), object)[kept].tolist(),
        notes=notes,
        readable=kept,
        skipped=len(troubles),
    )


def _is_chat(value: Any) -> bool:
    first = next(iter(value), None) if isinstance(value, list) else None
    return isinstance(first, Mapping) and (first.keys() >= {"role", "content"} or first.keys() >= {"from", "value"})


def _text_lines(text: str, name: str, first_line: int = 1) -> Source:
    lines = {number: line for number, line in enumerate(text.split("\n"), first_line) if line.strip()}
    return Source(name, pd.DataFrame({"text": list(lines.values())}, dtype=object), lines=list(lines))


def _parquet_parts(path: Path) -> Iterator[dict[str, list[Any]]]:
    try:
        yield from (batch.to_pydict() for batch in parquet.ParquetFile(path).iter_batches(PART_ROWS))
    except (OSError, ValueError) as error:
        raise TuteeError(f"{path} cannot be read as parquet ({cause(error)}).") from None


def _stack(cells: Any) -> Tensor:
    if isinstance(cells, list) and isinstance(cells[0], Tensor):
        cells = torch.stack(cells)
    return cells.detach().cpu() if isinstance(cells, Tensor) else torch.from_numpy(np.array(cells, order="C"))


def _label_list(labels: Any) -> list[Any]:
    """Plain Python values, one a row."""
    if isinstance(labels, pd.DataFrame):
        labels = labels.to_numpy()
    if hasattr(labels, "tolist"):
        return labels.tolist()
    return [label.tolist() if hasattr(label, "tolist") else label for label in labels]


def _flagged(flags: pd.DataFrame, name: str) -> list[Any]:
    """A column of 0s and 1s for each class, as each row's list of column numbers."""
    if not (flags.isin([0, 1, True, False]) | flags.isna()).all(axis=None):
        raise TuteeError(f"The labels of {name} have several columns, so each must hold 0 or 1 for one class.")
    rows = flags.to_numpy(float, na_value=np.nan)
    return [None if np.isnan(row).all() else np.flatnonzero(row == 1).tolist() for row in rows]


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


def _json_values(text: str, name: str, first_line: int) -> tuple[list[Any], list[int]]:
    """Every top-level value and its line. This reads JSON and JSON Lines alike."""
    decoder = json.JSONDecoder()
    values, lines = [], []
    end = seen = 0
    line = first_line
    while (start := json.decoder.WHITESPACE.match(text, end).end()) < len(text):  # type: ignore[attr-defined]
        line, seen = line + text.count("\n", seen, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            line = first_line + error.lineno - 1
            raise TuteeError(f"{name}, line {line}, is not valid JSON: {error.msg}.") from None
        except (RecursionError, ValueError) as error:
            raise TuteeError(f"{name}, line {line}, is nested too deeply or too large ({cause(error)}).") from None
        values.append(value)
        lines.append(line)
    return values, lines


def _hub_data_set(spec: str) -> Any:
    try:
        import datasets
    except ImportError:
        raise TuteeError(f"{spec} needs Tutee's `datasets` extra: pip install datasets.") from None
    _, *name, split = spec.split(":")
    if len(name) not in (1, 2):
        raise TuteeError(f"{spec} names no split. Write hf:NAME:SPLIT or hf:NAME:CONFIG:SPLIT.")
    try:
        return datasets.load_dataset(*name, split=split)
    except (OSError, ValueError) as error:
        raise TuteeError(f"{spec} cannot be loaded ({cause(error)}).") from None
