"""Each fault ends in recovery or a clear error, with nothing earlier lost and no bad student saved."""

import json
import os
import pickle
import resource
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from helpers import QUICK, blobs, mlp, same_weights, save_text_model, sentences
from jobs import write_jobs
from language_helpers import model_and_tokenizer, questions
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import tutee
from tutee import TuteeError
from tutee.engine import checkpoint, fit
from tutee.models.hardware import Arithmetic
from tutee.models.language import LanguageModel

HERE = Path(__file__).parent
GIVEN = QUICK | {"data": blobs(200), "steps": 40, "teacher_weight": 0.5, "validation_share": 0}


@pytest.fixture(autouse=True)
def brief_measuring(monkeypatch):
    monkeypatch.setattr("tutee.models.latency.MAX_ROUNDS", 1)


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return write_jobs(tmp_path_factory.mktemp("jobs"))


@pytest.mark.processes
def test_after_a_kill_every_task_ends_at_the_weights_of_a_whole_run(jobs):
    Path("runs.json").write_text(json.dumps(jobs))
    command = [sys.executable, HERE / "killing.py", Path("runs.json").absolute(), "0", "1"]
    killed = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(HERE.parent)}))
    assert sum(map(len, killed.values())) >= len(jobs) // 2


@contextmanager
def files_of_at_most(size):
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


@pytest.mark.parametrize(("size", "place"), [(500, "out"), (4000, "cache"), (10_000, r"student\.pt")])
def test_a_full_disk_is_named_and_leaves_the_earlier_student(teacher, capfd, size, place):
    earlier = tutee.distill(teacher, mlp(32), out="out", **GIVEN | {"data": blobs(30)}).student
    given = GIVEN | {"out": "out", "overwrite": True, "checkpoint_seconds": 0}
    with pytest.raises(TuteeError, match=f"{place}.* cannot be written"), capfd.disabled(), files_of_at_most(size):
        tutee.distill(teacher, mlp(32), **given)
    assert same_weights(tutee.load("out"), earlier)
    assert not list(Path().rglob("*.partial"))
    assert same_weights(
        tutee.distill(teacher, mlp(32), **given).student, tutee.distill(teacher, mlp(32), **GIVEN).student
    )


def interrupted(teacher, monkeypatch, **given):
    save = checkpoint.save

    def stop(path, state):
        save(path, state)
        if state["history"]["step"] == 20:
            raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(checkpoint, "save", stop)
        tutee.distill(teacher, mlp(), out="out", checkpoint_seconds=0, **GIVEN | given)


@pytest.mark.parametrize("name", ["cache/**/*.arrow", "cache/**/teacher.json", "out/**/student.pt", "out/**/run.json"])
@pytest.mark.parametrize("harm", ["truncated", "flipped", "emptied"])
def test_a_damaged_file_is_made_again(teacher, monkeypatch, name, harm):
    interrupted(teacher, monkeypatch)
    [path] = Path().glob(name)
    content, middle = path.read_bytes(), path.stat().st_size // 2
    flipped = content[:middle] + bytes(255 - byte for byte in content[middle : middle + 200]) + content[middle + 200 :]
    path.write_bytes({"truncated": content[:middle], "flipped": flipped, "emptied": b""}[harm])
    resumed = tutee.distill(teacher, mlp(), out="out", **GIVEN)
    assert same_weights(resumed.student, tutee.distill(teacher, mlp(), cache_dir="other", **GIVEN).student)


def test_a_nan_loss_saves_no_student_and_spares_the_last_good_checkpoint(teacher):
    calls = []

    def loss(student, theirs):
        calls.append(1)
        return (student - theirs).square().mean(-1) * (torch.nan if len(calls) > 10 else 1)

    with pytest.raises(TuteeError, match="Training diverged"):
        tutee.distill(teacher, mlp(), loss=loss, out="out", checkpoint_seconds=0, **GIVEN)
    assert not Path("out/model.safetensors").exists()
    assert all(own.isfinite().all() for own in checkpoint.load(Path("out/.tutee/work/student.pt"))["weights"].values())


def test_two_runs_share_a_cache_and_not_an_output_folder(teacher):
    inside, over, results = threading.Event(), threading.Event(), []

    def slow(rows):
        if len(rows) > 1 and threading.current_thread() is first:
            inside.set()
            over.wait(60)
        return teacher(rows)

    given = GIVEN | {"teacher_output": "logits", "teacher_id": "one"}
    first = threading.Thread(target=lambda: results.append(tutee.distill(slow, mlp(), out="out", **given)))
    first.start()
    try:
        assert inside.wait(60)
        with pytest.raises(TuteeError, match="Another run is writing to out"):
            tutee.distill(slow, mlp(), out="out", **given)
        other = tutee.distill(slow, mlp(), out="other", **given)
    finally:
        over.set()
        first.join()
    assert all(
        torch.allclose(a, b, atol=1e-5)
        for a, b in zip(results[0].student.parameters(), other.student.parameters(), strict=True)
    )
    assert tutee.list_cache()[0]["rows"] == 200


class Cramped(nn.Sequential):
    def forward(self, x):
        if len(x) > 20:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return super().forward(x)


def test_running_out_of_memory_splits_the_batch_with_the_same_result(teacher):
    roomy, cramped = (tutee.distill(kind(*teacher), kind(*mlp()), **GIVEN).student for kind in (nn.Sequential, Cramped))
    assert all(torch.allclose(a, b, atol=1e-5) for a, b in zip(roomy.parameters(), cramped.parameters(), strict=True))


def test_also_a_language_model_and_its_own_answers_and_one_row_is_an_error(chat_teacher, monkeypatch):
    given = {
        "data": questions(40),
        "on_policy": 0.5,
        "steps": 4,
        "batch_size": 8,
        "max_new_tokens": 5,
        "control": False,
    }
    given |= {"generations": 0, "learning_rate": 1e-3, "teacher_cache": "none", "quiet": True}
    roomy, read, most = (
        tutee.distill(chat_teacher, model_and_tokenizer("llama"), **given).student,
        LanguageModel.read,
        [3],
    )

    def cramped(self, examples, *more):
        if len(examples) > most[0] and torch.is_grad_enabled():
            raise RuntimeError("MPS backend out of memory")
        return read(self, examples, *more)

    monkeypatch.setattr(LanguageModel, "read", cramped)
    split = tutee.distill(chat_teacher, model_and_tokenizer("llama"), **given).student
    assert all(torch.allclose(a, b, atol=1e-4) for a, b in zip(roomy.parameters(), split.parameters(), strict=True))
    most[0] = 0
    with pytest.raises(TuteeError, match="run out of memory on 1 row"):
        tutee.distill(chat_teacher, model_and_tokenizer("llama"), **given)


def test_fp16_is_scaled_resumes_and_is_chosen_on_a_gpu_without_bf16(teacher, monkeypatch):
    whole = tutee.distill(teacher, mlp(), precision="fp16", **GIVEN)
    assert whole.report["models"]["student"]["score"] > 0.8
    interrupted(teacher, monkeypatch, precision="fp16")
    assert checkpoint.load(Path("out/.tutee/work/student.pt"))["optimizers"][-1]["scale"] >= 1024
    assert same_weights(tutee.distill(teacher, mlp(), out="out", precision="fp16", **GIVEN).student, whole.student)
    monkeypatch.setattr("tutee.models.hardware.has_native_bf16", lambda device: False)
    kinds = (Arithmetic.for_training, Arithmetic.choose)
    assert [kind(torch.device("cuda"), "auto", 10**8).precision for kind in kinds] == ["fp16", "fp32"]


@pytest.mark.parametrize("name", ["text", "images", "word-level", "diffusion", "dino"])
def test_no_pass_reads_a_number_back_from_the_device(jobs, monkeypatch, name):
    """Each of these makes a GPU's host wait."""
    waits, accumulate = [], fit._Run._accumulate

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), settings=None):
            if function.overloadpacket.__name__ in (
                "_local_scalar_dense",
                "nonzero",
                "masked_select",
                "_unique2",
                "equal",
            ):
                waits.append(function)
            return function(*arguments, **settings or {})

    def watched(*arguments):
        with Watch():
            return accumulate(*arguments)

    monkeypatch.setattr(fit._Run, "_accumulate", watched)
    tutee.train(**jobs[name], steps=2, batch_size=8, quiet=True)
    assert waits == []


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def test_no_file_of_others_runs_code(teacher, monkeypatch):
    texts, folder = sentences(20), Path(save_text_model(Path("model"), "bert"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "own.py").write_text("open('sprung', 'w')")
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}})
    )
    with pytest.raises(TuteeError, match="custom code"):
        tutee.predict(folder, texts)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").unlink()
    torch.save(Trap(), folder / "pytorch_model.bin")
    Path("trap.pkl").write_bytes(pickle.dumps(Trap()))
    Path("trap.npy").write_bytes(pickle.dumps(Trap()))
    Path("run.yaml").write_text("teacher: !!python/object/apply:os.mkdir [sprung]\ndata: trap.npy\n")
    for call in (
        lambda: tutee.predict(folder, texts),
        lambda: tutee.predict("trap.pkl", texts),
        lambda: tutee.distill(teacher, data="trap.npy"),
        lambda: tutee.train("run.yaml", device="nowhere"),
    ):
        with pytest.raises(TuteeError):
            call()
    interrupted(teacher, monkeypatch)
    torch.save(Trap(), "out/.tutee/work/student.pt")
    tutee.distill(teacher, mlp(), out="out", **GIVEN)
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "a: &a [x, x]\n" + "".join(f"{b}: &{b} [*{a}, *{a}]\n" for a, b in zip("abc", "bcd", strict=True)),
            "alias of a list",
        ),
        ("labels: " + "[" * 5000, "nests more than 20 levels"),
        ("seed: 1\n" * 200_000, "over 1 MB"),
        ("format: 2\nseed: 1", "written by a newer Tutee"),
    ],
    ids=["aliases", "depth", "size", "format"],
)
def test_a_run_file_past_a_limit_is_refused(text, message):
    Path("run.yaml").write_text(text)
    with pytest.raises(TuteeError, match=message):
        tutee.train("run.yaml")


def test_all_that_is_stored_carries_its_format_and_a_newer_one_is_refused(teacher, monkeypatch):
    interrupted(teacher, monkeypatch)
    path = Path("out/.tutee/work/student.pt")
    state = checkpoint.load(path)
    torch.save(state | {"format": 2}, path)
    with pytest.raises(TuteeError, match="written by a newer Tutee"):
        tutee.distill(teacher, mlp(), out="out", **GIVEN)
    torch.save(state, path)
    tutee.distill(teacher, mlp(), out="out", **GIVEN)
    assert Path("out/run.yaml").read_text().startswith("format: 1\n")
    assert [
        json.loads(path.read_text())["format"] for path in (Path("out/report.json"), *Path("cache").rglob("*.json"))
    ] == [1, 1]


def test_a_mask_of_minus_infinity_is_no_divergence(teacher):
    (student := mlp()).register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(3))
    assert tutee.distill(teacher, student, out="out", **GIVEN).student.mask.isinf().any()
