"""Plain modules, scikit-learn models and callables, through the public interface."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from helpers import QUICK, TwoInputs, blobs, customer_forest, customers, mlp, same_weights, trained
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import SVC, LinearSVC
from torch import nn

import tutee
from tutee import TuteeError

X, Y = blobs(300)
TEST = blobs(300, seed=1)
NAMES = np.array(["north", "east", "south", "west"])


def distill(teacher, student=None, **options):
    return tutee.distill(teacher, student, **QUICK | {"data": (X, Y), "eval_data": TEST} | options)


def score(result, role="student"):
    return result.report["models"][role]["score"]


def accuracy(model, x, y):
    return (model(x).argmax(1) == y).double().mean().item()


def test_the_report_gives_the_saved_students_own_score(teacher):
    result = distill(teacher, mlp(), out="out")
    saved = mlp(seed=5)
    saved.load_state_dict(load_file("out/model.safetensors"))
    assert score(result) == pytest.approx(accuracy(saved, *TEST)) == pytest.approx(accuracy(result.student, *TEST))
    assert score(result, "teacher") == pytest.approx(accuracy(teacher, *TEST))
    assert score(result) > 0.95
    assert json.loads(Path("out/report.json").read_text()) == result.report
    assert result.report["models"]["student"]["parameters"] == 108
    assert same_weights(tutee.load("out"), saved)
    assert not result.student.training


def test_what_is_passed_in_stays_as_it_was():
    teacher = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.9), mlp()).train()
    student, x = mlp().train(), X.clone()
    before, state = copy.deepcopy((teacher, student)), torch.get_rng_state()
    result = distill(teacher, student, data=(x, Y), teacher_weight=0.5)
    assert torch.equal(state, torch.get_rng_state())
    assert all(map(same_weights, before, (teacher, student)))
    assert teacher.training and student.training and torch.equal(x, X)
    assert score(result, "teacher") == pytest.approx(accuracy(teacher.eval(), *TEST))


def test_without_labels_the_report_gives_agreement(teacher):
    result = distill(teacher, data=X, eval_data=TEST[0], control=True)
    assert (result.report["metric"], result.report["teacher_weight"]) == ("agreement", 1)
    assert score(result) == pytest.approx(accuracy(result.student, TEST[0], teacher(TEST[0]).argmax(1)))
    assert result.report["models"]["control"] is None


def test_evaluation_rows_do_not_steer(teacher):
    other = (TEST[0][:50], TEST[1][:50].roll(1))
    first, second = (distill(teacher, mlp(), eval_data=rows, mixtures=200, control=True) for rows in (TEST, other))
    assert same_weights(first.student, second.student)


def test_accumulation_does_not_change_the_result(teacher):
    options = {"data": (X[:9], Y[:9]), "unlabelled": X[9:], "optimizer": "sgd", "class_weight": "balanced"}
    whole, split = (distill(teacher, mlp(), micro_batch_size=size, steps=10, **options) for size in (None, 7))
    torch.testing.assert_close(whole.student.state_dict(), split.student.state_dict())


def test_a_full_batch_step_is_the_published_loss(teacher):
    labels, expected = torch.where(torch.arange(300) < 20, Y, -1), mlp()
    recipe = {"optimizer": "sgd", "learning_rate": 0.1, "schedule": "constant", "clip": 0, "weight_decay": 0}
    result = distill(
        teacher, expected, data=(X, labels), steps=1, batch_size=300, validation_share=0, teacher_weight=0.7, **recipe
    )
    tutee.losses.soft_target_loss(expected(X), teacher(X), labels, temperature=4, teacher_weight=0.7).backward()
    torch.optim.SGD(expected.parameters(), 0.1).step()
    torch.testing.assert_close(result.student.state_dict(), expected.state_dict())


def test_a_student_that_training_only_harms_comes_back_as_it_was(teacher):
    result = distill(teacher, teacher, learning_rate=30.0, steps=3)
    assert result.report["training"]["student"]["best_step"] == 0
    assert same_weights(result.student, teacher)


def test_always_naming_the_commonest_class_looks_bad():
    rare = (Y == 0) & (torch.arange(300) % 3 == 0)
    constant = nn.Linear(8, 2)
    constant.weight.data.zero_()
    constant.bias.data = torch.tensor([50.0, -50.0])
    report = distill(constant, constant, data=(X, rare.long()), eval_data=None, steps=1).report
    assert report["metric"] == "macro-f1"
    assert report["models"]["student"]["score"] == report["baseline"] < 0.5
    assert "every row the same class" in str(report)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: (x.numpy().astype("float64"), y.numpy()),
        lambda x, y: (x.tolist(), y.tolist()),
        lambda x, y: (x, nn.functional.one_hot(y)),
        lambda x, y: torch.utils.data.TensorDataset(x, y),
        lambda x, y: torch.utils.data.Subset(torch.utils.data.TensorDataset(x, y), range(len(x))),
        lambda x, y: list(zip(x, y.tolist(), strict=True)),
        lambda x, y: np.savez(f"{y.sum()}.npz", x=x, y=y) or f"{y.sum()}.npz",
    ],
)
def test_every_form_of_tensors_gives_the_same_student(teacher, form):
    options = {"steps": 3, "validation_share": 0}
    result = distill(teacher, mlp(), data=form(X, Y), eval_data=form(*TEST), **options)
    assert same_weights(result.student, distill(teacher, mlp(), **options).student)


@pytest.mark.parametrize("form", [dict, lambda columns: datasets.Dataset.from_dict(columns).with_format("torch")])
def test_dict_rows_are_passed_by_name_less_their_label(form):
    teacher = TwoInputs()
    trained(teacher.layer, X, Y)
    data = form({"left": X[:, :3], "right": X[:, 3:], "labels": Y})
    result = distill(teacher, TwoInputs(), data=data, eval_data=None, out="out", steps=150)
    assert score(result) > 0.9
    with pytest.raises(TuteeError, match="--factory"):
        tutee.predict("out", data)
    assert tutee.predict("out", data, factory=TwoInputs) == tutee.predict(result, data)


def test_collation_and_reading_can_be_overridden(teacher):
    class Wrapped(nn.Sequential):
        def forward(self, x):
            return None, super().forward(x)

    ragged = [({"values": x[: 5 + row % 4]}, y) for row, (x, y) in enumerate(zip(X, Y, strict=True))]
    options = {
        "collate": lambda rows: torch.stack([nn.functional.pad(r["values"], (0, 8 - len(r["values"]))) for r in rows]),
        "read_logits": lambda output: output[1],
    }
    assert score(distill(Wrapped(*teacher), Wrapped(*mlp()), data=ragged, eval_data=None, **options)) > 0.9


def test_probabilities_are_never_taken_for_logits(teacher):
    squashed = nn.Sequential(teacher, nn.Softmax(1))
    with pytest.raises(TuteeError, match="--teacher-output probabilities"):
        distill(squashed)
    with pytest.raises(TuteeError, match="not probabilities"):
        distill(lambda x: teacher(x), teacher_output="probabilities")
    with pytest.raises(TuteeError, match="Say what the teacher"):
        distill(lambda x: teacher(x))
    assert score(distill(squashed, teacher_output="probabilities")) > 0.95


def test_a_callable_may_give_labels(teacher):
    result = distill(
        lambda x: NAMES[teacher(x).argmax(1)],
        teacher_output="labels",
        data=(X, NAMES[Y]),
        eval_data=(TEST[0], NAMES[TEST[1]]),
    )
    assert score(result) > 0.95
    assert tutee.predict(result, 3 * torch.eye(8)[1:2])[0]["label"] == "east"


def test_a_single_logit_is_the_second_of_two_classes():
    teacher = nn.Linear(8, 1, bias=False)
    teacher.weight.data = torch.tensor([[-2.0, 2, 0, 0, 0, 0, 0, 0]])
    result = distill(teacher, mlp(outputs=1), data=blobs(300, classes=2), eval_data=None)
    assert min(score(result), score(result, "teacher")) > 0.95


def test_an_ensemble_averages_probabilities_by_class_name():
    first = LogisticRegression().fit(X.numpy(), NAMES[Y])
    second = LogisticRegression(C=0.01).fit(X.numpy(), np.char.upper(NAMES[Y]))
    second.classes_, second.coef_, second.intercept_ = (
        second.classes_[::-1],
        second.coef_[::-1],
        second.intercept_[::-1],
    )
    student = distill([first, second], data=X.numpy(), eval_data=None)
    rows = tutee.predict(student, TEST[0].numpy(), fallback=[first, second], threshold=1)
    expected = (first.predict_proba(TEST[0].numpy()) + second.predict_proba(TEST[0].numpy())[:, ::-1]) / 2
    assert [row["label"] for row in rows] == first.classes_[expected.argmax(1)].tolist()
    np.testing.assert_allclose([row["confidence"] for row in rows], expected.max(1), atol=1e-5)


def test_a_teacher_without_probabilities_gives_its_margins():
    assert score(distill(LinearSVC().fit(X.numpy(), Y.numpy()))) > 0.95


def test_multi_label():
    x, flags = X.numpy(), (X[:, :3] > 0.5).long().numpy()
    result = distill(
        OneVsRestClassifier(LogisticRegression()).fit(x, flags), data=(x, flags), eval_data=None, steps=200
    )
    assert (result.report["metric"], result.report["multi_label"]) == ("macro-f1", True)
    assert score(result) > 0.85
    assert tutee.predict(result, np.array([[3.0, -2, 3, 0, 0, 0, 0, 0]]))[0]["label"] == [0, 2]


def test_a_table_from_a_file_trains_an_mlp_that_runs_without_tutee():
    forest, test = customer_forest(), customers(200, seed=1)
    customers(500).rename(columns=str.upper).iloc[:, ::-1].to_csv("train.csv", sep=";", decimal=",", index=False)
    test.to_csv("test.csv", index=False)
    test.to_parquet("test.parquet")
    result = distill(forest, data="train.csv", eval_data="test.csv", out="out", steps=400, metric="accuracy")
    assert score(result, "teacher") == pytest.approx(forest.score(test.drop(columns="label"), test.label))
    assert score(result) > 0.93
    code = (
        "import sys; sys.modules['tutee'] = None; sys.path.append('out'); import pandas; from mlp import MLP\n"
        "rows = pandas.read_parquet('test.parquet'); print((MLP.load('out').predict(rows) == rows.label).mean())"
    )
    assert float(subprocess.check_output([sys.executable, "-c", code])) == pytest.approx(score(result))
    assert tutee.evaluate("out", "test.csv", metric="accuracy")["models"]["student"]["score"] == score(result)
    unusual = tutee.predict("out", test.assign(country="new", spend=None))
    assert sum(row["label"] == "leaves" for row in unusual) > 0.7 * len(test)


@pytest.mark.parametrize("loss", [*tutee.options.LOSSES, lambda student, teacher: (student - teacher).abs().mean(1)])
def test_every_loss_teaches(teacher, loss):
    assert score(distill(teacher, data=X, loss=loss)) > 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temprature": 2}, "Did you mean temperature"),
        ({"max_length": 64}, "--max-length does nothing here"),
        ({"speedup": 2, "student": mlp()}, "--speedup does nothing here"),
        ({"teacher_id": "v1"}, "it needs a callable teacher"),
        ({"epochs": 2}, "--epochs and --steps"),
        ({"teacher_weight": 1.5}, "--teacher-weight cannot be 1.5"),
        ({"loss": "forward_kl"}, "Did you mean forward-kl"),
        ({"loss": lambda one: one}, "--loss must turn"),
        ({"metric": "f1-macro"}, "There is no metric"),
        ({"metric": lambda one: 0}, "--metric must turn"),
        ({"student": mlp(outputs=3)}, "3 outputs, and the teacher has 4"),
        ({"student": nn.Linear(5, 4)}, r"cannot read torch.float32 of shape \(16, 8\)"),
        ({"data": (X, Y[:10])}, "300 rows and 10 labels"),
        ({"data": (X, Y + 1)}, "Class ids run from 0 to 3"),
        ({"data": (X.index_fill(0, torch.tensor([40]), torch.nan), Y)}, "data, row 40 holds NaN"),
        ({"data": X, "teacher_weight": 0}, "nothing to learn from"),
        ({"data": None}, "--data is needed"),
        ({"data": "missing.csv"}, "missing.csv does not exist"),
        ({"eval_data": (X, Y)}, "Every training row has its duplicate"),
        ({"unlabelled": X[:, :3]}, "different shapes"),
        ({"labels": "a,b"}, "names 2 classes"),
        ({"class_weight": {"7": 2}}, "--class-weight: the label '7'"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(teacher, options, message):
    with pytest.raises(TuteeError, match=message):
        distill(teacher, out="new/out", **options)
    assert not Path("new").exists()


def test_a_pickle_is_not_opened():
    with pytest.raises(TuteeError, match="is a pickle"):
        distill("model.joblib")


def test_it_trains_inside_a_callers_inference_mode(teacher):
    with torch.inference_mode():
        assert score(distill(teacher)) > 0.95


def test_batch_norm_never_gets_a_pass_of_one_row(teacher):
    student = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 4))
    assert score(distill(teacher, student, batch_size=17, micro_batch_size=8)) > 0.9


def test_a_result_can_teach_and_keeps_its_class_names(teacher):
    first = distill(teacher, mlp(), labels=NAMES)
    assert distill(first).report["classes"] == NAMES.tolist()
    with pytest.raises(TuteeError, match="cannot read"):
        tutee.predict(first, X[:, :5])


def test_margins_between_pairs_are_not_taken_for_logits():
    x, y = blobs(200, classes=3)
    svm = SVC(decision_function_shape="ovo").fit(x, y)
    assert score(distill(svm, data=(x, y), eval_data=None, steps=1), "teacher") > 0.95
