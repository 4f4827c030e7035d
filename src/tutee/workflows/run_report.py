"""What a training run adds to the measurements of its models."""

from typing import Any

import numpy as np

from tutee.workflows import run_file
from tutee.workflows.hand_over import HandOver
from tutee.workflows.lesson import Lesson
from tutee.workflows.measure import disputed_labels, measure
from tutee.workflows.planning import Plan
from tutee.workflows.teaching import Teaching, Trained


def run_figures(plan: Plan, lesson: Lesson, trained: dict[str, Trained], weighing: dict[str, Any]) -> dict[str, Any]:
    scene, split = plan.scene, lesson.split
    models = {role: own.model for role, own in trained.items()}
    logits = {"teacher": lesson.teacher_logits[split.eval]}
    logits |= {role: lesson.logits(model, split.eval) for role, model in models.items()}
    report = measure(scene, lesson.metric, split.eval, logits, models)
    held, threshold = lesson.answered(split.validation), None
    # Without labels a threshold can only aim at the teacher's answers, which is no aim for a teacher in doubt.
    if len(lesson.with_labels(held)) or (len(held) and weighing["weight"] >= 0.5):
        own = lesson.logits(models["student"], held)
        threshold = HandOver(lesson.metric, lesson.labels[held], own, lesson.teacher_logits[held]).threshold()
    pair = HandOver(lesson.metric, lesson.labels[split.eval], logits["student"], logits["teacher"])
    used = np.concatenate([split.train, split.validation, split.eval])
    return training_figures(report, lesson, trained, weighing, plan.cut, plan.truncated or 0) | {
        "hand_over": pair.hand_over(threshold),
        "disputed": disputed_labels(scene, used, lesson.teacher_logits[used]),
        "teacher_rows_computed": plan.rows_computed,
        "teacher_mixtures_computed": scene.teacher.computed - plan.rows_computed - plan.views_computed,
        "teacher_views_computed": plan.views_computed,
        "device": str(scene.device),
        "notes": scene.notes,
        **scene.account.figures(),
    }


def training_figures(
    report: dict[str, Any],
    lesson: Teaching,
    trained: dict[str, Trained],
    weighing: dict[str, Any],
    cut: bool,
    truncated: int,
) -> dict[str, Any]:
    split, options = lesson.split, lesson.options
    if weighing["weight"] == 0:
        report["differences"].pop("distilled_minus_control", None)
    return report | {
        "delivered": "control" if trained["student"] is trained.get("control") else "student",
        "cut": cut,
        "teacher_weight": weighing["weight"],
        "teacher_check": weighing,
        "temperature": options.temperature,
        "loss": run_file.plain(options, ["loss"])["loss"],
        "features": list(map(str, lesson.tutor.pairs)) if lesson.tutor else [],
        "training": {role: own.history.figures() for role, own in trained.items()},
        "rows": {
            "train": len(split.train),
            "labelled": len(lesson.with_labels(split.train)),
            "validation": len(split.validation),
            **report["rows"],
            "truncated": truncated,
            "overlapping": split.overlapping,
            "mixtures": (options.mixtures or 0) if weighing["weight"] else 0,
        },
        "held_out": options.eval_data is None,
    }
