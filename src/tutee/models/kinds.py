"""Telling a model's task from its config, before it is loaded."""

import json
from importlib.resources import files
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from torch import nn

from tutee.models import hub
from tutee.options import (
    CAUSAL,
    DIFFUSION,
    IMAGE,
    IMAGE_VECTORS,
    MASKED,
    REGRESSION,
    SEQ2SEQ,
    TAGGING,
    TEXT,
    TEXT_VECTORS,
)

SHAPES = ("tiny", "tinyllama")
"""The configs that come with Tutee."""
ADAPTER = "adapter_config.json"
HEADS = {
    "ForMaskedLM": MASKED,
    "ForPreTraining": MASKED,
    "ForCausalLM": CAUSAL,
    "LMHeadModel": CAUSAL,
    "ForConditionalGeneration": SEQ2SEQ,
    "MTModel": SEQ2SEQ,
    "ForTokenClassification": TAGGING,
    "ForSequenceClassification": TEXT,
    "ForImageClassification": IMAGE,
    "ForImageClassificationWithTeacher": IMAGE,
}


def stored_json(source: str, name: str) -> Any:
    """Read without transformers, which takes seconds to import. Loading reports what is wrong with it."""
    try:
        return json.loads(
            Path(Path(source, name) if Path(source).exists() else hf_hub_download(source, name)).read_bytes()
        )
    except Exception:
        return None


def stored_config(source: str) -> dict[str, Any]:
    path = config_file(source)
    if Path(source).is_dir() and isinstance(adapter := stored_json(source, ADAPTER), dict):
        return stored_config(str(adapter.get("base_model_name_or_path")))
    config = stored_json(str(path.parent), path.name) if path else stored_json(source, "config.json")
    return config if isinstance(config, dict) else {}


def is_a(value: Any, name: str) -> bool:
    """Asking imports nothing."""
    return any(kind.__name__ == name for kind in type(value).__mro__)


def kind_of(source: Any) -> str | None:
    """The task of a model from transformers, timm's hub or sentence-transformers."""
    if is_a(source, "SentenceTransformer"):
        return TEXT_VECTORS
    if is_a(source, "DiffusionPipeline") or (isinstance(source, tuple) and is_a(source[-1], "SchedulerMixin")):
        return DIFFUSION
    if isinstance(source, str):
        config = stored_config(source)
        if not config.keys() & {"model_type", "architectures", "architecture"} and stored_json(
            source, "model_index.json"
        ):
            return DIFFUSION
        names = config.get("architectures") or []
    elif hub.is_transformers(source):
        model: Any = (
            source[0] if isinstance(source, tuple) else source if isinstance(source, nn.Module) else source.model
        )
        names, config = [kind.__name__ for kind in type(model).__mro__], model.config.to_dict()
    else:
        return None
    kind = next((kind for head, kind in HEADS.items() for name in names if name.endswith(head)), None)
    if kind == TEXT:
        outputs = len(config.get("id2label") or ()) or config.get("num_labels")
        return REGRESSION if outputs == 1 or config.get("problem_type") == "regression" else TEXT
    if isinstance(source, str) and config and kind not in (TAGGING, IMAGE) and _pools(source):
        return TEXT_VECTORS
    if kind == SEQ2SEQ and not (config.get("is_encoder_decoder") or "decoder_start_token_id" in config):
        return CAUSAL
    if kind is None and "pretrained_cfg" in config:
        return IMAGE if config.get("num_classes") and not names else IMAGE_VECTORS
    return IMAGE_VECTORS if kind is None and "num_channels" in config else kind


def _pools(source: str) -> bool:
    return "Pooling" in str(stored_json(source, "modules.json"))


def config_file(source: Any) -> Path | None:
    """The file, if this stands for fresh weights."""
    if isinstance(source, str) and source in SHAPES and not Path(source).exists():
        return Path(str(files("tutee.students") / f"shapes/{source}.json"))
    return Path(source) if isinstance(source, str) and Path(source).is_file() else None
