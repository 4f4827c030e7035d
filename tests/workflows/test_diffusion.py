import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusion_helpers import QUICK, Exact, latent_pipeline, pixel_pipeline, points, scheduler
from helpers import same_weights
from scipy import linalg
from vision_helpers import write_folder

import tutee
from tutee import TuteeError, losses
from tutee.cli import main
from tutee.metrics import frechet_distance
from tutee.models.denoiser import Condition, Denoiser
from tutee.models.hardware import Arithmetic
from tutee.models.schedules import Schedule
from tutee.objectives.progressive import target

PREDICTIONS = ("epsilon", "sample", "v_prediction", "flow")
CPU = Arithmetic(torch.device("cpu"))


@pytest.fixture(autouse=True)
def brief_measuring(monkeypatch):
    monkeypatch.setattr("tutee.models.latency.MAX_ROUNDS", 1)


def denoiser(network, prediction):
    return Denoiser(network, lambda own, z, t, _: own(z, t), prediction, CPU)


def stepped(plain, model, z, places):
    """By diffusers' own scheduler."""
    for t in plain.timesteps[places]:
        z = plain.step(model(z, t.expand(len(z))), t, z).prev_sample
    return z


@pytest.mark.parametrize("prediction", PREDICTIONS)
@pytest.mark.parametrize("steps", [1, 4, 16])
@torch.no_grad()
def test_a_student_that_gives_the_target_lands_on_the_teachers_two_steps(prediction, steps):
    schedule, teacher, z = Schedule(scheduler(prediction)), Exact(prediction), torch.randn(32, 2)
    grid, finer = schedule.grid(steps), schedule.grid(2 * steps)
    for place in sorted({0, steps // 2, steps - 1}):
        places = torch.full([len(z)], place)
        x = target(denoiser(teacher, prediction), z, places, grid, finer, Condition())
        output = losses.as_prediction(x, z, grid.level(places, z), schedule.student_prediction)
        theirs, own = schedule.scheduler(2 * steps), schedule.scheduler(steps)
        theirs.register_to_config(prediction_type=prediction)
        theirs.set_timesteps(2 * steps)
        own.set_timesteps(steps)
        expected = stepped(theirs, teacher, z, [2 * place, 2 * place + 1])
        assert (stepped(own, lambda *_, output=output: output, z, [place]) - expected).abs().max() < 1e-5
        assert losses.progressive_loss(output, x, z, grid.level(places, z), schedule.student_prediction).max() < 1e-9


def test_the_loss_is_weighted_as_in_the_paper():
    level, (z, x, other) = (
        losses.Level(torch.tensor([[0.6], [0.8]]), torch.tensor([[0.8], [0.6]])),
        torch.randn(3, 2, 5),
    )
    error, ratio = (x - other).square().mean(1), torch.tensor([0.36 / 0.64, 0.64 / 0.36])
    for prediction, weight in (("sample", ratio.clamp_min(1)), ("v_prediction", 1 + ratio)):
        output = losses.as_prediction(other, z, level, prediction)
        assert torch.allclose(losses.progressive_loss(output, x, z, level, prediction), weight * error)


def test_the_frechet_distance_is_that_of_the_formula():
    first, second = np.random.default_rng(0).normal(size=(2, 200, 6)) * [[[1]], [[2]]] + 1
    a, b = np.cov(first.T), np.cov(second.T)
    expected = np.square(first.mean(0) - second.mean(0)).sum() + np.trace(a + b - 2 * linalg.sqrtm(a @ b).real)
    assert frechet_distance(first, second) == pytest.approx(expected)
    assert frechet_distance(first[:3], first[:3]) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("prediction", ["v_prediction", "flow"])
def test_a_plain_denoiser_gets_far_nearer_and_samples_so_with_its_scheduler(prediction):
    teacher, given = Exact(prediction), {"sampling_steps": 1, "teacher_steps": 8, "steps": 200, "learning_rate": 1e-2}
    result = tutee.distill((teacher, scheduler(prediction)), data=points(2000), batch_size=128, quiet=True, **given)
    student, control = (result.report["models"][role] for role in ("student", "control"))
    assert student["score"] < control["score"] / 2
    assert student["frechet"] < control["frechet"] / 5
    assert list(result.stages) == [4, 2, 1]
    assert not teacher.rest[-1].weight.any()
    result.scheduler.set_timesteps(1)
    with torch.no_grad():
        assert (
            frechet_distance(
                stepped(result.scheduler, result.student, torch.randn(500, 2), [0]).numpy(), points(500).numpy()
            )
            < 0.3
        )


def test_a_denoiser_gets_each_rows_own_conditions():
    class Conditioned(torch.nn.Linear):
        def forward(self, z, t, first, second):
            assert torch.equal(first, -second)
            return super().forward(z) + first

    x = points(20)
    result = tutee.distill(
        (Conditioned(2, 2), scheduler("sample")), data=(x, {"first": x, "second": -x}), out="out", **QUICK
    )
    assert result.report["rows"]["train"] == 20
    assert Path("out/stages/4/model.safetensors").exists()


@pytest.mark.parametrize(("prediction", "classes"), [("epsilon", None), ("v_prediction", 3), ("flow", None)])
def test_a_saved_pipeline_samples_in_plain_diffusers_as_it_was_trained(prediction, classes):
    from diffusers import DiffusionPipeline

    pixel_pipeline(prediction, classes).save_pretrained("teacher")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in QUICK.items() if name != "quiet"]
    with pytest.raises(SystemExit, match="0"):
        main(["train", "--teacher=teacher", f"--data={write_folder(Path('photos'), 2)}", "--out=out", *flags])
    for folder, steps in (("out", 2), ("out/stages/4", 4)):
        loaded, labels = DiffusionPipeline.from_pretrained(folder), {"class_labels": 1} if classes else {}
        images = loaded(
            num_inference_steps=steps, generator=torch.Generator().manual_seed(0), output_type="np", **labels
        ).images
        schedule, z = (
            Schedule(scheduler(prediction)),
            torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(0)),
        )
        own = denoiser(
            lambda z, t, unet=loaded.unet: unet(z, t, torch.tensor([1]) if classes else None).sample,
            schedule.student_prediction,
        )
        assert np.allclose(
            images, (own.sample(z, schedule.grid(steps), Condition()) / 2 + 0.5).clamp(0, 1).movedim(1, -1), atol=1e-4
        )
    exec(re.search(r"```python\n(.*)```", Path("out/README.md").read_text(), re.S)[1].replace('"."', '"out"'), {})
    assert Path("out/report.html").read_text().count("data:image/png") == 3
    assert Path("out/samples.png").exists()
    assert same_weights(
        tutee.train("out/run.yaml", out="again").student.unet, DiffusionPipeline.from_pretrained("out").unet
    )
    assert tutee.distill("out", **QUICK | {"sampling_steps": 1, "teacher_steps": None}).recipe["teacher_steps"] == 2


def test_without_data_the_teachers_samples_serve_and_are_drawn_once(image_teacher):
    first, second = (
        tutee.distill(pixel_pipeline(), teacher_samples=5, feature_extractor=image_teacher, **QUICK).report
        for _ in range(2)
    )
    assert (first["teacher_rows_computed"], second["teacher_rows_computed"]) == (5 + 3 * 3, 0)
    assert (first["reference"], first["feature_extractor"]) == ("teacher", Path(image_teacher).name)
    assert "no FID" in str(first)


def test_a_student_of_an_epsilon_teacher_learns_v():
    result = tutee.distill(pixel_pipeline(), data=torch.rand(8, 3, 8, 8), **QUICK | {"checkpoint_seconds": 0})
    assert result.scheduler.config.prediction_type == "v_prediction"
    given = {
        "data": points(2000),
        "sampling_steps": 4,
        "teacher_steps": 8,
        "steps": 300,
        "learning_rate": 3e-3,
        "quiet": True,
    }
    models = tutee.distill((Exact("epsilon"), scheduler("epsilon")), **given).report["models"]
    assert models["student"]["score"] < 2 * models["control"]["score"]  # ε taken for v lands ten times as far


@pytest.mark.parametrize("family", ["sd", "sdxl", "flux"])
def test_a_pipeline_that_reads_prompts(family):
    from diffusers import DiffusionPipeline

    latent_pipeline(family).save_pretrained("teacher")
    Path("prompts.txt").write_text("hot word\ncold <b>word</b>\nplease tell me\nnow\n")
    result = tutee.distill("teacher", data="prompts.txt", image_size=8, guidance_scale=2.5, out="out", **QUICK)
    report = json.loads(Path("out/report.json").read_text())
    assert (report["guidance"], report["rows"]["train"]) == (None if family == "flux" else 2.5, 3)
    assert "<b>word" not in Path("out/report.html").read_text()
    scope = {}
    exec(re.search(r"```python\n(.*)```", Path("out/README.md").read_text(), re.S)[1].replace('"."', '"out"'), scope)
    part = "transformer" if family == "flux" else "unet"
    assert scope["image"].size == (8, 8)
    assert same_weights(getattr(scope["pipeline"], part), getattr(result.student, part))
    assert not same_weights(
        getattr(scope["pipeline"], part), getattr(DiffusionPipeline.from_pretrained("teacher"), part)
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"teacher_steps": 12}, "Halving 12 steps does not lead to 2"),
        ({"teacher_steps": 2048}, "cannot take 2,048 steps"),
        ({"student": "other"}, "--student does nothing for a diffusion model"),
        ({"guidance_scale": 3}, "--guidance-scale does nothing here"),
        ({"data": torch.rand(4, 1, 8, 8)}, r"of the shape \(3, 8, 8\)"),
        ({"data": ["a text"]}, "holds no samples"),
    ],
)
def test_mistakes_are_named(given, message):
    with pytest.raises(TuteeError, match=message):
        tutee.distill(pixel_pipeline(), **QUICK | given)


def test_a_stage_that_is_distilled_again_goes_on_from_its_steps_without_a_second_guidance():
    given = QUICK | {"data": ["hot", "cold", "now"], "image_size": 8}
    first = tutee.distill(latent_pipeline("sd"), **given).stages[4]
    again = tutee.distill(first, **given | {"teacher_steps": None})
    assert (again.recipe["teacher_steps"], again.report["guidance"]) == (4, None)


def test_the_card_samples_a_flow_with_classes():
    tutee.distill(pixel_pipeline("flow", classes=3), out="out", **QUICK)
    exec(
        re.search(r"```python\n(.*)```", Path("out/README.md").read_text(), re.S)[1].replace('"."', '"out"'),
        scope := {},
    )
    assert scope["z"].shape == (1, 3, 8, 8)


def test_an_epsilon_teacher_that_ends_in_pure_noise_is_clipped_as_its_scheduler_says():
    from diffusers import DDPMScheduler

    assert Schedule(scheduler("epsilon")).clip is None
    assert Schedule(DDPMScheduler(beta_schedule="squaredcos_cap_v2")).clip == 1
    with pytest.raises(TuteeError, match="ends in pure noise"):
        Schedule(DDPMScheduler(beta_schedule="squaredcos_cap_v2", clip_sample=False))
