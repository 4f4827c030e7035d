"""On a CUDA or MPS device, with no download: `make gpu`."""

import pytest
import torch
from jobs import largest_difference, write_jobs
from language_helpers import model_and_tokenizer, questions

import tutee
from tutee.engine import fit
from tutee.losses import Head, fused, fused_loss

DEVICE = torch.accelerator.current_accelerator(check_available=True)
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(DEVICE is None, reason="There is no GPU.")]
on_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="It needs CUDA.")
RECIPE = {
    "steps": 4,
    "batch_size": 8,
    "learning_rate": 1e-4,
    "optimizer": "sgd",
    "validation_share": 0,
    "control": False,
    "quiet": True,
}
TASKS = ["tensors", "text", "features", "images", "tagging", "regression", "embedding", "word-level", "sequence-level"]
TASKS += ["on-policy", "seq2seq", "masked", "diffusion", "mean-teacher", "dino", "exits"]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    jobs = write_jobs(tmp_path_factory.mktemp("jobs"))
    return {
        name: RECIPE | own | ({"validation_share": None} if name == "diffusion" else {}) for name, own in jobs.items()
    }


@pytest.mark.parametrize("name", TASKS)
def test_the_gpu_is_chosen_and_ends_near_the_cpus_weights(jobs, name):
    assert tutee.train(**jobs[name], precision="fp32", out="gpu").report["device"].startswith(DEVICE.type)
    tutee.train(**jobs[name], precision="fp32", device="cpu", out="cpu", cache_dir="other")
    assert largest_difference("cpu", "gpu") < 5e-3


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", ["text", "images", "word-level", "on-policy", "diffusion", "mean-teacher"])
def test_lower_precision_stays_near_full_precision(jobs, name, precision):
    reports = [tutee.train(**jobs[name], precision=own).report for own in ("fp32", precision)]
    full, low = (own["training"]["student"]["losses"][0]["loss"] for own in reports)
    assert low == pytest.approx(full, rel=0.1, abs=1e-3)


@on_cuda
@pytest.mark.parametrize("name", ["text", "word-level", "dino"])
def test_no_step_waits_for_the_gpu(jobs, monkeypatch, name):
    step = fit._Run.train_step

    def strict(run):
        torch.cuda.set_sync_debug_mode("error" if run.history.step > 1 else "default")
        try:
            step(run)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(fit._Run, "train_step", strict)
    assert tutee.train(**jobs[name]).report["training"]["student"]["steps"] == 4


@on_cuda
def test_the_loss_is_compiled_and_gives_the_cpus_gradient():
    parts, found = [torch.randn(size, 32) for size in (300, 5000, 300, 5000)], []
    for device in ("cpu", "cuda"):
        states, weight, theirs, head = (own.to(device, copy=True).requires_grad_() for own in parts)
        found.append(
            torch.autograd.grad(fused_loss(states, Head(weight), theirs.detach(), Head(head.detach())), weight)[0].cpu()
        )
    assert "cuda" in fused.COMPILED_ON
    assert torch.allclose(*found, atol=1e-4)


@on_cuda
def test_a_step_that_does_not_fit_is_split(capsys):
    pair = model_and_tokenizer("llama", hidden_size=256, intermediate_size=16384)
    given = RECIPE | {
        "data": questions(600),
        "batch_size": 512,
        "teacher_weight": 0,
        "recompute": False,
        "generations": 0,
    }
    torch.cuda.set_per_process_memory_fraction(1.5e9 / torch.cuda.mem_get_info()[1])
    try:
        report = tutee.distill(pair, pair, **given | {"quiet": False}).report
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert report["training"]["student"]["steps"] == 4
    assert "Memory ran out" in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="It needs two GPUs.")
@pytest.mark.parametrize("shard", [None, "both"])
def test_two_gpus_end_at_the_weights_of_one(jobs, shard):
    tutee.train(**jobs["word-level"], precision="fp32", out="one")
    tutee.train(**jobs["word-level"], precision="fp32", out="two", processes=2, shard=shard)
    assert largest_difference("one", "two") < 1e-4
