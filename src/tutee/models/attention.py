"""Any transformers model on rows without padding.

The rows lie end to end in one line, on which all the dense layers work. Only attention takes them apart: it gathers
each row's own tokens, so no row can see another. A start that all rows share, such as a system prompt, stands in the
line once.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tutee.data.batching import group_by_length
from tutee.data.examples import Example, common_start
from tutee.models.hardware import forwarding

NAME = "tutee_rows"
# (tokens, padding) in one call of attention: on CPU its scores should stay in the processor's cache.
CPU_GROUP, GPU_GROUP = (1024, 64), (65536, 4096)
WIDTH_STEP = 16
"""The CPU compiles a kernel for each new shape, so attention sees few."""
LONGEST_AS_PRODUCTS = 2048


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
        ids, positions, slots = np.zeros((3, int((lengths - shared).sum()) + shared), np.int64)
        gather, slot = np.zeros(sum(count * width for count, width in self.shapes), np.int64), 0
        for group, (_, width) in zip(groups, self.shapes, strict=True):
            for row in group:
                at, within = self.places[row], np.arange(lengths[row])
                ids[at], positions[at], slots[at], gather[slot + within] = rows[row], within, slot + within, at
                slot += width
        self.ids, self.positions, self._slots, self._gather, *self.lengths = (
            torch.from_numpy(part).to(device) for part in (ids, positions, slots, gather, *(lengths[g] for g in groups))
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


_layout: ContextVar[Layout] = ContextVar("layout")


def _attend_by_row(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **settings: Any
) -> tuple[Tensor, None]:
    layout = _layout.get()
    asking, asked, causal = layout.lines(module)
    window, bias, cap = (settings.get(name) for name in ("sliding_window", "position_bias", "softcap"))
    layout.windows |= {window} if window else set()
    scale, dropout = settings.get("scaling") or query.shape[-1] ** -0.5, settings.get("dropout", 0.0)
    parts = []
    split = zip(asking.split(query.to(value.dtype)), asked.split(key.to(value.dtype)), asked.split(value), strict=True)
    for group, (queries, keys, values) in enumerate(split):
        width = keys.shape[2]
        # On CPU the fused kernel's backward pass is slow, and so is its start on short rows.
        plainly = cap or (queries.is_cpu and width <= LONGEST_AS_PRODUCTS)
        mask = None
        if plainly or not causal or bias is not None or (window or width) < width:
            mask = layout.mask(queries, asked, group, causal, window)
            mask = mask if bias is None else mask + bias[..., : queries.shape[2], :width].to(mask)
        if plainly:
            parts.append(_products(queries, keys, values, mask, scale, cap, dropout))
        else:
            parts.append(
                functional.scaled_dot_product_attention(
                    queries, keys, values, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=True
                )
            )
    return asking.join(parts), None


def _products(queries: Tensor, keys: Tensor, values: Tensor, mask: Any, scale: float, cap: Any, rate: float) -> Tensor:
    """Heads that share their keys are stacked, so keys are never repeated."""
    rows, heads, width, size = queries.shape
    stacked = (queries * scale).reshape(rows, keys.shape[1], -1, size)
    scores = stacked @ keys.contiguous().mT
    scores = (scores / cap).tanh() * cap if cap else scores
    weights = (scores.view(rows, heads, width, -1) + mask).softmax(-1, dtype=scores.dtype)
    return (functional.dropout(weights, rate).view(scores.shape) @ values).view(rows, heads, width, -1)


class RowAttention:
    """Switches one model to attention by row for the length of a block, and leaves nothing on it."""

    def __init__(self, model: Any) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(NAME, _attend_by_row)
        modules = list(model.modules())
        self._configs = list({id(m.config): m.config for m in modules if hasattr(m, "config")}.values())
        self._encoder = frozenset(model.get_encoder().modules() if model.config.is_encoder_decoder else ())
        self._relative = [module for module in modules if hasattr(module, "compute_bias")]
        self._absolute = [module.embed_positions for module in modules if hasattr(module, "embed_positions")]

    @contextmanager
    def active(self, layout: Layout) -> Iterator[None]:
        layout.encoder = self._encoder
        with ExitStack() as undo:
            undo.callback(_layout.reset, _layout.set(layout))
            for config in self._configs:
                undo.callback(setattr, config, "_attn_implementation_internal", config._attn_implementation)
                config._attn_implementation_internal = NAME
            # Encoder-decoder models take no position ids, and would count along the whole line.
            for module in self._relative if layout.source else ():
                undo.enter_context(module.register_forward_pre_hook(partial(_row_bias, layout), with_kwargs=True))
            for module in self._absolute if layout.source else ():
                line = layout.source if layout.source and module in self._encoder else layout.line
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
