"""Pretrained models from the hub, and the whole reference experiment."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from helpers import sentences
from transformers import pipeline

import tutee

pytestmark = pytest.mark.real

TEACHER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
STUDENT = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.parametrize("student", [STUDENT, None])
def test_a_real_student_learns_and_scores_the_same_without_tutee(student):
    test = sentences(100, seed=1)
    result = tutee.distill(TEACHER, student, data=sentences(400)[["text"]], eval_data=test, steps=60, out="out")
    models = result.report["models"]
    for name, role, slack in ((TEACHER, "teacher", 0.011), ("out", "student", 1e-9)):
        answers = [row["label"].lower() for row in pipeline("text-classification", name)(test.text.tolist())]
        assert models[role]["score"] == pytest.approx((test.label == answers).mean(), abs=slack)
    assert result.network.packs
    assert models["student"]["agreement"] > 0.85


def test_the_reference_experiment_is_reproduced(monkeypatch):
    examples = Path(__file__).parents[1] / "examples"
    monkeypatch.syspath_prepend(examples)
    table, balance = runpy.run_path(str(examples / "reference_experiment.py"))["run"]()
    *clean, wrong = table.values()
    expected = [[96.9, 90.2, 92.6, 95.8], [91.0, 90.2, 90.0, 90.1], [94.0, 90.2, 92.0, 93.5], [96.9, 95.7, 95.8, 95.8]]
    np.testing.assert_allclose(clean, expected, atol=0.7)
    np.testing.assert_allclose(wrong, [74.1, 90.2, 63.0, 81.2], atol=1.5)
    np.testing.assert_allclose(balance.exponents, [1.01, 1.13, 1.59, 2.11], atol=0.05)
