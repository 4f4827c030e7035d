"""What a kind of encoder decides for itself: how rows are read, what is learnt, and how it is scored and answered."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tutee import progress
from tutee.data.batching import Ragged
from tutee.data.cells import typed_cells
from tutee.data.columns import USUAL_NAMES, Columns
from tutee.data.delimited import plain_name
from tutee.data.inputs import Inputs
from tutee.data.read import Reader
from tutee.data.rows import Rows, Wanted
from tutee.data.source import Source
from tutee.objectives.soft_targets import NumberTargets, Targets
from tutee.options import RunOptions
from tutee.tallies import Tally


class Part(NamedTuple):
    """What one option gave."""

    inputs: Inputs
    labels: Sequence[Any]
    groups: Sequence[Any]
    """None for a row in none."""
    place: Callable[[int], str]


class Job(ABC):
    metrics: tuple[str, ...]
    """Those that can be headlined. The first that the rows allow is the default."""
    cases: frozenset[str]
    column_names: frozenset[str] = frozenset()
    reads_words = False
    target_kind: type[Targets] = NumberTargets
    teacher_weight, temperature = 0.5, 1.0
    labels: np.ndarray
    """For each answer."""
    teacher: np.ndarray | None = None

    def __init__(self, options: RunOptions, data: Mapping[str, Any], recipe: Mapping[str, Any]) -> None:
        """`recipe` holds the options of the run that made the model, whose columns are used where the data has them."""
        self.options, self.recipe, self.notes, self.skipped = options, recipe, progress.Notes(), 0
        self.answering = "data" not in data
        """Each row is to be answered, so none is skipped or repeated."""
        self.label_column, self.group_column = (getattr(options, n, None) for n in ("label_column", "group_column"))
        named = (*(options.text_column or recipe.get("text_column") or ()), self.label_column, self.group_column)
        expected = USUAL_NAMES | self.column_names | {plain_name(name) for name in named if name}
        reader = Reader(expected, self.label_column, self.group_column, words=self.reads_words)
        self.parts = {
            role: self.read(role, reader.read(given, role)) for role, given in data.items() if given is not None
        }

    @abstractmethod
    def read(self, role: str, source: Source) -> Part: ...

    def as_trained(self, columns: Columns, option: str) -> Any:
        """The option's value in the model's run, if the data has those columns."""
        value = self.recipe.get(option)
        return value if value and None not in map(columns.find, [value] if isinstance(value, str) else value) else None

    def read_rows(self, role: str, source: Source, text: bool, pairs: Sequence[Sequence[str]] = ()) -> Part:
        """As a classifier's. `pairs` are further names that two columns of texts may have."""
        texts, label = self.options.text_column, self.label_column
        if isinstance(source.content, pd.DataFrame):
            columns = Columns(source.content, source.name)
            usual = (list(names) for names in pairs if None not in map(columns.find, names))
            texts = texts or self.as_trained(columns, "text_column") or next(usual, None)
            if role != "unlabelled":
                label = (
                    label
                    or self.as_trained(columns, "label_column")
                    or columns.usual(SCORE_NAMES, "label_column", texts or ())
                )
        rows = Rows({role: source}, Wanted(text, texts, None, label, self.group_column, keep_empty=self.answering))
        self.notes.add(*rows.notes)
        self.skipped += rows.skipped
        self.latest_columns = rows.columns
        return Part(rows.inputs, rows.written_labels(), rows.group_names(), rows.place)

    def settle(self, model: Any) -> None:
        """Pool the rows, now that the model is known. A subclass then fills in the labels."""
        parts = self.parts.values()
        self.inputs = type(next(iter(parts)).inputs).join([part.inputs for part in parts])
        self.keys = self.inputs.keys()
        self.identities = self.inputs.identities(self.keys)
        ends = np.cumsum([len(part.inputs) for part in parts])
        self.roles = dict(zip(self.parts, np.split(np.arange(len(self.inputs)), ends[:-1]), strict=True))
        groups = pd.factorize(np.fromiter((group for part in parts for group in part.groups), object))[0]
        self.groups = groups if groups.max() >= 0 else None
        counts = self.inputs.answer_counts()
        self.words = None if counts is None else Ragged(counts)
        self.has_label = np.zeros(len(self.inputs), bool)
        self.labels = np.full(len(self.inputs), np.nan, np.float32)

    def columns(self) -> dict[str, Any]:
        """The options that name the columns which were found, where a later `predict` must know them."""
        return {}

    def place(self, row: int) -> str:
        role = next(role for role, rows in self.roles.items() if row <= rows[-1])
        return self.parts[role].place(row - self.roles[role][0])

    def answers_of(self, rows: np.ndarray) -> np.ndarray:
        return self.words.items(rows) if self.words else rows

    def heed(self, teacher: np.ndarray, known: np.ndarray, train: np.ndarray) -> None:
        """Take note of the teacher's outputs, which are there for the rows `known`."""
        self.teacher = teacher

    @abstractmethod
    def adapt(self, student: Any, teacher: Any) -> None:
        """Give an untrained student outputs of the teacher's shape."""

    def prime(self, student: Any, teacher: Any, rows: np.ndarray) -> None:  # noqa: B027
        """Start it from what the teacher's outputs on these training rows tell."""

    @abstractmethod
    def tallies(self, rows: np.ndarray, outputs: np.ndarray) -> dict[str, Tally]:
        """A model's scores from its outputs on these rows. Those against the teacher have names in `AGREEMENTS`."""

    def is_hopeless(self, scores: Tally) -> bool:
        """Whether a teacher with this score against the labels has nothing to teach."""
        return False

    @abstractmethod
    def agreement(self, inputs: Any, first: np.ndarray, second: np.ndarray) -> tuple[str, float]:
        """How alike two models' outputs for some inputs are, at most 1, and the name of that measure."""

    def gap(self, own: np.ndarray, theirs: np.ndarray) -> float:
        """How far two models are apart on one row."""
        return float(np.square(own - theirs).sum())

    @abstractmethod
    def describe(self, row: int, output: np.ndarray) -> str:
        """One row's answers, for the report."""

    @abstractmethod
    def answers(self, outputs: np.ndarray) -> list[dict[str, Any]]:
        """What `predict` prints."""


SCORE_NAMES = (
    ("label", "labels"),
    ("score", "similarity", "similarity_score", "relevance", "relevant", "rating", "target"),
)


def numbers(part: Part) -> np.ndarray:
    """Its labels, with NaN for none."""
    return typed_cells(pd.Series(part.labels, dtype=object, name="of scores"), part.place, True).to_numpy(
        np.float32, copy=True
    )
