"""From the student's tokens to the teacher's: one for one where the tokenizer is shared, else by spans of bytes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tutee.data.examples import NOTHING, tokens
from tutee.errors import TuteeError
from tutee.models.dialect import Dialect
from tutee.options import SEQ2SEQ


def _learnt(tokenizer: Any, added: set[str]) -> dict[str, int]:
    return {token: index for token, index in tokenizer.get_vocab().items() if token not in added}


def teacher_columns(student: Dialect, teacher: Dialect) -> np.ndarray | None:
    """For each token of the student's, the teacher's that means the same, or -1. None for different tokenizers.

    Tokenizers are the same if all their learnt tokens have the same ids. Added marks are matched by name, and the
    two end tokens with each other.
    """
    added = {*student.tokenizer.get_added_vocab(), *teacher.tokenizer.get_added_vocab()}
    if student.kind != teacher.kind or _learnt(student.tokenizer, added) != _learnt(teacher.tokenizer, added):
        return None
    columns, theirs = np.full(student.vocabulary, -1), teacher.tokenizer.get_vocab()
    for token, index in student.tokenizer.get_vocab().items():
        if index < student.vocabulary and theirs.get(token, teacher.vocabulary) < teacher.vocabulary:
            columns[index] = theirs[token]
    if student.stops:
        columns[columns == teacher.end] = columns[student.end]
        columns[student.end] = teacher.end
    return columns


class Bridge:
    def __init__(self, student: Dialect, teacher: Dialect) -> None:
        self.student, self.teacher = student, teacher
        self.columns = teacher_columns(student, teacher)
        self.shared = self.columns is not None
        if self.columns is not None:
            self._back = np.full(teacher.vocabulary, -1)
            self._back[self.columns[self.columns >= 0]] = np.flatnonzero(self.columns >= 0)
        elif not (student.tokenizer.is_fast and teacher.tokenizer.is_fast):
            raise TuteeError("Different tokenizers are aligned by their offsets, so both must be fast tokenizers.")

    def to_student(self, answer: np.ndarray) -> np.ndarray:
        """The teacher's answer in the student's tokens. It has an end token only if the teacher came to an end."""
        ended = self.teacher.ended(answer)
        if not self.shared or self.student.lead != self.teacher.lead:
            return self.student.answer(self.teacher.answer_text(answer).rstrip("" if ended else "\ufffd"), ended)
        body = self._back[answer[: len(answer) - ended]]
        return tokens(body[body >= 0], [self.student.end] * ended)

    def before_answer(self, context: np.ndarray) -> np.ndarray:
        """The teacher's context, with the space that its template wants and the student's answer lacks."""
        lacks_space = self.shared and self.teacher.lead and not self.student.lead
        return tokens(context, self.teacher.answer("", ended=False)) if lacks_space else context

    def to_teacher(self, answer: np.ndarray) -> np.ndarray:
        """Token for token. One that the teacher lacks reads as its end token."""
        assert self.columns is not None
        return tokens(np.where(self.columns[answer] >= 0, self.columns[answer], self.teacher.end))

    def align_all(self, answers: Sequence[np.ndarray]) -> tuple[Sequence[np.ndarray], np.ndarray, np.ndarray]:
        """As `align`, with the spans of all answers numbered through."""
        theirs, *sides = zip(*map(self.align, answers), strict=True)
        firsts = np.cumsum([0, *(1 + max(map(np.max, both)) for both in zip(*sides, strict=True))])
        own, other = (tokens(*(spans + first for spans, first in zip(side, firsts, strict=False))) for side in sides)
        return theirs, own, other

    def align(self, answer: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The answer in the teacher's tokens, and the span of each token of the student's and of the teacher's.

        A span ends where a token of each ends on the same byte. The end tokens are a span of their own.
        """
        if len(inner := np.flatnonzero(np.isin(answer[:-1], self.student.stops))):  # a block of several documents
            parts, own, theirs = self.align_all(np.split(answer, inner + 1))
            return tokens(*parts), own, theirs
        ended = self.student.ended(answer)
        text, own_ends = _spelt(self.student.tokenizer, answer[: len(answer) - ended].tolist())
        found = self.teacher.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, split_special_tokens=True, verbose=False
        )
        their_ends = _token_ends(text, found["offset_mapping"])
        size = len(text.encode())
        cuts = np.intersect1d(own_ends, their_ends)
        cuts = cuts[(cuts > 0) & (cuts < size)]
        # A token that ends inside a character belongs to the span of the token that completes it.
        own, theirs = (
            np.searchsorted(cuts, np.minimum.accumulate(np.where(ends < 0, size, ends)[::-1])[::-1])
            for ends in (own_ends, their_ends)
        )
        closing = [len(cuts) + 1] * ended
        opening = self.teacher.answer("", ended=False) if self.teacher.kind == SEQ2SEQ else NOTHING
        ids = tokens(opening, found["input_ids"], [self.teacher.end] * ended)
        if not len(ids):  # nothing but marks, which have no text
            return tokens([self.teacher.end]), tokens(own), tokens([1])
        return ids, tokens(own, closing), tokens([0] * len(opening), theirs, closing)


def _spelt(tokenizer: Any, ids: list[int]) -> tuple[str, np.ndarray]:
    """The text of these very tokens, and the byte at which each ends; -1 inside a character."""
    rules = tokenizer.backend_tokenizer
    anchor = rules.encode("a", add_special_tokens=False).ids  # some tokenizers drop a space at the very start
    pieces, start, before = [], 0, list[int]()
    for end in range(1, len(ids) + 1):
        text = rules.decode(before + ids[start:end])[len(rules.decode(before)) :]
        whole = end == len(ids) or not text.endswith("\ufffd")
        pieces.append(text if whole else "")
        if whole and text:
            start, before = end, anchor
    sizes = np.array([len(piece.encode()) for piece in pieces], int)
    return "".join(pieces), np.where(sizes > 0, sizes.cumsum(), -1)


def _token_ends(text: str, offsets: Sequence[tuple[int, int]]) -> np.ndarray:
    """Offsets count characters, and tokens that share a character overlap."""
    byte_at = np.cumsum([0, *(len(character.encode()) for character in text)])
    starts, ends = np.array(offsets, int).reshape(-1, 2).T
    return np.where(np.r_[starts[1:], len(text)][: len(ends)] >= ends, byte_at[ends], -1)
