"""Rows that cannot be used are refused with their cause."""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import QUICK, TwoInputs, blobs, mlp
from scipy import sparse

import tutee
from tutee import TuteeError, files
from tutee.data import images, read, spool, workbook

X, Y = blobs(40)
TABLE = pd.DataFrame(X.numpy(), columns=list("abcdefgh"))
TEXTS = [f"text {number}" for number in range(40)]
GIVEN = QUICK | {"data": (X, Y), "steps": 1}


def undecided(rows):
    return np.zeros((len(rows), 2))


CALLABLE = {"teacher": undecided, "teacher_output": "logits"}
BY_ROW = {"collate": torch.stack, "student": mlp()}
CASES = {
    "is a sparse matrix": {"data": sparse.eye(8)},
    "data is a float. Give a file": {"data": 1.5},
    "row 1, is not of the kind of the first": {"data": [{"a": 1}, [1]]},
    "holds several splits: train": {"data": {"train": SimpleNamespace(column_names=["a"])}},
    "needs columns of one length": {"data": {"a": [1, 2], "b": [1]}},
    "not numbers of one shape": {"data": [[1.0, 2.0, 3.0], [1.0]]},
    "each must hold 0 or 1": {"data": (X, pd.DataFrame({"a": Y, "b": Y}))},
    "row 3 holds an infinite value": {"data": X.index_fill(0, torch.tensor(3), torch.inf)},
    "comes in different forms": {"eval_data": TABLE},
    "has no column site. Give it as a dict": {"group_column": "site"},
    "has no column lable.*Did you mean label": {"data": TABLE.assign(label=Y), "label_column": "lable"},
    "has no columns of features": {"data": pd.DataFrame({"label": Y})},
    "both the label and a feature": {"data": TABLE, "feature_columns": "a,b", "label_column": "a"},
    "the column h is nested": {"data": TABLE.assign(h=[[1, 2]] * 40)},
    "hold text or gaps: h": {"data": TABLE.assign(h="word")},
    "A row holds a SimpleNamespace": {"data": [SimpleNamespace()] * 40, "collate": lambda rows: X[: len(rows)]},
    "--collate failed on a list": {"data": [SimpleNamespace()] * 40, **BY_ROW},
    "--mixtures needs texts, a table or tensors": {"data": list(X), "mixtures": 5, **BY_ROW},
    "cannot read these rows as they are": {"data": TEXTS},
    "A class is named twice": {"labels": "a,a,b,c"},
    "neither a set of classes nor a flag": {"data": (X, [[2, 2]] * 40), "multi_label": True},
    "--class-weight needs rows of one class": {"data": X, "multi_label": True, "class_weight": "balanced"},
    "holds numbers, and the model reads text": {"task": "text-classification", **CALLABLE},
    "takes one column, or two for pairs": {"data": TABLE, "text_column": "a,b,c", **CALLABLE},
    "has no text in the column text": {"data": ["", " "], **CALLABLE},
    "single texts and some has pairs": {"data": TEXTS, "eval_data": [("one", "two")], **CALLABLE},
    "has classes in first, second": {
        "data": {"text": TEXTS, "first": ["no"] * 40, "second": ["yes"] * 40},
        "labels": "no,yes",
        **CALLABLE,
    },
    "no default student for rows of several": {"teacher": TwoInputs(), "data": {"left": X[:, :4], "right": X[:, 4:]}},
    "cannot read the dates in h": {"data": TABLE.assign(h=pd.date_range("2020", periods=40)), **CALLABLE},
}


@pytest.mark.parametrize("message", CASES)
def test_rows_from_python(message):
    with pytest.raises(TuteeError, match=message):
        tutee.train(**{"teacher": mlp()} | GIVEN | CASES[message])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("rows.csv", "a,b\n1,2".encode("utf-16-le"), "holds null bytes"),
        ("rows.txt", b"caf\xe9 au lait", r"not UTF-8 text \(from line 1 on\)"),
        ("rows.txt", b"a" * 100, "line 1, has over 50 characters"),
        ("rows.parquet", b"a,b\n1,2\n3,4", "cannot be read as parquet"),
        ("images/notes.md", b"none yet", "is a folder without images"),
        ("images/a.png", b"no picture", "has no image that can be read"),
        ("images/a.png", bytes(100), "it is over 0 MB"),
    ],
)
def test_a_file_that_counts_as_large(monkeypatch, name, content, message):
    monkeypatch.setattr(read, "STREAMED_FROM_BYTES", 0)
    monkeypatch.setattr(read, "PART_CHARACTERS", 20)
    monkeypatch.setattr(files, "MAX_LINE", 50)
    monkeypatch.setattr(images, "MAX_BYTES", 50)
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content)
    with pytest.raises(TuteeError, match=message):
        tutee.predict(mlp(), name.partition("/")[0])


def test_a_workbook_that_unpacks_to_too_much(monkeypatch):
    monkeypatch.setattr(workbook, "MAX_UNPACKED", 100)
    TABLE.to_excel("rows.xlsx")
    with pytest.raises(TuteeError, match="unpacks to more than"):
        tutee.predict(mlp(), "rows.xlsx")


@pytest.mark.parametrize(
    ("data", "message"), [("hf:rows", "names no split"), ("hf:rows:train", r"cannot be loaded \(FileNotFoundError")]
)
def test_a_data_set_that_cannot_be_loaded(monkeypatch, data, message):
    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(load_dataset=lambda name, split: Path(name).stat()))
    with pytest.raises(TuteeError, match=message):
        tutee.predict(mlp(), data)


@pytest.mark.parametrize("reading", [files.read_text, lambda path: list(files.read_parts(path, 10))])
def test_a_file_that_cannot_be_opened(reading):
    with pytest.raises(TuteeError, match=r"gone\.txt cannot be read: No such file"):
        reading(Path("gone.txt"))


def test_rows_that_cannot_be_kept_on_disk(monkeypatch):
    monkeypatch.setattr(spool, "IN_MEMORY_BYTES", 1)
    with pytest.raises(TuteeError, match="cannot be kept in gone"):
        spool.Spool(Path("gone")).append(TEXTS)


def test_a_line_that_is_written_in_part_means_a_full_disk():
    appender = files.Appender(Path("answers"))
    appender._file = SimpleNamespace(write=lambda line: len(line) - 1)
    with pytest.raises(TuteeError, match="answers cannot be written: No space left"):
        appender.write(b"line")
