"""transformers models of single texts and pairs: classifiers, and regressors such as rerankers."""

import json
from collections.abc import Callable
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tutee.data.inputs import Inputs, Texts
from tutee.data.spool import Growing
from tutee.errors import TuteeError
from tutee.models import hub
from tutee.models.fingerprint import fingerprint
from tutee.models.packed import FAMILIES, Packed, packed_logits
from tutee.tasks.network import Encoded, Numbers, Pretrained
from tutee.tasks.tokens import Tokens

TOKENIZER_ROWS = 8192
PROBES = np.array([["a b", "c"], ["The", "of it"], ["one two three four five six", "seven eight"]] * 3, object)


class TextNetwork(Pretrained):
    def __init__(self, model: Any, tokenizer: Any, name: str, device: torch.device, max_length: int | None) -> None:
        super().__init__(model, name, device)
        self.tokenizer = tokenizer
        self.token_limit = hub.token_limit(model, tokenizer)
        self.max_length = min(max_length or self.token_limit, self.token_limit)
        if len(tokenizer) > model.get_input_embeddings().num_embeddings:
            raise TuteeError(f"{name} has fewer embeddings than its tokenizer has tokens. Give it its own tokenizer.")

    @property
    def pad_id(self) -> int:
        own = getattr(self.model.config, "pad_token_id", None)
        return (self.tokenizer.pad_token_id or 0) if own is None else own

    def probes(self) -> Inputs:
        return Texts(PROBES)

    @cached_property
    def packs(self) -> bool:
        """Whether the packed path knows this model and is seen to give its outputs."""
        if self.model.config.model_type not in FAMILIES:
            return False
        sample = self.probes()
        with torch.no_grad():
            try:
                batches = (self._tokens(sample, packed).take(np.arange(len(sample))) for packed in (True, False))
                fast, plain = map(self.eval(), batches)
            except (AttributeError, TypeError, RuntimeError, IndexError):  # built otherwise than its family
                return False
        spread = (plain - plain.mean(0)).abs().max()
        return bool((fast - plain).abs().max() <= 0.01 * spread + 1e-6 * (1 + plain.abs().max()))

    def _tokenize(self, texts: np.ndarray, max_length: int, **options: Any) -> Any:
        return self.tokenizer(*texts.T.tolist(), truncation=True, max_length=max_length, **options)

    def _tokens(self, inputs: Inputs, packed: bool) -> Encoded:
        assert isinstance(inputs, Texts)
        ids, types, lengths = Growing(np.int32, inputs.folder), Growing(np.int8, inputs.folder), Growing(np.int64, None)
        for texts in inputs.parts():
            part = self._tokenize(texts, self.max_length, return_attention_mask=False)
            # Some tokenizers give an empty text no token, and a model needs one to answer.
            rows = [row or [self.tokenizer.pad_token_id] for row in part["input_ids"]]
            ids.extend(chain.from_iterable(rows))
            lengths.extend(map(len, rows))
            types.extend(chain.from_iterable(row or [0] for row in part.get("token_type_ids", ())))
        return Tokens(
            ids.finished(),
            kinds if len(kinds := types.finished()) else None,
            lengths.finished(),
            packed,
            self.pad_id,
            getattr(self.model.config, "summary_type", None) == "last",
            self.device,
        )

    def encode(self, inputs: Inputs) -> Encoded:
        return self._tokens(inputs, not self.plain and self.packs)

    def truncated(self, inputs: Inputs) -> np.ndarray:
        assert isinstance(inputs, Texts)
        # No text has more tokens than bytes, so most rows need no tokenizing.
        sizes = np.fromiter((len("".join(row).encode()) for row in inputs.each()), int)
        over = sizes + self.tokenizer.num_special_tokens_to_add(pair=True) + 2 > self.max_length
        candidates = np.flatnonzero(over)
        for start in range(0, len(candidates), TOKENIZER_ROWS):
            rows = candidates[start : start + TOKENIZER_ROWS]
            longer = self._tokenize(inputs.values[rows], self.max_length + 1)["input_ids"]
            over[rows] = [len(ids) > self.max_length for ids in longer]
        return over

    def example(self) -> dict[str, Tensor]:
        """The tokenizer's own batch of a few rows."""
        return dict(self._tokenize(PROBES[:3, :1], self.max_length, padding=True, return_tensors="pt"))

    def run(self, tensors: dict[str, Tensor]) -> Tensor:
        return self.model(**tensors).logits

    def forward(self, batch: Any) -> Tensor:
        return packed_logits(self.model, batch) if isinstance(batch, Packed) else self.run(batch)

    def single_call(self, row: Inputs) -> Callable[[], Any]:
        assert isinstance(row, Texts)

        def call() -> Tensor:
            return self.run(self._tokenize(row.values, self.max_length, return_tensors="pt").to(self.device)).cpu()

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


class TextClassifier(TextNetwork):
    def __init__(self, model: Any, tokenizer: Any, name: str, device: torch.device, max_length: int | None) -> None:
        super().__init__(model, tokenizer, name, device, max_length)
        self.classes = hub.class_names(model)
        self.multi_label = model.config.problem_type == hub.MULTI_LABEL

    def usage(self) -> str:
        return (
            "from transformers import pipeline\n\n"
            'classify = pipeline("text-classification", folder)\n'
            f'print(classify("Some text.", truncation=True{", top_k=None" if self.multi_label else ""}))'
        )


class TextRegressor(TextNetwork, Numbers):
    def usage(self) -> str:
        return (
            "from transformers import AutoModelForSequenceClassification, AutoTokenizer\n\n"
            "tokenizer = AutoTokenizer.from_pretrained(folder)\n"
            'batch = tokenizer("A query", "A passage.", truncation=True, return_tensors="pt")\n'
            "print(AutoModelForSequenceClassification.from_pretrained(folder)(**batch).logits)"
        )
