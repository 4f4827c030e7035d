"""How the teacher's weight is chosen, where the outcome of each trial is known."""

import numpy as np
import pytest
import torch
from helpers import blobs, mlp

import tutee
from tutee.losses import pull_ratio
from tutee.workflows import weighting
from tutee.workflows.lesson import Lesson
from tutee.workflows.teaching import Trained

X, Y = blobs(100)
GIVEN = {"data": (X, Y), "eval_data": blobs(20, 1), "steps": 1, "control": False, "quiet": True}


def often_wrong(x):
    """Takes the last class for the first."""
    return 3 * torch.eye(4)[x[:, :4].argmax(1) % 3]


@pytest.fixture(autouse=True)
def brief_measuring(monkeypatch):
    monkeypatch.setattr("tutee.models.latency.MAX_ROUNDS", 1)


def check_of(monkeypatch, wrong, **options):
    """Every trial's student gets the first `wrong` rows of each fold wrong, whatever the teacher's weight."""
    trained_on, judged_on, train, logits = [], [], Lesson.train, Lesson.logits

    def trial(self, rows, *given, **settings):
        if settings.get("label") != "Trial":
            return train(self, rows, *given, **settings)
        trained_on.append(rows)
        return Trained(None, None)

    def answers(self, model, rows, *given):
        if model is not None:
            return logits(self, model, rows, *given)
        judged_on.append(rows)
        return np.eye(4)[(self.labels[rows] + (np.arange(len(rows)) < wrong)) % 4]

    with monkeypatch.context() as patch:
        patch.setattr(Lesson, "train", trial)
        patch.setattr(Lesson, "logits", answers)
        result = tutee.distill(often_wrong, mlp(), teacher_output="logits", **GIVEN | options)
    assert trained_on and not any(np.isin(*own).any() for own in zip(judged_on, trained_on, strict=True))
    return result


def test_of_pulls_that_do_alike_a_leading_teacher_gets_the_largest(monkeypatch):
    assert check_of(monkeypatch, wrong=10).report["teacher_check"]["pull"] == weighting.TRUSTED


def test_a_teacher_that_the_students_beat_gets_the_smallest_and_given_options_stay(monkeypatch):
    monkeypatch.setattr(weighting._Search, "_best", lambda _: weighting.TRUSTED)
    result = check_of(monkeypatch, wrong=0, mixtures=7)
    assert (result.report["teacher_check"]["pull"], result.recipe["mixtures"]) == (0.1, 7)


def test_under_auto_another_loss_keeps_the_balance(teacher):
    weight = tutee.distill(teacher, loss="logit-mse", **GIVEN | {"data": blobs(400)}).report["teacher_weight"]
    x, y = blobs(400)
    ratio = pull_ratio(torch.randn(400, 4), teacher(x), y, loss="logit-mse")
    assert weight / (1 - weight) * ratio == pytest.approx(weighting.TRUSTED, rel=0.08)
