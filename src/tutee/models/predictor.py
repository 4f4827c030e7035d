"""What every classifier offers, teacher or student: logits for rows, an identity, a size, a call to time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from tutee import progress
from tutee.data.inputs import Inputs
from tutee.errors import NotFiniteError, TuteeError
from tutee.metrics import probabilities

SMALLEST_PROBABILITY = 1e-8
BF16_TOLERANCE = 0.05

Chunk = tuple[np.ndarray, np.ndarray]
"""Positions among the answers asked for, of which a row has one or, if it is tagged, one a word; and their logits."""


class Predictor(ABC):
    name: str
    classes: list[str] | None = None
    """None until the model's outputs are named or counted."""
    multi_label = False
    holds = "logits"
    """What its outputs are, for the list of the cache."""
    paid = False
    """A call may cost money, so none is made beyond the rows that are needed."""
    sealed = False
    """The fingerprint covers all that the output depends on."""
    stored_in_bf16 = False
    call_ms: float | None = None
    """For a paid model: the time of the one-row calls that it was given anyway."""
    named_outputs: list[str] | None = None
    """For a paid model: the names that it gave its scores, which the cache keeps for later runs."""

    @abstractmethod
    def chunks(self, inputs: Inputs, precision: str = "fp32") -> Iterator[Chunk]: ...

    @abstractmethod
    def fingerprint(self) -> str | None:
        """Changes whenever the outputs might. None where that cannot be known."""

    def single_call(self, row: Inputs) -> Callable[[], Any] | None:
        """The call that a user would make for one row, to be timed."""
        return None

    def size(self) -> tuple[int | None, int | None]:
        """Parameters and bytes."""
        return None, None

    def bought(self) -> int | None:
        """For a model that keeps its answers itself: the rows that it had to ask for."""
        return None

    def gains_from_bf16(self) -> bool:
        return False

    def hastened(self, inputs: Inputs, precision: str) -> AbstractContextManager[None]:
        """A block in which it only answers rows like these, and may be laid out for that."""
        return nullcontext()

    def survives_rounding(self, exact: np.ndarray, rounded: np.ndarray) -> bool:
        """Whether outputs in bf16 can stand for those in fp32."""
        moved = probabilities(exact, self.multi_label) - probabilities(rounded, self.multi_label)
        return bool(np.abs(moved).max() <= BF16_TOLERANCE)

    def truncated(self, inputs: Inputs) -> np.ndarray:
        """Which rows are too long to be read whole."""
        return np.zeros(len(inputs), bool)

    def columns(self) -> tuple[list[Any] | None, dict[Any, bool]]:
        """The columns of a table that the model reads, and for those where it is known, whether as numbers."""
        return None, {}

    def logits(self, inputs: Inputs, precision: str = "fp32") -> np.ndarray:
        return gather(self.chunks(inputs, precision))


def gather(chunks: Iterable[Chunk]) -> np.ndarray:
    positions, logits = zip(*chunks, strict=True)
    return np.concatenate(logits)[np.argsort(np.concatenate(positions))]


def answering(label: str, inputs: Inputs, rows: np.ndarray) -> AbstractContextManager[Callable[[int], None]]:
    """A progress bar over the answers to these rows."""
    counts = inputs.answer_counts()
    return (
        progress.bar(label, len(rows)) if counts is None else progress.bar(f"{label} (words)", int(counts[rows].sum()))
    )


def all_outputs(model: Predictor, inputs: Inputs) -> np.ndarray:
    """In fp32, with a progress bar."""
    chunks = []
    with answering(f"Running {model.name}", inputs, np.arange(len(inputs))) as advance:
        for chunk in model.chunks(inputs):
            chunks.append(chunk)
            advance(len(chunk[0]))
    return gather(chunks)


def as_logits(output: Any, rows: int, kind: str, multi_label: bool, who: str) -> np.ndarray:
    """A model's scores as float32 (rows, classes) logits. `kind` says what the scores are."""
    if isinstance(output, torch.Tensor):
        output = output.detach().float().cpu()
    try:
        scores = np.asarray(output, np.float64)
    except (TypeError, ValueError):
        raise TuteeError(f"{who} did not return numbers. If it returns labels, say --teacher-output labels.") from None
    if rows == 1 and scores.ndim < 2:  # a function that squeezes its output
        scores = scores.reshape(1, -1)
    if scores.ndim not in (1, 2) or len(scores) != rows:
        raise TuteeError(f"{who} returned the shape {scores.shape} for {rows} rows. Expected ({rows}, classes).")
    scores = scores.reshape(rows, -1)
    if np.isnan(scores).any() or np.isposinf(scores).any():
        raise NotFiniteError(f"{who} returned NaN or infinity.")
    one_column = scores.shape[1] == 1
    in_range = scores.min() >= 0 and scores.max() <= 1 + 1e-4
    sums_to_one = in_range and np.allclose(scores.sum(1), 1, atol=0.02)
    if kind == "probabilities":
        if not (sums_to_one or (in_range and (multi_label or one_column))):
            raise TuteeError(f"{who} returned scores that are not probabilities. Is it --teacher-output logits?")
        yes, no = (np.log(np.maximum(p, SMALLEST_PROBABILITY)) for p in (scores, 1 - scores))
        scores = yes - no if multi_label or one_column else yes
    elif (masked := np.isneginf(scores)).any():
        floor = np.maximum(scores.max(1, keepdims=True), 0 if multi_label else -1e30) + np.log(SMALLEST_PROBABILITY)
        scores = np.where(masked, floor, scores)
    if one_column and not multi_label:
        scores = np.hstack([np.zeros_like(scores), scores])
    return scores.astype(np.float32)
