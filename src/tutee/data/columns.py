"""Which column of a table is the text, the label or a feature."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from tutee.data.delimited import plain_name
from tutee.errors import TuteeError, flag, listed, nearest

PAIR_NAMES = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("sentence_1", "sentence_2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("question", "sentence"),
    ("query", "passage"),
)
# In each of these, a name of an earlier group wins, and two names of one group are ambiguous.
TEXT_NAMES = (
    ("text",),
    ("sentence", "review", "comment", "message", "tweet", "utterance", "content", "document", "query", "question"),
    ("passage",),
)
LABEL_NAMES = (("label", "labels"), ("target", "class", "y"))
TEXT_LABEL_NAMES = (LABEL_NAMES[0], (*LABEL_NAMES[1], "category", "intent", "sentiment", "topic"))

USUAL_NAMES = {name for group in (*PAIR_NAMES, *TEXT_NAMES, *TEXT_LABEL_NAMES) for name in group}


class Columns:
    """Looks columns up by name, whatever their case and spaces."""

    def __init__(self, frame: pd.DataFrame, name: str) -> None:
        self.frame, self.name = frame, name
        self._spellings: dict[str, list[Any]] = {}
        for column in frame.columns:
            self._spellings.setdefault(plain_name(column), []).append(column)

    def find(self, wanted: object) -> Any:
        matches = self._spellings.get(plain_name(wanted), [])
        if len(matches) > 1 and matches.count(wanted) != 1:
            raise TuteeError(f"{self.name} has {len(matches)} columns named {wanted}. Rename all but one.")
        return wanted if len(matches) > 1 else next(iter(matches), None)

    def require(self, wanted: object, option: str) -> Any:
        found = self.find(wanted)
        if found is None:
            guess = nearest(str(wanted), map(str, self.frame.columns))
            hint = f"Did you mean {guess}?" if guess else f"See {flag(option)}."
            raise TuteeError(f"{self.name} has no column {wanted}. It has: {listed(self.frame.columns)}. {hint}")
        return found

    def usual(self, groups: Sequence[Sequence[str]], option: str, taken: Iterable[Any] = ()) -> Any:
        spoken_for = set(taken)
        for group in groups:
            found = [column for column in map(self.find, group) if column is not None and column not in spoken_for]
            if len(found) > 1:
                what = option.replace("_", " ")
                raise TuteeError(
                    f"{self.name} has more than one possible {what}: {listed(found)}. "
                    f"Choose with {flag(option)} {found[0]}."
                )
            if found:
                return found[0]
        return None

    def usual_texts(self) -> list[Any]:
        for pair in PAIR_NAMES:
            if None not in (found := [self.find(name) for name in pair]):
                return found
        single = self.usual(TEXT_NAMES, "text_column")
        return [] if single is None else [single]

    def texts(self, wanted: Sequence[str] | None) -> list[Any]:
        if wanted is not None and len(wanted) > 2:
            raise TuteeError(f"--text-column takes one column, or two for pairs, not {listed(wanted)}.")
        # Texts given as a plain list have no names of their own.
        if wanted is not None and list(self.frame.columns) != list(PAIR_NAMES[0][: len(wanted)]):
            return [self.require(name, "text_column") for name in wanted]
        if found := self.usual_texts():
            return found
        wordiness = self.frame.head(100).map(lambda cell: len(str(cell))).sum().to_numpy()
        raise TuteeError(
            f"{self.name} has no text column. It has: {listed(self.frame.columns)}. "
            f"Choose one with --text-column {listed([self.frame.columns[wordiness.argmax()]])}, "
            "or add a header if its first row is data."
        )

    def unused(self, taken: Iterable[Any], least_words: int = 1) -> list[Any]:
        """The other columns of words, which may be what the user meant. Ids and numbers are none."""
        spoken_for, first = set(taken), self.frame.head(20)

        def has_words(cells: pd.Series) -> bool:
            counts = [len(re.findall(r"\b[^\W\d]{2,}\b", cell)) for cell in cells if isinstance(cell, str)]
            return sum(counts) >= least_words * len(cells) * 0.8 > 0

        return [name for name, cells in first.items() if name not in spoken_for and has_words(cells)]

    def features(self, wanted: Sequence[Any] | None, taken: Iterable[Any]) -> list[Any]:
        if wanted is not None:
            return [self.require(name, "feature_columns") for name in wanted]
        spoken_for = {*taken, "", "Unnamed: 0"}  # the last two are row numbers that pandas saved
        found = [self.find(column) for column in self.frame.columns if column not in spoken_for]
        if not found:
            raise TuteeError(f"{self.name} has no columns of features. It has: {listed(self.frame.columns)}.")
        return found


def refuse_half_a_pair(name: str, recipe: Mapping[str, Any]) -> None:
    """For rows of one text. `recipe` holds the options of the run that made the model."""
    if len(trained := recipe.get("text_column") or ()) == 2 and not isinstance(trained, str):
        raise TuteeError(
            f"The model was trained on pairs ({listed(trained)}), and {name} gives one text a row. "
            "Give --text-column a,b, or name one column if you mean that."
        )
