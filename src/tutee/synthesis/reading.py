"""The user's files for a synthesis: prompts, lists of topics or principles, and evaluation rows."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tutee import files
from tutee.data.columns import Columns
from tutee.data.dialogues import Dialogue, TextReader
from tutee.data.read import Reader
from tutee.errors import TuteeError, flag, listed
from tutee.synthesis.drafts import Draft
from tutee.teachers.chat import EMPTY, Reply

TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".xlsx")
MAX_ITEM, TEMPLATE_FROM = 4000, 3


def without_template(prompts: Sequence[str]) -> list[str]:
    """Less the words with which all of them begin and end, as those make no two of them alike."""
    distinct = list(set(filter(None, prompts)))
    if len(distinct) < TEMPLATE_FROM:
        return list(prompts)
    first = re.sub(r"\w+$", "", os.path.commonprefix(distinct))  # noqa: RUF071 - by characters, as meant
    last = re.sub(r"\w+$", "", os.path.commonprefix([text[len(first) :][::-1] for text in distinct]))  # noqa: RUF071
    return [text[len(first) : len(text) - len(last)] for text in prompts]


@dataclass
class Given:
    """The user's own prompts, in their order."""

    drafts: list[Draft]
    endless = False
    taken = 0

    def more(self, wanted: int) -> list[Draft]:
        self.taken += wanted
        return self.drafts[self.taken - wanted : self.taken]


def _dialogues(reader: TextReader, given: Any, option: str) -> Iterator[Dialogue]:
    return (row for row in reader.read(given, option) if isinstance(row, Dialogue))


def prompts(reader: TextReader, given: Any, origin: dict[str, Any], draw: int) -> Given:
    drafts = [
        Draft(
            row.prompt,
            origin | {"source": _short(row.place)},
            draw=draw,
            reference=row.answer,
            flaw=None if row.turns else EMPTY,
        )
        for row in _dialogues(reader, given, "data")
    ]
    return _with_own_words(drafts)


def finished_rows(reader: TextReader, given: Any, skipped: Sequence[str]) -> Given:
    """Rows to filter as they are. In a file without answers, each text is a whole row."""
    read: list[tuple[Any, dict[str, Any]]] = []
    for source in reader.sources(given, "data"):
        rows = list(reader.rows(source))
        frame = source.content
        assert isinstance(frame, pd.DataFrame)
        frame = frame if source.labels is None else frame.assign(completion=source.labels)
        read += zip(rows, frame.astype(object).where(frame.notna(), None).to_dict("records"), strict=True)
    documents, drafts = all(row.answer is None for row, _ in read), []
    for row, record in read:
        drafts.append(Draft(row.prompt, {"source": _short(row.place)}, is_document=documents, record=record))
        drafts[-1].take(Reply((row.turns[-1].text if row.turns and documents else row.answer) or ""), skipped)
    return _with_own_words(drafts)


def _short(place: str) -> str:
    """The file may be published, so it names no folder of the user's."""
    return Path(place).name


def _with_own_words(drafts: list[Draft]) -> Given:
    whole = ("" if draft.is_document else "\n".join(turn.text for turn in draft.turns) for draft in drafts)
    for draft, words in zip(drafts, without_template(list(whole)), strict=True):
        draft.own_words = words
    return Given(drafts)


def seed_tasks(given: Any) -> list[str]:
    rows = _dialogues(TextReader(texts_are="prompts"), given, "seed_tasks")
    if not (tasks := list(dict.fromkeys(row.prompt[-1].text.strip() for row in rows if row.turns))):
        raise TuteeError("--seed-tasks has no task.")
    return tasks


def items(given: Any, option: str) -> list[str]:
    """A list, a table with a column named like the option, or a text with an item on each line."""
    path = Path(given).expanduser() if isinstance(given, str | os.PathLike) else None
    if path and path.suffix.lower() not in TABLES:
        files.refuse_null_bytes(text := files.read_text(path), path)
        lines = [
            re.sub(r"^\s*([-*•]|\d+[.)])\s+", "", line) for line in text.splitlines() if not re.match(r"#+\s|```", line)
        ]
    else:
        names = ((option, option.removesuffix("s")), ("text",))
        source = Reader({name for group in names for name in group}).read(given, option)
        frame = source.content if isinstance(source.content, pd.DataFrame) else pd.DataFrame()
        if (column := Columns(frame, source.name).usual(names, option)) is None:
            raise TuteeError(f"{source.name} has no column {names[0][1]}. It has: {listed(frame.columns)}.")
        lines = list(map(str, frame[column].dropna()))
    found = list(dict.fromkeys(filter(None, map(str.strip, lines))))
    if not found or max(map(len, found)) > MAX_ITEM:
        raise TuteeError(f"{flag(option)} must hold one or more lines, each of at most {MAX_ITEM:,} characters.")
    return found


def evaluation_texts(given: Any) -> list[tuple[str, str]]:
    """Every text of every column, so that none has to be named: whole, and without its column's template."""
    columns: dict[Any, list[str]] = defaultdict(list)

    def collect(name: Any, cell: Any) -> None:
        if isinstance(cell, str):
            columns[name].append(cell)
        elif isinstance(cell, Mapping):
            for key, part in cell.items():
                collect((name, key, str(cell.get("role"))), part)
        elif isinstance(cell, list | tuple | np.ndarray):
            for part in cell:
                collect(name, part)

    for source in TextReader().sources(given, "eval_data"):
        for name, cells in source.content.items() if isinstance(source.content, pd.DataFrame) else ():
            collect(name, cells.tolist())
    if not columns:
        raise TuteeError("--eval-data holds no text.")
    return [pair for texts in columns.values() for pair in zip(texts, without_template(texts), strict=True)]
