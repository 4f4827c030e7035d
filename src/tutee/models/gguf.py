"""A Llama-family model as a GGUF file, which llama.cpp and Ollama run."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tutee import __version__
from tutee.errors import TuteeError, listed
from tutee.models.dialect import Dialect
from tutee.models.language import LanguageModel

ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
MARK = "tutee.version"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
SPLITTERS = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_WORDS % r"\p{N}{1,3}",): "llama-bpe",
    (_WORDS % r"\p{N}",): "qwen2",
}
"""llama.cpp's names for the ways in which byte-level tokenizers split a text first."""


def is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(256)
    return start.startswith(b"GGUF") and MARK.encode() in start


def _architecture(model: LanguageModel) -> str:
    config = model.model.config
    if config.model_type not in ARCHITECTURES or config.hidden_act != "silu":
        raise TuteeError(
            f"{model.name} is a {config.model_type} model. GGUF is written for {listed(ARCHITECTURES)}, with SiLU."
        )
    if config.rope_parameters["rope_type"] not in ("default", "linear", "llama3"):
        raise TuteeError(
            f"{model.name} scales its positions by {config.rope_parameters['rope_type']}, which Tutee cannot write as "
            f"GGUF."
        )
    return ARCHITECTURES[config.model_type]


def write(model: LanguageModel, path: Path, int8: bool) -> None:
    """Matrices are fp16, or Q8_0 where their rows fill its blocks."""
    import gguf

    writer, kinds = gguf.GGUFWriter(path, _architecture(model)), gguf.GGMLQuantizationType
    writer.add_string(MARK, __version__)
    writer.add_name(model.name)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0 if int8 else gguf.LlamaFileType.MOSTLY_F16)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _shape(writer, model.model.config)
    _tokenizer(writer, model)
    for name, parameter, heads in _tensors(model):
        values = parameter.detach().float().cpu()
        values = values.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2) if heads else values
        kind = kinds.F32 if values.ndim == 1 else kinds.Q8_0 if int8 and not values.shape[1] % 32 else kinds.F16
        values = values.half() if kind == kinds.F16 else values  # far faster than numpy's cast
        with np.errstate(over="ignore"):
            writer.add_tensor(name, gguf.quantize(values.numpy(), kind), raw_dtype=kind)
    if model.model.config.rope_parameters["rope_type"] == "llama3":
        turns, theta = model.model.model.rotary_emb.inv_freq.cpu(), model.model.config.rope_parameters["rope_theta"]
        writer.add_tensor(
            "rope_freqs.weight", (theta ** -(torch.arange(len(turns)) / len(turns)) / turns).float().numpy()
        )
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def read_back(model: LanguageModel, path: Path) -> None:
    """Give the model the weights that the file holds."""
    import gguf

    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, parameter, heads in _tensors(model):
        data, kind = stored[name].data, stored[name].tensor_type
        values = torch.tensor(gguf.dequantize(data, kind) if data.dtype == np.uint8 else data)
        values = values.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2) if heads else values
        parameter.data = values.to(parameter)


def _tensors(model: LanguageModel) -> Iterator[tuple[str, Tensor, int]]:
    """With the number of heads where llama.cpp rotates neighbouring rows, and transformers a head's two halves."""
    import gguf

    config, architecture = model.model.config, _architecture(model)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    rotated = (
        {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads} if architecture == "llama" else {}
    )
    for own, parameter in model.model.named_parameters():
        if (name := names.get_name(own, try_suffixes=(".weight", ".bias"))) is None:
            raise TuteeError(f"{model.name} has the weight {own}, for which GGUF has no place.")
        yield name, parameter, rotated.get(own.split(".")[-2], 0)


def _shape(writer: Any, config: Any) -> None:
    import gguf

    head, rope = (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        config.rope_parameters,
    )
    # llama.cpp gives these families no sliding window, and within the window there is no difference.
    writer.add_context_length(min(config.max_position_embeddings, getattr(config, "sliding_window", None) or 1 << 30))
    writer.add_vocab_size(config.vocab_size)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(head)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])


def _splitter(rules: dict[str, Any]) -> str | None:
    def name(step: dict[str, Any]) -> str | None:
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            return "words" if step["use_regex"] else None
        return "digits" if step.get("individual_digits") else step.get("pattern", {}).get("Regex", "other")

    first = rules["pre_tokenizer"] or {"type": "none"}
    return SPLITTERS.get(tuple(filter(None, map(name, first.get("pretokenizers", [first])))))


def _tokenizer(writer: Any, model: LanguageModel) -> None:
    from gguf import TokenType

    tokenizer, dialect = model.tokenizer, Dialect(model)
    rules = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else {"model": {}}
    by_bytes = not rules["model"].get("byte_fallback")
    if rules["model"].get("type") != "BPE" or (by_bytes and not _splitter(rules)):
        raise TuteeError(f"Tutee knows no way to make llama.cpp split texts as the tokenizer of {model.name} does.")
    known, added = {number: text for text, number in tokenizer.get_vocab().items()}, tokenizer.added_tokens_decoder
    texts = [known.get(number, f"[PAD{number}]") for number in range(model.model.config.vocab_size)]

    def kind(number: int, text: str) -> TokenType:
        if not by_bytes and number == tokenizer.unk_token_id:
            return TokenType.UNKNOWN
        if not by_bytes and re.fullmatch("<0x[0-9A-F]{2}>", text):
            return TokenType.BYTE
        if number in added:
            return TokenType.CONTROL if added[number].special else TokenType.USER_DEFINED
        return TokenType.NORMAL if number in known else TokenType.UNUSED

    writer.add_tokenizer_model("gpt2" if by_bytes else "llama")
    writer.add_tokenizer_pre(_splitter(rules) if by_bytes else "default")
    writer.add_token_list(texts)
    writer.add_token_types([kind(number, text) for number, text in enumerate(texts)])
    if by_bytes:
        writer.add_token_merges(list(map(" ".join, rules["model"]["merges"])))
    else:  # llama.cpp joins the pair with the highest score, as BPE does the first of its list
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(rules["model"]["merges"])))}
        writer.add_token_scores([-float(ranks.get(text, 1e9)) for text in texts])
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))
    ids = {"bos": tokenizer.bos_token_id, "eos": dialect.stops[-1], "eot": dialect.end, "unk": tokenizer.unk_token_id}
    for name in (name for name, number in ids.items() if number is not None):
        getattr(writer, f"add_{name}_token_id")(ids[name])
    writer.add_add_bos_token(bool(dialect.opening))
    if tokenizer.chat_template:
        writer.add_chat_template(dialect.template)
