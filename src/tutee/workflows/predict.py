"""`tutee predict`: a label and a confidence, or a completion, for each row."""

import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tutee import files, progress
from tutee.data.labels import class_order
from tutee.errors import TuteeError, counted
from tutee.metrics import confidences, predictions
from tutee.models import loading
from tutee.models.predictor import all_outputs
from tutee.options import (
    ENCODERS,
    IMAGE,
    LANGUAGE_MODELS,
    TEXT,
    EvaluateOptions,
    ExportOptions,
    PredictOptions,
    RunOptions,
)
from tutee.report import spending
from tutee.workflows import run_file
from tutee.workflows.encoders import use as encoders
from tutee.workflows.language import use as language
from tutee.workflows.measure import FORMAT, class_names
from tutee.workflows.opening import Named, open_saved, read_json
from tutee.workflows.scene import Scene, teachers_of


def predict(model: Any, data: Any = None, **given: Any) -> list[dict[str, Any]]:
    """A `{"label", "confidence"}` or a `{"completion"}` for each row, in order. `model` may be a run's `Result`.

    With `fallback=teacher`, the teacher answers the rows below the threshold, and `"model"` says who answered.
    """
    options = PredictOptions.parse({"model": model, "data": data, **given})
    if options.threshold is not None and options.fallback is None:
        raise TuteeError("--threshold does nothing without --fallback. Leave it out.")
    with progress.silenced(options.quiet):
        named = Named.of(options.model, "model")
        if named.task in (*LANGUAGE_MODELS, *ENCODERS):
            use = language if named.task in LANGUAGE_MODELS else encoders
            return use.predict(options, named.task, named, its_run(options.model, named)[1])
        scene, threshold = open_scene(options, named, teachers_of(options.fallback, "fallback"), "unlabelled")
        threshold = threshold if options.threshold is None else options.threshold
        if scene.teachers and threshold is None:
            raise TuteeError("The model has no report with a hand-over threshold. Give one with --threshold.")
        scene.count_truncated(scene.models[:1])
        if getattr(scene.model, "gives_vectors", False):
            return [{"embedding": row} for row in all_outputs(scene.models[0], scene.rows.inputs).tolist()]
        logits = model_logits(scene)
        unsure = confidences(logits, scene.multi_label) < (threshold or 0)
        if scene.teachers:
            least_sure = np.argsort(confidences(logits, scene.multi_label), kind="stable")[: unsure.sum()]
            unsure[least_sure] = scene.answered(least_sure)
            progress.say(f"The teacher answers {counted(int(unsure.sum()), 'row')} of {len(unsure):,}.")
            for sentence in filter(
                None, (part(scene.account.figures()) for part in (spending.left_out, spending.spent))
            ):
                progress.say(sentence)
            if unsure.any():
                logits[unsure] = scene.teacher_logits(np.flatnonzero(unsure))
    classes = _typed(scene.classes)
    answers = zip(predictions(logits, scene.multi_label), confidences(logits, scene.multi_label).tolist(), strict=True)
    rows = [{"label": class_names(ids, classes), "confidence": confidence} for ids, confidence in answers]
    if scene.task == IMAGE:
        rows = [{"file": scene.rows.place(number), **row} for number, row in enumerate(rows)]
    if scene.teachers:
        return [{**row, "model": "teacher" if sent else "student"} for row, sent in zip(rows, unsure, strict=True)]
    return rows


def _typed(names: list[str]) -> list[Any]:
    """Classes that are all numbers, or true and false, come back as such."""
    if set(names) == {"False", "True"}:
        return [name == "True" for name in names]
    numbers = all(re.fullmatch(r"-?(0|[1-9][0-9]{0,14})(\.(0|[0-9]{0,8}[1-9]))?", name) for name in names)
    return list(map(json.loads, names)) if numbers else names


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
