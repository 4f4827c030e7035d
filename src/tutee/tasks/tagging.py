"""transformers token classifiers. They answer at each word's first token, so tokenizers need not agree."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from tutee.data.batching import Ragged, within
from tutee.data.inputs import Inputs
from tutee.data.words import Words
from tutee.metrics import probabilities
from tutee.models import hub
from tutee.models.packed import Packed, packed_states
from tutee.models.predictor import BF16_TOLERANCE, Chunk
from tutee.tasks.network import Encoded
from tutee.tasks.text import PROBES, TextNetwork
from tutee.tasks.tokens import Tokens, WordBatch, WordTokens

MAX_WORD_TOKENS = 32


class Tagger(TextNetwork):
    holds = "logits, a row for each word"

    def __init__(self, model: Any, tokenizer: Any, name: str, device: torch.device, max_length: int | None) -> None:
        super().__init__(model, tokenizer, name, device, max_length)
        self.classes = hub.class_names(model)

    def probes(self) -> Inputs:
        return Words.of([text.split() for text in PROBES[:, 0]])

    def _tokens(self, inputs: Inputs, packed: bool) -> WordTokens:
        assert isinstance(inputs, Words)
        before, after = hub.frame(self.tokenizer)
        room = self.max_length - len(before) - len(after)
        codes, distinct = pd.factorize(inputs.words)
        # With its space, a word has the tokens that it has within a text.
        spelt = self.tokenizer([f" {word}" for word in distinct], add_special_tokens=False, verbose=False)["input_ids"]
        spelt = [ids[: min(room, MAX_WORD_TOKENS)] or [self.tokenizer.unk_token_id or self.pad_id] for ids in spelt]
        spellings = Ragged(np.array(list(map(len, spelt))))
        sizes = spellings.sizes[codes]
        opens = _window_openings(sizes, inputs.sentences, room)
        window_words = Ragged(np.diff([*np.flatnonzero(opens), len(sizes)]))
        inner = np.add.reduceat(sizes, window_words.starts)
        windows = Ragged(inner + len(before) + len(after))
        ids = np.empty(windows.sizes.sum(), np.int32)
        own = np.fromiter(chain.from_iterable(spelt), np.int32)[spellings.items(codes)]
        ids[(windows.starts + len(before)).repeat(inner) + within(inner)] = own
        ids[windows.starts[:, None] + np.arange(len(before))] = before
        ids[(windows.starts + len(before) + inner)[:, None] + np.arange(len(after))] = after
        types = np.zeros(len(ids), np.int8) if "token_type_ids" in self.example() else None
        return WordTokens(
            Tokens(ids, types, windows.sizes, packed, self.pad_id, False, self.device),
            Ragged(np.add.reduceat(opens, inputs.sentences.starts)),
            window_words,
            within(inner)[sizes.cumsum() - sizes] + len(before),
        )

    def truncated(self, inputs: Inputs) -> np.ndarray:
        return np.zeros(len(inputs), bool)

    def forward(self, batch: WordBatch) -> Tensor:
        if isinstance(batch.tokens, Packed):
            return self.model.classifier(self.model.dropout(packed_states(self.model, batch.tokens)[batch.firsts]))
        return self.run(batch.tokens).flatten(0, 1)[batch.firsts]

    def mask(self, batch: WordBatch) -> Tensor | None:
        return super().mask(batch.tokens)

    def encoded_chunks(self, encoded: Encoded, rows: np.ndarray, precision: str = "fp32") -> Iterator[Chunk]:
        assert isinstance(encoded, WordTokens)
        sentences = Ragged(encoded.word_counts[rows])
        return ((sentences.items(at), logits) for at, logits in super().encoded_chunks(encoded, rows, precision))

    def checked(self, scores: Tensor, rows: int) -> np.ndarray:
        return super().checked(scores, len(scores))

    def survives_rounding(self, exact: np.ndarray, rounded: np.ndarray) -> bool:
        moved = np.abs(probabilities(exact, False) - probabilities(rounded, False)).max(1)
        return bool(np.quantile(moved, 0.99) <= BF16_TOLERANCE)  # among so many words some are on a knife's edge

    def single_call(self, row: Inputs) -> Callable[[], Any]:
        assert isinstance(row, Words)
        text = np.array([[" ".join(row.words)]], object)
        self.eval()
        return lambda: self.run(self._tokenize(text, self.max_length, return_tensors="pt").to(self.device)).cpu()

    def relabel(self, classes: Sequence[str]) -> None:
        super().relabel(classes)
        self.model.config.problem_type = None

    def usage(self) -> str:
        return (
            "from transformers import pipeline\n\n"
            'tag = pipeline("token-classification", folder, aggregation_strategy="first")\n'
            'print(tag("Some text."))'
        )


def _window_openings(sizes: np.ndarray, sentences: Ragged, room: int) -> np.ndarray:
    """1 for each word that opens a window. A long sentence's windows are of like length."""
    opens = np.zeros(len(sizes), int)
    opens[sentences.starts] = 1
    totals = np.add.reduceat(sizes, sentences.starts)
    for row in np.flatnonzero(totals > room):
        aim, used = totals[row] / -(-totals[row] // room), 0
        for word in sentences.items(np.array([row])):
            if used >= aim or used + sizes[word] > room:
                opens[word], used = 1, 0
            used += sizes[word]
    return opens
