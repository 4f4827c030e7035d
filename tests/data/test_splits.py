import numpy as np
import pytest

from tutee import TuteeError
from tutee.data.inputs import Texts
from tutee.data.splits import Splitter

NONE = np.zeros(0, int)


def splitter(texts, labels, groups=None, tie_equal=True):
    inputs = Texts(np.array(texts, object)[:, None])
    return Splitter(inputs.identities(inputs.keys()), np.array(labels), groups, tie_equal)


def split(texts, labels, groups=None):
    return splitter(texts, labels, groups).split(np.arange(len(texts)), NONE, NONE, NONE, None)


def sides(split):
    return split.train, split.validation, split.eval


def test_every_side_has_the_classes_in_proportion():
    labels = np.repeat([0, 1, 2], [1700, 200, 100])
    result = split([f"row {i}" for i in range(2000)], labels)
    assert [len(side) for side in sides(result)] == [1440, 160, 400]
    for side in sides(result):
        np.testing.assert_allclose(np.bincount(labels[side]) / len(side), [0.85, 0.1, 0.05], atol=0.005)


@pytest.mark.parametrize("seed", range(5))
def test_duplicates_and_groups_stay_on_one_side(seed):
    draw = np.random.default_rng(seed)
    ids, groups = draw.integers(0, 2500, 1500), np.where(draw.random(1500) < 0.3, draw.integers(0, 150, 1500), -1)
    texts = [f"Row  {i}" if row % 2 else f"row {i}" for row, i in enumerate(ids)]
    result = split(texts, draw.integers(-1, 3, 1500), groups)
    assert sorted(np.concatenate(sides(result))) == list(range(1500))
    assert all(map(len, sides(result)))
    for values in (ids, groups):
        seen = [set(values[side]) - {-1} for side in sides(result)]
        assert sum(map(len, seen)) == len(set().union(*seen))


def test_the_order_of_the_file_does_not_matter():
    texts, labels = np.array([f"row {i}" for i in range(300)]), np.arange(300) % 2
    assert set(texts[split(texts, labels).eval]) == set(texts[::-1][split(texts[::-1], labels[::-1]).eval])


def test_a_few_labels_are_all_kept_for_training():
    labels = np.r_[np.arange(20) % 2, np.full(980, -1)]
    result = split([f"row {i}" for i in range(1000)], labels)
    assert (labels[result.train] >= 0).sum() == 20
    assert len(result.validation) > 50


def test_training_rows_that_are_in_the_evaluation_file_are_left_out():
    texts, train, evaluation = ["a", "b", "c", "A ", "d"], np.arange(3), np.array([3, 4])
    result = splitter(texts, [0, 1, 0, 0, 1]).split(train, NONE, NONE, evaluation, 0)
    assert (result.train.tolist(), result.overlapping) == ([1, 2], 1)
    assert len(splitter(texts, [0, 1, 0, 0, 1], tie_equal=False).split(train, NONE, NONE, evaluation, 0).train) == 3


def test_reported_rows_cannot_be_the_validation_rows():
    with pytest.raises(TuteeError, match="must not steer"):
        splitter(["a", "b", "b"], [0, 1, 1]).split(np.array([0]), NONE, np.array([1]), np.array([2]), None)


def test_one_group_cannot_be_split():
    with pytest.raises(TuteeError, match="too few distinct rows or groups"):
        split(["a", "b", "c"], [0, 1, 0], np.zeros(3, int))
