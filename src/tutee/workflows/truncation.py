"""Rows that a model cannot read whole."""

from collections.abc import Callable, Iterable

import numpy as np

from tutee.data.inputs import Inputs
from tutee.errors import counted
from tutee.models.predictor import Predictor
from tutee.progress import Notes


def note_truncated(models: Iterable[Predictor], inputs: Inputs, place: Callable[[int], str], notes: Notes) -> int:
    cut = np.flatnonzero(np.any([model.truncated(inputs) for model in models], 0))
    if len(cut):
        notes.add(f"Truncated {counted(len(cut), 'row')} to fit a model or --max-length; the first is {place(cut[0])}.")
    return len(cut)
