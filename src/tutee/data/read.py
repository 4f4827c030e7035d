"""From a file, a folder, a hub data set or a Python object to a `Source`."""

import json
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from io import StringIO
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pyarrow import parquet

from tutee import extras
from tutee.data.delimited import parse_delimited
from tutee.data.images import SUFFIXES as IMAGE_SUFFIXES
from tutee.data.images import Picture, folder_pictures
from tutee.data.objects import ObjectReader, is_chat
from tutee.data.source import Source, image_source, label_list
from tutee.data.words import is_conll, parse_conll
from tutee.errors import TuteeError, cause, counted, listed
from tutee.files import read_parts, read_text, refuse_null_bytes

CONLL_SUFFIXES = (".conll", ".iob", ".iob2", ".bio")
SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".ndjson", ".json", ".parquet", ".txt", ".npy", ".npz", *CONLL_SUFFIXES)
STREAMED = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".parquet")
STREAMED_FROM_BYTES, PART_CHARACTERS, PART_ROWS = 16 << 20, 1 << 20, 4096


class Reader(ObjectReader):
    def read(self, given: Any, option: str) -> Source:
        """`option` names data that has no file name."""
        if isinstance(given, str) and given.startswith("hf:"):
            source = self._object(_hub_data_set(given), given)
        elif isinstance(given, str | os.PathLike):
            source = self._file(Path(given).expanduser())
        elif isinstance(given, tuple) and len(given) == 2 and not isinstance(given[0], str):
            source = self._object(given[0], option)
            if given[1] is not None and (not isinstance(given[1], Iterable) or getattr(given[1], "ndim", 1) == 0):
                raise TuteeError(f"{option} has one value for its labels. Give (rows, a label for each row).")
            if isinstance(given[1], pd.DataFrame) and given[1].shape[1] > 1:
                source.labels, source.label_names[None] = _flagged(given[1], option), list(map(str, given[1].columns))
            elif given[1] is not None:
                source.labels = label_list(given[1])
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
        """Like `read`, but a large CSV, text, JSON Lines or Parquet file, or a data set, comes in parts."""
        if isinstance(given, str) and given.startswith("hf:"):
            given, option = _hub_data_set(given), given
        path = Path(given).expanduser() if isinstance(given, str | os.PathLike) else Path()
        kind = path.suffix.lower() if is_large(path) else ""
        if kind in (".csv", ".tsv"):
            yield from self._delimited(partial(_lines, path), str(path), most_rows=PART_ROWS)
        elif kind in (".txt", ".jsonl", ".ndjson"):
            for line, text in read_parts(path, PART_CHARACTERS):
                if text.strip():
                    yield (_text_lines if kind == ".txt" else self._json)(text, str(path), line)
        elif kind == ".parquet" or (hasattr(given, "features") and hasattr(given, "iter")):
            for index, columns in enumerate(_parquet_parts(path) if kind else given.with_format(None).iter(PART_ROWS)):
                yield replace(self._object(columns, str(path) if kind else option), first_row=index * PART_ROWS)
        else:
            yield self.read(given, option)

    def begin(self, given: Any, option: str) -> Source:
        """Like `read`, but of a large table only the first part, which leads to the `rest`."""
        if not is_large(given) or Path(given).suffix.lower() not in STREAMED:
            return self.read(given, option)
        parts = self.parts(given, option)
        first = next(parts, None)
        return (
            replace(first, rest=parts)
            if first and isinstance(first.content, pd.DataFrame)
            else self.read(given, option)
        )

    def _file(self, path: Path) -> Source:
        name, suffix = str(path), path.suffix.lower()
        if path.is_dir():
            return image_source(name, *folder_pictures(path))
        if not path.is_file():
            hint = " For one text, give a file or, in Python, a list." * (
                " " in name and "/" not in name and suffix not in SUFFIXES
            )
            raise TuteeError(f"{name} does not exist.{hint}")
        if suffix in IMAGE_SUFFIXES:
            return image_source(name, [Picture(path, name)], [None], [])
        if suffix not in SUFFIXES:
            raise TuteeError(f"{name} is not a kind of file that Tutee reads: {listed(SUFFIXES)}. Save it as CSV.")
        if suffix in (".parquet", ".npy", ".npz"):
            try:
                loaded = pd.read_parquet(path) if suffix == ".parquet" else np.load(path, allow_pickle=False)
                loaded = dict(loaded) if isinstance(loaded, Mapping) else loaded
            except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
                raise TuteeError(f"{name} cannot be read as {suffix[1:]} ({cause(error)}).") from None
            return self._object(loaded, name)
        if suffix == ".xlsx":
            from tutee.data.workbook import sheet_text

            return next(self._delimited(sheet_text(path, self.expected), name, ","))
        text = read_text(path)
        refuse_null_bytes(text, path)
        if suffix in CONLL_SUFFIXES or (self.words and suffix in (".txt", ".tsv") and is_conll(text)):
            sentences, lines = parse_conll(text, name)
            return Source(name, sentences, lines=lines)
        if suffix == ".txt":
            return _text_lines(text, name)
        if suffix not in (".csv", ".tsv"):
            return self._json(text, name)
        return next(self._delimited(text, name))

    def _delimited(
        self,
        content: str | Callable[[], Iterator[str]],
        name: str,
        separator: str | None = None,
        most_rows: int | None = None,
    ) -> Iterator[Source]:
        for grid in parse_delimited(content, name, self.expected, separator, most_rows):
            passed_over = {"title row": grid.title_rows, "repeated header": grid.repeated_headers}
            notes = [f"{name}: passed over {counted(count, what)}." for what, count in passed_over.items() if count]
            yield Source(name, grid.cells, lines=grid.lines, untyped=True, notes=notes)

    def _json(self, text: str, name: str, first_line: int = 1) -> Source:
        values, lines = _json_values(text, name, first_line)
        if len(values) == 1 and isinstance(values[0], dict) and not any(map(is_chat, values[0].values())):
            lists = [part for part in values[0].values() if isinstance(part, list)]
            if len(lists) == 1 and lists[0] and isinstance(lists[0][0], dict):  # such as {"data": [rows]}
                values = lists
            elif lists and len(lists) == len(values[0]) and not name.lower().endswith(("jsonl", "ndjson")):
                return self._object(values[0], name)
        if len(values) == 1 and isinstance(values[0], list) and not is_chat(values[0]):
            return self._rows(values[0], name)
        source = self._rows(values, name)
        source.lines = lines
        return source


def is_large(given: Any) -> bool:
    path = Path(given).expanduser() if isinstance(given, str | os.PathLike) else Path()
    return path.is_file() and path.stat().st_size > STREAMED_FROM_BYTES


def _lines(path: Path) -> Iterator[str]:
    return chain.from_iterable(StringIO(text) for _, text in read_parts(path, PART_CHARACTERS))


def _text_lines(text: str, name: str, first_line: int = 1) -> Source:
    lines = {number: line for number, line in enumerate(text.split("\n"), first_line) if line.strip()}
    return Source(name, pd.DataFrame({"text": list(lines.values())}, dtype=object), lines=list(lines))


def _parquet_parts(path: Path) -> Iterator[dict[str, list[Any]]]:
    try:
        yield from (batch.to_pydict() for batch in parquet.ParquetFile(path).iter_batches(PART_ROWS))
    except (OSError, ValueError) as error:
        raise TuteeError(f"{path} cannot be read as parquet ({cause(error)}).") from None


def _flagged(flags: pd.DataFrame, name: str) -> list[Any]:
    """A column of 0s and 1s for each class, as each row's list of column numbers."""
    if not (flags.isin([0, 1, True, False]) | flags.isna()).all(axis=None):
        raise TuteeError(f"The labels of {name} have several columns, so each must hold 0 or 1 for one class.")
    rows = flags.to_numpy(float, na_value=np.nan)
    return [None if np.isnan(row).all() else np.flatnonzero(row == 1).tolist() for row in rows]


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
    extras.require("datasets", spec)
    import datasets

    _, *name, split = spec.split(":")
    if len(name) not in (1, 2):
        raise TuteeError(f"{spec} names no split. Write hf:NAME:SPLIT or hf:NAME:CONFIG:SPLIT.")
    try:
        return datasets.load_dataset(*name, split=split)
    except (OSError, ValueError) as error:
        raise TuteeError(f"{spec} cannot be loaded ({cause(error)}).") from None
