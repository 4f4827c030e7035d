"""Regression on texts or pairs, as a cross-encoder that reranks does. The student keeps the teacher's scale."""

import math
from typing import Any

import numpy as np
import pandas as pd

from tutee import options as case
from tutee.data.columns import refuse_half_a_pair
from tutee.data.delimited import plain_name
from tutee.data.inputs import Texts
from tutee.data.source import Source
from tutee.errors import TuteeError
from tutee.models import hub
from tutee.tallies import Tally, correlation, ratio
from tutee.workflows.encoders.job import SCORE_NAMES, Job, Part, numbers
from tutee.workflows.encoders.vectors import SEARCH_PAIRS

HOPELESS_CORRELATION = 0.2


class Scores(Job):
    metrics = ("spearman", "pearson", "spearman agreement", "pearson agreement", "same best")
    cases = frozenset({case.WITH_TEXT, case.WITH_LABELS})
    column_names = frozenset(name for group in (*SCORE_NAMES, *SEARCH_PAIRS) for name in group)
    inputs: Texts
    _columns: tuple[list[str], ...] = ()
    on_scale = True
    """The labels are in the teacher's units."""

    def read(self, role: str, source: Source) -> Part:
        part = self.read_rows(role, source, True, SEARCH_PAIRS)
        assert isinstance(part.inputs, Texts)
        self._columns = (*self._columns, self.latest_columns)
        if not self.options.text_column and len(self.latest_columns) == 1:
            refuse_half_a_pair(source.name, self.recipe)
            if plain_name(self.latest_columns[0]) in {query for query, _ in SEARCH_PAIRS}:
                query = self.latest_columns[0]
                raise TuteeError(
                    f"{source.name} has a {query} and no column that is known to go with it. "
                    f"Give --text-column {query},OTHER for pairs, or --text-column {query} to score it alone."
                )
        if part.inputs.values.shape[1] == 2 and not self.group_column:  # a query's passages stay on one side
            part = part._replace(groups=[text.casefold() for text in part.inputs.values[:, 0]])
        return part

    def settle(self, model: Any) -> None:
        if (outputs := model.model.config.num_labels) != 1:
            raise TuteeError(f"{model.name} has {outputs} outputs, and Tutee distils regressors of one.")
        super().settle(model)
        self.given = self.labels = np.concatenate([numbers(part) for part in self.parts.values()])
        if len(np.unique(self.labels[~np.isnan(self.labels)])) == 1:
            self.notes.add("All labels are the same, so they can neither teach nor judge a ranking.")
            self.labels[:] = np.nan
        self.has_label = ~np.isnan(self.labels)

    def columns(self) -> dict[str, Any]:
        return {"text_column": self._columns[0]} if all(own == self._columns[0] for own in self._columns) else {}

    def heed(self, teacher: np.ndarray, known: np.ndarray, train: np.ndarray) -> None:
        """Labels such as 0 and 1 beside a reranker's logits are moved onto its scale."""
        super().heed(teacher, known, train)
        rows = train[self.has_label[train]] if self.has_label[train].any() else known[self.has_label[known]]
        given, theirs = self.given[rows], teacher[rows, 0]
        if len(rows) and np.square(given - theirs).mean() > given.var():
            stretch = theirs.std() / given.std() if given.std() and theirs.std() else 1.0
            self.labels, self.on_scale = (self.given - given.mean()) * stretch + theirs.mean(), False
            self.notes.add(
                "The labels are on another scale than the teacher's scores, and the student keeps the teacher's."
            )

    def adapt(self, student: Any, teacher: Any) -> None:
        own = hub.class_names(student.model)
        hub.relabel(student.model, own, own if len(own) == 1 else ["score"], False)
        config = student.model.config
        # These say whether a pipeline or a CrossEncoder puts the score through a sigmoid.
        for name in ("problem_type", "sentence_transformers", "sbert_ce_default_activation_function"):
            vars(config).pop(name, None)
            if hasattr(teacher.model.config, name):
                setattr(config, name, getattr(teacher.model.config, name))

    def tallies(self, rows: np.ndarray, outputs: np.ndarray) -> dict[str, Tally]:
        own, scored, tallies = outputs[:, 0], self.has_label[rows], {}
        if scored.any():
            right = self.given[rows][scored]
            tallies = {"spearman": correlation(own[scored], right, True), "pearson": correlation(own[scored], right)}
            if self.on_scale:
                errors = ratio(np.square(own[scored] - right), np.ones(len(right)))
                tallies["rmse"] = Tally(errors.rows, lambda sums: math.sqrt(errors.of_sums(sums)))
        if self.teacher is not None:
            theirs = self.teacher[rows, 0]
            tallies["spearman agreement"] = correlation(own, theirs, True)
            tallies["pearson agreement"] = correlation(own, theirs)
            by_query = pd.DataFrame({"own": own, "theirs": theirs}).groupby(self.inputs.values[rows, 0])
            best = by_query.idxmax()[by_query.size() > 1]
            if len(best) and self.inputs.values.shape[1] == 2:
                tallies["same best"] = ratio((best.own == best.theirs).to_numpy(), np.ones(len(best)))
        return tallies

    def is_hopeless(self, scores: Tally) -> bool:
        low, high = scores.interval()  # where few rows are relevant, even a perfect ranking correlates little
        return scores.score <= 0 or (low <= 0 and high < HOPELESS_CORRELATION)

    def agreement(self, inputs: Any, first: np.ndarray, second: np.ndarray) -> tuple[str, float]:
        alike = np.allclose(first, second, 1e-3, 1e-4)
        return "variance explained", 1.0 if alike else float(
            1 - np.square(first - second).mean() / (second.var() or 1e-9)
        )

    def describe(self, row: int, output: np.ndarray) -> str:
        return f"{output.item():.3g}"

    def answers(self, outputs: np.ndarray) -> list[dict[str, Any]]:
        return [{"score": score} for score in outputs[:, 0].tolist()]
