"""Tags and entities. IO, IOB, BIO, BIOES and BILOU all stand for the same entities, and are compared as those."""

import re
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from tutee.data.labels import ClassIndex, canonical
from tutee.errors import TuteeError, listed, shorten

OUTSIDE = "O"
SAME_MARKS = {"L": "E", "U": "S"}


def _parts(tag: str) -> tuple[str, str]:
    """The mark, and the type of entity."""
    if match := re.fullmatch(r"([BIESLU])[-_](.+)", tag.strip(), re.IGNORECASE):
        return SAME_MARKS.get(match[1].upper(), match[1].upper()), match[2]
    return ("O", "") if tag.strip().upper() == OUTSIDE else ("I", tag.strip())


class Scheme:
    """A model's classes. Without an O and without marks they are plain classes of words, such as parts of speech."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes, self.parts = list(classes), list(map(_parts, classes))
        self.has_entities = any(mark != "I" for mark, _ in self.parts)
        self.types = list(dict.fromkeys(kind for mark, kind in self.parts if mark != "O"))
        self._numbers = {canonical(kind): number for number, kind in enumerate(self.types)}

    def _read(self, parts: Sequence[tuple[str, str]], ids: np.ndarray, counts: np.ndarray, merged: bool) -> np.ndarray:
        kinds = np.array([-1 if mark == "O" else self._numbers[canonical(kind)] for mark, kind in parts])[ids]
        marks = np.array([mark for mark, _ in parts])[ids]
        opens = np.diff(kinds, prepend=-2) != 0
        opens[counts.cumsum() - counts] = True
        if not merged:
            opens |= np.isin(marks, ("B", "S")) | np.roll(np.isin(marks, ("E", "S")), 1)
        starts = np.flatnonzero(opens)
        found = np.column_stack([starts, np.append(starts[1:], len(ids)), kinds[starts]])
        return found[found[:, 2] >= 0]

    def entities(self, ids: np.ndarray, counts: np.ndarray, merged: bool = False) -> np.ndarray:
        """(start, stop, type) in sentences that lie end to end. IO tags see neighbours of one type `merged`."""
        return self._read(self.parts, ids, counts, merged)

    def ids(self, tags: np.ndarray, counts: np.ndarray, place: Callable[[int], str]) -> tuple[np.ndarray, bool]:
        """Tags of any scheme as this one's classes, and whether they are IO tags. `place` names a sentence."""
        codes, distinct = pd.factorize(tags)

        def first_place(code: int) -> str:
            return place(int(np.searchsorted(counts.cumsum(), (codes == code).argmax(), "right")))

        if not self.has_entities:
            index = ClassIndex(self.classes)
            return np.array([index.require(tag, first_place(code)) for code, tag in enumerate(distinct)])[codes], False
        parts = list(map(_parts, distinct))
        for code, (mark, kind) in enumerate(parts):
            if mark != "O" and canonical(kind) not in self._numbers:
                others = dict.fromkeys(
                    own for mark, own in parts if mark != "O" and canonical(own) not in self._numbers
                )
                raise TuteeError(
                    f"{first_place(code)}: the tag {shorten(distinct[code])!r} is not O or of the model's types "
                    f"{listed(self.types)}. Rename {listed(others)}, or give the file as --unlabelled to use only its "
                    "words."
                )
        class_of = {part: number for number, part in enumerate(self.parts)}
        wishes = ("SBIE", "BISE", "IEBS", "EIBS")  # for a lone word, and a first, an inner and a last one
        table = np.array(
            [[next(class_of[m, kind] for m in own if (m, kind) in class_of) for own in wishes] for kind in self.types]
        )
        ids = np.full(len(tags), class_of.get(("O", ""), -1))
        for start, stop, kind in self._read(parts, codes, counts, merged=False).tolist():
            ids[start:stop] = table[kind, 2]
            ids[stop - 1], ids[start] = table[kind, 3], table[kind, int(stop - start > 1)]
        return ids, all(mark in "IO" for mark, _ in parts)
