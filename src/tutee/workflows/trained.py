"""A model that is trained already, for the verbs that only run one."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tutee import files
from tutee.data.labels import class_order
from tutee.errors import TuteeError
from tutee.files import read_json
from tutee.models import loading
from tutee.models.predictor import all_outputs
from tutee.options import (
    LANGUAGE_MODELS,
    TEXT,
    EvaluateOptions,
    ExportOptions,
    PredictOptions,
    RunOptions,
)
from tutee.report.documents import FORMAT
from tutee.workflows import run_file
from tutee.workflows.opening import Named, open_saved
from tutee.workflows.scene import Scene


def load(folder: str | os.PathLike[str], factory: Any = None) -> Any:
    """The torch module that `tutee train` saved, in eval mode. `factory` builds a module with code of its own."""
    named = Named.of(folder, "model")
    if named.saved:
        return open_saved(Path(named.found), named.saved, factory, device=torch.device("cpu")).model
    if named.task in LANGUAGE_MODELS:
        return loading.load(named.found, named.task, trust_remote_code=False)[0].eval()
    return named.pretrained(named.task or TEXT, RunOptions(data=None), torch.device("cpu")).whole()


def its_run(given: Any, model: Named) -> tuple[dict[str, Any], dict[str, Any]]:
    """The report and the options of the run that made a model; empty if Tutee did not."""
    if isinstance(model.found, str) and Path(model.found, "run.yaml").is_file():
        report = read_json(path := Path(model.found, "report.json"))
        files.refuse_newer(report.get("format"), FORMAT, path)
        return report, run_file.read(Path(model.found, "run.yaml"))
    return getattr(given, "report", {}), getattr(given, "recipe", {})


def open_scene(
    options: PredictOptions | EvaluateOptions | ExportOptions,
    model: Named,
    teachers: list[Named],
    role: str,
    ledger: Path | None = None,
) -> tuple[Scene, float | None]:
    """The scene around a trained classifier, and the hand-over threshold that its run chose."""
    report, recipe = its_run(options.model, model)
    if options.factory is not None and "layers" not in model.saved:
        raise TuteeError("--factory does nothing here: it needs the folder of a plain module. Leave it out.")
    scene = Scene(options, teachers, model=model, data={role: options.data}, recipe=recipe, ledger=ledger)
    options.refuse_idle(scene.cases)
    return scene, report.get("hand_over", {}).get("threshold")


def model_logits(scene: Scene) -> np.ndarray:
    """The trained model's fp32 logits for all rows, in the order of the scene's classes."""
    model, classes = scene.models[0], scene.classes
    return all_outputs(model, scene.rows.inputs)[:, class_order(model.classes or classes, classes, model.name)]
