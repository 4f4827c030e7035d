"""What a training run adds to the measurements of its models."""

from typing import Any

import numpy as np

from tutee.options import WITH_CUT
from tutee.workflows import run_file
from tutee.workflows.lesson import Lesson, Trained
from tutee.workflows.measure import Pair, disputed_labels, measure
from tutee.workflows.planning import Plan


def run_figures(plan: Plan, lesson: Lesson, trained: dict[str, Trained], weighing: dict[str, Any]) -> dict[str, Any]:
    scene, split, options = plan.scene, lesson.split, lesson.options
    models = {role: own.model for role, own in trained.items()}
    logits = {"teacher": lesson.teacher_logits[split.eval]}
    logits |= {role: lesson.logits(model, split.eval) for role, model in models.items()}
    report = measure(scene, lesson.metric, split.eval, logits, models)
    held, threshold = split.validation, None
    # Without labels a threshold can only aim at the teacher's answers, which is no aim for a teacher in doubt.
    if len(lesson.with_labels(held)) or (len(held) and weighing["weight"] >= 0.5):
        own = lesson.logits(models["student"], held)
        threshold = Pair(lesson.metric, lesson.labels[held], own, lesson.teacher_logits[held]).threshold()
    pair = Pair(lesson.metric, lesson.labels[split.eval], logits["student"], logits["teacher"])
    used = np.concatenate([split.train, split.validation, split.eval])
    if weighing["weight"] == 0:
        report["differences"].pop("distilled_minus_control", None)
    return report | {
        "delivered": "control" if models["student"] is models.get("control") else "student",
        "cut": WITH_CUT in plan.cases,
        "teacher_weight": weighing["weight"],
        "teacher_check": weighing,
        "temperature": options.temperature,
        "loss": run_file.plain(options, ["loss"])["loss"],
        "hand_over": pair.hand_over(threshold),
        "disputed": disputed_labels(scene, used, lesson.teacher_logits[used]),
        "training": {role: own.history.figures() for role, own in trained.items()},
        "rows": {
            "train": len(split.train),
            "labelled": len(lesson.with_labels(split.train)),
            "validation": len(split.validation),
            **report["rows"],
            "truncated": plan.truncated,
            "overlapping": split.overlapping,
            "mixtures": (options.mixtures or 0) if weighing["weight"] else 0,
        },
        "held_out": options.eval_data is None,
        "teacher_rows_computed": plan.rows_computed,
        "teacher_mixtures_computed": scene.teacher.computed - plan.rows_computed,
        "device": str(scene.device),
        "notes": scene.notes,
    }
