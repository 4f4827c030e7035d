"""transformers classifiers, through the public interface."""

import json
from pathlib import Path

import datasets
import pytest
import torch
from helpers import GOOD, QUICK, same_weights, save_text_model, sentences, text_model, tokenizer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

import tutee
from tutee import TuteeError
from tutee.tasks.text import TextClassifier
from tutee.workflows import shaping

TRAIN, TEST = sentences(300), sentences(100, seed=1)


def distill(teacher, student=None, **options):
    return tutee.distill(teacher, student, **QUICK | {"data": TRAIN, "eval_data": TEST} | options)


def score(result, role="student"):
    return result.report["models"][role]["score"]


def test_a_student_with_another_tokenizer_learns_without_labels_and_loads_plainly(text_teacher, text_student):
    Path("texts.txt").write_text("\n".join(TRAIN.text))
    result = distill(text_teacher, text_student, data="texts.txt", out="out", max_length=12, steps=120)
    answers = pipeline("text-classification", "out")(TEST.text.tolist(), truncation=True)
    assert score(result) == pytest.approx((TEST.label.str.upper() == [a["label"] for a in answers]).mean())
    assert score(result) > 0.85
    assert result.report["rows"]["truncated"] == sum(len(t.split()) > 10 for t in [*TRAIN.text, *TEST.text])
    ours = tutee.predict("out", TEST)
    assert [row["confidence"] for row in ours] == pytest.approx([a["score"] for a in answers], abs=1e-5)


def test_bf16_trains_fp32_weights_even_from_a_bf16_checkpoint(text_teacher):
    text_model("bert", 1).bfloat16().save_pretrained("half")
    tokenizer().save_pretrained("half")
    result = distill(text_teacher, "half", precision="bf16")
    assert {parameter.dtype for parameter in result.student.parameters()} == {torch.float32}
    assert score(result) > 0.9


def test_a_students_own_head_is_matched_by_name(text_teacher):
    reversed_ = AutoModelForSequenceClassification.from_pretrained(
        text_teacher, id2label={0: "positive", 1: "negative"}
    )
    for parameter in reversed_.classifier.parameters():
        parameter.data = parameter.data.flip(0)
    result = distill(text_teacher, reversed_, steps=1, learning_rate=1e-9)
    assert result.report["models"]["student"]["agreement"] == 1
    assert reversed_.config.id2label[0] == "positive"


def test_a_data_sets_class_ids_are_matched_by_name(text_teacher):
    names = datasets.ClassLabel(names=["positive", "negative"])
    rows = datasets.Dataset.from_dict({"text": TEST.text, "label": (TEST.label == "negative").astype(int)})
    assert tutee.evaluate(text_teacher, rows.cast_column("label", names))["models"]["student"]["score"] > 0.95


def test_a_data_set_is_loaded_by_name(text_teacher, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("datasets").absolute())
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    Path("reviews").mkdir()
    TEST.to_csv("reviews/test.csv", index=False)
    assert tutee.evaluate(text_teacher, "hf:./reviews:test")["rows"]["eval"] == 100


@pytest.mark.parametrize(("labels", "written"), [("bad,good", ["bad", "good"]), ("positive,negative", ["1", "0"])])
def test_labels_rename_or_reorder_the_classes(text_teacher, labels, written):
    rows = TEST.assign(label=[written[label == "positive"] for label in TEST.label])
    result = distill(text_teacher, student_layers=3, labels=labels, data=TRAIN[["text"]], eval_data=rows)
    assert result.student.config.id2label == dict(enumerate(labels.split(",")))
    assert min(score(result), score(result, "teacher")) > 0.9


def test_with_no_student_one_is_cut_to_the_measured_speedup(text_teacher, monkeypatch):
    depths = []

    def cost(model):
        return 1 + model.config.num_hidden_layers * (1 + model.config.intermediate_size / 64) / 2

    monkeypatch.setattr(TextClassifier, "single_call", lambda self, row: lambda: cost(self.model))
    monkeypatch.setattr(shaping, "median_ms", lambda calls, **_: depths.append(1) or [call() for call in calls])
    result = distill(text_teacher, out="out", control=True, speedup=1.6)
    assert (result.student.config.num_hidden_layers, result.student.config.intermediate_size) == (3, 24)
    assert "student_units: 24" in Path("out/run.yaml").read_text()
    assert "cut, not distilled" in str(result.report)
    depths.clear()
    assert same_weights(tutee.train("out/run.yaml", out="again", data=TRAIN, eval_data=TEST).student, result.student)
    assert not depths
    with pytest.raises(TuteeError, match=r"3\.2 times faster, not 4"):
        distill(text_teacher, speedup=4)


def test_pairs_and_a_student_from_a_config(text_teacher):
    Path("small.json").write_text(json.dumps(text_model("bert", 1).config.to_dict()))
    pairs = TRAIN.rename(columns={"text": "first"}).assign(second="the film")
    result = distill(text_teacher, "small.json", data=pairs, eval_data=None, text_column="first,second", out="out")
    batch = AutoTokenizer.from_pretrained("out")("a good film", "the film", return_tensors="pt")
    (row,) = tutee.predict("out", [{"second": "the film", "first": "a good film"}])
    assert row["confidence"] == pytest.approx(result.student(**batch).logits.softmax(1).max().item(), abs=1e-5)


def test_multi_label_with_a_column_for_each_class(text_student):
    teacher = save_text_model("tags", "bert", classes=("praise", "plot"), problem_type="multi_label_classification")
    rows = TRAIN[["text"]].assign(praise=(TRAIN.label == "positive") * 1, plot=TRAIN.text.str.contains("plot") * 1)
    rows.to_csv("tags.csv", index=False)
    result = distill(
        teacher,
        text_student,
        data="tags.csv",
        eval_data=None,
        steps=250,
        validation_share=0,
        out="out",
    )
    assert result.report["teacher_check"]["finding"] == "chance"
    assert score(result) > result.report["baseline"] + 0.3
    plain = pipeline("text-classification", "out", top_k=None)(TEST.text.tolist())
    expected = [{answer["label"] for answer in row if answer["score"] > 0.5} for row in plain]
    assert [set(row["label"]) for row in tutee.predict("out", TEST)] == expected


@pytest.mark.parametrize("kind", ["estimator", "callable", "pipeline", "pair"])
def test_other_teachers_of_text(text_teacher, text_student, kind):
    loaded = pipeline("text-classification", text_teacher)
    teacher, options = {
        "estimator": (make_pipeline(CountVectorizer(), LogisticRegression()).fit(TRAIN.text, TRAIN.label), {}),
        "callable": (
            lambda texts: [int(any(w in t for w in GOOD)) for t in texts],
            {"teacher_output": "labels", "labels": "negative,positive"},
        ),
        "pipeline": (loaded, {}),
        "pair": ((loaded.model, loaded.tokenizer), {}),
    }[kind]
    assert score(distill(teacher, text_student, data=TRAIN.text.tolist(), **options)) > 0.9


def test_rows_sorted_by_length_and_class_still_train_well(text_teacher, text_student):
    rows = TRAIN.assign(text=TRAIN.text + (TRAIN.label == "positive").map({True: " the" * 25, False: ""}))
    assert score(distill(text_teacher, text_student, data=rows.sort_values("label"), eval_data=None)) > 0.9


def test_predict_answers_every_row_in_order(text_teacher):
    Path("rows.csv").write_text("id,text,label\n1,a good film,?\n2,,?\n3,so bad,?\n")
    labels = [row["label"] for row in tutee.predict(text_teacher, "rows.csv")]
    assert (len(labels), labels[0], labels[2]) == (3, "POSITIVE", "NEGATIVE")


def test_models_that_cannot_teach_are_named(text_teacher):
    text_model("bert").bert.save_pretrained("headless")
    tokenizer().save_pretrained("headless")
    text_model("bert").save_pretrained("wordless")
    for teacher, message in [
        ("headless", "not a trained classifier"),
        ("wordless", "no tokenizer"),
        ("./none", "does not exist"),
    ]:
        with pytest.raises(TuteeError, match=message):
            distill(teacher)
    assert distill(text_teacher, "headless", steps=1).student.config.id2label == {0: "NEGATIVE", 1: "POSITIVE"}
