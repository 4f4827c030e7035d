import numpy as np
import pytest

from tutee.teachers.check import check_teacher

DRAW = np.random.default_rng(0)
LABELS = np.arange(300) % 6
RANDOM = DRAW.integers(0, 6, 300)
SKEWED = (np.arange(300) < 9).astype(int)
FLAGS = DRAW.integers(0, 2, (300, 6))


@pytest.mark.parametrize(
    ("labels", "answers", "finding"),
    [
        (LABELS, LABELS, "agrees"),
        (LABELS, np.where(np.arange(300) < 100, RANDOM, LABELS), "doubtful"),
        (LABELS, RANDOM, "chance"),
        (LABELS, (LABELS + 1) % 6, "permuted"),
        (SKEWED, np.zeros(300, int), "chance"),
        (LABELS[:5], RANDOM[:5], "unchecked"),
        (LABELS[:10] % 2, np.r_[LABELS[:7], 0, 1, 0] % 2, "doubtful"),
        (FLAGS, FLAGS, "agrees"),
        (FLAGS, FLAGS[::-1], "chance"),
        (FLAGS, np.roll(FLAGS, 1, 1), "permuted"),
    ],
)
def test_findings(labels, answers, finding):
    assert check_teacher(labels, answers, 6).finding == finding


def test_two_swapped_classes_are_named():
    assert check_teacher(LABELS, np.array([0, 1, 5, 3, 4, 2])[LABELS], 6).confused == {2: 5, 5: 2}


def test_random_teachers_are_not_called_permuted():
    findings = {check_teacher(LABELS[:40], DRAW.integers(0, 6, 40), 6).finding for _ in range(200)}
    assert "permuted" not in findings
