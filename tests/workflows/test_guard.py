"""A teacher never silently hurts: the check, the weight and the control."""

import numpy as np
import pytest
import torch
from helpers import blobs, mlp, same_weights, trained

import tutee
from tutee.workflows import weighting

X, Y = blobs(500)
TEST = blobs(600, seed=1)


def distill(teacher, labels=Y[:100], **options):
    usual = {"data": (X[: len(labels)], labels), "unlabelled": X[len(labels) :], "eval_data": TEST, "steps": 120}
    return tutee.distill(teacher, mlp(), **usual | {"quiet": True} | options)


def scores(result):
    return {role: model["score"] for role, model in result.report["models"].items() if model}


@pytest.fixture(scope="module")
def half_blind():
    """Takes one class for another."""
    x, y = blobs(600, seed=99)
    return trained(mlp(64), x, torch.where(y == 3, 2, y))


def test_a_teacher_that_agrees_costs_no_trials_and_is_verified_only_on_given_rows(teacher, monkeypatch):
    monkeypatch.delattr(weighting, "_Search")
    assumed, verified = (distill(teacher, validation_data=rows, control=False).report for rows in (None, blobs(80, 2)))
    assert assumed["teacher_weight"] > 0.5
    assert (assumed["teacher_check"]["verified"], verified["teacher_check"]["verified"]) == (False, True)
    assert ("verified" in str(assumed), "verified" in str(verified)) == (False, True)


def test_a_wrong_teacher_hurts_under_a_fixed_weight_and_not_under_auto(half_blind):
    fixed, auto = distill(half_blind, teacher_weight=0.7), distill(half_blind)
    assert scores(fixed)["student"] < scores(fixed)["control"] - 0.1
    assert "The teacher cost" in str(fixed.report)
    assert scores(auto)["student"] > scores(auto)["control"] - 0.01
    assert auto.report["teacher_weight"] < 0.1
    assert auto.report["teacher_check"]["trials"]


def test_noisy_labels_do_not_discredit_a_good_teacher(teacher):
    noise = torch.Generator().manual_seed(0)
    noisy = torch.where(torch.rand(100, generator=noise) < 0.4, torch.randint(4, (100,), generator=noise), Y[:100])
    result = distill(teacher, noisy, control=False)
    assert result.report["teacher_weight"] > 0.5
    assert scores(result)["student"] > scores(result)["teacher"] - 0.02
    assert result.report["disputed"]["count"] >= 20


@pytest.mark.parametrize(
    ("answer", "named"),
    [
        (lambda teacher, x: (1e4 * x[:, :4]).sin(), "at chance level"),
        (lambda teacher, x: teacher(x).roll(1, 1), "look permuted"),
    ],
)
def test_a_useless_teacher_is_named_and_the_control_delivered(teacher, answer, named):
    result = distill(lambda x: answer(teacher, x), teacher_output="logits")
    assert named in str(result.report)
    assert (result.report["teacher_weight"], result.report["delivered"]) == (0, "control")
    assert scores(result)["student"] == scores(result)["control"] > 0.95


def test_a_control_that_wins_on_validation_rows_is_what_is_saved(half_blind):
    result = distill(half_blind, teacher_weight=0.9, validation_data=blobs(200, 2), out="out")
    assert "it is the model delivered" in result.report["verdict"][0]
    assert scores(result)["distilled"] < 0.9 < scores(result)["student"] == scores(result)["control"]
    assert same_weights(tutee.load("out"), result.student)
    assert tutee.evaluate("out", TEST)["models"]["student"]["score"] == scores(result)["control"]


def test_under_auto_the_temperature_keeps_the_balance(teacher):
    pulls = []
    for temperature in (1, 4, 16):
        weight = distill(teacher, temperature=temperature, steps=1, control=False).report["teacher_weight"]
        ratio = tutee.losses.pull_ratio(torch.randn(500, 4), teacher(X), Y, temperature=temperature)
        pulls.append(weight / (1 - weight) * ratio)
    assert pulls == pytest.approx([weighting.TRUSTED] * 3, rel=0.1)


def test_the_fallback_uses_the_reports_threshold(teacher):
    pair = distill(teacher, steps=15, control=False, validation_data=blobs(300, 2), out="out").report["hand_over"]
    rows = tutee.predict("out", TEST[0], fallback=teacher)
    assert 0 < pair["share"] == pytest.approx(np.mean([row["model"] == "teacher" for row in rows]))
    assert pair["score"] == pytest.approx(np.mean([row["label"] for row in rows] == TEST[1].numpy()))
    assert (pair["curve"][0]["share"], pair["curve"][-1]["share"]) == (0, 1)


def test_the_study_splits_the_gain_on_one_teacher_pass(teacher):
    asked = []
    sweeps = {"temperatures": [1, 8], "teacher_weights": [0.5], "losses": ["dkd"], "label_counts": [4]}
    study = tutee.study(
        lambda x: asked.append(len(x)) or teacher(x),
        teacher_output="logits",
        data=(X[:8], Y[:8]),
        unlabelled=X[8:],
        eval_data=TEST,
        steps=40,
        seeds=[1, 2],
        out="out",
        quiet=True,
        **sweeps,
    )
    means = {name: arm["mean"] for name, arm in study["arms"].items()}
    assert sum(asked) == study["teacher_rows_computed"] == 1100
    assert study["gains"]["soft_targets"]["mean"] == pytest.approx(means["labelled"] - means["no_teacher"])
    assert study["gains"]["unlabelled_data"]["mean"] == pytest.approx(means["all"] - means["labelled"])
    assert means["all"] > means["no_teacher"] + 0.03
    assert len(set(study["arms"]["no_teacher"]["scores"])) == 2
    assert {name: len(points) for name, points in study["sweeps"].items()} == {
        "temperature": 2,
        "loss": 1,
        "teacher_weight": 1,
        "labels": 1,
    }
    assert "From unlabelled data" in str(study)


@pytest.mark.parametrize("classes", [1, 2])
def test_labels_of_only_some_classes_do_not_discredit_the_teacher(teacher, classes):
    x, y = blobs(700, spread=1.3)
    rows = (y < classes).nonzero().flatten()[:60]
    result = distill(teacher, data=(x[rows], y[rows]), unlabelled=x[300:], control=False, steps=300)
    assert result.report["teacher_weight"] > 0.5
    assert "classes that have no label" in str(result.report)
