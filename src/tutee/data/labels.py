"""Matching labels, as users write them, to a model's classes. Names decide, never their order."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tutee.data.delimited import plain_name
from tutee.errors import TuteeError, listed, nearest, shorten

NO_LABEL = -1
FLAGS = {"0": 0, "1": 1, "false": 0, "true": 1}


def labelled(labels: np.ndarray) -> np.ndarray:
    """Which rows have a label. Labels are class ids, or for multi-label a row of 0s and 1s."""
    return (labels if labels.ndim == 1 else labels[:, 0]) != NO_LABEL


def canonical(label: Any) -> str:
    """One spelling for all ways to write a label: any case, spaces, 1 or 1.0. Empty for none."""
    if label is None or pd.isna(label) is True:
        return ""
    text = str(label).strip()
    if re.fullmatch(r"[+-]?\d{1,18}(?:[.,]0*)?", text):
        return str(int(re.split("[.,]", text)[0]))
    return plain_name(text)


def unnamed(classes: Sequence[str]) -> bool:
    """The classes are only numbered, as 0, 1 or LABEL_0, LABEL_1."""
    return all(canonical(name).removeprefix("label_") == str(index) for index, name in enumerate(classes))


def same_classes(first: Sequence[str], second: Sequence[str]) -> bool:
    return sorted(map(canonical, first)) == sorted(map(canonical, second))


def class_order(own: Sequence[str], wanted: Sequence[str], who: str) -> np.ndarray:
    """For each wanted class, the column in which a model with the classes `own` gives it."""
    if len(own) == len(wanted) and (unnamed(own) or list(own) == list(wanted)):
        return np.arange(len(own))
    if not same_classes(own, wanted):
        raise TuteeError(f"{who} has the classes {listed(own)}, which are not {listed(wanted)}.")
    return np.array([ClassIndex(own).find(name) for name in wanted])


class ClassIndex:
    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = list(classes)
        self._exact = {name: index for index, name in enumerate(classes)}
        if len(self._exact) < len(classes):
            raise TuteeError(f"A class is named twice: {listed(classes)}. Name each once, with --labels.")
        names = [canonical(name) for name in classes]
        self._loose = {name: index for index, name in enumerate(names) if names.count(name) == 1}
        # Where a class is called 3, the label 3 cannot also mean the fourth class.
        self.takes_ids = unnamed(classes) or not any(name.lstrip("-").isdigit() for name in names)
        if self.takes_ids:
            self._loose |= {str(index): index for index in range(len(classes))}
        if len(classes) == 2 and unnamed(classes):
            self._loose |= FLAGS

    def find(self, label: Any) -> int | None:
        """A class's id, NO_LABEL for an empty label or -1, and None for a label that is no class."""
        if str(label) in self._exact and label is not None:
            return self._exact[str(label)]
        name = canonical(label)
        return self._loose.get(name, NO_LABEL if name in ("", "-1") else None)

    def require(self, label: Any, place: str) -> int:
        found = self.find(label)
        if found is not None:
            return found
        if unnamed(self.classes) and not canonical(label).isdigit():
            remedy = "The model does not name its classes. Name them in its order with --labels."
        elif canonical(label).isdigit() and self.takes_ids:
            remedy = f"Class ids run from 0 to {len(self.classes) - 1}."
        elif guess := nearest(str(label).upper(), map(str.upper, self.classes), 0.75):
            remedy = f"Did you mean {next(name for name in self.classes if name.upper() == guess)}?"
        else:
            remedy = (
                "Correct it, leave it empty, or rename the classes in that order with --labels. A teacher passes on "
                "only its own classes: for others fine-tune it first, or give the rows as --unlabelled."
            )
        shown, known = shorten(str(label)), listed(repr(name) if "," in name else name for name in self.classes)
        raise TuteeError(f"{place}: the label {shown!r} is not one of the classes {known}. {remedy}")

    def single(self, labels: Sequence[Any], place: Callable[[int], str]) -> np.ndarray:
        ids = np.empty(len(labels), np.int64)
        seen: dict[tuple[type, Any], int] = {}
        for row, label in enumerate(labels):
            if isinstance(label, list | tuple | np.ndarray | dict):
                label = self._only_one(label, place(row))
            if (key := (type(label), label)) not in seen:
                seen[key] = self.require(label, place(row))
            ids[row] = seen[key]
        if len(self.classes) == 2 and {canonical(label) for _, label in seen} - {""} == {"-1", "1"} and 0 not in ids:
            raise TuteeError(f"{place(0)}: the labels are -1 and 1, and -1 marks an unlabelled row. Use 0 and 1.")
        return ids

    def _only_one(self, label: Any, place: str) -> Any:
        if not isinstance(label, dict):
            if len(label) <= 1:
                return next(iter(label), None)
            flags = [FLAGS.get(canonical(part), NO_LABEL) for part in label]
            if sorted(flags) == [0] * (len(self.classes) - 1) + [1]:
                return self.classes[flags.index(1)]
        raise TuteeError(f"{place} has several labels, {shorten(str(label))}. If that is meant, add --multi-label.")

    def several(self, labels: Sequence[Any], place: Callable[[int], str]) -> np.ndarray:
        """Each row is a list of classes, a text such as `a;b`, or a 0 or 1 for every class."""
        rows = [self._parts(label) for label in labels]
        given = [parts for parts in rows if parts is not None]
        are_flags = all(len(p) == len(self.classes) and all(canonical(x) in FLAGS for x in p) for p in given)
        matrix = np.full((len(rows), len(self.classes)), NO_LABEL, np.int64)
        for row, parts in enumerate(rows):
            if parts is not None and are_flags:
                matrix[row] = [FLAGS[canonical(part)] for part in parts]
            elif parts is not None:
                ids = [self.require(part, place(row)) for part in parts]
                if len(set(ids)) < len(ids) or NO_LABEL in ids:
                    raise TuteeError(f"{place(row)}: {listed(parts)} is neither a set of classes nor a flag for each.")
                matrix[row] = np.isin(np.arange(len(self.classes)), ids)
        return matrix

    def _parts(self, label: Any) -> list[Any] | None:
        if isinstance(label, list | tuple | set | np.ndarray):
            return None if len(label) and all(canonical(part) in ("", "-1") for part in label) else list(label)
        found = self.find(label)
        if found is not None:
            return None if found == NO_LABEL else [label]
        try:
            return list(json.loads(label))
        except (ValueError, TypeError):
            parts = (part.strip(" '\"") for part in re.split("[,;|]", str(label).strip("[]() ")))
            return [part for part in parts if part]
