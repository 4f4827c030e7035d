"""transformers classifiers of single texts and pairs."""

import copy
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from tutee.data.batching import group_by_length, pack
from tutee.data.inputs import Inputs, Texts
from tutee.errors import TuteeError
from tutee.models import hub
from tutee.models.fingerprint import fingerprint
from tutee.models.packed import FAMILIES, Packed, packed_logits
from tutee.tasks.classifier import Classifier

# Tokens in a forward pass. On CPU the activations of 4,096 still fit its caches; a GPU wants to be kept busy.
CPU_TOKENS, GPU_TOKENS = 4096, 32768
TOKENIZER_ROWS = 8192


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
    def offsets(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths

    def batches(self, rows: np.ndarray, max_rows: int | None, training: bool) -> Iterator[tuple[np.ndarray, Any]]:
        tokens = CPU_TOKENS if self.device.type == "cpu" else GPU_TOKENS
        # Another pass costs about as much as this much padding.
        padding = 0 if self.packed else tokens // 16
        for positions in group_by_length(self.lengths[rows], tokens, max_rows or len(rows), padding):
            yield positions, self.batch(rows[positions], self.packed)

    def batch(self, rows: np.ndarray, packed: bool) -> Packed | dict[str, Tensor]:
        lengths = self.lengths[rows]
        if packed:
            lines, width, starts, places = pack(lengths)
        else:
            lines, width, places = len(rows), int(lengths.max()), np.zeros_like(lengths)
            starts = np.arange(lines) * width + self.pad_left * (width - lengths)
        within = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
        source, target = self.offsets[rows].repeat(lengths) + within, starts.repeat(lengths) + within
        grid = np.array([[self.pad_id], [0], [0], [-1]]).repeat(lines * width, 1)
        grid[0, target], grid[2, target], grid[3, target] = self.ids[source], within, places.repeat(lengths)
        if self.types is not None:
            grid[1, target] = self.types[source]
        ids, types, positions, owners = torch.from_numpy(grid).to(self.device).view(4, lines, width)
        if packed:
            return Packed(ids, types, positions, owners, torch.from_numpy(starts).to(self.device))
        batch = {"input_ids": ids, "attention_mask": (owners >= 0).long()}
        return batch if self.types is None else {**batch, "token_type_ids": types}


class TextClassifier(Classifier):
    sealed = True

    def __init__(self, model: Any, tokenizer: Any, name: str, device: torch.device, max_length: int | None) -> None:
        super().__init__(model, name, device)
        self.tokenizer = tokenizer
        self.classes = hub.class_names(model)
        self.multi_label = model.config.problem_type == hub.MULTI_LABEL
        self.token_limit = hub.token_limit(model, tokenizer)
        self.max_length = min(max_length or self.token_limit, self.token_limit)
        self.dropout = False
        if len(tokenizer) > model.get_input_embeddings().num_embeddings:
            raise TuteeError(f"{name} has fewer embeddings than its tokenizer has tokens. Give it its own tokenizer.")

    def with_model(self, model: Any, name: str) -> "TextClassifier":
        other = TextClassifier(model, copy.deepcopy(self.tokenizer), name, self.device, self.max_length)
        other.classes, other.multi_label = self.classes, self.multi_label
        return other

    def train(self, mode: bool = True) -> Self:
        # Training mode means only dropout to a transformer, and on CPU its masks cost a third of a step.
        return super().train(mode and self.dropout)

    @cached_property
    def packs(self) -> bool:
        """Whether the packed path knows this model and is seen to give its logits."""
        if self.model.config.model_type not in FAMILIES:
            return False
        sample = np.array([["a b", "c"], ["the", "of it"], ["one two three four five six", "seven eight"]] * 3, object)
        tokens, rows = self._tokens(Texts(sample), False), np.arange(len(sample))
        with torch.no_grad():
            try:
                fast, plain = (self.eval()(tokens.batch(rows, packed)) for packed in (True, False))
            except (AttributeError, TypeError, RuntimeError, IndexError):  # built otherwise than its family
                return False
        spread = (plain - plain.mean(0)).abs().max()
        return bool((fast - plain).abs().max() <= 0.01 * spread + 1e-6 * (1 + plain.abs().max()))

    def _tokenize(self, texts: np.ndarray, max_length: int, **options: Any) -> Any:
        return self.tokenizer(*texts.T.tolist(), truncation=True, max_length=max_length, **options)

    def _tokens(self, inputs: Inputs, packed: bool) -> Tokens:
        assert isinstance(inputs, Texts)
        ids, types = [], []
        lengths: list[int] = []
        for start in range(0, len(inputs), TOKENIZER_ROWS):
            part = self._tokenize(
                inputs.values[start : start + TOKENIZER_ROWS], self.max_length, return_attention_mask=False
            )
            # Some tokenizers give an empty text no token, and a model needs one to answer.
            rows = [row or [self.tokenizer.pad_token_id] for row in part["input_ids"]]
            ids.append(np.fromiter(chain.from_iterable(rows), np.int32))
            lengths += map(len, rows)
            if "token_type_ids" in part:
                types.append(np.fromiter(chain.from_iterable(row or [0] for row in part["token_type_ids"]), np.int8))
        return Tokens(
            np.concatenate(ids),
            np.concatenate(types) if types else None,
            np.array(lengths),
            packed,
            self.model.config.pad_token_id,
            getattr(self.model.config, "summary_type", None) == "last",
            self.device,
        )

    def encode(self, inputs: Inputs) -> Tokens:
        return self._tokens(inputs, self.packs)

    def truncated(self, inputs: Inputs) -> np.ndarray:
        assert isinstance(inputs, Texts)
        # No text has more tokens than bytes, so most rows need no tokenizing.
        sizes = np.array([len("".join(row).encode()) for row in inputs.values.tolist()])
        over = sizes + self.tokenizer.num_special_tokens_to_add(pair=True) + 2 > self.max_length
        candidates = np.flatnonzero(over)
        for start in range(0, len(candidates), TOKENIZER_ROWS):
            rows = candidates[start : start + TOKENIZER_ROWS]
            longer = self._tokenize(inputs.values[rows], self.max_length + 1)["input_ids"]
            over[rows] = [len(ids) > self.max_length for ids in longer]
        return over

    def forward(self, batch: Packed | dict[str, Tensor]) -> Tensor:
        return packed_logits(self.model, batch) if isinstance(batch, Packed) else self.model(**batch).logits

    def single_call(self, row: Inputs) -> Callable[[], Any]:
        assert isinstance(row, Texts)

        def call() -> Tensor:
            batch = self._tokenize(row.values, self.max_length, return_tensors="pt")
            return self.model(**batch.to(self.device)).logits.cpu()

        self.eval()
        return call

    def fingerprint(self) -> str:
        config = {key: value for key, value in self.model.config.to_dict().items() if not key.startswith("_")}
        if self.tokenizer.is_fast:
            rules = json.loads(self.tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        else:
            rules = {"vocabulary": self.tokenizer.get_vocab(), "settings": repr(self.tokenizer.init_kwargs)}
        reading = [self.max_length, self.tokenizer.truncation_side, self.tokenizer.model_input_names]
        return fingerprint(self.model, json.dumps([config, rules], sort_keys=True, default=str), reading)

    def save(self, folder: Path) -> None:
        self.tokenizer.model_max_length = self.max_length
        with hub.hushed():
            self.model.save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)

    def usage(self) -> str:
        return (
            "from transformers import pipeline\n\n"
            'classify = pipeline("text-classification", folder)\n'
            f'print(classify("Some text.", truncation=True{", top_k=None" if self.multi_label else ""}))'
        )
