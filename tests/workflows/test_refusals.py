"""Options and models that cannot work for a classifier, in every verb."""

import threading
from pathlib import Path

import pytest
import torch
from helpers import QUICK, TwoInputs, blobs, customer_forest, customers, mlp, sentences, text_model, tokenizer
from language_helpers import model_and_tokenizer
from torch import nn
from transformers import ConvNextConfig, ConvNextForImageClassification
from vision_helpers import image_model, picture, processor

import tutee
from tutee import TuteeError
from tutee.cli import main

X, Y = blobs(40)
IMAGES = [picture("red", seed) for seed in range(12)]
BERT, RESNET = (text_model("bert"), tokenizer()), (image_model("resnet"), processor("resnet"))
TEXT, IMAGE = {"teacher": BERT, "data": sentences(40)}, {"teacher": RESNET, "data": IMAGES}
GIVEN = QUICK | {"teacher": mlp(), "data": (X, Y), "steps": 1}
CALLABLE = {"teacher": lambda x: x[:, :4], "teacher_output": "logits"}
DINO = {"teacher": "ema", "student": mlp(), "data": X, "control": None, "mixtures": None}
CONVNEXT = ConvNextForImageClassification(ConvNextConfig(hidden_sizes=[8, 8], depths=[1, 1], num_stages=2)), RESNET[1]
EXPERTS = {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "num_key_value_heads": 2}
EXPERTS_IN_EVERY_SECOND_LAYER = text_model("qwen2_moe", decoder_sparse_step=2, **EXPERTS)
OWN = DINO | {"data": (X, Y)}


def locked():
    model = mlp()
    model.lock = threading.Lock()
    return model


def narrowing():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 12), nn.ReLU(), nn.Linear(12, 4))


class Reshaping(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = narrowing()

    def forward(self, x):
        return self.blocks[4](self.blocks[:4](x))


TRAINING = {
    "--teacher is needed": {"teacher": None},
    "--teacher is an empty list": {"teacher": []},
    "--teacher cannot be a float": {"teacher": 1.5},
    "An ensemble can be made of classifiers only": {"teacher": [mlp(), mlp()], "task": "causal-lm"},
    "cannot be copied": {"teacher": locked()},
    "returns neither logits nor": {"teacher": nn.LSTM(8, 4)},
    "Wrap it in a function for labels": {"teacher_output": "labels"},
    "name all the classes with --labels": {"teacher": lambda x: Y[: len(x)], "teacher_output": "labels", "data": X},
    "--loss math:pi is not a function": {"loss": "math:pi"},
    "dkd does not suit multi-label": {"loss": "dkd", "multi_label": True, "data": X},
    "no parameter that can be trained": {"student": mlp().requires_grad_(False)},
    "is the folder of a model that this run reads": {"student": "out", "out": "out"},
    "--out .* cannot be written": {"out": Path(__file__, "out")},
    "holds no images. Leave --task out": {"task": "image-classification"},
    "For text-regression, --teacher must be a transformers": {**TEXT, "teacher": mlp(), "task": "text-regression"}
    | {"mixtures": None},
    "--features learns from the teacher": {"features": "fitnet", "teacher_weight": 0},
    "is not a torch model": {"features": "fitnet", **CALLABLE},
    "TorchScript": {"features": "fitnet", "teacher": torch.jit.script(mlp())},
    "Only square layers of an MLP": {"teacher": narrowing(), "kept_layers": [1]},
    "The model reads the columns age": {"teacher": customer_forest(), "data": customers(40), "feature_columns": "age"},
    "reads text, so the task is not": TEXT | {"task": "table-classification"},
    "has no classification head": TEXT | {"teacher": (BERT[0].bert, BERT[1])},
    "fewer embeddings than its tokenizer": TEXT | {"teacher": (text_model("bert", vocab_size=9), BERT[1])},
    "has one output, so it is a regressor": TEXT
    | {"teacher": (text_model("bert", classes=["score"]), BERT[1]), "task": "text-classification"},
    "The teacher has 2 layers": TEXT | {"student_layers": 3},
    "can be at most the teacher's, which is 64": TEXT | {"student_units": 65},
    "The smallest cut has": TEXT | {"student_parameters": 1},
    "reads images. Give a folder": {"teacher": RESNET},
    "has no image processor": IMAGE | {"teacher": RESNET[0], "mixtures": None},
    "cannot do with fewer than 2": IMAGE | {"student_layers": 1, "mixtures": None},
    "keeps the first block of each stage": IMAGE | {"kept_layers": [0, 1], "mixtures": None},
    "one view has none": IMAGE | {"student": RESNET, "flip": True, "views": 1, "mixtures": None},
    "takes one label a row": OWN | {"data": (X, [[0, 1]] * 40)},
    "--flip mirrors images": OWN | {"flip": True},
    "No evaluation row has a label": OWN | {"eval_data": blobs(9, seed=1)[0]},
    "these rows are none of them": OWN | {"student": TwoInputs(), "data": ({"left": X[:, :4], "right": X[:, 4:]}, Y)},
    "has nothing to validate on": DINO | {"validation_share": 0.2},
    "needs 4 or more in each": DINO | {"batch_size": 2},
    "Lower --speedup": OWN | {"teacher": "self", "student": narrowing(), "speedup": 1e6},
    "does not run with only 1 of its blocks": OWN | {"teacher": "self", "student": Reshaping()},
    "cannot be saved with fewer blocks": OWN
    | {"teacher": "self", "student": CONVNEXT, "data": (IMAGES, [0, 1] * 6)}
    | {"eval_data": ([picture("blue", 0)], [0])},
    "do not make a whole model": TEXT | {"teacher": (EXPERTS_IN_EVERY_SECOND_LAYER, BERT[1]), "kept_layers": [1]},
    "Several processes need --device cpu": {"processes": 2, "device": "cpu:0"},
    "cannot be sent to other processes": {"processes": 2, "device": "cpu", "teacher": locked()},
}


@pytest.fixture(autouse=True)
def brief_measuring(monkeypatch):
    monkeypatch.setattr("tutee.models.latency.MAX_ROUNDS", 1)


@pytest.mark.parametrize("message", TRAINING)
def test_training(message):
    with pytest.raises(TuteeError, match=message):
        tutee.train(**GIVEN | TRAINING[message])


STUDY = {
    "is for classifiers": {"teacher": model_and_tokenizer("llama")},
    "Give --dry-run to that": {"teacher": "openai:m", "base_url": "http://127.0.0.1:9/v1", "dry_run": True}
    | {"data": sentences(40), "eval_data": None, "student": BERT, "labels": "negative,positive"},
    "needs labelled rows to train on and to score": {"data": X},
    "--label-counts asks for 99 labels": {"label_counts": [99]},
    "--no-control does nothing in a study": {"control": False},
}


@pytest.mark.parametrize("message", STUDY)
def test_a_study(message):
    with pytest.raises(TuteeError, match=message):
        tutee.study(**{"teacher": mlp(), "data": (X, Y), "eval_data": blobs(9, 1), "quiet": True} | STUDY[message])


LLAMA = model_and_tokenizer("llama")
USE = {
    "--threshold does nothing without --fallback": lambda: tutee.predict(mlp(), X, threshold=0.5),
    "no report with a hand-over threshold": lambda: tutee.predict(mlp(), X, fallback=mlp()),
    "--factory does nothing here": lambda: tutee.predict(mlp(), X, factory=mlp),
    "No row has a label": lambda: tutee.evaluate(mlp(), X),
    "not exported to ONNX. Give --format gguf": lambda: tutee.export(LLAMA, "model", format="onnx"),
    "not exported to ONNX. Name a .gguf file": lambda: tutee.export(LLAMA, "model.onnx"),
    "GGUF is for causal language models": lambda: tutee.export(BERT, "model.gguf"),
    "checked on the CPU": lambda: tutee.export(mlp(), "model.onnx", data=X, device="cuda"),
    "Tutee cannot export it": lambda: tutee.export(customer_forest(), "model.onnx", data=customers(9)),
}


@pytest.mark.parametrize("message", USE)
def test_using_a_model(message):
    with pytest.raises(TuteeError, match=message):
        USE[message]()


def test_a_student_of_images_takes_no_numbers():
    result = tutee.distill(RESNET, RESNET, data=IMAGES, views=1, steps=1, quiet=True)
    with pytest.raises(TuteeError, match="The model reads images"):
        tutee.predict(result, X)


def test_a_model_too_large_for_onnx(monkeypatch):
    monkeypatch.setattr("tutee.models.onnx.MAX_BYTES", 10)
    with pytest.raises(TuteeError, match="more than an ONNX file holds"):
        tutee.export(mlp(), "model.onnx", data=X)


@pytest.mark.parametrize(
    ("student", "too_narrow"),
    [(None, "reads 8 values a row, and these rows have 3"), (mlp(), "cannot read torch.float32 of shape")],
    ids=["default", "own"],
)
def test_a_saved_run(student, too_narrow):
    tutee.train(**GIVEN, student=student, labels="a,b,c,d", out="out")
    with pytest.raises(TuteeError, match="data was an object in Python"):
        tutee.train("out/run.yaml")
    with pytest.raises(TuteeError, match="classes a, b, c, d, in another order than d, c, b, a"):
        tutee.train(**GIVEN, student="out", labels="d,c,b,a")
    with pytest.raises(TuteeError, match=too_narrow):
        tutee.predict("out", X[:, :3])
    Path("out/model.safetensors").write_bytes(b"cut short")
    with pytest.raises(TuteeError, match="The weights in out cannot be loaded"):
        tutee.load("out")


def test_a_config_alone_is_no_student_of_a_callable():
    BERT[0].config.to_json_file("bert.json")
    RESNET[0].config.to_json_file("resnet.json")
    given = {"teacher": lambda rows: [[0, 1]] * len(rows), "teacher_output": "logits", "quiet": True}
    with pytest.raises(TuteeError, match="takes its teacher's tokenizer, and there is none"):
        tutee.train(student="bert.json", data=sentences(40).text, **given)
    with pytest.raises(TuteeError, match="needs image_size in its config"):
        tutee.train(student="resnet.json", data=IMAGES, **given)


def test_processes_must_agree_with_the_launcher_and_the_gpus(monkeypatch):
    monkeypatch.setattr("tutee.workflows.launch.choose_device", torch.device)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(TuteeError, match="needs as many GPUs, and there are 1"):
        tutee.train(**GIVEN, processes=2, device="cuda")
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(TuteeError, match="The launcher started 3 processes"):
        tutee.train(**GIVEN, processes=2, device="cpu")


def test_the_shell_writes_rows_only_to_a_file(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["synthesize", "--data", "rows.txt"])
    assert "--out is needed" in capsys.readouterr().err
