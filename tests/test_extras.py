"""A missing optional package is named, with the command that installs it."""

import json
import sys
from pathlib import Path

import pytest
from helpers import mlp, text_model, tokenizer
from language_helpers import model_and_tokenizer, questions
from vision_helpers import picture

import tutee
from tutee import TuteeError

LLAMA = model_and_tokenizer("llama")


def from_timm():
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps({"pretrained_cfg": {}, "num_classes": 3}))
    tutee.predict("model", [picture("red", 0)])


CALLS = {
    "datasets": lambda: tutee.predict(mlp(), "hf:rows:train"),
    "diffusers": lambda: tutee.distill(mlp(), task="diffusion"),
    "gguf": lambda: tutee.export(LLAMA, "model.gguf"),
    "onnx": lambda: tutee.export(mlp(), "model.onnx"),
    "openai": lambda: tutee.synthesize("openai:m", data=["Why?"], base_url="http://127.0.0.1:9/v1"),
    "peft": lambda: tutee.distill(LLAMA, data=questions(30), lora=2),
    "sacrebleu": lambda: tutee.evaluate(LLAMA, questions(4), metric="bleu"),
    "sentence-transformers": lambda: tutee.evaluate((text_model("bert"), tokenizer()), ["a"], task="text-embedding"),
    "timm": from_timm,
}


@pytest.mark.parametrize("package", CALLS)
def test_a_missing_package(monkeypatch, package):
    monkeypatch.setitem(sys.modules, package.replace("-", "_"), None)
    with pytest.raises(TuteeError, match=f"extra: pip install {package}"):
        CALLS[package]()
