"""Rows of tokens, batch by batch: packed into shared lines, or padded in groups of like length."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tutee.data.batching import Ragged, group_by_length, pack, within
from tutee.models.hardware import sent
from tutee.models.packed import Packed

# Tokens in a forward pass. On CPU the activations of 4,096 still fit its caches; a GPU wants to be kept busy.
CPU_TOKENS, GPU_TOKENS = 4096, 32768

Batch = Packed | dict[str, Tensor]


@dataclass(frozen=True)
class Tokens:
    """All rows' token ids and type ids, end to end."""

    ids: np.ndarray
    types: np.ndarray | None
    lengths: np.ndarray
    packed: bool
    pad_id: int
    pad_left: bool
    device: torch.device

    @cached_property
    def rows(self) -> Ragged:
        return Ragged(self.lengths)

    def groups(self, lengths: np.ndarray, max_rows: int | None) -> list[np.ndarray]:
        tokens = CPU_TOKENS if self.device.type == "cpu" else GPU_TOKENS
        # Another pass costs about as much as this much padding.
        return group_by_length(lengths, tokens, max_rows or len(lengths), 0 if self.packed else tokens // 16)

    def batches(self, rows: np.ndarray, max_rows: int | None, training: bool) -> Iterator[tuple[np.ndarray, Any]]:
        return ((positions, self.take(rows[positions])) for positions in self.groups(self.lengths[rows], max_rows))

    def take(self, rows: np.ndarray) -> Batch:
        return self.placed(rows)[0]

    def placed(self, rows: np.ndarray) -> tuple[Batch, np.ndarray]:
        """A batch, and where each row starts in it once it is flattened."""
        lengths = self.lengths[rows]
        if self.packed:
            lines, width, starts, places = pack(lengths)
        else:
            lines, width, places = len(rows), int(lengths.max()), np.zeros_like(lengths)
            starts = np.arange(lines) * width + self.pad_left * (width - lengths)
        source, inner = self.rows.items(rows), within(lengths)
        target = starts.repeat(lengths) + inner
        grid = np.array([[self.pad_id], [0], [0], [-1]]).repeat(lines * width, 1)
        grid[0, target], grid[2, target], grid[3, target] = self.ids[source], inner, places.repeat(lengths)
        if self.types is not None:
            grid[1, target] = self.types[source]
        ids, types, positions, owners = sent(grid, self.device).view(4, lines, width)
        if self.packed:
            return Packed(
                ids, types, positions, owners, sent(starts, self.device), lengths, int(places.max()) + 1
            ), starts
        batch = {"input_ids": ids, "attention_mask": (owners >= 0).long()}
        return batch if self.types is None else {**batch, "token_type_ids": types}, starts


class WordBatch(NamedTuple):
    tokens: Batch
    firsts: Tensor
    """Where each word's first token is in the flattened batch."""


@dataclass(frozen=True)
class WordTokens:
    """Sentences of words. One that is too long for the model is read in several windows."""

    windows: Tokens
    sentence_windows: Ragged
    window_words: Ragged
    firsts: np.ndarray
    """Where each word's first token is in its window."""

    @cached_property
    def _lengths(self) -> np.ndarray:
        return np.add.reduceat(self.windows.lengths, self.sentence_windows.starts)

    @cached_property
    def word_counts(self) -> np.ndarray:
        return np.add.reduceat(self.window_words.sizes, self.sentence_windows.starts)

    def batches(self, rows: np.ndarray, max_rows: int | None, training: bool) -> Iterator[tuple[np.ndarray, Any]]:
        return ((at, self.take(rows[at])) for at in self.windows.groups(self._lengths[rows], max_rows))

    def take(self, rows: np.ndarray) -> WordBatch:
        windows = self.sentence_windows.items(rows)
        batch, starts = self.windows.placed(windows)
        firsts = starts.repeat(self.window_words.sizes[windows]) + self.firsts[self.window_words.items(windows)]
        return WordBatch(batch, sent(firsts, self.windows.device))
