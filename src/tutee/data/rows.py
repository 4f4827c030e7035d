"""All of a run's sources as one pool of rows: inputs, labels, groups, and where each came from."""

import sys
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from tutee.data.cells import is_numeric, typed_table
from tutee.data.columns import LABEL_NAMES, PAIR_NAMES, TEXT_LABEL_NAMES, Columns
from tutee.data.images import Images
from tutee.data.inputs import Inputs, Table, Tensors, Texts
from tutee.data.labels import NO_LABEL, ClassIndex, canonical, same_classes, unnamed
from tutee.data.source import Source
from tutee.data.spool import Spool, SpooledTexts
from tutee.errors import TuteeError, counted, listed
from tutee.files import encodable

MAX_CHARACTERS, SENTENCE_WORDS = 1_000_000, 4


@dataclass(frozen=True)
class Wanted:
    """What the options and the models say about the columns."""

    text: bool
    text_columns: Sequence[str] | None = None
    feature_columns: Sequence[Any] | None = None
    label_column: str | None = None
    group_column: str | None = None
    classes: Sequence[str] = ()
    numeric: Mapping[Any, bool] = field(default_factory=dict)
    """Columns that a model is known to read as numbers, or as text."""
    multi_label: bool = False
    keep_empty: bool = False


@dataclass
class _Part:
    """What is taken from one source."""

    role: str
    source: Source
    inputs: Inputs
    kept: np.ndarray
    columns: list[Any]
    label_column: Any = None


class Rows:
    def __init__(self, sources: Mapping[str, Source], wanted: Wanted, scratch: Path | None = None) -> None:
        """`sources` are keyed by the option that gave them. The texts of a large file are kept in `scratch`."""
        self.wanted = wanted
        self.notes = [note for source in sources.values() for note in source.notes]
        self._parts: list[_Part] = []
        self._empty: list[tuple[int, str]] = []
        spool: Spool[list[str]] = Spool(scratch or Path())
        for role, source in sources.items():
            self._parts += [self._select(role, source)] if source.rest is None else self._streamed(role, source, spool)
            if not any(len(part.kept) for part in self._parts if part.role == role):
                raise TuteeError(f"{source.name} has no text in the column {listed(self._parts[-1].columns)}.")
            if self._empty:
                self.notes.append(
                    f"Skipped {counted(sum(n for n, _ in self._empty), 'row')} without text; the first is "
                    f"{self._empty[0][1]}."
                )
                self._empty.clear()
        self._starts = np.cumsum([0, *(len(part.inputs) for part in self._parts)])
        self.skipped = sum(len(p.source.content) - len(p.kept) + p.source.skipped for p in self._parts)
        self.inputs, self.notes = self._join(), list(dict.fromkeys(self.notes))

    @cached_property
    def keys(self) -> np.ndarray:
        return self.inputs.keys()

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def columns(self) -> list[str]:
        return [str(column) for column in self._parts[0].columns]

    def of(self, role: str) -> np.ndarray:
        """The rows that one option gave."""
        spans = [range(*self._starts[i : i + 2]) for i, part in enumerate(self._parts) if part.role == role]
        return np.arange(spans[0].start, spans[-1].stop) if spans else np.zeros(0, int)

    def place(self, row: int) -> str:
        index = int(np.searchsorted(self._starts, row, "right")) - 1
        part = self._parts[index]
        return part.source.place(part.kept[row - self._starts[index]])

    def _select(self, role: str, source: Source) -> _Part:
        wanted, frame = self.wanted, source.content
        if not isinstance(frame, pd.DataFrame):
            if wanted.text:
                held = "images" if isinstance(frame, Images) else "numbers"
                raise TuteeError(f"{source.name} holds {held}, and the model reads text.")
            return _Part(role, source, frame, np.arange(len(frame)), [])
        columns = Columns(frame, source.name)
        first = self._parts[0].columns if self._parts else None
        group = columns.find(wanted.group_column) if wanted.group_column else None
        if wanted.text:
            chosen = columns.texts(wanted.text_columns)
            if list(frame.columns) == list(PAIR_NAMES[0]) and self._holds_classes(frame[chosen[-1]]):
                chosen = chosen[:1]  # a list of (text, label)
            label = self._label_column(role, source, columns, [*chosen, group])
            self._note_unused(
                role, source, columns, [*chosen, label, group], label is not None or source.labels is not None
            )
            texts, kept = self._texts(source, frame[chosen])
            return _Part(role, source, texts, kept, chosen, label)
        if source.untyped and _looks_like_data(frame.columns):
            raise TuteeError(f"{source.name} has no header: its first row is numbers. Add a row of column names.")
        names = first or wanted.feature_columns
        chosen = columns.features(names, ()) if names else []
        label = self._label_column(role, source, columns, [*chosen, group])
        if not names:
            answers = [*self._flag_columns(columns, wanted.classes), *_repeating(frame, source.labels)]
            names = chosen = columns.features(None, [label, group, *answers])
            self.notes.append(f"The features are: {listed(chosen, 30)}. --feature-columns chooses others.")
        if label in chosen:
            raise TuteeError(f"The column {label} of {source.name} cannot be both the label and a feature.")
        # A saved model knows the column 0 as "0", and a teacher is to get it as the user has it.
        spelled = first or [own if str(own) == name else name for own, name in zip(chosen, names, strict=True)]
        table = Table(frame[chosen].set_axis(spelled, axis=1))
        return _Part(role, source, table, np.arange(len(frame)), spelled, label)

    def _note_unused(self, role: str, source: Source, columns: Columns, taken: list[Any], has_labels: bool) -> None:
        """Where Tutee chose the columns, and passed over what may be a second text or the labels."""
        wanted = self.wanted
        if role == "unlabelled" or any(part.role == role for part in self._parts):
            return
        texts = [] if wanted.text_columns else columns.unused(taken, SENTENCE_WORDS)
        labels = [] if has_labels else [name for name in columns.unused(taken) if name not in texts]
        remedies = ["--text-column a,b reads a pair"] * bool(texts) + ["--label-column names the labels"] * bool(labels)
        if remedies:
            self.notes.append(
                f"{source.name}: does not use the column {listed(texts + labels)}; {', and '.join(remedies)}."
            )

    def _streamed(self, role: str, first: Source, spool: Spool[list[str]]) -> list[_Part]:
        """Of each part only the labels and the groups stay in memory. In JSON Lines, a part may lack any column."""
        wanted, parts, seen = self.wanted, list[_Part](), set[str]()
        named = given = [name for name in (wanted.label_column, wanted.group_column) if name]
        passed_over = set[Any]()
        for source in chain([first], first.rest or ()):
            frame = source.content
            assert isinstance(frame, pd.DataFrame)
            seen.update(name for name in named if Columns(frame, source.name).find(name) is not None)
            needed = [*named, *(parts[0].columns if parts else ())]
            source.content = frame = frame.assign(
                **{n: None for n in needed if Columns(frame, source.name).find(n) is None}
            )
            part, columns = self._select(role, source), Columns(frame, source.name)
            if part.label_column in passed_over:
                raise TuteeError(
                    f"Only parts of the column {part.label_column} of {source.name} hold classes. Choose with "
                    f"--label-column."
                )
            if part.label_column is None:
                passed_over |= {
                    name for name, cells in frame.items() if (cells.notna() & (cells.astype(str) != "")).any()
                }
            elif not self.wanted.label_column:  # the first choice holds for the whole file
                self.wanted, named = replace(wanted, label_column=part.label_column), [*named, part.label_column]
            assert isinstance(part.inputs, Texts)
            self.notes += source.notes
            kept = [part.label_column, *map(columns.find, named), *self._flag_columns(columns, wanted.classes)]
            source.content = frame[[name for name in dict.fromkeys(kept) if name is not None]].map(_interned)
            source.lines = source.lines and array("q", source.lines)
            parts.append(replace(part, inputs=Texts(SpooledTexts.holding(spool, part.inputs.values))))
        self.wanted = wanted
        needed = given if role == "data" else [] if role == "unlabelled" else given[: bool(wanted.label_column)]
        if lacking := [name for name in needed if name not in seen]:
            raise TuteeError(f"{first.name} has no column {lacking[0]}.")
        return parts

    def _holds_classes(self, cells: pd.Series) -> bool:
        return {""} != _values(cells) <= {"", *map(canonical, self.wanted.classes)}

    def _flag_columns(self, columns: Columns, classes: Sequence[str]) -> list[Any]:
        """For multi-label data, a column of 0s and 1s named after each class, if there is one for each."""
        found = [columns.find(name) for name in classes if self.wanted.multi_label]
        return [] if None in found or (unnamed(classes) and not self.wanted.text) else found

    def _label_column(self, role: str, source: Source, columns: Columns, taken: list[Any]) -> Any:
        wanted = self.wanted
        if role == "unlabelled" and (wanted.text or self._parts or wanted.feature_columns):
            return None
        if source.labels is not None:
            return None
        if wanted.label_column:
            return columns.require(wanted.label_column, "label_column")
        usual = columns.usual(TEXT_LABEL_NAMES if wanted.text else LABEL_NAMES, "label_column", taken)
        if usual is not None or not wanted.classes:
            return usual
        # A column of another name is the label if it holds the classes' names and nothing else. Ids prove
        # less, so they count only in the one column that the teacher is known not to read.
        others = [
            name for name in columns.frame.columns.drop_duplicates(keep=False) if name not in taken and name != ""
        ]
        if any(canonical(name).isdigit() for name in wanted.classes) and (wanted.text or not wanted.feature_columns):
            return None
        found = [name for name in others if self._holds_classes(columns.frame[name])]
        if len(found) > 1 and role != "unlabelled":
            raise TuteeError(f"{source.name} has classes in {listed(found)}. Choose with --label-column {found[0]}.")
        self.notes += [f"{source.name}: took the column {name} as the label." for name in found]
        return next(iter(found), None)

    def _texts(self, source: Source, frame: pd.DataFrame) -> tuple[Texts, np.ndarray]:
        values = frame.to_numpy(object, copy=True)
        for (row, column), cell in np.ndenumerate(values):
            if type(cell) is not str:
                if isinstance(cell, list | dict | bytes | np.ndarray):
                    raise TuteeError(f"{source.place(row)}: the text is a {type(cell).__name__}. Write it as text.")
                cell = "" if pd.isna(cell) else str(cell)
            if len(cell) > MAX_CHARACTERS:
                raise TuteeError(f"{source.place(row)}: the text is over {MAX_CHARACTERS:,} characters. Split it.")
            values[row, column] = encodable(cell).strip()
        empty = (values == "").all(1) & (not self.wanted.keep_empty)
        if empty.any():
            self._empty.append((int(empty.sum()), source.place(int(empty.argmax()))))
        return Texts(values[~empty]), np.flatnonzero(~empty)

    def _join(self) -> Inputs:
        kinds = {type(part.inputs) for part in self._parts}
        if len(kinds) > 1:
            names = listed(f"{part.source.name} ({type(part.inputs).__name__.lower()})" for part in self._parts)
            raise TuteeError(f"The data comes in different forms: {names}. Give all of it in one form.")
        numeric = dict(self.wanted.numeric)
        # Each file writes numbers in its own way, and the first says which columns hold them.
        for part in sorted(self._parts, key=lambda part: part.source.untyped):
            if isinstance(part.inputs, Table):
                part.inputs = Table(typed_table(part.inputs.frame, part.source, numeric))
                numeric = {name: is_numeric(cells) for name, cells in part.inputs.frame.items()} | numeric
        joined = kinds.pop().join([part.inputs for part in self._parts])
        if isinstance(joined, Tensors) and (row := joined.first_row_with(torch.isinf)) is not None:
            raise TuteeError(f"{self.place(row)} holds an infinite value. Correct it.")
        return joined

    def label_names(self) -> list[str] | None:
        """The names that a data set gives its class ids."""
        return next(
            (p.source.label_names[p.label_column] for p in self._parts if p.label_column in p.source.label_names), None
        )

    def written_labels(self) -> list[Any]:
        """Every row's label as the user wrote it."""
        return [label for part in self._parts for label in self._written(part, ())]

    def _written(self, part: _Part, classes: Sequence[str]) -> list[Any]:
        source, frame = part.source, part.source.content
        labels = source.labels if part.role != "unlabelled" else None
        if labels is None and part.role != "unlabelled" and isinstance(frame, pd.DataFrame):
            flags = self._flag_columns(Columns(frame, source.name), classes)
            if part.label_column is not None:
                labels = frame[part.label_column].tolist()
            elif flags:
                labels = frame[flags].to_numpy(object).tolist()
        if labels is None:
            return [None] * len(part.kept)
        names = source.label_names.get(part.label_column)
        if names and (not classes or same_classes(names, classes) or not (unnamed(names) or unnamed(classes))):
            labels = [_named(label, names) for label in labels]
        return [labels[row] for row in part.kept]

    def labels(self, classes: Sequence[str]) -> np.ndarray:
        written = [label for part in self._parts for label in self._written(part, classes)]
        index = ClassIndex(classes)
        return index.several(written, self.place) if self.wanted.multi_label else index.single(written, self.place)

    @cached_property
    def groups(self) -> np.ndarray | None:
        """A number for each row's group; negative for a row in none."""
        return pd.factorize(np.array(self.group_names(), object))[0] if self.wanted.group_column else None

    def group_names(self) -> list[str | None]:
        wanted = self.wanted.group_column
        if wanted is None:
            return [None] * len(self)
        values: list[str | None] = []
        for part in self._parts:
            frame, given = part.source.content, part.source.groups
            if isinstance(frame, pd.DataFrame):
                columns = Columns(frame, part.source.name)
                name = columns.require(wanted, "group_column") if part.role == "data" else columns.find(wanted)
                given = None if name is None else frame[name].tolist()
            elif given is None and part.role == "data":
                raise TuteeError(f"{part.source.name} has no column {wanted}. Give it as a dict with that key.")
            values += [canonical(given[row]) or None if given else None for row in part.kept]
        return values


def _interned(cell: Any) -> Any:
    return sys.intern(cell) if type(cell) is str else cell


def _named(label: Any, names: list[str]) -> Any:
    if isinstance(label, list):
        return [_named(part, names) for part in label]
    return names[int(label)] if canonical(label) not in ("", str(NO_LABEL)) else None


def _repeating(frame: pd.DataFrame, labels: list[Any] | None) -> list[Any]:
    """The columns that repeat labels which were given apart."""
    if labels is None:
        return []
    names = {name for group in LABEL_NAMES for name in group[:2]}
    return [name for name, cells in frame.items() if canonical(name) in names or cells.tolist() == labels]


def _values(cells: pd.Series) -> set[str]:
    return set(map(canonical, cells.astype(object).where(cells.notna(), "").map(str).unique()))


def _looks_like_data(header: pd.Index) -> bool:
    """Mostly numbers, and not the 0, 1, 2 that pandas writes over an array."""
    numbers = pd.to_numeric(pd.Series(header).str.replace(",", "."), errors="coerce").dropna()
    return len(numbers) > len(header) / 2 and not (numbers.diff().dropna() == 1).all()
