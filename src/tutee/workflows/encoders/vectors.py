"""Embedding models. The student's vectors are in the teacher's space, so the teacher's index still works."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tutee import options as case
from tutee.data.delimited import plain_name
from tutee.data.images import Images
from tutee.data.inputs import Texts
from tutee.data.labels import canonical
from tutee.data.source import Source
from tutee.errors import TuteeError
from tutee.models import hub
from tutee.models.adapters import fitted_linear
from tutee.tallies import Tally, correlation, ratio
from tutee.workflows.encoders.job import SCORE_NAMES, Job, Part, numbers

SEARCH_PAIRS = (
    *(("query", passage) for passage in ("passage", "document", "doc", "context", "positive", "answer", "text")),
    *(("question", passage) for passage in ("passage", "document", "doc", "context", "answer")),
    ("anchor", "positive"),
)
NEIGHBOURS, MAX_INDEXED, MAX_QUERIES = 10, 100_000, 5000
FITTED_ROWS = 2048
DISTANCES = {"euclidean": 2, "manhattan": 1}


class Vectors(Job):
    metrics: tuple[str, ...] = ("recall@10", "cosine")
    similarity = "cosine"

    def read_rows(self, role: str, source: Source, text: bool, pairs: Sequence[Sequence[str]] = ()) -> Part:
        part = super().read_rows(role, source, text, pairs)
        if (
            role == "data"
            and len(self.latest_columns) < 2
            and any(isinstance(own, list) or canonical(own) for own in part.labels)
        ):
            self.notes.add(
                f"{source.name} has labels, and they are not used: the teacher gives vectors, and so will the student. "
                "For a classifier, give a trained one as --teacher, or this model as the --student of --teacher ema."
            )
        return part

    def settle(self, model: Any) -> None:
        super().settle(model)
        self.is_query = self.is_passage = np.ones(len(self.inputs), bool)

    def heed(self, teacher: np.ndarray, known: np.ndarray, train: np.ndarray) -> None:
        super().heed(teacher, known, train)
        passages = known[self.is_passage[known]] if self.is_passage[known].any() else known
        self.indexed = passages[np.unique(self.identities[passages], return_index=True)[1]][:MAX_INDEXED]

    def _needs_projection(self, student: Any, teacher: Any) -> bool:
        return getattr(self.options, "student", None) is not None or hub.width(student.model) != hub.width(
            teacher.model
        )

    def adapt(self, student: Any, teacher: Any) -> None:
        if self._needs_projection(student, teacher):
            student.unproject()
            row = self.inputs.take(np.zeros(1, int))
            student.project(torch.nn.Linear(*(model.logits(row).shape[1] for model in (student, teacher))), teacher)

    def prime(self, student: Any, teacher: Any, rows: np.ndarray) -> None:
        if self._needs_projection(student, teacher):
            assert self.teacher is not None
            rows = rows[np.argsort(self.keys[rows], kind="stable")[: FITTED_ROWS // (4 if student.reads_images else 1)]]
            student.unproject()
            own = student.logits(self.inputs.take(rows), student.arithmetic("auto").precision)
            student.project(fitted_linear(torch.from_numpy(own), torch.from_numpy(self.teacher[rows])), teacher)

    @cached_property
    def _index(self) -> Tensor:
        assert self.teacher is not None
        vectors = torch.from_numpy(self.teacher[self.indexed])
        return torch.nn.functional.normalize(vectors) if self.similarity == "cosine" else vectors

    def nearest(self, rows: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """Each query's neighbours in the teacher's index, less itself."""
        found, identities, power = (
            [],
            self.identities[self.indexed],
            DISTANCES.get(self.similarity),
        )
        for part in np.array_split(np.arange(len(rows)), -(-len(rows) // 256)):
            queries = torch.from_numpy(vectors[part])
            scores = -torch.cdist(queries, self._index, power) if power else queries @ self._index.T
            own = np.searchsorted(identities, self.identities[rows[part]]).clip(max=len(identities) - 1)
            itself = np.flatnonzero(identities[own] == self.identities[rows[part]])
            scores[itself, own[itself]] = -torch.inf
            found.append(scores.topk(max(1, min(NEIGHBOURS, len(identities) - 1))).indices.numpy())
        return self.indexed[np.concatenate(found)]

    def tallies(self, rows: np.ndarray, outputs: np.ndarray) -> dict[str, Tally]:
        if self.teacher is None:
            return {}
        # Some models put all vectors in one narrow cone, where even a constant one has a cosine of 0.9.
        centre = self.teacher[self.indexed].mean(0) * (len(self.indexed) > 1)
        tallies = {"cosine": ratio(_cosines(outputs - centre, self.teacher[rows] - centre), np.ones(len(rows)))}
        asked = np.flatnonzero(self.is_query[rows] | ~self.is_query[rows].any())
        asked = asked[np.unique(self.identities[rows[asked]], return_index=True)[1]][:MAX_QUERIES]
        if len(asked) and len(self.indexed) > 2 * NEIGHBOURS:
            own, theirs = (self.nearest(rows[asked], vectors[asked]) for vectors in (outputs, self.teacher[rows]))
            found = (own[:, :, None] == theirs[:, None]).sum((1, 2))
            tallies["recall@10"] = ratio(found, np.full(len(asked), NEIGHBOURS))
        return tallies

    def agreement(self, inputs: Any, first: np.ndarray, second: np.ndarray) -> tuple[str, float]:
        """About their common mean, since some models put all vectors in one narrow cone."""
        centre = second.mean(0) * (len(second) > 1)
        return "mean cosine, centred", float(_cosines(first - centre, second - centre).mean())

    def describe(self, row: int, output: np.ndarray) -> str:
        nearest = int(self.nearest(np.array([row]), output)[0, 0])
        return f"nearest: {self.inputs.show(nearest) or self.place(nearest)}"

    def answers(self, outputs: np.ndarray) -> list[dict[str, Any]]:
        return [{"embedding": vector} for vector in outputs.astype(float).round(7).tolist()]


def _cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return torch.cosine_similarity(torch.from_numpy(first), torch.from_numpy(second)).numpy()


class ImageVectors(Vectors):
    cases = frozenset({case.WITH_IMAGES})

    def read(self, role: str, source: Source) -> Part:
        if not isinstance(source.content, Images):
            raise TuteeError(f"{source.name} holds no images, and the model reads those. Give a folder of them.")
        return self.read_rows(role, source, False)

    def settle(self, model: Any) -> None:
        super().settle(model)
        assert isinstance(self.inputs, Images)
        self.inputs = replace(self.inputs, flip=bool(getattr(self.options, "flip", False)))

    def answers(self, outputs: np.ndarray) -> list[dict[str, Any]]:
        return [{"file": self.place(row), **line} for row, line in enumerate(super().answers(outputs))]


class TextVectors(Vectors):
    """Each text of a pair is a row, once for each prefix that it can have. Scores only judge, and never teach."""

    metrics = ("spearman", *Vectors.metrics)
    cases = frozenset({case.WITH_TEXT, case.WITH_LABELS, case.WITH_VECTORS, case.WITH_MIXTURES})
    column_names = frozenset(name for group in (*SCORE_NAMES, *SEARCH_PAIRS) for name in group)

    @cached_property
    def _sides(self) -> dict[str, list[str | None]]:
        """For each option's columns: query, passage, or None for either."""
        return {}

    def read(self, role: str, source: Source) -> Part:
        part = self.read_rows(role, source, True, SEARCH_PAIRS)
        names = [plain_name(name) for name in self.latest_columns]
        asks = names[0] in {query for query, _ in SEARCH_PAIRS}
        if len(names) == 2:
            self._sides[role] = ["query", "passage"] if asks else [None, None]
        else:
            self._sides[role] = ["query" if asks else "passage" if names[0] in ("passage", "document") else None]
        return part

    def settle(self, model: Any) -> None:
        given = {side: getattr(self.options, f"{side}_prefix") for side in ("query", "passage")}
        self.given_prefixes = {side: text for side, text in given.items() if text is not None}
        self.prefixes, self.similarity = model.prefixes | self.given_prefixes, model.similarity
        self.pairs, self.scores = np.zeros((0, 2), int), np.zeros(0)
        self._bare, self._searched = np.zeros((0, 1), object), np.zeros((0, 2), bool)
        usual = model.prompts.get(model.default_prompt, "")
        either = list(dict.fromkeys([*self.prefixes.values(), *[usual] * bool(usual)]))
        if self.answering and len(self._sides["unlabelled"]) == 2:
            either = either[:1]
        elif self.answering:
            either = [next(iter(self.given_prefixes.values()), usual or self.prefixes["passage"])]
        self.parts = {role: self._text_by_text(role, part, either) for role, part in self.parts.items()}
        super().settle(model)
        self.identities = Texts(self._bare).identities(self.keys)
        self.is_query, self.is_passage = self._searched.T
        if not self.answering and not self.is_query.any():
            self.notes.add(
                "No text is a query, so the student is neither taught nor scored on queries. Add some in a column "
                "query."
            )

    def _text_by_text(self, role: str, part: Part, either: list[str]) -> Part:
        assert isinstance(part.inputs, Texts)
        forms = [
            (column, prefix, [side == name or (not side and prefix == own) for name, own in self.prefixes.items()])
            for column, side in enumerate(self._sides[role])
            for prefix in ([self.prefixes[side]] if side else either)
        ]
        columns, prefixes, searched = zip(*forms, strict=True)
        texts, groups = part.inputs.values[:, columns], part.groups
        if 1 in columns and len(scored := np.flatnonzero(~np.isnan(values := numbers(part)))):
            pairs = len(self._bare) + scored[:, None] * len(forms) + [0, columns.index(1)]
            self.pairs, self.scores = np.vstack([self.pairs, pairs]), np.append(self.scores, values[scored])
            if role == "data" and "eval_data" not in self.parts:  # a pair is held out whole
                groups = [group or f"pair {row}" for row, group in enumerate(groups)]
        self._bare = np.vstack([self._bare, texts.reshape(-1, 1)])
        self._searched = np.vstack([self._searched, np.tile(searched, (len(texts), 1))])
        written = Texts((np.array(prefixes, object) + texts).reshape(-1, 1))
        return Part(written, (), [group for group in groups for _ in forms], lambda row: part.place(row // len(forms)))

    def prime(self, student: Any, teacher: Any, rows: np.ndarray) -> None:
        super().prime(student, teacher, rows)
        student.take_prefixes(self.given_prefixes)

    def tallies(self, rows: np.ndarray, outputs: np.ndarray) -> dict[str, Tally]:
        tallies, inside = super().tallies(rows, outputs), np.isin(self.pairs, rows).all(1)
        if inside.sum() > 2:
            order = np.argsort(rows)
            first, second = outputs[order[np.searchsorted(rows, self.pairs[inside], sorter=order)].T]
            tallies["spearman"] = correlation(self._alike(first, second), self.scores[inside], True)
        return tallies

    def answers(self, outputs: np.ndarray) -> list[dict[str, Any]]:
        if len(next(iter(self._sides.values()))) == 1:
            return super().answers(outputs)
        return [{"similarity": value} for value in self._alike(outputs[::2], outputs[1::2]).tolist()]

    def _alike(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        if power := DISTANCES.get(self.similarity):
            return -np.linalg.norm(first - second, power, axis=1)
        return (first * second).sum(1) if self.similarity == "dot" else _cosines(first, second)
