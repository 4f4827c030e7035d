"""A model that teaches itself."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import blobs, customers, mlp, same_weights, sentences, text_model, tokenizer
from torch import nn
from vision_helpers import convnet, image_model, processor, write_folder

import tutee
from tutee import TuteeError, losses
from tutee.data import views
from tutee.data.batching import Sampler
from tutee.engine.fit import fit
from tutee.engine.optimizers import Recipe
from tutee.models.hardware import Arithmetic
from tutee.objectives.exits import Exits
from tutee.objectives.moving_average import PROTOTYPES, Dino, Projected
from tutee.students.exits import Stack

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def brief_measuring(monkeypatch):
    monkeypatch.setattr("tutee.models.latency.MAX_ROUNDS", 3)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 16), nn.Linear(16, 4)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.ReLU()) for _ in range(4))

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = x + block(x)
        return self.last(x)


def test_the_losses_are_those_of_the_papers():
    student, teacher, centre = torch.randn(3, 5, 7, dtype=torch.float64).requires_grad_()
    targets = np.exp(((teacher - centre[0]) / 0.04).detach().numpy())
    logs = (student / 0.1).detach().numpy()
    expected = -(targets / targets.sum(1, keepdims=True) * (logs - np.log(np.exp(logs).sum(1, keepdims=True)))).sum(1)
    assert np.allclose(losses.dino_loss(student, teacher, centre[0]).detach(), expected)
    unit = [own / own.norm(dim=1, keepdim=True) for own in (student, teacher)]
    assert torch.allclose(losses.byol_loss(student, teacher), (unit[0] - unit[1]).square().sum(1))
    assert torch.autograd.grad(losses.byol_loss(student, teacher).sum(), teacher, allow_unused=True) == (None,)


def test_the_average_follows_on_a_cosine_and_its_state_is_checkpointed():
    x, backbone = torch.randn(16, 8), nn.Sequential(nn.BatchNorm1d(8), mlp())
    objective = Dino(
        Projected(backbone, 4, CPU, True),
        lambda rows, *_: x[rows] + 5,
        Sampler(np.arange(0), np.arange(16), 8, 0),
        0.5,
        2,
        0,
    )
    expected = backbone[1][0].weight.detach().clone()
    for step, kept in ((1, 0.5), (2, 0.75)):
        if step == 1:
            fit(objective, Recipe(2, 0.1), Arithmetic(CPU), stop_at=1)
        else:
            objective.seen = [torch.zeros(1, PROTOTYPES)]
            objective.after_step(1)
        expected = kept * expected + (1 - kept) * objective.learner.backbone[1][0].weight
        assert torch.allclose(backbone[1][0].weight, expected)
    assert (backbone[0].running_mean > 0.5).all()
    assert objective.centre.any()
    assert {"centre", "average.backbone.1.0.weight"} <= objective.changing_state().keys()


def test_a_view_follows_from_its_seed_alone():
    images, seeds = torch.rand(6, 3, 12, 12), np.arange(6, dtype=np.uint64)
    whole, part = (views.of_pixels(images[rows], seeds[rows], True, True) for rows in (slice(None), slice(4, 6)))
    assert torch.allclose(whole[4:], part, atol=1e-6)
    assert not torch.allclose(whole, images, atol=0.1)


def test_mean_teacher_learns_from_rows_without_labels():
    (x, y), test = blobs(2000, spread=1.2), blobs(1000, seed=1, spread=1.2)
    student = mlp(32)
    result = tutee.distill(
        "ema", student, data=(x[:12], y[:12]), unlabelled=x[12:], eval_data=test, steps=400, out="out", quiet=True
    )
    models = result.report["models"]
    assert models["student"]["score"] > models["control"]["score"] + 0.02
    assert same_weights(student, mlp(32))
    assert same_weights(tutee.load("out"), result.student)
    assert all(weight.requires_grad for weight in result.student.parameters())
    assert "its own moving average" in Path("out/README.md").read_text()


@pytest.mark.parametrize("kind", ["table", "text", "images"])
def test_mean_teacher_takes_each_kind_of_row_and_its_run_repeats(kind, text_student):
    customers(80).to_csv("table.csv", index=False)
    sentences(60).to_csv("text.csv", index=False)
    Path("config.json").write_text(image_model("vit").config.to_json_string())
    given = {"table": {"data": "table.csv"}, "text": {"data": "text.csv", "student": text_student}}
    given["images"] = {"data": write_folder(Path("photos"), 12), "student": "config.json", "flip": True}
    result = tutee.distill("ema", steps=3, out="out", quiet=True, **given[kind])
    assert result.report["method"] == "mean-teacher"
    assert same_weights(tutee.train("out/run.yaml", out="again", quiet=True).student, result.student)


@pytest.mark.parametrize("method", ["dino", "byol"])
def test_vectors_are_learnt_without_labels_and_probed_with_them(method):
    photos, test = write_folder(Path("photos"), 10, flat=True), write_folder(Path("test"), 8, seed=1)
    backbone = nn.Sequential(*convnet()[:4], nn.AdaptiveAvgPool2d(1), nn.Flatten())
    report = tutee.distill(
        "ema", backbone, method=method, data=photos, eval_data=test, steps=20, out="out", quiet=True
    ).report
    assert report["models"]["student"]["scores"]["k-NN"] == report["models"]["student"]["scores"]["linear probe"] == 1
    assert not report["collapsed"]
    assert len(tutee.predict("out", test)[0]["embedding"]) == 8
    assert "before training" in Path("out/report.html").read_text()
    assert json.loads(Path("out/report.json").read_text())["method"] == method
    assert tutee.train("out/run.yaml", student=backbone, out="again", steps=1).report["method"] == method


def test_a_collapse_is_named_first():
    dead = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 6))
    nn.init.constant_(dead[0].bias, -100)
    report = tutee.distill("ema", dead, data=blobs(100)[0], steps=3, quiet=True).report
    assert (report["method"], report["collapsed"]) == ("dino", True)
    assert report["verdict"][0].startswith("Do not use it: it has collapsed")


@pytest.mark.parametrize("kind", ["flat", "own code", "resnet", "bert"])
def test_exits_share_their_blocks_which_run_once(kind):
    model, batch = {
        "flat": lambda: (convnet(), {"input": torch.rand(2, 3, 20, 24)}),
        "own code": lambda: (Residual(), {"x": torch.rand(2, 8)}),
        "resnet": lambda: (image_model("resnet"), {"pixel_values": torch.rand(2, 3, 32, 32)}),
        "bert": lambda: (text_model("bert", layers=4), {"input_ids": torch.randint(20, (2, 5))}),
    }[kind]()

    class Called(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner.eval()

        def forward(self, batch):
            return getattr(output := self.inner(**batch), "logits", output)

    early = Stack(model, kind).exit(1, lambda own: Called(own)(batch))
    assert next(early.parameters()) is next(model.parameters())
    assert list(early.parameters())[-1] is not list(model.parameters())[-1]
    calls, first = [], next(own for own in model.modules() if isinstance(own, nn.Conv2d | nn.Linear))
    expected, forward = torch.stack([Called(own)(batch) for own in (early, model)]), first.forward
    first.forward = lambda x: (calls.append(1), forward(x))[1]
    assert torch.allclose(Exits([Called(early), Called(model)])(batch), expected)
    assert len(calls) == 1


def test_the_chosen_exit_is_saved_as_a_smaller_model():
    x, y = blobs(800)
    result = tutee.distill("self", Residual(), data=(x, y), steps=150, out="out", quiet=True)
    exits = result.report["exits"]
    [chosen] = [own for own in exits if own["chosen"]]
    assert [own["blocks"] for own in exits] == [1, 2, 3, 4]
    assert all(own["score"] > 0.9 and own["latency_ms"] > 0 for own in exits)
    assert len(result.student.blocks) == chosen["blocks"] < 4
    assert same_weights(tutee.load("out", Residual), result.student)
    assert (
        result.report["models"]["control"]["parameters"]
        == chosen["parameters"]
        < result.report["models"]["teacher"]["parameters"]
    )
    assert f"{chosen['blocks']}, chosen" in str(result.report)
    assert f"{chosen['blocks']}, chosen" in Path("out/report.html").read_text()


@pytest.mark.parametrize("family", ["bert", "resnet"])
def test_a_transformers_exit_loads_in_plain_transformers(family):
    import transformers

    if family == "bert":
        student, data, auto = (
            (text_model("bert", layers=4), tokenizer()),
            sentences(60),
            "AutoModelForSequenceClassification",
        )
    else:
        student, data, auto = (
            (image_model(family), processor(family)),
            write_folder(Path("photos"), 8),
            "AutoModelForImageClassification",
        )
    result = tutee.distill("self", student, data=data, student_layers=1, steps=3, out="out", quiet=True)
    assert same_weights(getattr(transformers, auto).from_pretrained("out"), result.student)
    assert result.student.num_parameters() < student[0].num_parameters()


@pytest.mark.parametrize(
    ("teacher", "given", "message"),
    [
        ("self", {"data": blobs(50)[0]}, "needs some labels"),
        ("self", {"student": nn.Linear(8, 4)}, "has no stack of blocks"),
        ("self", {"student_layers": 4}, "has 4 blocks"),
        ("self", {"student": None}, "--student is needed"),
        ("self", {"method": "dino"}, "--method does nothing here"),
        ("ema", {"teacher_weight": 1}, "below 1"),
        ("ema", {"loss": "jsd"}, "--loss does nothing with --teacher ema"),
        ("ema", {"data": None}, "--data is needed"),
    ],
)
def test_mistakes_are_named(teacher, given, message):
    with pytest.raises(TuteeError, match=message):
        tutee.distill(teacher, **{"student": Residual(), "data": blobs(100), "steps": 1} | given)


def test_an_exit_shares_an_inner_parameter_and_not_the_answer_of_a_layer_that_is_used_twice():
    class Twice(Residual):
        def __init__(self):
            super().__init__()
            self.shift, self.again = nn.Parameter(torch.randn(16)), nn.PReLU()

        def forward(self, x):
            x = self.again(self.first(x) + self.shift)
            for block in self.blocks:
                x = x + block(x)
            return self.last(self.again(x))

    model, x = nn.Sequential(Twice()), torch.randn(3, 8)
    early = Stack(model, "twice").exit(1, lambda own: own(x))
    assert early[0].shift is model[0].shift
    assert torch.allclose(Exits([early, model])(x), torch.stack([early(x), model(x)]))


def test_views_suit_a_model_that_calls_view_and_a_backbone_may_end_in_a_map():
    class Viewing(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).view(len(x), -1, 1, 1)

    assert (
        tutee.distill("ema", Viewing(3, 2, 3), data=torch.rand(30, 3, 5, 5), steps=2, quiet=True).report["method"]
        == "dino"
    )
