"""`tutee evaluate`: the report, without training."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tutee import progress
from tutee.metrics import predictions
from tutee.options import ENCODERS, LANGUAGE_MODELS, EvaluateOptions
from tutee.report import Report
from tutee.workflows.encoders import use as encoders
from tutee.workflows.hand_over import HandOver
from tutee.workflows.language import use as language
from tutee.workflows.measure import check_metric, choose_metric, disputed_labels, measure, reference
from tutee.workflows.opening import Named, task_of
from tutee.workflows.output import Output
from tutee.workflows.scene import teachers_of
from tutee.workflows.trained import its_run, model_logits, open_scene


def evaluate(model: Any, data: Any = None, teacher: Any = None, **given: Any) -> Report:
    """Score a model on labelled rows, or against a teacher. `model` may be the `Result` of `distill`."""
    began = time.perf_counter()
    options = EvaluateOptions.parse({"model": model, "data": data, "teacher": teacher, **given})
    with progress.silenced(options.quiet), Output.claim(options.out, "evaluate", options.overwrite) as output:
        if output:
            output.refuse_foreign(list(Report.FILES))
        named, teachers = Named.of(options.model, "model"), teachers_of(options.teacher, "teacher")
        recipe, ledger = its_run(model, named)[1], output.ledger if output else None
        task = task_of([named], options.task)
        if task in (*LANGUAGE_MODELS, *ENCODERS):
            task_of(teachers, task)
            theirs = next((own.task for own in teachers), None)
            task = theirs if theirs in LANGUAGE_MODELS and task in LANGUAGE_MODELS else task
            use = partial(language.evaluate, ledger=ledger) if task in LANGUAGE_MODELS else encoders.evaluate
            report = use(options, task, named, next(iter(teachers), None), recipe, began)
        else:
            report = _evaluate_classifier(options, named, teachers, began, ledger)
        if output:
            output.publish(report.save, finished=True)
    return report


def _evaluate_classifier(
    options: EvaluateOptions, named: Named, teachers: list[Named], began: float, ledger: Path | None
) -> Report:
    check_metric(options.metric)
    scene, threshold = open_scene(options, named, teachers, "data", ledger)
    truncated, labels = scene.count_truncated(*scene.models), scene.labels
    asked, rows = time.perf_counter(), np.arange(len(labels))
    if scene.apis:  # a budget then buys a random sample
        shuffled = np.argsort(scene.rows.keys, kind="stable")
        rows = np.sort(shuffled[scene.answered(shuffled)])
    scene.account.refuse_too_few(evaluation=rows)
    labels = labels[rows]
    logits = {"teacher": scene.teacher_logits(rows)} if scene.teachers else {}
    teacher_seconds = time.perf_counter() - asked
    _, truth = reference(labels, predictions(logits["teacher"], scene.multi_label) if logits else None)
    logits["student"] = model_logits(scene)[rows]
    metric = choose_metric(options.metric, truth, len(scene.classes))
    figures = measure(scene, metric, rows, logits, {"student": scene.models[0]})
    if scene.teachers:
        figures["hand_over"] = HandOver(metric, labels, logits["student"], logits["teacher"]).hand_over(threshold)
        figures["disputed"] = disputed_labels(scene, rows, logits["teacher"])
    figures |= {
        "teacher_weight": None,
        "rows": {"train": 0, "labelled": 0, **figures["rows"], "truncated": truncated},
        "teacher_rows_computed": scene.teacher.computed,
        "seconds": {"teacher": teacher_seconds, "train": 0.0, "total": time.perf_counter() - began},
        "device": str(scene.device),
        "notes": scene.notes,
        **scene.account.figures(),
    }
    return Report.with_verdict(figures)
