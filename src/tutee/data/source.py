"""What one option gave: named columns, tensors or images, and labels as they were written."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from tutee.data.images import Images, Picture, readable
from tutee.data.inputs import Inputs
from tutee.errors import TuteeError, counted

MAX_NAMED = 50


@dataclass
class Source:
    name: str
    content: pd.DataFrame | Inputs
    labels: list[Any] | None = None
    """Labels that came apart from the columns."""
    groups: list[Any] | None = None
    lines: Sequence[int] | None = None
    first_row: int = 0
    untyped: bool = False
    """Every cell is text, so numbers are still to be recognised."""
    label_names: dict[Any, list[str]] = field(default_factory=dict)
    """For each column of class ids (None for `labels`), the names that their data set gives them."""
    notes: list[str] = field(default_factory=list)
    readable: np.ndarray | None = None
    """Of images, which were kept."""
    skipped: int = 0
    rest: Iterator["Source"] | None = None
    """The further parts of a large file."""

    def place(self, row: int) -> str:
        if isinstance(self.content, Images):
            return str(self.content.pictures[row].name)
        return (
            f"{self.name}, row {self.first_row + row}" if self.lines is None else f"{self.name}, line {self.lines[row]}"
        )


def image_source(name: str, pictures: list[Picture], labels: list[Any], notes: list[str], groups: Any = None) -> Source:
    kept, troubles = readable(pictures)
    if not len(kept):
        raise TuteeError(f"{name} has no image that can be read. {troubles[0]}")
    if troubles:
        notes = [*notes, f"Skipped {counted(len(troubles), 'unreadable image')}.", *troubles[:MAX_NAMED]]
    return Source(
        name,
        Images.of(pictures[row] for row in kept),
        [labels[row] for row in kept],
        None if groups is None else np.array(label_list(groups), object)[kept].tolist(),
        notes=notes,
        readable=kept,
        skipped=len(troubles),
    )


def label_list(labels: Any) -> list[Any]:
    """Plain Python values, one a row."""
    if isinstance(labels, pd.DataFrame):
        labels = labels.to_numpy()
    if hasattr(labels, "tolist"):
        return labels.tolist()
    return [label.tolist() if hasattr(label, "tolist") else label for label in labels]
