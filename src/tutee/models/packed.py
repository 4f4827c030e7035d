"""BERT-like encoders without padding: several rows share a line of tokens and cannot see each other.

The model's own layers do the work and are not changed. Three things make it faster than their
`forward`: no padding, a last layer that computes only the token which a classifier reads, and
attention as plain matrix products on CPU, where the fused kernel's backward pass is slow.
"""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional


class Packed(NamedTuple):
    """(lines, width) tensors, and where each row starts in them once flattened."""

    ids: Tensor
    types: Tensor
    positions: Tensor
    owners: Tensor
    starts: Tensor
    lengths: np.ndarray
    most_in_a_line: int


@dataclass(frozen=True)
class Family:
    """Where a family of models keeps the parts of its encoder."""

    layers: Callable[[Any], Any]
    attention: Callable[[Any], tuple[Any, ...]]
    feed_forward: Callable[[Any, Tensor, Tensor], Tensor]
    head: Callable[[Any, Tensor], Tensor]
    positions_follow_padding: bool = False


def _bert_feed_forward(layer: Any, attended: Tensor, x: Tensor) -> Tensor:
    x = layer.attention.output(attended, x)
    return layer.output(layer.intermediate(x), x)


def _distilbert_feed_forward(layer: Any, attended: Tensor, x: Tensor) -> Tensor:
    x = layer.sa_layer_norm(layer.attention.out_lin(attended) + x)
    return layer.output_layer_norm(layer.ffn(x) + x)


def _bert_like(head: Callable[[Any, Tensor], Tensor], positions_follow_padding: bool = False) -> Family:
    attention = attrgetter(*(f"attention.self.{part}" for part in ("query", "key", "value", "dropout")))
    return Family(attrgetter("encoder.layer"), attention, _bert_feed_forward, head, positions_follow_padding)


_ROBERTA = _bert_like(lambda model, x: model.classifier(x[:, None]), positions_follow_padding=True)

FAMILIES = {
    "bert": _bert_like(lambda model, x: model.classifier(model.dropout(model.bert.pooler(x[:, None])))),
    "electra": _bert_like(lambda model, x: model.classifier(x[:, None])),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "distilbert": Family(
        attrgetter("transformer.layer"),
        attrgetter(*(f"attention.{part}" for part in ("q_lin", "k_lin", "v_lin", "dropout"))),
        _distilbert_feed_forward,
        lambda model, x: model.classifier(model.dropout(model.pre_classifier(x).relu())),
    ),
}


def packed_logits(model: Any, batch: Packed) -> Tensor:
    """The logits that a classifier gives each row of the batch on its own."""
    return FAMILIES[model.config.model_type].head(model, packed_states(model, batch, first_only=True))


def packed_states(model: Any, batch: Packed, first_only: bool = False) -> Tensor:
    """The last layer's output at each place of the flattened lines, or at each row's first token."""
    family = FAMILIES[model.config.model_type]
    lines, width = batch.ids.shape
    x = _embed(model.base_model, family, batch).flatten(0, 1)
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    strangers = batch.owners[:, None, :, None] != batch.owners[:, None, None, :]
    mask = x.new_zeros(strangers.shape).masked_fill_(strangers, -torch.inf)

    def heads(values: Tensor) -> Tensor:
        count = model.config.num_attention_heads
        return values.view(lines, -1, count, values.shape[-1] // count).transpose(1, 2)

    *body, last = family.layers(model.base_model)
    for layer in (*body, last):
        query, key, value, dropout = family.attention(layer)
        # The keys' bias moves all of a query's scores alike. Its gradient is rounding noise, which Adam would magnify.
        keys, values = heads(functional.linear(x, key.weight) if type(key) is nn.Linear else key(x)), heads(value(x))
        if layer is last and first_only:
            # Each line asks only for its rows' first tokens. Spare places repeat the line's first.
            line = batch.starts // width
            place = batch.owners.flatten()[batch.starts]
            asked = torch.arange(lines, device=x.device).mul(width)[:, None].repeat(1, batch.most_in_a_line)
            asked[line, place] = batch.starts
            mask = mask.view(-1, width)[asked][:, None]
            attended = _attend(heads(query(x[asked.flatten()])), keys, values, mask, dropout)[line, place]
            x = x[batch.starts]
        else:
            attended = _attend(heads(query(x)), keys, values, mask, dropout)
        x = family.feed_forward(layer, attended.reshape(len(x), -1), x)
    return x


def _embed(encoder: Any, family: Family, batch: Packed) -> Tensor:
    embeddings = encoder.embeddings
    positions = batch.positions + (embeddings.padding_idx + 1 if family.positions_follow_padding else 0)
    types = {"token_type_ids": batch.types} if hasattr(embeddings, "token_type_embeddings") else {}
    x = embeddings(input_ids=batch.ids, position_ids=positions, **types)
    return encoder.embeddings_project(x) if hasattr(encoder, "embeddings_project") else x


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, dropout: Any) -> Tensor:
    """(lines, heads, tokens, size) -> (lines, tokens, heads, size)."""
    rate = dropout.p if dropout.training else 0.0
    if queries.is_cpu and (queries.requires_grad or keys.shape[2] <= 64):
        scores = torch.add(mask, queries @ keys.contiguous().mT, alpha=queries.shape[-1] ** -0.5)
        attended = functional.dropout(scores.softmax(-1), rate) @ values
    else:
        attended = functional.scaled_dot_product_attention(queries, keys, values, mask, rate)
    return attended.transpose(1, 2)
