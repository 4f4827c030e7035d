"""Sentences as words with tags: from CoNLL files, from columns of lists, or from plain text."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Self

import numpy as np
import pandas as pd

from tutee.data.batching import Ragged, within
from tutee.data.inputs import Inputs, hashed, varied
from tutee.errors import TuteeError, shorten

# Scripts without spaces count character by character, and a mark stays with its letter.
_CJK, _MARKS = (
    "\u3040-\u30ff\u3400-\u9fff",
    "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0980-\u0dff\u0e31-\u0e4e",
)
WORD = re.compile(rf"[{_CJK}]|(?:[^\W{_CJK}]|[{_MARKS}])+|\S")
TAG = re.compile(
    r"O|[BIESLU][-_]\S+|ADJ|AD[PV]|AUX|[CS]CONJ|DET|NOUN|PRON|PROPN|PUNCT|VERB|NN[PS]?|VB[DGNPZ]?|DT|IN|JJ"
)
ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\d++"""
DOCUMENT = "-DOCSTART-"
MAX_WORDS = 100_000


@dataclass(frozen=True)
class Words(Inputs):
    words: np.ndarray
    """All sentences' words, end to end."""
    counts: np.ndarray

    @classmethod
    def of(cls, sentences: Sequence[Sequence[str]]) -> Self:
        return cls(np.fromiter(chain.from_iterable(sentences), object), np.array(list(map(len, sentences)), int))

    @cached_property
    def sentences(self) -> Ragged:
        return Ragged(self.counts)

    def __len__(self) -> int:
        return len(self.counts)

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(self.words[self.sentences.items(rows)], self.counts[rows])

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(np.concatenate([part.words for part in parts]), np.concatenate([part.counts for part in parts]))

    def native(self) -> list[list[str]]:
        return [words.tolist() for words in np.split(self.words, self.sentences.starts[1:])]

    def keys(self) -> np.ndarray:
        return hashed((b"\xff".join([word.encode() for word in words]) for words in self.native()), "sentences")

    def identities(self, keys: np.ndarray) -> np.ndarray:
        return hashed(("".join(words).casefold().encode() for words in self.native()), "letters")

    def answer_counts(self) -> np.ndarray:
        return self.counts

    def answer_keys(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return varied(keys.repeat(self.counts), within(self.counts)), np.arange(len(self)).repeat(self.counts)

    def typical(self) -> Self:
        return self.take(np.argsort(self.counts, kind="stable")[[len(self) // 2]])

    def show(self, row: int) -> str:
        return shorten(" ".join(self.take(np.array([row])).words), 400)


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.rstrip("\t ").split("\t")] if "\t" in line.strip() else line.split()


def is_conll(text: str) -> bool:
    """For a .txt or .tsv file, which may as well hold a sentence a line."""
    lines = [_cells(line) for line in text[:20_000].split("\n") if line.strip() and not line.startswith("# ")]
    return (
        sum(len(cells) > 1 and " " not in cells[0] and bool(TAG.fullmatch(cells[-1])) for cells in lines)
        > len(lines) / 2
    )


def parse_conll(text: str, name: str) -> tuple[pd.DataFrame, list[int]]:
    """A word a line with its tag in the last column, and a blank line after a sentence. Also each one's first line."""
    rows: list[dict[str, Any]] = []
    lines, document, columns, opens = [], 0, 0, True
    for number, line in enumerate(text.split("\n"), 1):
        cells = _cells(line)
        if not line.strip() or cells[0] == DOCUMENT:
            document, opens = document + bool(line.strip()), True
            continue
        if opens and re.match(r"#\s*[\w.]+\s*=|# ", line) and not TAG.fullmatch(cells[-1]):
            continue  # a comment
        if len(cells) != (columns := columns or len(cells)):
            raise TuteeError(f"{name}, line {number}, has {len(cells)} columns, and the lines before it {columns}.")
        if opens:
            rows.append({"tokens": [], "tags": [], "document": document})
            lines.append(number)
        rows[-1]["tokens"].append(cells[0])
        rows[-1]["tags"] += cells[1:][-1:]
        opens = False
    frame = pd.DataFrame(rows, columns=["tokens", "tags", "document"])
    if columns > 1 and all(word.isdigit() for word in chain.from_iterable(frame.tokens)):
        raise TuteeError(
            f"The first column of {name} holds numbers. Remove it, so that each line starts with its word."
        )
    return frame if frame.document.nunique() > 1 else frame.drop(columns="document"), lines


def as_list(cell: Any) -> list[Any] | None:
    """A list, also one that was written into a CSV cell. None for other text."""
    if isinstance(cell, list | tuple | np.ndarray):
        return [part.item() if isinstance(part, np.generic) else part for part in cell]
    if not isinstance(cell, str):
        return [] if pd.isna(cell) else None
    if not re.fullmatch(rf"\[\s*+(?:(?:{ITEM})[,\s]*+)*+\]", cell.strip()):
        return None
    try:  # item by item, since NumPy writes no commas, and Python would join its words into one
        return list(map(ast.literal_eval, re.findall(ITEM, cell)))
    except (ValueError, SyntaxError):
        return None
