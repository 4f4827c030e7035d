"""`tutee predict`: a label and a confidence, or a completion, for each row."""

import json
import re
from typing import Any

import numpy as np
import pandas as pd

from tutee import progress
from tutee.data.columns import USUAL_NAMES, Columns
from tutee.data.delimited import plain_name
from tutee.data.read import Reader
from tutee.errors import TuteeError, counted
from tutee.metrics import confidences, predictions
from tutee.models.predictor import all_outputs
from tutee.options import (
    ENCODERS,
    IMAGE,
    LANGUAGE_MODELS,
    PredictOptions,
)
from tutee.report import spending
from tutee.workflows.encoders import use as encoders
from tutee.workflows.language import use as language
from tutee.workflows.measure import class_names
from tutee.workflows.opening import Named
from tutee.workflows.scene import teachers_of
from tutee.workflows.trained import its_run, model_logits, open_scene


def predict(model: Any, data: Any = None, **given: Any) -> list[dict[str, Any]]:
    """A `{"label", "confidence"}` or a `{"completion"}` for each row, in order. `model` may be a run's `Result`.

    With `fallback=teacher`, the teacher answers the rows below the threshold, and `"model"` says who answered.
    """
    options = PredictOptions.parse({"model": model, "data": data, **given})
    if options.threshold is not None and options.fallback is None:
        raise TuteeError("--threshold does nothing without --fallback. Leave it out.")
    kept = _kept_cells(options) if options.keep_columns else None
    answers = _answers(options)
    if kept is None:
        return answers
    if len(kept) != len(answers):
        raise TuteeError(f"--keep-columns needs an answer a row, and {len(kept):,} rows got {len(answers):,}.")
    # The data's own `label` must not pass for the model's.
    return [
        {f"data_{name}" if name in answer else name: cell for name, cell in cells.items()} | answer
        for cells, answer in zip(kept, answers, strict=True)
    ]


def _kept_cells(options: PredictOptions) -> list[dict[str, Any]]:
    names, rows = options.keep_columns or [], list[dict[str, Any]]()
    for source in Reader(USUAL_NAMES | set(map(plain_name, names))).parts(options.data, "data"):
        if not isinstance(frame := source.content, pd.DataFrame):
            raise TuteeError(f"{source.name} has no columns to keep. Leave --keep-columns out.")
        cells = frame[[Columns(frame, source.name).require(name, "keep_columns") for name in names]]
        rows += cells.astype(object).where(cells.notna(), None).to_dict("records")
    return rows


def _answers(options: PredictOptions) -> list[dict[str, Any]]:
    with progress.silenced(options.quiet):
        named = Named.of(options.model, "model")
        if named.task in (*LANGUAGE_MODELS, *ENCODERS):
            use = language if named.task in LANGUAGE_MODELS else encoders
            return use.predict(options, named.task, named, its_run(options.model, named)[1])
        scene, threshold = open_scene(options, named, teachers_of(options.fallback, "fallback"), "unlabelled")
        threshold = threshold if options.threshold is None else options.threshold
        if scene.teachers and threshold is None:
            raise TuteeError("The model has no report with a hand-over threshold. Give one with --threshold.")
        scene.count_truncated(scene.models[0])
        if getattr(scene.model, "gives_vectors", False):
            return [{"embedding": row} for row in all_outputs(scene.models[0], scene.rows.inputs).tolist()]
        logits = model_logits(scene)
        if scene.teachers:
            sure = confidences(logits, scene.multi_label)
            unsure = sure < (threshold or 0)
            least_sure = np.argsort(sure, kind="stable")[: unsure.sum()]
            unsure[least_sure] = scene.answered(least_sure)
            progress.say(f"The teacher answers {counted(int(unsure.sum()), 'row')} of {len(unsure):,}.")
            for sentence in filter(
                None, (part(scene.account.figures()) for part in (spending.left_out, spending.spent))
            ):
                progress.say(sentence)
            if unsure.any():
                logits[unsure] = scene.teacher_logits(np.flatnonzero(unsure))
    classes = _typed(scene.classes)
    names = class_names(predictions(logits, scene.multi_label), classes)
    answers = zip(names, confidences(logits, scene.multi_label).tolist(), strict=True)
    rows = [{"label": name, "confidence": confidence} for name, confidence in answers]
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
