"""The check of a teacher, on each side of its limits."""

import numpy as np
import pytest

from tutee.teachers.check import check_teacher


def checked(*counts):
    """A row for each class of the labels, which counts the teacher's answers."""
    table = np.array(counts)
    return check_teacher(*np.divmod(np.arange(table.size).repeat(table.ravel()), len(table)), len(table))


@pytest.mark.parametrize(
    ("counts", "finding"),
    [
        pytest.param([[5, 0], [0, 4]], "unchecked", id="nine labels"),
        pytest.param([[5, 0], [0, 5]], "agrees", id="ten labels"),
        pytest.param([[50, 0], [0, 0]], "unchecked", id="one class"),
        pytest.param([[48, 2], [3, 47]], "agrees", id="95%"),
        pytest.param([[47, 3], [3, 47]], "doubtful", id="94%"),
        pytest.param([[3, 2], [2, 3]], "doubtful", id="too few labels to rule out a good teacher"),
        pytest.param([[26, 24], [24, 26]], "chance", id="enough labels to rule one out"),
        pytest.param([[3, 3], [2, 2]], "chance", id="few labels and no better than chance"),
        pytest.param([[2, 3], [3, 2]], "chance", id="too few labels to show a swap"),
        pytest.param([[10, 48, 42], [42, 10, 48], [48, 42, 10]], "chance", id="no class has mostly one other name"),
    ],
)
def test_findings(counts, finding):
    assert checked(*counts).finding == finding


def test_chance_is_the_agreement_of_the_same_answers_in_random_order():
    check = checked([60, 20], [10, 10])
    assert (check.agreement, check.chance) == pytest.approx((0.7, 0.8 * 0.7 + 0.2 * 0.3))
    assert check.above_chance and not checked([10, 70], [10, 10]).above_chance
    flags = np.arange(20)[:, None] < [4, 10]
    assert check_teacher(flags.astype(int), flags.astype(int), 2).chance == pytest.approx((0.68 + 0.5) / 2)


def test_a_permutation_leads_from_the_teachers_class_to_that_of_the_labels():
    assert checked([0, 30, 0], [0, 0, 30], [30, 0, 0]).confused == {1: 0, 2: 1, 0: 2}
