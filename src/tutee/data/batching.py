"""Which rows a step sees, and how they are laid out so that little work goes to padding.

Length never decides which step a row joins, so it cannot skew a step's classes. It only decides
how the step's rows are grouped and packed.
"""

import bisect
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np

Value = TypeVar("Value")


def ahead(values: Iterable[Value]) -> Iterator[Value]:
    """Make each value in a thread while the one before it is in use."""
    remaining = iter(values)
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(list, islice(remaining, 1))
        while made := coming.result():
            coming = thread.submit(list, islice(remaining, 1))
            yield from made


def within(sizes: np.ndarray) -> np.ndarray:
    """For rows of these sizes that lie end to end, each item's place in its row."""
    return np.arange(sizes.sum()) - (sizes.cumsum() - sizes).repeat(sizes)


class Ragged:
    """Rows of different sizes that lie end to end."""

    def __init__(self, sizes: np.ndarray) -> None:
        self.sizes, self.starts = sizes, sizes.cumsum() - sizes

    def items(self, rows: np.ndarray) -> np.ndarray:
        """Where the items of these rows are, row after row."""
        return self.starts[rows].repeat(self.sizes[rows]) + within(self.sizes[rows])


class Stream:
    """Rows in a fresh seeded order each pass. Any step can be asked for, so resuming needs no state."""

    def __init__(self, rows: np.ndarray, per_step: int, seed: tuple[int, ...]) -> None:
        self.rows, self.per_step, self.seed = rows, per_step, seed
        self._latest = (-1, rows)

    def _order(self, epoch: int) -> np.ndarray:
        if self._latest[0] != epoch:
            self._latest = epoch, np.random.default_rng((*self.seed, epoch)).permutation(self.rows)
        return self._latest[1]

    def at(self, step: int) -> np.ndarray:
        if self.per_step == len(self.rows):
            return self.rows
        epoch, start = divmod(step * self.per_step, len(self.rows))
        rows = self._order(epoch)[start : start + self.per_step]
        if len(rows) < self.per_step:
            rows = np.concatenate([rows, self._order(epoch + 1)[: self.per_step - len(rows)]])
        return rows


class Sampler:
    """Draws each step's rows. Labelled rows fill at least a quarter of a step, as far as there are any."""

    def __init__(self, labelled: np.ndarray, unlabelled: np.ndarray, batch_size: int, seed: int) -> None:
        total = len(labelled) + len(unlabelled)
        size = min(batch_size, total)
        share = max(round(size * len(labelled) / total), size // 4, 1)
        with_label = min(share, len(labelled), max(1, size - (len(unlabelled) > 0)))
        without = min(max(1, size - with_label), len(unlabelled))
        parts = ((labelled, with_label), (unlabelled, without))
        self.streams = [Stream(rows, count, (seed, kind)) for kind, (rows, count) in enumerate(parts) if count]
        self.labelled_per_step = with_label
        self.steps_per_epoch = max(len(stream.rows) / stream.per_step for stream in self.streams)
        self.weights = np.concatenate(
            [np.full(s.per_step, len(s.rows) / total * (with_label + without) / s.per_step) for s in self.streams]
        ).astype(np.float32)
        """For each place in a step, the weight that makes the step's mean stand for the mean over all rows."""

    def at(self, step: int) -> np.ndarray:
        """The step's rows, labelled ones first."""
        return np.concatenate([stream.at(step) for stream in self.streams])

    def visits(self, step: int) -> np.ndarray:
        """How often each of the step's rows has been drawn before."""
        return np.concatenate([(step * s.per_step + np.arange(s.per_step)) // len(s.rows) for s in self.streams])


def group_by_length(lengths: np.ndarray, max_tokens: int, max_rows: int, max_padding: int) -> list[np.ndarray]:
    """Split positions into groups of like length, longest first, each within the three limits.

    With a `max_padding` of 0 the rows are to be packed, so padding is not counted.
    """
    order = np.argsort(-lengths, kind="stable")
    groups = []
    start = 0
    while start < len(order):
        window = lengths[order[start : start + min(max_rows, max_tokens)]]
        real = window.cumsum()
        held = window[0] * np.arange(1, len(window) + 1) if max_padding else real
        size = max(1, int(((held <= max_tokens) & (held - real <= max_padding)).sum()))
        groups.append(order[start : start + size])
        start += size
    return groups


class Packing(NamedTuple):
    lines: int
    width: int
    starts: np.ndarray
    """Where each row begins in the flattened (lines, width) grid."""
    places: np.ndarray
    """Each row's number within its line."""


def pack(lengths: np.ndarray) -> Packing:
    """Fit rows into lines of one width, wasting little.

    Widths are multiples of 8 where that is cheap, because the CPU compiles a kernel for each new shape.
    """
    longest = int(lengths.max())
    rounded = -(-longest // 8) * 8
    best = min((_pack(lengths, rounded + extra) for extra in (0, 8, 16)), key=lambda p: p.lines * p.width)
    if best.lines * best.width > 1.03 * len(lengths) * longest:
        return Packing(len(lengths), longest, np.arange(len(lengths)) * longest, np.zeros_like(lengths))
    return best


def _pack(lengths: np.ndarray, width: int) -> Packing:
    """Fill line after line, always with the longest row that still fits."""
    waiting = np.argsort(lengths, kind="stable").tolist()
    sizes = lengths[waiting].tolist()
    starts, places = [0] * len(sizes), [0] * len(sizes)
    lines = 0
    while sizes:
        used = place = 0
        while (index := bisect.bisect_right(sizes, width - used) - 1) >= 0:
            row = waiting.pop(index)
            starts[row], places[row] = lines * width + used, place
            used += sizes.pop(index)
            place += 1
        lines += 1
    return Packing(lines, width, np.array(starts), np.array(places))
