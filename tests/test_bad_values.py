"""Values that torch would broadcast, or fail on far from their cause."""

import json
from pathlib import Path

import pytest
import torch
from diffusion_helpers import scheduler
from helpers import QUICK, blobs, mlp
from language_helpers import model_and_tokenizer
from torch import nn

import tutee
from tutee import losses

X, Y = blobs(40)


@pytest.mark.parametrize(
    ("given", "settings", "message"),
    [
        ((X, X[:, :1]), {}, "differ in shape"),
        ((X, X, Y[:5]), {}, r"labels of shape \[5\]"),
        ((X, X, Y), {"teacher_weight": 2}, "from 0 to 1"),
        ((X, X), {"temperature": 0}, "above 0"),
    ],
)
def test_the_loss_refuses_what_would_give_a_wrong_number(given, settings, message):
    with pytest.raises(ValueError, match=message):
        losses.soft_target_loss(*given, **settings)


@pytest.mark.parametrize("data", [(X, 3), (X, Y[0]), torch.tensor(1.0), {"a": 1, "b": 2}, {"text": "One."}])
def test_one_value_is_no_data(data):
    with pytest.raises(tutee.TuteeError, match=r"one (value|number)"):
        tutee.distill(mlp(), data=data)


class Denoiser(nn.Linear):
    def forward(self, z, t, *_):
        return super().forward(z)


@pytest.mark.parametrize(
    ("bias", "given", "message"),
    [
        (torch.nan, {"data": X}, "Denoiser gives NaN"),
        (0, {"data": (X[:4], list("abcd"))}, "must be numbers"),
        (0, {"data": X, "eval_data": (X, Y)}, "not of the kind"),
    ],
)
def test_a_plain_denoiser_and_its_conditions_are_checked_before_training(bias, given, message):
    nn.init.constant_((teacher := Denoiser(8, 8)).bias, bias)
    with pytest.raises(tutee.TuteeError, match=message):
        tutee.distill((teacher, scheduler("v_prediction")), steps=1, **given)


def test_a_language_model_of_nan_gives_no_empty_answers():
    model, tokenizer = model_and_tokenizer("llama")
    nn.init.constant_(model.model.norm.weight, torch.nan)
    with pytest.raises(tutee.TuteeError, match="LlamaForCausalLM gives NaN"):
        tutee.predict((model, tokenizer), ["a b"])


def test_an_edited_config_is_named(teacher):
    tutee.distill(teacher, mlp(), data=X, out="out", **QUICK | {"steps": 1})
    config = json.loads((path := Path("out/config.json")).read_text())
    path.write_text(json.dumps({name: value for name, value in config.items() if name != "layers"}))
    with pytest.raises(tutee.TuteeError, match=r"config\.json is damaged"):
        tutee.load("out")
