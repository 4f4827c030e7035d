from functools import partial

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as reference

from tutee import metrics
from tutee.metrics import Metric

DRAW = np.random.default_rng(0)
TRUTH = DRAW.choice(4, 500, p=[0.7, 0.2, 0.07, 0.03])
GUESS = np.where(DRAW.random(500) < 0.8, TRUTH, DRAW.integers(0, 4, 500))
SCORES = {
    "accuracy": reference.accuracy_score,
    "macro-f1": partial(reference.f1_score, average="macro"),
    "micro-f1": partial(reference.f1_score, average="micro"),
    "balanced-accuracy": reference.balanced_accuracy_score,
}


@pytest.mark.parametrize("name", SCORES)
def test_scores_equal_scikit_learns(name):
    assert Metric(name, 5)(TRUTH, GUESS) == pytest.approx(SCORES[name](TRUTH, GUESS))


@pytest.mark.parametrize("name", ["accuracy", "macro-f1", "micro-f1"])
def test_multi_label_scores_equal_scikit_learns(name):
    truth, guess = np.random.default_rng(1).integers(0, 2, (2, 200, 3))
    assert Metric(name, 3)(truth, guess) == pytest.approx(SCORES[name](truth, guess))


def test_accuracys_interval_is_wilsons():
    expected = stats.binomtest(int((TRUTH == GUESS).sum()), 500).proportion_ci(method="wilson")
    assert Metric("accuracy", 4).interval(TRUTH, GUESS) == pytest.approx(list(expected))


def test_a_difference_is_paired():
    worse = np.where(np.arange(500) < 15, (TRUTH + 1) % 4, GUESS)
    gaps = (GUESS == TRUTH).astype(float) - (worse == TRUTH)
    expected = stats.bootstrap((gaps,), np.mean, method="percentile", random_state=0).confidence_interval
    difference = Metric("accuracy", 4).difference(TRUTH, GUESS, worse)
    assert difference["interval"] == pytest.approx(list(expected), abs=0.003)
    assert difference["clear"]
    assert not Metric("accuracy", 4).difference(TRUTH, GUESS, GUESS)["clear"]


def test_a_users_metric_gets_the_same_interval():
    own = Metric("own", 4, SCORES["macro-f1"]).interval(TRUTH, GUESS)
    assert own == pytest.approx(Metric("macro-f1", 4).interval(TRUTH, GUESS), abs=0.02)


def test_calibration_error_is_the_gap_between_confidence_and_accuracy():
    logits = np.log(np.tile([0.95, 0.05], (100, 1)))
    assert metrics.calibration(np.repeat([0, 1], [70, 30]), logits)["error"] == pytest.approx(0.25)


def test_a_difference_on_three_rows_is_never_clear():
    assert not Metric("accuracy", 2).difference(np.zeros(3, int), np.zeros(3, int), np.ones(3, int))["clear"]
