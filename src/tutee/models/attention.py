"""Any transformers model on rows without padding.

The rows lie end to end in one line, on which all the dense layers work. Only attention takes them apart: it gathers
each row's own tokens, so no row can see another. A start that all rows share, such as a system prompt, stands in the
line once.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tutee.data.batching import group_by_length
from tutee.data.examples import Example, common_start
from tutee.models.blocks import forwarding
from tutee.models.hardware import sent

NAME = "tutee_rows"
# (tokens, padding) in one call of attention: on CPU its scores should stay in the processor's cache.
CPU_GROUP, GPU_GROUP = (1024, 64), (65536, 4096)
WIDTH_STEP, LINE_STEP = 16, 32
"""The CPU compiles and keeps a kernel for each new shape, so attention and a long line come in few."""
LONGEST_AS_PRODUCTS = 2048


class Settings(NamedTuple):
    scale: float
    dropout: float
    window: int | None
    cap: float | None
    bias: Tensor | None


Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, Settings], Tensor]
"""(module, queries, keys, values, settings) -> (batch, tokens, heads, size)."""


class Line:
    """Rows end to end, and the way to and from groups of rows that are padded alike."""

    def __init__(self, rows: Sequence[np.ndarray], groups: list[np.ndarray], shared: int, device: torch.device) -> None:
        lengths = np.array([len(row) for row in rows])
        starts = np.cumsum(lengths - shared) - (lengths - shared)
        self.places = [
            np.r_[:shared, start + shared : start + size] for start, size in zip(starts, lengths, strict=True)
        ]
        """For each row, where its tokens are in the line."""
        self.shapes = [(len(group), -(-int(lengths[group].max()) // WIDTH_STEP) * WIDTH_STEP) for group in groups]
        size = int((lengths - shared).sum()) + shared
        ids, positions, slots = np.zeros((3, size + -size % LINE_STEP * (size > 16 * LINE_STEP)), np.int64)
        gather, slot = np.zeros(sum(count * width for count, width in self.shapes), np.int64), 0
        for group, (_, width) in zip(groups, self.shapes, strict=True):
            for row in group:
                at, within = self.places[row], np.arange(lengths[row])
                ids[at], positions[at], slots[at], gather[slot + within] = rows[row], within, slot + within, at
                slot += width
        self.ids, self.positions, self._slots, self._gather, *self.lengths = (
            sent(part, device) for part in (ids, positions, slots, gather, *(lengths[g] for g in groups))
        )

    @property
    def width(self) -> int:
        return max(width for _, width in self.shapes)

    def split(self, values: Tensor) -> list[Tensor]:
        """(1, heads, tokens, size) -> (rows, heads, width, size) for each group."""
        padded = values.squeeze(0).transpose(0, 1).flatten(1).index_select(0, self._gather)
        parts = padded.split([count * width for count, width in self.shapes])
        heads = values.shape[1]
        return [part.view(*shape, heads, -1).transpose(1, 2) for part, shape in zip(parts, self.shapes, strict=True)]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """(rows, heads, width, size) for each group -> (1, tokens, heads, size)."""
        padded = torch.cat([part.transpose(1, 2).flatten(0, 1) for part in parts])
        return padded.flatten(1).index_select(0, self._slots).view(1, -1, *padded.shape[1:])


@dataclass
class Layout:
    line: Line
    source: Line | None
    causal: bool
    encoder: frozenset[nn.Module] = frozenset()
    windows: set[int] = field(default_factory=set)
    """The sliding windows that the model has asked for."""
    _masks: dict[Any, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, examples: Sequence[Example], causal: bool, device: torch.device) -> "Layout":
        tokens, padding = CPU_GROUP if device.type == "cpu" else GPU_GROUP
        groups = group_by_length(np.array([example.size for example in examples]), tokens, len(examples), padding)
        rows, sources = [example.ids for example in examples], [example.source for example in examples]
        if len(sources[0]):
            return cls(Line(rows, groups, 0, device), Line(sources, groups, 0, device), causal)
        return cls(Line(rows, groups, common_start(rows) if causal else 0, device), None, causal)

    def lines(self, module: nn.Module) -> tuple[Line, Line, bool]:
        """For an attention module: the line of its queries, that of its keys, and whether it looks only back."""
        if self.source is None:
            return self.line, self.line, self.causal
        if module in self.encoder:
            return self.source, self.source, False
        return (self.line, self.line, True) if module.is_causal else (self.line, self.source, False)

    def mask(self, like: Tensor, keys: Line, group: int, causal: bool, window: int | None) -> Tensor:
        """What to add to a group's scores. Looking back, a real token never reaches the padding behind its row."""
        name = (like.shape[2], like.dtype, id(keys), group, causal, window)
        if name not in self._masks:
            at = torch.arange(keys.shapes[group][1], device=like.device)
            back = torch.arange(like.shape[2], device=like.device)[:, None] - at
            hidden = back < 0 if causal else at >= keys.lengths[group][:, None, None, None]
            hidden = hidden | (back.abs() >= window) if window else hidden
            self._masks[name] = like.new_zeros(hidden.shape).masked_fill_(hidden, torch.finfo(like.dtype).min / 2)
        return self._masks[name]

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, settings: Settings) -> Tensor:
        asking, asked, causal = self.lines(module)
        window, bias, parts = settings.window, settings.bias, []
        self.windows |= {window} if window else set()
        split = asking.split(query.to(value.dtype)), asked.split(key.to(value.dtype)), asked.split(value)
        for group, (queries, keys, values) in enumerate(zip(*split, strict=True)):
            width = keys.shape[2]
            # On CPU the fused kernel is slower, and its backward pass much slower.
            plainly = settings.cap or (queries.is_cpu and width <= LONGEST_AS_PRODUCTS)
            mask: Any = None
            if plainly or not causal or bias is not None or (window or width) < width:
                mask = self.mask(queries, asked, group, causal, window)
                mask = mask if bias is None else mask + bias[..., : queries.shape[2], :width].to(mask)
            if plainly:
                parts.append(as_products(queries, keys, values, mask, settings))
            else:
                fused = partial(functional.scaled_dot_product_attention, scale=settings.scale, enable_gqa=True)
                parts.append(fused(queries, keys, values, mask, settings.dropout, is_causal=mask is None))
        return asking.join(parts)


def as_products(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, settings: Settings) -> Tensor:
    """Heads that share their keys are stacked, so keys are never repeated."""
    rows, heads, width, size = queries.shape
    stacked = (queries * settings.scale).reshape(rows, keys.shape[1], -1, size)
    scores = stacked @ keys.contiguous().mT
    scores = (scores / settings.cap).tanh() * settings.cap if settings.cap else scores
    weights = (scores.view(rows, heads, width, -1) + mask).softmax(-1, dtype=scores.dtype)
    return (functional.dropout(weights, settings.dropout).view(scores.shape) @ values).view(rows, heads, width, -1)


_attend: ContextVar[Attend] = ContextVar("attend")


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **given: Any
) -> tuple[Tensor, None]:
    """In the form that transformers calls."""
    scale, others = given.get("scaling") or query.shape[-1] ** -0.5, ("sliding_window", "softcap", "position_bias")
    settings = Settings(scale, given.get("dropout", 0.0), *map(given.get, others))
    return _attend.get()(module, query, key, value, settings), None


class RowAttention:
    """Switches one model to attention by row for the length of a block, and leaves nothing on it."""

    def __init__(self, model: Any) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(NAME, _attention)
        modules = list(model.modules())
        self._configs = list({id(m.config): m.config for m in modules if hasattr(m, "config")}.values())
        self._encoder = frozenset(model.get_encoder().modules() if model.config.is_encoder_decoder else ())
        self._relative = [module for module in modules if hasattr(module, "compute_bias")]
        self._absolute = [module.embed_positions for module in modules if hasattr(module, "embed_positions")]

    @contextmanager
    def active(self, attend: Attend, layout: Layout | None = None) -> Iterator[None]:
        with ExitStack() as undo:
            undo.callback(_attend.reset, _attend.set(attend))
            for config in self._configs:
                undo.callback(setattr, config, "_attn_implementation_internal", config._attn_implementation)
                config._attn_implementation_internal = NAME
            if layout and layout.source:  # encoder-decoders take no position ids, and would count along the line
                layout.encoder = self._encoder
                for module in self._relative:
                    undo.enter_context(module.register_forward_pre_hook(partial(_row_bias, layout), with_kwargs=True))
                for module in self._absolute:
                    line = layout.source if module in self._encoder else layout.line
                    undo.enter_context(forwarding(module, partial(_row_positions, module, line)))
            yield


def _row_bias(layout: Layout, module: Any, args: Any, settings: dict[str, Any]) -> Any:
    """T5's relative positions, for one row."""
    if settings.get("position_bias") is not None:
        return None
    asking, asked, _ = layout.lines(module)
    if module.has_relative_attention_bias:
        return args, settings | {"position_bias": module.compute_bias(asking.width, asked.width)}
    return args, settings | {"position_bias": args[0].new_zeros(1, 1, asking.width, asked.width)}


def _row_positions(table: Any, line: Line, *args: Any, **settings: Any) -> Tensor:
    """BART's absolute positions, counted from each row's start."""
    return functional.embedding(line.positions + getattr(table, "offset", 0), table.weight)[None]
