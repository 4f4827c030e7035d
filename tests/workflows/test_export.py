import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from encoder_helpers import tagged
from helpers import QUICK, blobs, customer_forest, customers, mlp, sentences
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from vision_helpers import write_folder

import tutee
from tutee import TuteeError, cli
from tutee.models import onnx


def test_a_classifier_runs_in_onnx_runtime_on_rows_of_any_shape(text_teacher, capsys):
    sentences(100).to_csv("rows.csv")
    tutee.distill(text_teacher, data="rows.csv", student_layers=1, out="out", **QUICK | {"steps": 20})
    cli.cli(["export", "out", "--format", "onnx", "--out", "files/model.onnx"], standalone_mode=False)
    assert "agrees with the model on 100 rows (same answers: 100.0%" in capsys.readouterr().out
    assert [path.name for path in Path("files").iterdir()] == ["model.onnx"]
    session, model = (
        onnxruntime.InferenceSession("files/model.onnx"),
        AutoModelForSequenceClassification.from_pretrained("out"),
    )
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["NEGATIVE", "POSITIVE"]
    assert b"site-packages" not in Path("files/model.onnx").read_bytes()
    for rows in (["good"], ["a", "the film was so very awful " * 7] * 4):
        batch = AutoTokenizer.from_pretrained("out")(rows, padding=True, return_tensors="pt")
        found = session.run(["logits"], {name: values.numpy() for name, values in batch.items()})[0]
        assert np.allclose(found, model(**batch).logits.detach(), atol=1e-4)


@pytest.mark.parametrize("kind", ["tagger", "embedder", "image_teacher"])
def test_other_kinds_agree_in_int8(kind, request, tmp_path):
    data = {"tagger": tagged(60), "embedder": sentences(60).text}.get(kind)
    data = write_folder(tmp_path / "photos", 8) if data is None else data
    export = tutee.export(request.getfixturevalue(kind), "model.onnx", data=data, int8=True)
    assert export["agreement"] >= 0.97 and export["largest_difference"] > 1e-5
    assert export["bytes"]["onnx"] == Path("model.onnx").stat().st_size and export["latency_ms"]["onnx"] > 0


def test_a_tables_student_is_exported():
    rows = customers(200)
    result = tutee.distill(customer_forest(), data=rows, **QUICK)
    assert tutee.export(result, "model.onnx", data=rows)["largest_difference"] < 1e-3


def test_a_file_that_disagrees_is_not_written_and_no_file_is_lost(teacher, monkeypatch):
    x = blobs(100)[0]
    result = tutee.distill(teacher, mlp(), data=x, **QUICK)
    with pytest.raises(TuteeError, match="--data is needed"):
        tutee.export(result, "model.onnx")
    tutee.export(result, "model.onnx", data=x)
    good, runner = Path("model.onnx").read_bytes(), onnx.runner
    with pytest.raises(TuteeError, match="Add --overwrite"):
        tutee.export(result, "model.onnx", data=x)
    for fault, int8 in ((lambda logits: logits.flip(1), True), (lambda logits: 1.1 * logits, False)):
        monkeypatch.setattr(onnx, "runner", lambda path, fault=fault: lambda feed: fault(runner(path)(feed)))
        with pytest.raises(TuteeError, match="disagrees with the model on 100 rows"):
            tutee.export(result, "model.onnx", data=x, int8=int8, overwrite=True)
    assert Path("model.onnx").read_bytes() == good and not list(Path().glob(".*partial"))
    torch.save({}, "mine.onnx")
    with pytest.raises(TuteeError, match="Tutee did not write it"):
        tutee.export(result, "mine.onnx", data=x, overwrite=True)


def test_a_file_that_loses_a_rare_class_disagrees(teacher, monkeypatch):
    x, y = blobs(1000, spread=0.1)
    x = torch.cat([x[y < 3], x[y == 3][:8]])
    monkeypatch.setattr(onnx, "runner", lambda path: lambda feed: teacher(feed["x"]) - torch.tensor([0, 0, 0, 99]))
    with pytest.raises(TuteeError, match=r"same answers for 3: 0\.0%"):
        tutee.export(teacher, "model.onnx", data=x, int8=True)
