"""Classes and columns are matched by name, and no label reaches a model as a feature."""

import numpy as np
import pandas as pd
import pytest
from helpers import QUICK, blobs, mlp, sentences
from sklearn.linear_model import LogisticRegression

import tutee
from tutee import TuteeError

X, Y = blobs(200)
FRAME, NAMES = pd.DataFrame(X.numpy()).add_prefix("f"), np.array(["d", "c", "b", "a"])
LINEAR = LogisticRegression().fit(FRAME, NAMES[Y])


def distill(teacher, student=None, **options):
    return tutee.distill(teacher, student, **QUICK | options)


def scores(report):
    return [report["models"][role]["score"] for role in ("teacher", "student")]


def test_flag_columns_are_not_features():
    rows = FRAME.assign(p=Y % 2, q=Y // 2)
    options = {"labels": "p,q", "multi_label": True, "teacher_output": "logits", "steps": 1}
    result = distill(lambda batch: batch.to_numpy()[:, :2], data=rows, **options)
    assert result.student.columns == list(FRAME.columns)
    assert result.report["rows"]["labelled"]


def test_a_column_that_repeats_the_labels_is_not_a_feature():
    rows = FRAME.assign(churn=NAMES[Y])
    result = distill(lambda batch: LINEAR.predict(batch), data=(rows, rows.churn), teacher_output="labels", steps=1)
    assert result.student.columns == list(FRAME.columns)


def test_a_teacher_gets_the_same_columns_after_training_as_during_it():
    rows = pd.DataFrame(X.numpy())
    rows[0] = pd.Categorical((rows[0] > 1.5).astype(int))
    fitted = LogisticRegression().fit(rows.to_numpy(float), Y)
    result = distill(fitted, data=(rows, Y))
    assert min(scores(tutee.evaluate(result, (rows, Y), fitted))) > 0.9
    by_name = tutee.evaluate(
        result, (rows, Y), lambda b: fitted.predict(b[list(range(8))].to_numpy(float)), teacher_output="labels"
    )
    assert min(scores(by_name)) > 0.9


def test_labels_give_the_teachers_order_and_leave_a_trained_model_alone(teacher):
    result = distill(teacher, mlp(), data=(X, Y))
    report = tutee.evaluate(result, (X, Y), lambda x: teacher(x).flip(1), teacher_output="logits", labels=[3, 2, 1, 0])
    assert min(scores(report)) > 0.95


@pytest.mark.parametrize("as_rows", [False, True])
def test_a_callables_named_scores_go_by_name_also_from_the_cache(as_rows):
    def ask(batch):
        chances = pd.DataFrame(LINEAR.predict_proba(batch), columns=LINEAR.classes_)
        chances = chances.iloc[:, ::-1] if len(batch) > 1 else chances
        return chances.to_dict("records") if as_rows else chances

    for labels, computed in ((NAMES, 200), (None, 0)):
        result = distill(ask, data=(FRAME, NAMES[Y]), labels=labels, teacher_output="probabilities", teacher_id="v1")
        assert min(scores(result.report)) > 0.9
        assert result.report["teacher_rows_computed"] == computed


def test_one_hot_columns_go_by_name():
    assert min(scores(distill(LINEAR, data=(FRAME, pd.get_dummies(NAMES[Y])[list("cabd")])).report)) > 0.9


def test_a_list_of_texts_with_their_labels_is_not_read_as_pairs(text_teacher):
    report = tutee.evaluate(text_teacher, list(sentences(50).itertuples(index=False, name=None)))
    assert (report["reference"], report["rows"]["scored"]) == ("labels", 50)


def test_a_model_remembers_its_runs_columns(text_teacher):
    rows = sentences(200).rename(columns={"text": "body", "label": "truth"}).assign(text="a", target="negative")
    result = distill(text_teacher, data=rows, text_column="body", label_column="truth", student_layers=2, out="out")
    assert all(tutee.evaluate(model, rows)["models"]["student"]["score"] > 0.9 for model in (result, "out"))


def test_the_verdict_says_when_the_teacher_was_truncated(text_teacher):
    report = distill(
        text_teacher, data=sentences(100), student_layers=1, max_length=5, steps=1, teacher_weight=1
    ).report
    assert "cut 20 evaluation rows for the teacher too" in str(report)


def test_callables_in_an_ensemble_cannot_share_an_id(teacher):
    pair, options = [lambda x: teacher(x), lambda x: -teacher(x)], {"data": X, "teacher_output": "logits", "steps": 1}
    with pytest.raises(TuteeError, match="an id of its own"):
        distill(pair, teacher_id="v1", **options)
    assert distill(pair, teacher_id="a,b", **options).report["teacher_rows_computed"] == 400
    assert distill(pair[1], teacher_id="b", **options).report["teacher_rows_computed"] == 0
