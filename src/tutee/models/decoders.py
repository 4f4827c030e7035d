"""A model's keys and values over a batch of prompts, one token at a time."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tutee.data.examples import Example, tokens
from tutee.models.attention import WIDTH_STEP, Layout, Settings, as_products
from tutee.models.language import LanguageModel
from tutee.options import CAUSAL, SEQ2SEQ


class Decoder(ABC):
    states: Tensor
    """What the head reads for each row's next token."""

    @abstractmethod
    def advance(self, ids: Tensor) -> None: ...

    @abstractmethod
    def keep(self, rows: Tensor) -> None: ...


def decoder(model: LanguageModel, prompts: Sequence[np.ndarray], start: int, new_tokens: int) -> Decoder:
    """`start` is the first token of an encoder-decoder's answer."""
    if model.kind == CAUSAL and model.packs:
        return _PackedDecoder(model, prompts, new_tokens)
    return _PlainDecoder(model, prompts, start)


class _PackedDecoder(Decoder):
    """Reads the prompts without padding, and writes keys and values in place, where transformers' cache copies all.

    In its buffers all prompts end on one column.
    """

    def __init__(self, model: LanguageModel, prompts: Sequence[np.ndarray], new_tokens: int) -> None:
        self.model, self.column = model, max(map(len, prompts))
        self.size = -(-(self.column + new_tokens) // WIDTH_STEP) * WIDTH_STEP
        self.positions = torch.tensor([len(prompt) for prompt in prompts], device=model.device)
        self.buffers: list[list[Tensor]] = []
        examples = [Example(prompt, tokens([len(prompt) - 1]), tokens([0])) for prompt in prompts]
        self.states = torch.empty(0)
        for group in model.passes(examples):
            part = [examples[row] for row in group]
            self.layout, self.call = Layout.of(part, True, model.device), 0
            lengths = [len(example.ids) for example in part]
            columns = np.concatenate([np.arange(self.column - size, self.column) for size in lengths])
            indices = (group.repeat(lengths), columns, np.concatenate(self.layout.line.places))
            self.indices = [torch.from_numpy(index).to(model.device) for index in indices]
            states = model.read(part, self.layout, self._read_prompts).states
            self.states = self.states if len(self.states) else states.new_empty(len(prompts), states.shape[1])
            self.states[torch.from_numpy(group)] = states

    def _next_buffers(self, key: Tensor, value: Tensor) -> list[Tensor]:
        if self.call == len(self.buffers):
            shapes = ((len(self.positions), part.shape[1], self.size, part.shape[3]) for part in (key, value))
            self.buffers.append([value.new_zeros(shape) for shape in shapes])
        self.call += 1
        return self.buffers[self.call - 1]

    def _read_prompts(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, settings: Settings) -> Tensor:
        rows, columns, places = self.indices
        for buffer, part in zip(self._next_buffers(key, value), (key, value), strict=True):
            buffer[rows, :, columns] = part[0].transpose(0, 1)[places].to(buffer)
        return self.layout.attend(module, query, key, value, settings)

    def advance(self, ids: Tensor) -> None:
        self.call, self.masks = 0, dict[int | None, Tensor]()
        inputs = {"input_ids": ids[:, None], "position_ids": self.positions[:, None], "use_cache": False}
        with self.model.rows.active(self._attend):
            self.states = self.model.run(inputs)[:, 0]
        self.positions, self.column = self.positions + 1, self.column + 1

    def _attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, settings: Settings) -> Tensor:
        keys, values = self._next_buffers(key, value)
        keys[:, :, self.column], values[:, :, self.column] = key[:, :, 0], value[:, :, 0]
        width = (self.column // WIDTH_STEP + 1) * WIDTH_STEP
        if settings.window not in self.masks:
            back = self.column - torch.arange(width, device=keys.device)
            seen = (back >= 0) & (back <= self.positions[:, None, None, None]) & (back < (settings.window or width))
            self.masks[settings.window] = keys.new_zeros(seen.shape).masked_fill_(~seen, -torch.inf)
        parts = keys[:, :, :width], values[:, :, :width], self.masks[settings.window]
        stacked = query.to(keys).reshape(len(keys), keys.shape[1], -1, keys.shape[3])  # heads that share their keys
        if settings.cap:
            attended = as_products(stacked, *parts, settings)
        else:
            attended = functional.scaled_dot_product_attention(stacked, *parts, scale=settings.scale)
        return attended.reshape(len(keys), 1, query.shape[1], -1)

    def keep(self, rows: Tensor) -> None:
        self.positions = self.positions[rows]
        for index, pair in enumerate(self.buffers):
            self.buffers[index] = [buffer[rows] for buffer in pair]


class _PlainDecoder(Decoder):
    """Any model, on transformers' own cache and masks."""

    def __init__(self, model: LanguageModel, prompts: Sequence[np.ndarray], start: int) -> None:
        from transformers import DynamicCache, EncoderDecoderCache

        self.model, inner = model, model.model
        accepted = inspect.signature(inner.forward).parameters
        self.cache_name = next((name for name in ("cache", "past_key_values", "cache_params") if name in accepted), "")
        self.counts = "position_ids" in accepted
        ids, self.mask = model.padded(prompts, left=model.kind == CAUSAL)
        if model.kind == SEQ2SEQ:
            self.cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
            self.encoded = inner.get_encoder()(input_ids=ids, attention_mask=self.mask)[0]
            self.advance(ids.new_full((len(ids),), start))
        else:
            self.cache, self.encoded = DynamicCache(config=inner.config), None
            self._run(ids)

    def advance(self, ids: Tensor) -> None:
        if self.encoded is None:
            self.mask = functional.pad(self.mask, (0, 1), value=1)
        self._run(ids[:, None])

    def _run(self, ids: Tensor) -> None:
        inputs: dict[str, Any] = {"attention_mask": self.mask, "use_cache": True, self.cache_name: self.cache}
        if self.encoded is not None:
            inputs |= {"encoder_outputs": (self.encoded,), "decoder_input_ids": ids}
        elif self.counts:
            inputs |= {"input_ids": ids, "position_ids": (self.mask.cumsum(1) - 1).clamp_min(0)[:, -ids.shape[1] :]}
        else:
            inputs["input_ids"] = ids
        self.states = self.model.run(inputs)[:, -1]

    def keep(self, rows: Tensor) -> None:
        self.cache.reorder_cache(rows)
        self.mask, self.encoded = self.mask[rows], None if self.encoded is None else self.encoded[rows]
