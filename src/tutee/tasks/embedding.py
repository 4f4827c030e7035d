"""sentence-transformers models: a transformer, and the modules that make one vector of its tokens."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tutee.data.inputs import Inputs, Texts
from tutee.errors import TuteeError
from tutee.models import hub
from tutee.models.fingerprint import fingerprint
from tutee.models.hardware import sent
from tutee.models.packed import Packed, packed_states
from tutee.tasks.network import Embedder
from tutee.tasks.text import PROBES, TextNetwork

PASSAGE_PROMPTS = ("document", "passage", "corpus")


class TextEmbedder(TextNetwork, Embedder):
    def __init__(self, whole: Any, name: str, device: torch.device, max_length: int | None) -> None:
        """`whole` is a `SentenceTransformer` of Tutee's own."""
        first, *tail = whole.float().to(device).children()
        if (
            not hasattr(first, "auto_model")
            or first.tokenizer is None
            or [type(own).__name__ for own in tail[:1]] != ["Pooling"]
        ):
            raise TuteeError(f"{name} is not a transformer followed by pooling, which is all that Tutee distils.")
        super().__init__(first.auto_model, first.tokenizer, name, device, max_length)
        self.tail, self.kept_dimensions = nn.ModuleList(tail), whole.truncate_dim
        self.prompts: dict[str, str] = {key: text for key, text in whole.prompts.items() if text}
        self.default_prompt, self.similarity = whole.default_prompt_name, whole.similarity_fn_name
        self._first = [copy.deepcopy(first, {id(self.model): None, id(self.tokenizer): self.tokenizer})]
        """What the library keeps around the transformer."""
        self._check(whole)

    def _check(self, whole: Any) -> None:
        prompt, texts = next(iter(self.prompts.values()), ""), PROBES[:, 0].tolist()
        expected = whole.encode(texts, prompt=prompt, show_progress_bar=False)
        if self.max_length > 16 + len(prompt):
            found = self.logits(Texts(prompt + PROBES[:, :1]))
            if found.shape != expected.shape or np.abs(found - expected).max() > 1e-3 * np.abs(expected).max():
                raise TuteeError(f"{self.name} reads or pools texts in a way of its own, which Tutee cannot follow.")

    def probes(self) -> Inputs:
        return Texts(PROBES[:, :1])

    @property
    def prefixes(self) -> dict[str, str]:
        usual = self.prompts.get(self.default_prompt, "")
        passage = next((self.prompts[name] for name in PASSAGE_PROMPTS if name in self.prompts), usual)
        return {"query": self.prompts.get("query", usual), "passage": passage}

    def _pooled(self, states: Tensor, mask: Tensor) -> Tensor:
        features = {"token_embeddings": states.float(), "attention_mask": mask}
        for module in self.tail:
            features = module(features)
        return features["sentence_embedding"][:, : self.kept_dimensions]

    def run(self, tensors: dict[str, Tensor]) -> Tensor:
        return self._pooled(self.model(**tensors)[0], tensors["attention_mask"])

    def forward(self, batch: Any) -> Tensor:
        if not isinstance(batch, Packed):
            return self.run(batch)
        places = torch.arange(int(batch.lengths.max()), device=self.device)
        mask = places < sent(batch.lengths, self.device)[:, None]
        states = nn.functional.embedding((batch.starts[:, None] + places) * mask, packed_states(self.model, batch))
        return self._pooled(states, mask.long())

    def unproject(self) -> None:
        pooling: Any = self.tail[0]
        self.tail = nn.ModuleList([type(pooling)(hub.width(self.model), pooling.pooling_mode)])
        self.kept_dimensions = None

    def take_prefixes(self, prefixes: dict[str, str]) -> None:
        """So that the library's `encode_query` and `encode_document` write them."""
        names = {
            "query": ["query"],
            "passage": ["document", *(name for name in PASSAGE_PROMPTS if name in self.prompts)],
        }
        self.prompts = self.prompts | {
            name: text
            for side, text in (self.prefixes | prefixes).items()
            for name in names[side]
            if text or name in self.prompts
        }

    def project(self, layer: nn.Linear, like: "TextEmbedder") -> None:
        from sentence_transformers.sentence_transformer.modules import Dense, Normalize

        dense = Dense(layer.in_features, layer.out_features, activation_function=nn.Identity())
        dense.linear = layer
        scaling = [Normalize()] * (isinstance(like.tail[-1], Normalize) and not like.kept_dimensions)
        self.tail.extend([dense.to(self.device), *scaling])
        self.prompts, self.default_prompt, self.similarity = dict(like.prompts), like.default_prompt, like.similarity

    def whole(self) -> Any:
        """As a `SentenceTransformer`, which shares the weights."""
        from sentence_transformers import SentenceTransformer

        first = copy.deepcopy(self._first[0])
        first.model, first.max_seq_length = self.model, self.max_length
        return SentenceTransformer(
            modules=[first, *self.tail],
            device=str(self.device),
            prompts=dict(self.prompts),
            default_prompt_name=self.default_prompt,
            similarity_fn_name=self.similarity,
            truncate_dim=self.kept_dimensions,
        ).eval()

    def fingerprint(self) -> str:
        return fingerprint(super().fingerprint(), self.tail, self.kept_dimensions)

    def save(self, folder: Path) -> None:
        with hub.hushed():
            self.whole().save(str(folder), create_model_card=False)

    def usage(self) -> str:
        return (
            "from sentence_transformers import SentenceTransformer\n\n"
            "model = SentenceTransformer(folder)\n"
            'print(model.similarity(model.encode_query("A question?"), model.encode_document("Some text.")))'
        )
