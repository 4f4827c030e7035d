"""More rows for the teacher to label, each mixed from two training rows."""

from typing import NamedTuple

import numpy as np

from tutee.data.inputs import Inputs, Table, Tensors
from tutee.errors import TuteeError

MAX_MIXTURES, PER_ROW, MAX_VALUES = 30_000, 30, 1 << 25


class Mixtures(NamedTuple):
    inputs: Inputs
    parents: np.ndarray
    """(mixtures, 2): the rows that each was made of."""


def usual_count(inputs: Inputs, training_rows: int) -> int:
    """How many mixtures help: some for vectors of real numbers and for tables, while real rows are few."""
    if isinstance(inputs, Table):
        width = inputs.frame.shape[1]
    elif isinstance(inputs, Tensors) and all(
        t.is_floating_point() and t.ndim == 2 for t in inputs.values.values()
    ):
        width = sum(tensor.shape[1] for tensor in inputs.values.values())
    else:
        return 0
    return max(0, min(PER_ROW * training_rows, MAX_MIXTURES - training_rows, MAX_VALUES // width))


def mix(inputs: Inputs, rows: np.ndarray, count: int) -> Mixtures:
    """The same rows give the same mixtures whatever the run's seed, so the teacher labels them once."""
    if not isinstance(inputs, Table | Tensors):
        raise TuteeError("--mixtures needs tensors of one shape, or a table. Leave it out.")
    random = np.random.default_rng(0)
    parents = random.choice(rows, (count, 2))
    return Mixtures(inputs.mixed(parents[:, 0], parents[:, 1], random.random(count), seed=1), parents)
