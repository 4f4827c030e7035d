from pathlib import Path

import pytest
from helpers import QUICK, blobs, mlp, same_weights

import tutee

GIVEN = QUICK | {"data": blobs(600), "control": True, "steps": 40}


def test_tensorboard_gets_the_reports_own_figures_and_changes_nothing(teacher):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = tutee.distill(teacher, mlp(), out="out", track="tensorboard", **GIVEN)
    [folder] = Path("out/tensorboard").iterdir()
    events, report = EventAccumulator(str(folder)).Reload(), result.report

    def curve(name):
        return {point.step: point.value for point in events.Scalars(name)}

    history = report["training"]["student"]
    assert curve("Training/loss") == pytest.approx({point["step"]: point["loss"] for point in history["losses"]})
    assert list(curve("Training/loss")) == list(range(1, 41))
    assert curve("Training/validation score") == pytest.approx({p["step"]: p["score"] for p in history["validations"]})
    assert curve("Report (accuracy)/control") == pytest.approx({0: report["models"]["control"]["score"]})
    assert {name.split("/")[0] for name in events.Tags()["scalars"]} == {
        *("Training", "Control", "Control 2", "Report (accuracy)")
    }
    assert same_weights(result.student, tutee.distill(teacher, mlp(), **GIVEN).student)


def test_wandb_gets_the_options_and_each_trainings_own_steps(teacher, monkeypatch):
    import wandb

    offline = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true", "BASE_URL": "http://127.0.0.1:9"}
    for name, value in (offline | dict.fromkeys(("DIR", "CONFIG_DIR", "CACHE_DIR"), str(Path.cwd()))).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    kept, finish = {}, wandb.Run.finish

    def reading(run):
        kept.update(summary=dict(run.summary), config=dict(run.config))
        finish(run)

    monkeypatch.setattr(wandb.Run, "finish", reading)
    report = tutee.distill(teacher, mlp(), track=["wandb"], **GIVEN).report
    wandb.teardown()
    assert (kept["config"]["steps"], kept["summary"]["Training/step"]) == (40, 40)
    assert kept["summary"]["Control/loss"] > 0
    assert kept["summary"]["Report (accuracy)/student"] == report["models"]["student"]["score"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"track": "tensorboard"}, "Give --out"),
        ({"track": "mlflow"}, "tensorboard"),
        ({"track": "tensorboard", "out": "out", "class_weight": "x=1"}, "not one of the classes"),
    ],
)
def test_a_refused_run_leaves_no_curves(teacher, given, message):
    with pytest.raises(tutee.TuteeError, match=message):
        tutee.distill(teacher, mlp(), **GIVEN | given)
    assert not Path("out").exists()
