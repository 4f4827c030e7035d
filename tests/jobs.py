"""A small run of each task, from files, as the shell gives it."""

import json
from pathlib import Path

import numpy as np
import torch
from diffusion_helpers import pixel_pipeline
from encoder_helpers import save_embedder, save_tagger, tagged
from helpers import blobs, save_text_model, sentences, text_model, tokenizer
from language_helpers import model_and_tokenizer, prose, questions, saved
from safetensors.torch import load_file
from torch import nn
from vision_helpers import save_image_model, write_folder


def backbone():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))


def write_jobs(folder, rows=1):
    """Options by task. `rows` multiplies the data."""
    folder = Path(folder)

    def lines(name, values):
        (folder / name).write_text("".join(f"{own if isinstance(own, str) else json.dumps(own)}\n" for own in values))
        return str(folder / name)

    x, y = blobs(90 * rows)
    np.savez(folder / "blobs.npz", x=x, y=np.where(np.arange(len(y)) % 3, -1, y))
    texts = sentences(90 * rows)
    texts.to_csv(folder / "texts.csv", index=False)
    pixel_pipeline().save_pretrained(folder / "pipeline")
    bert, chat = save_text_model(folder / "bert", "bert"), saved(folder / "chat", model_and_tokenizer("llama", 3))
    small = saved(folder / "small", model_and_tokenizer("llama", seed=1))
    photos, answers = str(write_folder(folder / "photos", 15 * rows)), {"max_new_tokens": 6, "generations": 2}
    chats = lines("chats.jsonl", questions(60 * rows))
    plain, cut = {"data": str(folder / "texts.csv")}, {"kept_layers": "0"}
    own = {"student": "jobs:backbone", "data": str(folder / "blobs.npz")}
    ranker = saved(folder / "ranker", (text_model("bert", classes=("score",), initializer_range=0.3), tokenizer()))
    bare = lines("texts.txt", texts.text)
    return {
        "tensors": own | {"teacher": "helpers:blob_teacher", "teacher_weight": 0.5},
        "text": plain | cut | {"teacher": bert, "teacher_weight": 0.5},
        "features": plain | cut | {"teacher": bert, "teacher_weight": 0.5, "features": "hidden", "control": False},
        "images": cut | {"teacher": save_image_model(folder / "vit", "vit"), "data": photos, "teacher_weight": 0.5},
        "tagging": cut
        | {
            "teacher": save_tagger(folder / "tagger"),
            "data": lines("words.txt", [" ".join(row["tokens"]) for row in tagged(60 * rows)]),
        },
        "regression": cut | {"teacher": ranker, "data": bare},
        "embedding": cut | {"teacher": save_embedder(folder / "embedder"), "data": bare},
        "word-level": answers | {"teacher": chat, "student": small, "data": chats, "teacher_weight": 0.5},
        "sequence-level": answers | {"teacher": chat, "student": small, "data": chats, "sequence_level": True},
        "on-policy": answers | {"teacher": chat, "student": small, "data": chats, "on_policy": 0.5, "control": False},
        "seq2seq": answers
        | cut
        | {"teacher": saved(folder / "t5", model_and_tokenizer("t5")), "data": chats, "teacher_weight": 0.5},
        "masked": cut
        | {
            "teacher": saved(folder / "masked", model_and_tokenizer("bert")),
            "data": lines("prose.txt", prose(200 * rows)),
            "max_length": 24,
            "teacher_weight": 0.5,
        },
        "diffusion": {
            "teacher": str(folder / "pipeline"),
            "sampling_steps": 2,
            "teacher_steps": 8,
            "generations": 4,
            "teacher_samples": 16 * rows,
        },
        "mean-teacher": own | {"teacher": "ema"},
        "dino": own | {"teacher": "ema", "method": "dino"},
        "exits": own | {"teacher": "self", "student_layers": 1},
    }


def flags(options):
    names = {name: name.replace("_", "-") for name in options}
    return [
        f"--{'no-' * (not value)}{names[name]}" if isinstance(value, bool) else f"--{names[name]}={value}"
        for name, value in options.items()
    ]


def largest_difference(first, second):
    """Between the weights in two output folders."""
    names = [path.relative_to(first) for path in Path(first).rglob("*.safetensors")]
    pairs = [(load_file(Path(first, name)), load_file(Path(second, name))) for name in names]
    return max(
        float((own[key].double() - other[key]).abs().max())
        for own, other in pairs
        for key in own
        if torch.numel(own[key])
    )
