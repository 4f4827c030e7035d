"""`tutee predict` and `tutee evaluate` for encoders."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from tutee.data.labels import class_order
from tutee.errors import TuteeError
from tutee.models.predictor import all_outputs
from tutee.options import EvaluateOptions, PredictOptions
from tutee.report import Report
from tutee.workflows.encoders.measure import measure
from tutee.workflows.encoders.scene import EncoderScene
from tutee.workflows.opening import Named


def predict(options: PredictOptions, task: str, model: Named, recipe: Mapping[str, Any]) -> list[dict[str, Any]]:
    scene = EncoderScene(options, task, {"unlabelled": options.data}, set(), model=model, recipe=recipe)
    scene.count_truncated(scene.model)
    return scene.job.answers(all_outputs(scene.model, scene.job.inputs))


def evaluate(
    options: EvaluateOptions, task: str, model: Named, teacher: Named | None, recipe: Mapping[str, Any], began: float
) -> Report:
    scene = EncoderScene(options, task, {"data": options.data}, set(), model=model, teacher=teacher, recipe=recipe)
    job, models = scene.job, {"teacher": scene.teacher} if teacher else {}
    models["student"] = scene.model
    rows, truncated = np.arange(len(job.inputs)), scene.count_truncated(*models.values())
    outputs = {"student": all_outputs(scene.model, job.inputs)}
    if teacher:
        theirs = scene.teacher_outputs(rows)
        if scene.model.classes:
            theirs = theirs[:, class_order(scene.teacher.classes, scene.model.classes, scene.teacher.name)]
        if theirs.shape != outputs["student"].shape:
            sizes = f"{outputs['student'].shape[1]} numbers and its teacher {theirs.shape[1]}"
            raise TuteeError(f"The model gives {sizes}, so they share no space. Leave --teacher out.")
        job.heed(theirs, rows, rows[:0])
        outputs = {"teacher": theirs, **outputs}
    figures = measure(scene, rows, outputs, models)
    figures["rows"] = {"train": 0, "labelled": 0, **figures["rows"], "truncated": truncated}
    seconds = {"teacher": scene.teacher_seconds, "train": 0.0, "total": time.perf_counter() - began}
    return Report.with_verdict({**figures, "teacher_weight": None, "seconds": seconds})
