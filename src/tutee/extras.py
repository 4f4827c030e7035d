"""The optional packages, and the one message for a missing one."""

import sys
from importlib.util import find_spec

from tutee.errors import TuteeError

EXTRAS = {
    "anthropic": ("anthropic",),
    "bleu": ("sacrebleu",),
    "datasets": ("datasets",),
    "diffusion": ("diffusers",),
    "embeddings": ("sentence-transformers",),
    "gguf": ("gguf",),
    "lora": ("peft",),
    "onnx": ("onnx", "onnxruntime", "onnxscript"),
    "openai": ("openai",),
    "tensorboard": ("tensorboard",),
    "timm": ("timm",),
    "wandb": ("wandb",),
}


def has(extra: str) -> bool:
    modules = (package.replace("-", "_") for package in EXTRAS[extra])
    return all(sys.modules.get(module) or find_spec(module) for module in modules)


def require(extra: str, what: str) -> None:
    if not has(extra):
        raise TuteeError(f"{what} needs Tutee's `{extra}` extra: pip install {' '.join(EXTRAS[extra])}.")
