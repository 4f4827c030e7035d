"""A file that is read part by part, with its texts on disk, gives what it gives when read whole."""

import json
from pathlib import Path

import pytest
from helpers import same_weights, sentences

import tutee
from tutee import TuteeError
from tutee.options import TrainOptions
from tutee.workflows.scene import Scene, teachers_of


def small_parts(monkeypatch):
    for name, size in {
        "read.STREAMED_FROM_BYTES": 0,
        "read.PART_ROWS": 16,
        "read.PART_CHARACTERS": 500,
        "inputs.PART_ROWS": 10,
    }.items():
        monkeypatch.setattr(f"tutee.data.{name}", size)


def write(suffix):
    """Its first rows lack a label, a stretch lacks a text, and one text spans lines."""
    rows = sentences(150).assign(source=[f"g{number // 3}" for number in range(150)])
    rows.loc[:40, "label"], rows.loc[60:100, "text"], rows.loc[120, "text"] = None, None, 'a "good"\nfilm, it was'
    if suffix == "jsonl":
        Path("rows.jsonl").write_text("".join(json.dumps(row.dropna().to_dict()) + "\n" for _, row in rows.iterrows()))
    elif suffix == "parquet":
        rows.to_parquet("rows.parquet")
    else:
        rows.to_csv(f"rows.{suffix}", sep="," if suffix == "csv" else "\t", index=False, encoding="utf-8-sig")
    return f"rows.{suffix}"


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet"])
def test_the_student_and_the_report_are_the_same(text_teacher, monkeypatch, suffix):
    given = {
        "data": write(suffix),
        "unlabelled": sentences(30, seed=7),
        "label_column": "label",
        "group_column": "source",
    }
    given |= {"kept_layers": [0], "steps": 3, "mixtures": 20, "control": False, "teacher_weight": 0.5, "quiet": True}
    whole = tutee.distill(text_teacher, **given)
    answers = tutee.predict(whole, given["data"])
    small_parts(monkeypatch)
    streamed = tutee.distill(text_teacher, **given)
    assert same_weights(whole.student, streamed.student)
    assert all(whole.report[key] == streamed.report[key] for key in ("rows", "notes", "disagreements"))
    assert tutee.predict(whole, given["data"]) == answers


def test_the_texts_are_not_held_and_a_missing_column_is_still_named(text_teacher, monkeypatch):
    small_parts(monkeypatch)
    given = {"teacher": text_teacher, "data": write("csv")}
    scene = Scene(TrainOptions.parse(given), teachers_of(text_teacher, "teacher"), data={"data": "rows.csv"})
    assert scene.rows.inputs.folder == Path("cache").absolute()
    with pytest.raises(TuteeError, match=r"rows\.csv has no column stars"):
        tutee.train(label_column="stars", **given)


@pytest.mark.parametrize(
    ("row", "message"), [(70, "line 72: the label 'postive'"), (3, "Only parts of the column verdict")]
)
def test_a_typo_in_a_guessed_label_column_loses_no_labels(text_teacher, monkeypatch, row, message):
    small_parts(monkeypatch)
    rows = sentences(100).rename(columns={"label": "verdict"})
    rows.loc[row, "verdict"] = "postive"
    rows.to_csv("rows.csv", index=False)
    with pytest.raises(TuteeError, match=message):
        tutee.distill(text_teacher, data="rows.csv")
