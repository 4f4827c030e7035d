"""Natural first attempts: each works, or says what was passed over or what to do."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch
from diffusion_helpers import pixel_pipeline
from helpers import QUICK, blobs, mlp, same_weights, sentences, text_model, tokenizer
from language_helpers import model_and_tokenizer, questions
from sklearn.linear_model import Ridge
from vision_helpers import write_folder

import tutee
from tutee.cli import main
from tutee.options import TrainOptions

X, Y = blobs(60)
ROWS, SHORT = sentences(120), {"steps": 2, "quiet": True}
CUT, ANSWERS = SHORT | {"kept_layers": [0]}, {"max_new_tokens": 4, "generations": 2}


@pytest.fixture(autouse=True)
def quick_measuring(monkeypatch):
    monkeypatch.setattr("tutee.models.latency.MAX_ROUNDS", 1)
    monkeypatch.setattr("tutee.tallies.RESAMPLES", 20)


def test_a_reranker_never_reads_half_a_pair():
    ranker = text_model("bert", classes=("score",), initializer_range=0.3), tokenizer()
    pairs = pd.DataFrame({"query": ROWS.text[:60], "body": ROWS.text[60:].tolist()})
    with pytest.raises(tutee.TuteeError, match="--text-column query,OTHER"):
        tutee.distill(ranker, data=pairs, **CUT)
    result = tutee.distill(ranker, data=pairs.rename(columns={"body": "doc"}), **CUT)
    assert result.recipe["text_column"] == ["query", "doc"]
    with pytest.raises(tutee.TuteeError, match=r"trained on pairs \(query, doc\)"):
        tutee.predict(result, ["a film"])


def test_columns_of_words_that_are_passed_over_are_named(text_teacher, chat_teacher, embedder):
    rows = pd.DataFrame({"id": "r1", "text": ROWS.text, "title": ROWS.text, "team": "red"})
    [note] = tutee.distill(text_teacher, data=rows, **CUT).report["notes"]
    assert "does not use the column title, team; --text-column a,b reads a pair, and --label-column" in note
    nested = [{"translation": {"en": row["prompt"], "de": row["completion"]}} for row in questions(30)]
    notes = tutee.distill(chat_teacher, data=nested, prompt_column="en", **CUT | ANSWERS).report["notes"]
    assert any("does not use the column de; --completion-column" in note for note in notes)
    assert "has labels, and they are not used" in str(tutee.distill(embedder, data=ROWS, **CUT).report["notes"])


def test_a_constant_vector_earns_no_score(embedder):
    passages = pd.DataFrame({"passage": ROWS.text})
    result = tutee.distill(embedder, embedder, data=passages, **SHORT)
    assert result.report["metric"] == "recall@10"
    assert "guessing would find 8.4%" in str(result.report)
    assert "No text is a query" in str(result.report["notes"])
    centre = torch.tensor([row["embedding"] for row in tutee.predict(embedder, passages)]).mean(0)
    layer = result.network.tail[1].linear
    layer.weight.data.zero_(), layer.bias.data.copy_(centre)
    assert abs(tutee.evaluate(result, passages, embedder)["models"]["student"]["scores"]["cosine"]) < 0.2


def test_a_student_that_never_improved_is_called_so_and_the_teacher_is_not_blamed(teacher):
    x, y = blobs(600)
    report = tutee.distill(teacher, teacher, data=(x, y), learning_rate=50, teacher_weight=0.5, **SHORT).report
    assert report["verdict"][0].startswith("No step improved")
    assert "distilling" not in str(report)


def test_unlabelled_alone_sets_foreign_class_folders_aside(image_teacher):
    next(write_folder(Path("photos"), 8).iterdir()).rename("photos/roses")
    with pytest.raises(tutee.TuteeError, match="give the rows as --unlabelled"):
        tutee.distill(image_teacher, image_teacher, data="photos", **SHORT)
    assert tutee.distill(image_teacher, image_teacher, unlabelled="photos", **SHORT).report["rows"]["labelled"] == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tutee.distill(model_and_tokenizer("bert"), data=ROWS), "--student of --teacher ema"),
        (lambda: tutee.distill(model_and_tokenizer("bert"), data=ROWS, labels="a,b"), "knows no classes"),
        (lambda: tutee.distill(Ridge().fit(X, Y), data=X), "classifiers only"),
        (lambda: tutee.distill(mlp(), X), "second argument is the student"),
        (lambda: tutee.distill(mlp(), data=X, lr=1), "Did you mean learning_rate"),
        (lambda: tutee.predict(mlp(), "where is my card?"), "For one text"),
        (lambda: Path("student").mkdir() or tutee.predict("studnet", ["a"]), "no folder studnet.*mean student"),
        (lambda: tutee.predict(mlp(), X, keep_columns="id"), "no columns to keep"),
    ],
)
def test_a_mistake_gets_its_remedy(call, message):
    with pytest.raises(tutee.TuteeError, match=message):
        call()


@pytest.mark.parametrize(
    ("command", "message"), [("distill --lr 1", "--learning-rate"), ("predict m --out a.csv", "> FILE")]
)
def test_the_shell_knows_other_tools_words(command, message, capsys):
    with pytest.raises(SystemExit):
        main(command.split())
    assert message in capsys.readouterr().err


def test_sizes_may_be_written_as_people_say_them():
    assert TrainOptions.parse({"teacher": "t", "student_parameters": "1.1M"}).student_parameters == 1_100_000
    assert TrainOptions.parse({"teacher": "t", "speedup": "2.5x"}).speedup == 2.5


def test_a_result_is_saved_afterwards_as_out_would_have(teacher, chat_teacher):
    runs = {
        "ema": {"teacher": "ema", "student": mlp(), "data": (X, Y), **SHORT},
        "module": {"teacher": teacher, "student": mlp(), "data": X, **QUICK},
        "chat": {"teacher": chat_teacher, "data": questions(30), **CUT, **ANSWERS},
        "diffusion": {"teacher": pixel_pipeline(), "teacher_steps": 8, "sampling_steps": 2, "generations": 2, **SHORT},
    }
    for name, given in runs.items():
        result = tutee.distill(**given)
        result.save(f"later-{name}")
        tutee.distill(**given, out=name)
        later, at_once = ({p.relative_to(own) for p in Path(own).rglob("*")} for own in (f"later-{name}", name))
        assert later == at_once
        with pytest.raises(tutee.TuteeError, match="finished run"):
            result.save(name)
    assert same_weights(tutee.load("later-module"), tutee.load("module"))


def test_predict_copies_columns_as_they_are_written(text_teacher, capsys):
    Path("new.csv").write_text("id,text,label\n007,a good film,dürfen\x9b\n8,,x\n", encoding="utf-8")
    with pytest.raises(SystemExit):
        main(["predict", str(text_teacher), "--data", "new.csv", "--keep-columns", "id,label"])
    first, second = capsys.readouterr().out.splitlines()
    assert first.startswith('{"id": "007", "data_label": "dürfen\\u009b", "label": "POSITIVE"')
    assert json.loads(second)["id"] == "8"
