import pytest

from tutee import TuteeError
from tutee.data.labels import ClassIndex, class_order


def test_classes_that_are_numbers_go_by_name_not_position():
    stars = ClassIndex(["1", "2", "3"])
    assert stars.single(["1", 3, 2.0], str).tolist() == [0, 2, 1]
    with pytest.raises(TuteeError, match="'0' is not one of the classes"):
        stars.single([0], str)


def test_minus_one_is_a_class_where_the_teacher_has_it():
    assert ClassIndex(["-1", "1"]).single([-1, 1, None], str).tolist() == [0, 1, -1]


def test_names_for_a_model_without_names_are_not_guessed():
    with pytest.raises(TuteeError, match="Name them in its order with --labels"):
        ClassIndex(["LABEL_0", "LABEL_1"]).single(["spam"], str)


def test_classes_are_matched_by_name():
    assert class_order(["Top up", "lost"], ["LOST", "top_up"], "").tolist() == [1, 0]
    with pytest.raises(TuteeError, match="has the classes a, b"):
        class_order(["a", "b"], ["a", "c"], "")


@pytest.mark.parametrize(
    "written",
    [
        [["a", "c"], [], None, ["b"]],
        ["a;c", "[]", "", "B"],
        ["['a', 'c']", "[]", None, '["b"]'],
        [[0, 2], [], None, [1]],
        [[1, 0, 1], [0, 0, 0], [-1, -1, -1], [0.0, 1.0, 0.0]],
    ],
)
def test_several_labels_in_every_spelling(written):
    assert ClassIndex(["a", "b", "c"]).several(written, str).tolist() == [[1, 0, 1], [0, 0, 0], [-1] * 3, [0, 1, 0]]
