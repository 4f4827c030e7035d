"""The output folder: nothing is lost, and an unfinished run goes on."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import helpers
import numpy as np
import pytest
from helpers import QUICK, blobs, mlp, same_weights

import tutee
from tutee import TuteeError
from tutee.workflows import delivery
from tutee.workflows.output import Output

X, Y = blobs(200)


def distill(teacher, **options):
    return tutee.distill(teacher, **QUICK | {"student": mlp(), "data": (X, Y), "out": "out", "steps": 10} | options)


def contents(folder="out"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def test_a_finished_run_is_replaced_only_on_request_and_only_by_a_good_one(teacher):
    distill(teacher, student=None)
    Path("out/notes.txt").write_text("mine")
    before = contents()
    failures = [({}, "--overwrite"), ({"overwrite": True, "data": "missing.csv"}, "does not exist")]
    failures.append(({"overwrite": True, "optimizer": "sgd", "learning_rate": 1e30, "clip": 0}, "diverged"))
    for options, message in failures:
        with pytest.raises(TuteeError, match=message):
            distill(teacher, **options)
        assert contents() == before
    distill(teacher, overwrite=True)
    assert contents().keys() == before.keys() - {"mlp.py"}
    assert contents()["notes.txt"] == b"mine"
    assert Path("out/model.safetensors").stat().st_mode == Path("out/notes.txt").stat().st_mode


@pytest.mark.parametrize("name", ["README.md", "config.json", "run.yaml"])
def test_a_file_that_tutee_did_not_write_is_never_replaced(teacher, name):
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    with pytest.raises(TuteeError, match=f"would replace {name}"):
        distill(teacher, overwrite=True)
    assert [(path.name, path.read_text()) for path in Path("out").iterdir()] == [(name, "mine")]


def test_an_edited_model_card_is_the_users(teacher):
    distill(teacher)
    Path("out/README.md").write_text("my words")
    with pytest.raises(TuteeError, match=r"README\.md"):
        distill(teacher, overwrite=True)


def test_a_report_cannot_displace_a_student(teacher):
    distill(teacher)
    with pytest.raises(TuteeError, match="holds the output of `tutee train`"):
        tutee.evaluate("out", (X, Y), out="out", overwrite=True)


def test_two_runs_cannot_share_a_folder(teacher):
    with Output.claim(Path("out"), "train", False), pytest.raises(TuteeError, match="Another run"):
        distill(teacher)


def test_the_student_is_safe_before_the_control_and_only_the_same_run_resumes(teacher, monkeypatch):
    expected = distill(teacher, out=None, control=True)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(delivery, "train_control", lambda *_: 1 / 0)
        distill(teacher, control=True)
    assert same_weights(tutee.load("out"), expected.student)
    others = [
        ({"seed": 1}, "--seed 0"),
        ({"data": (X[1:], Y[1:])}, "other data"),
        ({"student": mlp(seed=1)}, "another student"),
    ]
    for options, message in others:
        with pytest.raises(TuteeError, match=f"unfinished run with {message}"):
            distill(teacher, control=True, **options)
    with pytest.raises(TuteeError, match="another teacher"):
        distill(mlp(), control=True)
    resumed = tutee.train("out/run.yaml", teacher=teacher, student=mlp(), data=(X, Y), micro_batch_size=1000)
    assert same_weights(resumed.student, expected.student)
    assert not Path("out/.tutee/work").exists()


def test_a_killed_command_resumes_to_the_weights_of_an_unbroken_one(monkeypatch):
    np.savez("rows.npz", x=X, y=Y)
    monkeypatch.setenv("PYTHONPATH", str(Path(helpers.__file__).parent))
    options = "--teacher helpers:blob_teacher --student helpers:student_with_dropout --data rows.npz --steps 1500"
    command = [sys.executable, "-m", "tutee", "train", *options.split(), "--no-control", "--out"]
    with subprocess.Popen([*command, "out", "--checkpoint-seconds", "0.02"], stderr=subprocess.DEVNULL) as process:
        while not Path("out/.tutee/work/student.pt").exists():
            assert process.poll() is None
            time.sleep(0.005)
        os.kill(process.pid, signal.SIGKILL)
    assert "resuming after step" in subprocess.run([*command, "out"], capture_output=True, text=True, check=True).stderr
    assert same_weights(tutee.train("out/run.yaml", out="again").student, tutee.load("out"))


def test_two_functions_of_one_name_are_told_apart(teacher, monkeypatch):
    monkeypatch.setattr(delivery, "train_control", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        distill(teacher, control=True, loss=lambda student, teacher: (student - teacher).abs().mean())
    with pytest.raises(TuteeError, match="another loss or metric"):
        distill(teacher, control=True, loss=lambda student, teacher: (student - teacher).square().mean())
