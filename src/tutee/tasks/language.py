"""A language model's rows: tokenized once for student and teacher, and kept on disk where they are many."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128, xxh3_128_digest

from tutee.data.dialogues import Dialogue, Document, Turn
from tutee.data.examples import NOTHING, Pair, fitted, tokens, without_middle
from tutee.data.inputs import KEY
from tutee.data.spool import Spool
from tutee.models.dialect import Dialect
from tutee.models.vocabularies import Bridge
from tutee.options import MASKED, SEQ2SEQ

DOCUMENTS_AT_ONCE, REMEMBERED_DOCUMENTS = 32, 2_000_000
TELLING_LINE = 50
"""A line of this many characters that is both in training and in evaluation text is an overlap, not a phrase."""
SHOWN_CHARACTERS = 2000


class Row(NamedTuple):
    place: str
    contexts: Sequence[np.ndarray]
    teacher_contexts: Sequence[np.ndarray]
    answers: Sequence[np.ndarray]
    """In the student's tokens. A prompt on its own has none, and a block of raw text is one."""
    prompt: np.ndarray = NOTHING
    """All that stands before the last answer. A block has none."""
    teacher_prompt: np.ndarray = NOTHING
    question: str = ""
    reference: str | None = None
    turns: Sequence[Turn] = ()
    """The whole prompt, for a teacher that reads text."""


class Corpus:
    """All rows of a run. Only a few numbers for each stay in memory."""

    def __init__(self, student: Dialect, teacher: Dialect | None, max_length: int, scratch: Path) -> None:
        self.student, self.teacher, self.max_length = student, teacher or student, max_length
        self.bridge = Bridge(student, self.teacher)
        self.rows: Spool[Row] = Spool(scratch)
        self.counts: Counter[str] = Counter()
        self.digest = xxh3_128()
        self.roles: dict[str, np.ndarray] = {}
        self._identities, self._groups, self._sizes = bytearray(), list[int](), list[tuple[int, int]]()
        self._group_numbers: dict[str | None, int] = {None: -1}
        self._held_lines, self._documents = set[int](), set[int]()
        self.keeps_turns = False
        self.drops_repeats = False
        """Of documents. Their blocks would differ, so a split could not keep them on one side."""

    def read(self, role: str, items: Iterable[Dialogue | Document], held_out: bool) -> None:
        """Read the roles that are `held_out` first: their lines are then left out of the raw text of the others."""
        first, lines = len(self.rows), set[int]()
        for (kind, group), run in groupby(items, lambda item: (type(item), item.group)):
            if kind is Document:
                self._pack((self._apart(document, lines if held_out else None) for document in run), group)  # type: ignore[arg-type]
            else:
                for dialogue in run:
                    self._add_dialogue(dialogue)  # type: ignore[arg-type]
        self._held_lines |= lines
        self.roles[role] = np.arange(first, len(self.rows))
        self.digest.update(f"{role} {len(self.rows)}".encode())

    def add(self, row: Row, identity: bytes = b"", group: str | None = None) -> int:
        self.rows.append(row)
        self._identities += xxh3_128_digest(identity)
        self._groups.append(self._group_numbers.setdefault(group, len(self._group_numbers) - 1))
        self._sizes.append((sum(map(len, row.contexts)) or len(row.prompt), sum(map(len, row.answers))))
        self.digest.update(tokens(self._sizes[-1], self._groups[-1:], *row.contexts, *row.answers, row.prompt).data)
        return len(self.rows) - 1

    @property
    def identities(self) -> np.ndarray:
        """Equal for rows with the same prompts, whatever their case and spaces."""
        return np.frombuffer(bytes(self._identities), KEY)

    @property
    def groups(self) -> np.ndarray:
        return np.array(self._groups)

    @property
    def sizes(self) -> np.ndarray:
        """For each row, the tokens of its contexts and of its answers."""
        return np.array(self._sizes).reshape(-1, 2)

    def _add_dialogue(self, dialogue: Dialogue, identity: bytes = b"") -> None:
        turns, place = dialogue.turns, dialogue.place
        if not turns:
            self.counts["skipped"] += 1
            return
        answered = [i for i, turn in enumerate(turns) if turn.role == "assistant" and i >= dialogue.given]
        answered = answered if dialogue.answer is not None else []
        asked = " ".join(turn.text for turn in turns if turn.role != "assistant")
        identity = identity or " ".join(asked.casefold().split()).encode()
        if len(answered) > 1 and SEQ2SEQ in (self.student.kind, self.teacher.kind):  # it gives one answer to a source
            for index in answered:
                self._add_dialogue(dialogue._replace(turns=turns[: index + 1], given=index), identity)
            return
        dialects = dict.fromkeys((self.student, self.teacher))
        prompts = [dialect.prompt(dialogue.prompt, place) for dialect in dialects]
        row = Row(
            place, [], [], [], prompts[0], prompts[-1], dialogue.prompt[-1].text[-SHOWN_CHARACTERS:], dialogue.answer
        )
        contexts = [[prompt] for prompt in prompts]
        if len(answered) > 1:
            contexts = [dialect.contexts(turns, answered, place) for dialect in dialects]
        answers = [self.student.answer(turns[index].text) for index in answered]
        whole = sum(map(len, (*contexts[0], *answers)))
        row = self._with_answers(row, contexts[0], contexts[-1], answers) if answers else row
        kept = sum(map(len, (*row.contexts, *row.answers))) or min(whole, self.max_length)
        self.counts["truncated"] += kept < whole
        self.add(row._replace(turns=dialogue.prompt) if self.keeps_turns else row, identity, dialogue.group)

    def _with_answers(
        self, row: Row, contexts: Sequence[np.ndarray], theirs: Sequence[np.ndarray], answers: Sequence[np.ndarray]
    ) -> Row:
        if self.student.kind == SEQ2SEQ:
            contexts, answers = [without_middle(contexts[0], self.max_length)], [answers[0][: self.max_length]]
        else:
            contexts, answers = fitted(contexts, answers, self.max_length)
        return row._replace(
            contexts=contexts,
            teacher_contexts=[self.bridge.before_answer(context) for context in theirs[: len(answers)]],
            answers=answers,
        )

    def answered(self, row: Row, answer: np.ndarray) -> Row:
        """The row's prompt with another answer, in the student's tokens."""
        return self._with_answers(
            row, [row.prompt], [row.teacher_prompt], [answer if len(answer) else tokens([self.student.end])]
        )

    def _apart(self, document: Document, noted: set[int] | None) -> Document:
        if self.drops_repeats and document.ends and len(document.text) >= TELLING_LINE:
            if (digest := xxh3_64_intdigest(document.text.strip().encode())) in self._documents:
                self.counts["repeated"] += 1
                self.counts["skipped"] -= 1  # it is not also an empty row
                return document._replace(text="")
            if len(self._documents) < REMEMBERED_DOCUMENTS:
                self._documents.add(digest)
        if noted is None and not self._held_lines:
            return document
        lines = document.text.splitlines(keepends=True)
        marks = [xxh3_64_intdigest(line.strip().encode()) if len(line) >= TELLING_LINE else 0 for line in lines]
        kept = [line for line, mark in zip(lines, marks, strict=True) if mark not in self._held_lines]
        self.counts["overlapping_lines"] += len(lines) - len(kept)
        if noted is not None:
            noted.update(filter(None, marks))
        return document._replace(text="".join(kept))

    def _token_stream(self, documents: Iterator[Document]) -> Iterator[tuple[str, np.ndarray]]:
        student = self.student
        eos = student.tokenizer.eos_token_id
        between = (
            student.frame[1] if student.kind == MASKED else [student.end if eos is None else eos, *student.opening]
        )
        unended = False
        while part := list(islice(documents, DOCUMENTS_AT_ONCE)):
            for document, ids in zip(part, student.plain([document.text for document in part]), strict=True):
                if document.text.strip() or unended:
                    yield document.place, tokens(ids, between * document.ends)
                    unended = not document.ends
                else:
                    self.counts["skipped"] += document.ends

    def _pack(self, documents: Iterator[Document], group: str | None) -> None:
        """Raw text end to end, cut into blocks. Every token of a block is supervised."""
        student = self.student
        size = self.max_length - (sum(map(len, student.frame)) if student.kind == MASKED else 1)
        waiting, before, place = NOTHING, tokens([student.end]), ""
        for place, ids in self._token_stream(documents):
            waiting = tokens(waiting, ids)
            while len(waiting) >= size:
                self._add_block(place, before, waiting[:size], group)
                waiting, before = waiting[size:], waiting[size - 1 : size]
        self._add_block(place, before, waiting, group)

    def _add_block(self, place: str, before: np.ndarray, block: np.ndarray, group: str | None) -> None:
        student, teacher = self.student, self.teacher
        if np.isin(block, student.tokenizer.all_special_ids).all():
            return
        if student.kind == MASKED:
            self.add(Row(place, [], [], [block]), block.tobytes(), group)
            return
        theirs = self.bridge.to_teacher(before) if self.bridge.shared else teacher.plain([student.text(before)])[0]
        theirs = tokens(teacher.opening or (theirs if len(theirs) else [teacher.end]))
        self.add(Row(place, [tokens(student.opening or before)], [theirs], [block]), block.tobytes(), group)

    def pair(self, row: Row, seed: Sequence[int] = (0,)) -> Pair:
        """`seed` chooses a masked model's masks."""
        student, teacher, bridge = self.student, self.teacher, self.bridge
        if student.kind == MASKED:
            example = student.masked(row.answers[0], [*seed, xxh3_64_intdigest(row.answers[0].tobytes())])
            return Pair(example, example._replace(ids=bridge.to_teacher(example.ids)))
        example = student.example(row.contexts, row.answers)
        if bridge.shared:
            return Pair(example, teacher.example(row.teacher_contexts, [bridge.to_teacher(a) for a in row.answers]))
        answers, own, theirs = bridge.align_all(row.answers)
        if teacher.kind == SEQ2SEQ:
            read = teacher.example(row.teacher_contexts, [answers[0][: teacher.limit]])
        else:
            read = teacher.example(*fitted(row.teacher_contexts, answers, teacher.limit))
        whole = theirs[len(read.labels)] if len(theirs) > len(read.labels) else np.inf
        own, theirs = (np.where(spans < whole, spans, -1) for spans in (own, theirs[: len(read.labels)]))
        return Pair(example, read, (own, theirs))

    def pairs(self, rows: Iterable[int], seed: Sequence[int] = (0,)) -> list[Pair]:
        return [self.pair(self.rows[row], seed) for row in rows]
