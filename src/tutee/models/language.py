"""Causal, encoder-decoder and masked language models behind one call: examples in, supervised states out."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tutee.data.batching import group_by_length
from tutee.data.examples import NOTHING, Example, tokens
from tutee.errors import TuteeError
from tutee.losses import Head
from tutee.models import hub
from tutee.models.attention import Attend, Layout, RowAttention
from tutee.models.blocks import forwarding
from tutee.models.hardware import Arithmetic, cast, cast_on_use, sent
from tutee.models.heads import head_input, head_is_as_stated, stated_head
from tutee.options import CAUSAL, MASKED, SEQ2SEQ

CPU_TOKENS, GPU_TOKENS = 2048, 16384
"""In one forward pass."""
PLAIN_LOGITS = 1 << 27


class Reading(NamedTuple):
    states: Tensor
    """What the head reads at each supervised position, row after row."""
    features: Tensor
    """What a cosine term compares: the same, or for a masked model the last layer's output at every token."""


def _lowered(dtype: torch.dtype, module: nn.Module, inputs: Any, output: Any) -> Any:
    parts = output if isinstance(output, tuple) else (output,)
    low = tuple(part.to(dtype) if isinstance(part, Tensor) and part.is_floating_point() else part for part in parts)
    return low if isinstance(output, tuple) else low[0]


class LanguageModel(nn.Module):
    """Checks on creation which shortcuts give the model's own logits, and takes only those."""

    def __init__(self, model: Any, tokenizer: Any, name: str, kind: str, device: torch.device) -> None:
        super().__init__()
        self.model, self.tokenizer, self.name, self.kind = model.to(device).eval(), tokenizer, name, kind
        if model.dtype != torch.bfloat16:  # fp16 overflows, and is slow on CPU
            cast(model.parameters(), torch.float32)
        self.arithmetic = Arithmetic.choose(device, "fp32", model.num_parameters())
        self.vocabulary = min(max(tokenizer.get_vocab().values()) + 1, model.config.get_text_config().vocab_size)
        if set(range(self.vocabulary, tokenizer.vocab_size)) - set(tokenizer.all_special_ids):
            raise TuteeError(f"{name} has fewer embeddings than its tokenizer has tokens. Give it its own tokenizer.")
        self.token_limit = hub.token_limit(model, tokenizer)
        self.dropout = self.recompute = self.fused = self.packs = False
        self._check_shortcuts()

    @property
    def device(self) -> torch.device:
        return self.arithmetic.device

    @property
    def head(self) -> Head:
        return stated_head(self.model, self.vocabulary) if self.fused else Head(None)

    def with_model(self, model: Any) -> "LanguageModel":
        """Some of this model's layers, for which the same shortcuts hold."""
        other = LanguageModel.__new__(LanguageModel)
        nn.Module.__init__(other)
        vars(other).update({name: value for name, value in vars(self).items() if name[0] != "_" and name != "rows"})
        other.model = model
        return other

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and self.dropout)

    def spare_columns(self) -> list[int]:
        """The head's outputs that stand for no token."""
        return list(range(self.vocabulary, self.model.config.get_text_config().vocab_size))

    def slow_paths(self) -> list[str]:
        """A sentence for each shortcut that this model cannot take."""
        reasons = {
            "its output layer cannot be reproduced, so its logits are computed in full": self.fused,
            "its attention cannot be run row by row, so its batches are padded": self.packs,
        }
        return [f"{self.name} takes the plain path: {reason}." for reason, fast in reasons.items() if not fast]

    @property
    def pass_tokens(self) -> int:
        most = CPU_TOKENS if self.device.type == "cpu" else GPU_TOKENS
        return most if self.fused else min(most, PLAIN_LOGITS // self.vocabulary)

    def count_features(self, example: Example) -> int:
        return len(example.ids if self.kind == MASKED else example.places)

    def passes(self, examples: Sequence[Example], max_rows: int | None = None) -> list[np.ndarray]:
        """Which examples go through the model together."""
        most, sizes = self.pass_tokens, np.array([example.size for example in examples])
        if self.packs:  # passes of like size, since a last small one is inefficient
            most = min(most, int(sizes.sum()) // -(-int(sizes.sum()) // most) + int(sizes.max()))
        return group_by_length(sizes, most, max_rows or len(sizes), 0 if self.packs else most // 16)

    def forward(self, examples: Sequence[Example]) -> Reading:
        layout = Layout.of(examples, self.kind != MASKED, self.device) if self.packs else None
        return self.read(examples, layout)

    def read(self, examples: Sequence[Example], layout: Layout | None, attend: Attend | None = None) -> Reading:
        inputs, places = (self._in_line(layout), layout.line.places) if layout else self._padded(examples)
        features = []
        with self._arranged(layout, attend), ExitStack() as hooks:
            if self.kind == MASKED:
                keep = self.model.base_model.register_forward_hook(lambda _, __, output: features.append(output[0]))
                hooks.enter_context(keep)
            if self.recompute and torch.is_grad_enabled():
                hooks.enter_context(self._recomputing(layout))
            states = self.run(inputs)
        supervised = np.concatenate([own[example.places] for own, example in zip(places, examples, strict=True)])
        states = self._take(states, supervised)
        return Reading(states, self._take(features[0], np.concatenate(places)) if features else states)

    def run(self, inputs: dict[str, Any]) -> Tensor:
        """What the head reads, at every position."""
        call = partial(self.model, **inputs)
        return head_input(self.model, call) if self.fused else call().logits[..., : self.vocabulary]

    @contextmanager
    def _arranged(self, layout: Layout | None, attend: Attend | None = None) -> Iterator[None]:
        with self.rows.active(attend or layout.attend, layout) if layout else nullcontext(), ExitStack() as hooks:
            # Under autocast, each of the layers that read a norm or the rotary angles would cast and keep its own copy.
            for module in self._feeding if torch.is_autocast_enabled(self.device.type) else ():
                hooks.enter_context(
                    module.register_forward_hook(partial(_lowered, torch.get_autocast_dtype(self.device.type)))
                )
            yield

    @cached_property
    def _feeding(self) -> list[nn.Module]:
        return [
            m for m in self.model.modules() if type(m).__name__.endswith(("RMSNorm", "T5LayerNorm", "RotaryEmbedding"))
        ]

    def _take(self, values: Tensor, places: np.ndarray) -> Tensor:
        return values.flatten(0, 1).index_select(0, sent(places, self.device))

    @cached_property
    def rows(self) -> RowAttention:
        return RowAttention(self.model)

    def _in_line(self, layout: Layout) -> dict[str, Any]:
        ids, positions = layout.line.ids[None], layout.line.positions[None]
        if layout.source:
            return {"input_ids": layout.source.ids[None], "decoder_input_ids": ids, "use_cache": False}
        if self.kind == CAUSAL:
            return {"input_ids": ids, "position_ids": positions, "use_cache": False}
        embeddings = getattr(self.model.base_model, "embeddings", None)
        padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
        types = {"token_type_ids": torch.zeros_like(ids)} if hasattr(embeddings, "token_type_embeddings") else {}
        # RoBERTa counts positions from after its padding id.
        return {"input_ids": ids, "position_ids": positions + (0 if padding is None else padding + 1), **types}

    def padded(self, rows: Sequence[np.ndarray], left: bool = False) -> tuple[Tensor, Tensor]:
        """Ids and their mask. The mask follows from the lengths, since the padding id may be the end token."""
        lengths = np.array([len(row) for row in rows])
        mask = np.arange(lengths.max())[:: -1 if left else 1] < lengths[:, None]
        ids = np.full(mask.shape, self.tokenizer.pad_token_id or 0)
        ids[mask] = tokens(*rows)
        return sent(ids, self.device), sent(mask.astype(int), self.device)

    def _padded(self, examples: Sequence[Example]) -> tuple[dict[str, Any], list[np.ndarray]]:
        ids, mask = self.padded([example.ids for example in examples])
        places = [row * ids.shape[1] + np.arange(len(example.ids)) for row, example in enumerate(examples)]
        inputs: dict[str, Any] = {} if self.kind == MASKED else {"use_cache": False}
        if self.kind == SEQ2SEQ:
            inputs["decoder_input_ids"] = ids
            ids, mask = self.padded([example.source for example in examples])
        return {"input_ids": ids, "attention_mask": mask, **inputs}, places

    @contextmanager
    def _recomputing(self, layout: Layout | None) -> Iterator[None]:
        """Each layer keeps only its input, and runs again in the backward pass."""

        @contextmanager
        def as_before() -> Iterator[None]:
            with self.arithmetic.active(), self._arranged(layout):
                yield

        def contexts() -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
            return nullcontext(), as_before()

        with ExitStack() as undo:
            for layer in chain(*hub.stacks(self.model).values()):
                again = partial(checkpoint, layer.forward, use_reentrant=False, context_fn=contexts)
                undo.enter_context(forwarding(layer, again))
            yield

    def _check_shortcuts(self) -> None:
        config = self.model.config.get_text_config()
        kinds = set(getattr(config, "layer_types", None) or ())
        window = getattr(config, "sliding_window", None) if not kinds or "sliding_attention" in kinds else None
        longest = min(window + 8 if window and window < 200 else 20, self.token_limit)
        random = np.random.default_rng(0)
        plain = np.setdiff1d(np.arange(min(self.vocabulary, 5000)), self.tokenizer.all_special_ids)
        start = random.choice(plain, 2)
        rows = [tokens(start, random.choice(plain, size - 2)) for size in (min(7, longest), longest, 3)]
        sources = [row[::-1] if self.kind == SEQ2SEQ else NOTHING for row in (*rows[1:], rows[0])]
        sample = [Example(row, np.arange(len(row)), row, source) for row, source in zip(rows, sources, strict=True)]
        with torch.no_grad(), cast_on_use(self.model, torch.float32), hub.hushed():
            inputs = self._padded(sample[:1])[0]
            self.fused = head_is_as_stated(self.model, self.vocabulary, lambda: self.model(**inputs).logits)
            if kinds - {"full_attention", "sliding_attention"} or getattr(config, "attention_chunk_size", None):
                return
            expected, layout = self.read(sample, None).states, Layout.of(sample, self.kind != MASKED, self.device)
            try:
                found = self.read(sample, layout).states
            except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError):
                return
        # A window too long for the sample would go unnoticed, so the model must have asked for it.
        honoured = not window or bool(layout.windows)
        self.packs = honoured and bool(((found - expected).norm(dim=1) <= 5e-4 * expected.norm(dim=1)).all())
