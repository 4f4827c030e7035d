"""Real gloo processes on loopback."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from helpers import blobs, mlp, sentences, text_model, tokenizer
from jobs import flags, largest_difference, write_jobs

import tutee
from tutee import TuteeError

pytestmark = pytest.mark.processes
HERE = Path(__file__).parent
ENVIRONMENT = {"PYTHONPATH": str(HERE.parent), "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
RECIPE = {"steps": 6, "batch_size": 7, "learning_rate": 1e-3, "precision": "fp32", "device": "cpu", "quiet": True}
GROUPS = {
    "classifiers": (
        "tensors",
        "text",
        "features",
        "images",
        "tagging",
        "regression",
        "embedding",
        "one label",
        "one row",
    ),
    "others": ("diffusion", "mean-teacher", "exits", "word-level", "sequence-level", "on-policy", "seq2seq", "masked"),
    "sharded": ("shard student", "shard teacher", "shard both", "shard adapters"),
}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    jobs = write_jobs(tmp_path_factory.mktemp("jobs"))
    return jobs | {
        "one label": jobs["tensors"] | {"batch_size": 3},
        "one row": jobs["text"] | {"batch_size": 1},
        "shard student": jobs["word-level"] | {"shard": "student", "micro_batch_size": 3, "checkpoint_seconds": 0},
        "shard teacher": jobs["sequence-level"] | {"shard": "teacher", "teacher_cache": "none", "micro_batch_size": 3},
        "shard both": jobs["on-policy"] | {"shard": "both", "recompute": True},
        "shard adapters": jobs["word-level"] | {"shard": "student", "lora": 2, "control": False},
    }


@pytest.fixture(autouse=True)
def brief_measuring(monkeypatch):
    monkeypatch.setattr("tutee.models.latency.MAX_ROUNDS", 1)
    monkeypatch.setattr("tutee.tallies.RESAMPLES", 10)


@pytest.mark.parametrize("group", GROUPS)
def test_two_processes_end_at_the_weights_of_one(jobs, group):
    runs = {
        name: RECIPE | jobs[name] | {"out": f"two/{name}", "cache_dir": f"caches/two/{name}"} for name in GROUPS[group]
    }
    Path("runs.json").write_text(json.dumps(runs))
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    subprocess.run(
        [*launcher, HERE / "in_ranks.py", "runs.json"], env=os.environ | ENVIRONMENT, check=True, timeout=240
    )
    differences = {}
    for name, options in runs.items():
        alone = tutee.train(**options | {"out": f"one/{name}", "cache_dir": f"caches/one/{name}", "shard": None})
        differences[name] = largest_difference(f"one/{name}", f"two/{name}")
        if options.get("teacher_cache") != "none" and name != "masked":  # uncached, each process scores the report
            assert Path(f"two/{name}.rank0").read_text() == str(alone.report["teacher_rows_computed"]), name
    assert {name: own for name, own in differences.items() if not own < 1e-4} == {}


def test_python_objects_reach_the_other_process_and_sparse_gradients_add_up():
    pair = text_model("bert", vocab_size=5000), tokenizer()
    given = RECIPE | {"data": sentences(60), "teacher_output": "logits", "control": False, "teacher_weight": 0.5}
    given |= {
        "teacher": lambda texts: [[0.0, len(text) / 20] for text in texts],
        "labels": "negative,positive",
        "student": pair,
    }
    threads = torch.get_num_threads()
    one, two = (tutee.train(processes=count, **given) for count in (1, 2))
    assert two.recipe["optimizer"] == "lazy-adamw"
    assert all(
        torch.allclose(a, b, atol=1e-4) for a, b in zip(one.student.parameters(), two.student.parameters(), strict=True)
    )
    assert (torch.distributed.is_initialized(), torch.get_num_threads()) == (False, threads)


def test_an_error_in_another_process_is_told():
    def loss(student, teacher):
        if torch.distributed.get_rank() and student.requires_grad and student.shape[0] != 7 != len(student) < 5:
            raise TuteeError("Its own trouble.")
        return (student - teacher).square().mean(-1)

    with pytest.raises(TuteeError, match="Process 1 stopped: Its own trouble"):
        tutee.train(teacher=mlp(16), student=mlp(), data=blobs(50)[0], loss=loss, processes=2, **RECIPE)


def test_a_signal_stops_all_at_a_checkpoint_and_a_dead_or_silent_process_ends_the_run(jobs):
    options = RECIPE | jobs["tensors"] | {"steps": 100_000, "processes": 2, "out": "out", "checkpoint_seconds": 0.2}
    hasty = (
        "from tutee.workflows import launch; launch.BEAT_SECONDS, launch.SILENT_SECONDS = 0.1, 5; from tutee.cli "
        "import main; main()"
    )
    checkpoint, outcomes = Path("out/.tutee/work/student.pt"), []
    for number in (signal.SIGTERM, signal.SIGKILL, signal.SIGSTOP):
        before = checkpoint.exists() and checkpoint.stat().st_mtime_ns
        command = [sys.executable, "-c", hasty, "train", *flags(options | {"quiet": False})]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | ENVIRONMENT) as first:
            while first.poll() is None and (checkpoint.exists() and checkpoint.stat().st_mtime_ns) == before:
                time.sleep(0.05)
            [other] = psutil.Process(first.pid).children()
            (first if number == signal.SIGTERM else other).send_signal(number)
            outcomes.append((first.communicate(timeout=60)[1], first.returncode))
        assert not other.is_running()
    assert [code for _, code in outcomes] == [-signal.SIGTERM, 2, 2]
    assert "Stopped after step" in outcomes[0][0]
    assert "resuming after step" in outcomes[1][0]
    assert "Another process of this run has died" in outcomes[1][0]
    assert "Process 1 has been silent" in outcomes[2][0]
    assert not any("Traceback" in said for said, _ in outcomes)


def test_sharding_needs_processes(jobs):
    with pytest.raises(TuteeError, match="Give --processes 2 or more"):
        tutee.train(**jobs["shard student"])
