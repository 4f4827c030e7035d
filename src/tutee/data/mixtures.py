"""More rows for the teacher to label, each mixed from two training rows."""

import math
from functools import singledispatch

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from tutee.data.inputs import Inputs, Table, Tensors, Texts, uniform
from tutee.errors import TuteeError

# Mixtures for each real row, and the number of rows with them beyond which they add little.
PER_ROW, ENOUGH_ROWS = 30, 30_000
PER_TEXT, ENOUGH_TEXTS = 4, 130_000
MAX_VALUES = 1 << 25


def usual_count(inputs: Inputs, training_rows: int) -> int:
    """Some where they are measured to help: for single texts, tables and vectors of real numbers."""
    if isinstance(inputs, Texts) and inputs.values.shape[1] == 1:
        return max(0, min(PER_TEXT * training_rows, ENOUGH_TEXTS - training_rows))
    if isinstance(inputs, Table):
        width = inputs.frame.shape[1]
    elif isinstance(inputs, Tensors) and all(t.is_floating_point() and t.ndim == 2 for t in inputs.values.values()):
        width = sum(tensor.shape[1] for tensor in inputs.values.values())
    else:
        return 0
    return max(0, min(PER_ROW * training_rows, ENOUGH_ROWS - training_rows, MAX_VALUES // width))


def mix(inputs: Inputs, keys: np.ndarray, rows: np.ndarray, count: int) -> Inputs:
    """Each row meets the rows that follow it in the order of their hashes, in a share that the hashes give.

    That is as good as random, and most mixtures outlive a change of seed or a file's growth, so they stay cached.
    """
    rows = rows[np.unique(keys[rows], return_index=True)[1]]
    distance, place = np.divmod(np.arange(count), len(rows))
    first, second = rows[place], rows[(place + distance + 1) % len(rows)]
    numbers = np.frombuffer(keys.tobytes(), np.uint64)[1::2]
    seeds = numbers[first] ^ (numbers[second] * (2 * distance + 3).astype(np.uint64))
    return _mixed(inputs, first, second, seeds)


@singledispatch
def _mixed(inputs: Inputs, first: np.ndarray, second: np.ndarray, seeds: np.ndarray) -> Inputs:
    raise TuteeError("--mixtures needs texts, a table or tensors of one shape. Leave it out.")


@_mixed.register
def _(inputs: Tensors, first: np.ndarray, second: np.ndarray, seeds: np.ndarray) -> Inputs:
    """Points between two rows. Whole numbers, such as token ids, come from the nearer row."""

    def between(tensor: Tensor) -> Tensor:
        share = torch.from_numpy(uniform(seeds)).view(-1, *[1] * (tensor.ndim - 1))
        if tensor.is_floating_point():
            return torch.lerp(tensor[second], tensor[first], share.to(tensor.dtype))
        return torch.where(share > 0.5, tensor[first], tensor[second])

    return Tensors({name: between(tensor) for name, tensor in inputs.values.items()}, inputs.as_numpy)


@_mixed.register
def _(inputs: Table, first: np.ndarray, second: np.ndarray, seeds: np.ndarray) -> Inputs:
    """Each cell comes from one of the two rows, so every value is one that occurs."""
    shares = uniform(seeds)
    columns = {
        name: cells.array.take(np.where(uniform(seeds, number) < shares, first, second))
        for number, (name, cells) in enumerate(inputs.frame.items(), 1)
    }
    return Table(pd.DataFrame(columns))


@_mixed.register
def _(inputs: Texts, first: np.ndarray, second: np.ndarray, seeds: np.ndarray) -> Inputs:
    """The opening words of one text and the closing words of the other."""

    def splice(opening: str, closing: str, share: float) -> str:
        start, end = opening.split(), closing.split()
        return " ".join(start[: math.ceil(share * len(start))] + end[int(share * len(end)) :])

    shares = uniform(seeds).tolist()
    columns = [
        list(map(splice, *pair, shares)) for pair in zip(inputs.values[first].T, inputs.values[second].T, strict=True)
    ]
    return Texts(np.array(columns, object).T)
