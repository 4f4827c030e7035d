"""How each family of transformers models is laid out in width.

The axes of a weight belong to groups of units that are kept or dropped together. An axis that no rule names is of the
hidden state, and the family's own config says which axes shrink at all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

HIDDEN, HEADS = "hidden", "heads"


class Rule(NamedTuple):
    """The groups that the modules whose path matches write and read. A group may quote the match, as `\\1`."""

    path: str
    writes: str = HIDDEN
    reads: str = HIDDEN
    parts: int = 1
    """The tensors that share the output, as queries, keys and values do in GPT-2."""


@dataclass(frozen=True)
class Family:
    rules: Callable[[Any], Sequence[Rule]]
    widths: tuple[str, ...] = ("hidden_size",)
    """The config's names for sizes that shrink in step. The last is the width."""
    heads: tuple[str, ...] = ("num_attention_heads",)
    """The same for counts of heads. The last is the fewest, and heads keep their size."""
    units: str | None = "intermediate_size"
    """The config's name for the feed-forward units."""


def _transformer(layer: str, into_heads: str, from_heads: str, into_units: str, from_units: str) -> list[Rule]:
    heads, units = rf"{HEADS} \1", r"units \1"
    return [
        Rule(rf"({layer})\.({into_heads})$", writes=heads),
        Rule(rf"({layer})\.({from_heads})$", reads=heads),
        Rule(rf"({layer})\.({into_units})$", writes=units),
        Rule(rf"({layer})\.({from_units})$", reads=units),
    ]


_BERT = _transformer(
    r"layer\.\d+", r"attention\.self\.\w+", r"attention\.output\.dense", r"intermediate\.dense", r"output\.dense"
)
_DISTILBERT = _transformer(r"layer\.\d+", r"attention\.._lin", r"attention\.out_lin", r"ffn\.lin1", r"ffn\.lin2")
_GPT2 = [
    Rule(r"(h\.\d+)\.attn\.c_attn$", writes=rf"{HEADS} \1", parts=3),
    *_transformer(r"h\.\d+", r"attn\.c_attn", r"attn\.c_proj", r"mlp\.c_fc", r"mlp\.c_proj"),
]
_LLAMA = _transformer(r"layers\.\d+", r"\w+\.[qkv]_proj", r"\w+\.o_proj", r"mlp\.(gate|up)_proj", r"mlp\.down_proj")
_VIT = _transformer(r"layers\.\d+", r"attention\.[qkv]_proj", r"attention\.o_proj", r"mlp\.fc1", r"mlp\.fc2")
_T5 = [
    # A stack has one position bias for each head, so all its layers keep the same heads.
    Rule(r"(\w+coder)\..*SelfAttention\.([qkv]|relative_attention_bias)$", writes=rf"{HEADS} \1"),
    Rule(r"(\w+coder)\..*SelfAttention\.o$", reads=rf"{HEADS} \1"),
    *_transformer(
        r"\w+coder\.block\.\d+", r".*EncDecAttention\.[qkv]", r".*EncDecAttention\.o", r".*\.wi(_\d)?", r".*\.wo"
    ),
]


def _resnet(config: Any) -> list[Rule]:
    inner = 2 if config.layer_type == "bottleneck" else 1
    stem_is_added = config.embedding_size == config.hidden_sizes[0] and not config.downsample_in_first_stage
    before = "stage 0" if stem_is_added else "stem"
    rules = [Rule(r"embedder\.", writes=before)]
    for stage, depth in enumerate(config.depths):
        for index in range(depth):
            block = rf"stages\.{stage}\.layers\.{index}\."
            chain = [before, *(f"units {stage} {index} {n}" for n in range(inner)), f"stage {stage}"]
            rules += [Rule(rf"{block}layer\.{n}\.", chain[n + 1], chain[n]) for n in range(inner + 1)]
            rules.append(Rule(f"{block}shortcut", chain[-1], before))
            before = chain[-1]
    return [*rules, Rule("classifier", reads=before)]


FAMILIES = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert"), Family(lambda _: _BERT)),
    "distilbert": Family(lambda _: _DISTILBERT, units="hidden_dim"),
    "gpt2": Family(lambda _: _GPT2, units="n_inner"),
    **dict.fromkeys(
        ("llama", "mistral", "qwen2", "qwen3"),
        Family(lambda _: _LLAMA, heads=("num_attention_heads", "num_key_value_heads")),
    ),
    **dict.fromkeys(("t5", "mt5"), Family(lambda _: _T5, units="d_ff")),
    "vit": Family(lambda _: _VIT, widths=("pooler_output_size", "hidden_size")),
    "resnet": Family(_resnet, widths=("embedding_size", "hidden_sizes"), heads=(), units=None),
}
