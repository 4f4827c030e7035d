"""Token classification: tags for words, scored as whole entities."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from tutee import options as case
from tutee.data.columns import Columns
from tutee.data.labels import NO_LABEL, canonical, unnamed
from tutee.data.rows import MAX_CHARACTERS
from tutee.data.source import Source
from tutee.data.tags import Scheme
from tutee.data.words import MAX_WORDS, WORD, Words, as_list
from tutee.errors import TuteeError, counted
from tutee.files import encodable
from tutee.metrics import confidences, probabilities
from tutee.objectives.soft_targets import Targets
from tutee.tallies import Tally, ratio
from tutee.workflows.encoders.job import Job, Part

WORD_NAMES = (("tokens", "words"),)
TAG_NAMES = (("ner_tags", "ner"), ("tags", "labels", "label"), ("pos_tags", "upos"))
SENTENCE_NAMES = (("sentence_id", "sent_id", "sentence #", "sentence_idx", "sentence"),)
HOPELESS_F1 = 0.1


class Entities(Job):
    metrics = ("f1", "accuracy", "precision", "recall", "f1 agreement", "agreement")
    cases = frozenset({case.WITH_TEXT, case.WITH_LABELS, case.WITH_NAMES, case.WITH_LOGITS})
    column_names = frozenset(name for group in (*WORD_NAMES, *TAG_NAMES) for name in group)
    reads_words = True
    target_kind, teacher_weight, temperature = Targets, 0.7, 2.0
    inputs: Words

    def read(self, role: str, source: Source) -> Part:
        frame = source.content
        if not isinstance(frame, pd.DataFrame):
            raise TuteeError(f"{source.name} holds no text, and the model tags words.")
        columns = Columns(frame, source.name)
        named = self.options.text_column or self.as_trained(columns, "text_column")
        found = None if named else columns.usual(WORD_NAMES, "text_column")
        found = columns.texts(named)[0] if found is None else found
        label = None if role == "unlabelled" else self.label_column or self.as_trained(columns, "label_column")
        tag_column = columns.require(label, "label_column") if label else columns.usual(TAG_NAMES, "label_column")
        sentence = columns.usual(SENTENCE_NAMES, "group_column", [found])
        if (
            len(frame) > 1
            and frame[found].map(lambda cell: isinstance(cell, str) and len(cell.split()) == 1).mean() > 0.9
        ):
            if sentence is not None:
                source, frame = _by_sentence(source, sentence, [found, tag_column])
            elif tag_column is not None:
                raise TuteeError(f"{source.name} has a word a row. Add a column sentence_id, or save it as CoNLL.")
        written = source.labels or ([None] * len(frame) if tag_column is None else frame[tag_column].tolist())
        names = source.label_names.get(tag_column) or self.options.labels or self.recipe.get("labels")
        self.cells, sentences, tags = frame[found].tolist(), [], []
        for row, (cell, own) in enumerate(zip(self.cells, written, strict=True)):
            tags.append([] if role == "unlabelled" else _tags(own, names, source.place(row)))
            if len(text := "" if isinstance(cell, list) else str(cell)) > MAX_CHARACTERS:
                raise TuteeError(f"{source.place(row)}: the text is over {MAX_CHARACTERS:,} characters. Split it.")
            if (words := as_list(cell)) is None:
                words = text.split() if tags[-1] else WORD.findall(text)
            sentences.append([encodable(str(word)) for word in words])
            if len(sentences[-1]) > MAX_WORDS:
                raise TuteeError(f"{source.place(row)} has over {MAX_WORDS:,} words. Split it into sentences.")
            if tags[-1] and len(tags[-1]) != len(sentences[-1]):
                counts = f"{counted(len(sentences[-1]), 'word')} and {counted(len(tags[-1]), 'tag')}"
                raise TuteeError(f"{source.place(row)} has {counts}. Give each word one tag.")
        self.kept = kept = np.flatnonzero(list(map(len, sentences)))
        if not len(kept):
            raise TuteeError(f"{source.name} has no words in the column {found}.")
        if not self.answering and (empty := len(sentences) - len(kept)):
            self.skipped += empty
            self.notes.add(f"Skipped {counted(empty, 'row')} of {source.name} without words.")
        self.notes.add(*source.notes)
        group = columns.find("document") if found != columns.find("document") else None
        groups: list[Any] = [None] * len(frame) if group is None else [f"{role} {own}" for own in frame[group]]
        if self.group_column and (role == "data" or columns.find(self.group_column) is not None):
            groups = [canonical(own) or None for own in frame[columns.require(self.group_column, "group_column")]]
        words, tags, groups = ([own[row] for row in kept] for own in (sentences, tags, groups))
        return Part(Words.of(words), tags, groups, lambda row: source.place(kept[row]))

    def settle(self, model: Any) -> None:
        super().settle(model)
        self.name_classes(model)
        self.scheme = Scheme(model.classes)
        self.labels = np.full(len(self.inputs.words), NO_LABEL)
        self.merged = np.zeros(len(self.inputs), bool)
        """The rows whose tags cannot tell two neighbours of a type from one entity."""
        for role, part in self.parts.items():
            if len(rows := self.roles[role][np.flatnonzero(list(map(len, part.labels)))]):
                tags = np.array([tag for own in part.labels for tag in own], object)
                self.labels[self.answers_of(rows)], self.merged[rows] = self.scheme.ids(
                    tags,
                    self.inputs.counts[rows],
                    lambda at, rows=rows: self.place(rows[at]),  # type: ignore[misc]
                )
                self.has_label[rows] = True

    def name_classes(self, model: Any) -> None:
        names = self.options.labels or self.recipe.get("labels") or ()
        if unnamed(model.classes) and len(names) == len(model.classes):
            model.classes = list(names)

    def adapt(self, student: Any, teacher: Any) -> None:
        student.relabel(teacher.classes)

    def _compared(self, counts: np.ndarray, own: np.ndarray, right: np.ndarray, merged: bool) -> dict[str, Tally]:
        sentence_of = np.arange(len(counts)).repeat(counts)
        tallies = {"accuracy": ratio(np.bincount(sentence_of, own == right), counts)}
        if self.scheme.has_entities:
            named, actual = (self.scheme.entities(ids, counts, merged) for ids in (own, right))
            distinct, times = np.unique(np.vstack([named, actual]), axis=0, return_counts=True)
            hits, found, true = (
                np.bincount(sentence_of[e[:, 0]], minlength=len(counts)) for e in (distinct[times > 1], named, actual)
            )
            tallies = {
                "f1": ratio(2 * hits, found + true),
                "precision": ratio(hits, found),
                "recall": ratio(hits, true),
            }
        return tallies

    def tallies(self, rows: np.ndarray, outputs: np.ndarray) -> dict[str, Tally]:
        own, tallies = outputs.argmax(1), {}
        if len(scored := rows[self.has_label[rows]]):
            ids = own[self.has_label[rows].repeat(self.inputs.counts[rows])]
            tallies = self._compared(
                self.inputs.counts[scored], ids, self.labels[self.answers_of(scored)], self.merged[scored].any()
            )
        if self.teacher is not None:
            alike = self._compared(self.inputs.counts[rows], own, self.teacher[self.answers_of(rows)].argmax(1), False)
            tallies |= (
                {"f1 agreement": alike["f1"]}
                if self._entities(self.teacher[self.answers_of(rows)])
                else {"agreement": alike["accuracy"]}
            )
        return tallies

    def is_hopeless(self, scores: Tally) -> bool:
        known = self.labels[self.labels >= 0]
        chance = HOPELESS_F1 if self.scheme.has_entities else np.bincount(known).max() / len(known)
        return bool(scores.rows[:, 1].any() and scores.interval()[1] <= chance)

    def agreement(self, inputs: Any, first: np.ndarray, second: np.ndarray) -> tuple[str, float]:
        tallies = self._compared(inputs.counts, first.argmax(1), second.argmax(1), False)
        if not self.scheme.has_entities:
            return "same tags", tallies["accuracy"].score
        if not self._entities(second):
            raise TuteeError("The model finds no entity in these rows, so they prove nothing. Give other --data.")
        return "entities in common (F1)", tallies["f1"].score

    def _entities(self, logits: np.ndarray) -> list[list[int]]:
        has = self.scheme.has_entities
        return self.scheme.entities(logits.argmax(1), np.array([len(logits)])).tolist() if has else []

    def gap(self, own: np.ndarray, theirs: np.ndarray) -> float:
        return super().gap(probabilities(own, False), probabilities(theirs, False))

    def describe(self, row: int, output: np.ndarray) -> str:
        words = self.inputs.take(np.array([row])).words
        if not self.scheme.has_entities:
            return " ".join(self.scheme.classes[index] for index in output.argmax(1))
        return ", ".join(f"{' '.join(words[a:b])} ({self.scheme.types[kind]})" for a, b, kind in self._entities(output))

    def answers(self, outputs: np.ndarray) -> list[dict[str, Any]]:
        lines: list[dict[str, Any]] = [{"tokens": [], "tags": [], "entities": []} for _ in self.cells]
        parts = np.split(outputs, self.inputs.sentences.starts[1:])
        for row, words, logits in zip(self.kept, self.inputs.native(), parts, strict=True):
            cell, sure = self.cells[row], confidences(logits, False)
            spans = [match.span() for match in WORD.finditer(str(cell))] if as_list(cell) is None else None
            lines[row] |= {"tokens": words, "tags": [self.scheme.classes[index] for index in logits.argmax(1)]}
            for start, stop, kind in self._entities(logits):
                entity: dict[str, Any] = {
                    "text": " ".join(words[start:stop]),
                    "type": self.scheme.types[kind],
                    "words": [start, stop],
                }
                if spans:
                    first, last = spans[start][0], spans[stop - 1][1]
                    entity |= {"text": str(cell)[first:last], "start": first, "end": last}
                lines[row]["entities"].append(entity | {"confidence": float(sure[start:stop].min())})
        return lines


def _by_sentence(source: Source, sentence: Any, listed: list[Any]) -> tuple[Source, pd.DataFrame]:
    """From a word a row. A sentence's id may stand on its first row only."""
    assert isinstance(source.content, pd.DataFrame)
    frame = source.content.astype(object)
    ids = frame[sentence].map(canonical).replace("", None).ffill().fillna("")
    opens = (ids != ids.shift()).to_numpy()
    firsts = frame[opens].reset_index(drop=True)
    for name in set(listed) - {None}:
        firsts[name] = [
            [cell for cell in own if name == listed[0] or canonical(cell)]
            for _, own in frame[name].groupby(opens.cumsum())
        ]
    lines = source.lines and np.array(source.lines)[opens].tolist()
    return replace(source, content=firsts, lines=lines), firsts


def _tags(cell: Any, names: Sequence[str] | None, place: str) -> list[str]:
    tags = as_list(cell)
    tags = [
        canonical(tag) if isinstance(tag, float) else str(tag) for tag in (str(cell).split() if tags is None else tags)
    ]
    if not tags or not all(tag.lstrip("-").isdigit() for tag in tags):
        return tags
    # Data sets and models number the same tags in different orders.
    if not names:
        raise TuteeError(f"{place}: the tags are numbers. Say what they stand for, in order: --labels O,B-PER,I-PER.")
    if not all(0 <= int(tag) < len(names) for tag in tags):
        raise TuteeError(f"{place}: the tags must be numbers from 0 to {len(names) - 1}, as --labels names them.")
    return [names[int(tag)] for tag in tags]
