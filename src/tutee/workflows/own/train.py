"""`tutee train` without another model: rows -> the model teaches itself -> the control -> measure -> save."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tutee.data.labels import labelled
from tutee.data.weights import ClassWeights
from tutee.engine.fit import Judgement
from tutee.errors import TuteeError
from tutee.metrics import predictions
from tutee.models.latency import median_ms
from tutee.options import TrainOptions
from tutee.report import Report
from tutee.students.exits import Stack
from tutee.tasks.network import Network
from tutee.workflows import resume
from tutee.workflows.control import train_control
from tutee.workflows.delivery import deliver, rehearse, teach
from tutee.workflows.lesson import Lesson
from tutee.workflows.measure import choose_metric, measure
from tutee.workflows.output import Output
from tutee.workflows.own.lessons import AverageLesson, ExitLesson
from tutee.workflows.own.planning import OwnPlan
from tutee.workflows.own.representation import learn_representation
from tutee.workflows.result import Result
from tutee.workflows.run_report import training_figures
from tutee.workflows.teaching import Trained

MOST_EXITS, KEPT_SHARE = 6, 0.99


def train(options: TrainOptions, output: Output | None, began: float) -> Result:
    plan = OwnPlan(options)
    loaded = time.perf_counter()
    measured, resumed = resume.recall(output, plan)
    plan.settle(measured)
    rehearse(output, plan.student)
    lesson = _lesson(plan) if plan.classifies else None
    weighing = resumed or {"weight": plan.weight, "rows": 0, "reason": "", "trials": []}
    if isinstance(lesson, ExitLesson) and not resumed:
        weighing |= _exits_by_speed(plan, lesson)
    recipe = resume.begin(output, plan, plan.options, weighing, fresh=not resumed)
    work = output.work if output else None
    if lesson is None:
        student, finish = learn_representation(plan, work)
    else:
        if isinstance(lesson, ExitLesson):
            trained, exits = _teach_exits(plan, lesson, weighing, work)
        else:
            trained, exits = teach(lesson, plan.weight, output, recipe), None
        student, finish = trained["student"].model, partial(_figures, plan, lesson, trained, weighing, exits)
    seconds = {"teacher": 0.0, "train": time.perf_counter() - loaded}
    figures = finish() | {"method": plan.method, "teacher_rows_computed": 0, "device": str(plan.scene.device)}
    figures |= {"notes": plan.scene.notes, "seconds": seconds | {"total": time.perf_counter() - began}}
    return deliver(output, student, recipe, Report.with_verdict(figures))


def _lesson(plan: OwnPlan) -> Lesson:
    scene, labels, options = plan.scene, plan.labels, plan.options
    known = plan.split.train[labelled(labels[plan.split.train])]
    if not labelled(labels[plan.split.eval]).any():
        raise TuteeError(
            "No evaluation row has a label, and there is no teacher to compare with. Give labelled --eval-data."
        )
    weights = ClassWeights(options.class_weight, scene.classes, scene.multi_label).of_rows(
        labels, np.maximum(labels, 0), known
    )
    encoded = plan.student.encode(scene.rows.inputs)
    shared: dict[str, Any] = {
        "options": options.replace(temperature=options.temperature or 1.0),
        "student": plan.student,
        "encoded": encoded,
        "split": plan.split,
        "teacher_logits": np.zeros((len(labels), len(scene.classes)), np.float32),
        "labels": labels,
        "row_weights": np.where(labelled(labels), weights, 1).astype(np.float32),
        "splitter": plan.splitter,
        "metric": choose_metric(options.metric, labels[known], len(scene.classes)),
        "unanswered": np.arange(len(labels)),
    }
    if plan.averages:
        return AverageLesson(**shared, views=plan.views(encoded))
    stack, asked = Stack(plan.student.model, plan.student.name), options.student_layers
    if asked and asked >= stack.depth:
        raise TuteeError(f"{plan.student.name} has {stack.depth} blocks. Give --student-layers below that.")
    if stack.path:
        scene.notes.add(f"The exits are among the {stack.depth} blocks of {stack.path}.")
    spaced = {max(1, stack.depth * share // MOST_EXITS) for share in range(1, MOST_EXITS)}
    return ExitLesson(**shared, depths=sorted(spaced | {asked or stack.depth // 2}), exits={})


def _exits_by_speed(plan: OwnPlan, lesson: ExitLesson) -> dict[str, Any]:
    """Each exit's milliseconds, and the exit if the options settle it."""
    row, options = plan.scene.rows.inputs.typical(), plan.options
    models = [*(lesson.early(plan.student, blocks) for blocks in lesson.depths), plan.student]
    times = median_ms([model.single_call(row) for model in models])
    fast = [
        blocks for blocks, ms in zip(lesson.depths, times, strict=False) if times[-1] / ms >= (options.speedup or 0)
    ]
    if not fast:
        raise TuteeError(f"The earliest exit is {times[-1] / times[0]:.1f} times faster. Lower --speedup.")
    return {"exit": max(fast) if options.speedup else options.student_layers, "exit_ms": times}


def _teach_exits(
    plan: OwnPlan, lesson: ExitLesson, weighing: dict[str, Any], work: Path | None
) -> tuple[dict[str, Trained], list[dict[str, Any]]]:
    """Unless one is asked for, the exit is the earliest that validates as well as the whole, or else the best."""
    held, depth = lesson.with_labels(lesson.split.validation), Stack(plan.student.model, plan.student.name).depth
    one = lesson.judge(0) if len(held) else None

    def judge(whole: Network) -> Judgement:
        assert one
        each = np.array([one(own) for own in (*lesson.exits.values(), whole)])
        return Judgement(*each.mean(0).tolist())

    whole, history = lesson.train(
        lesson.split.train, plan.weight, judge=one and judge, checkpoint=work and work / "student.pt"
    )
    models, blocks = lesson.exits | {depth: whole}, weighing["exit"]
    if not blocks and one:
        *early, full = (one(own).score or 0 for own in models.values())
        # An early head on a large map can outweigh the blocks that it saves.
        early = [
            score if models[own].size() < whole.size() else score - 1e9
            for own, score in zip(lesson.depths, early, strict=True)
        ]
        blocks = next(
            own for own, score in zip(lesson.depths, early, strict=True) if score >= min(max(early), KEPT_SHARE * full)
        )
    blocks = blocks or depth // 2
    taught = lesson.taught_by(whole, models[blocks])
    last = taught.train(
        lesson.split.train,
        plan.weight,
        judge=taught.judge(plan.weight),
        checkpoint=work and work / "exit.pt",
        label="Training the exit",
    )
    trained = {"student": last, "teacher": Trained(whole, history)}
    if plan.options.control:
        trained["control"] = train_control(lesson.alone(blocks), work)
    rows, exits = lesson.with_labels(lesson.split.eval), []
    for (own, model), ms in zip(models.items(), weighing["exit_ms"], strict=True):
        pair = lesson.labels[rows], predictions(lesson.logits(model, rows), lesson.multi_label)
        figures = {"score": lesson.metric(*pair), "interval": lesson.metric.interval(*pair), "latency_ms": ms}
        exits.append({"blocks": own, **figures, "parameters": model.size()[0], "chosen": own == blocks})
    return trained, exits


def _figures(
    plan: OwnPlan, lesson: Lesson, trained: dict[str, Trained], weighing: dict[str, Any], exits: Any
) -> dict[str, Any]:
    models, rows = {role: own.model for role, own in trained.items()}, lesson.split.eval
    logits = {role: lesson.logits(model, rows) for role, model in models.items()}
    report = measure(plan.scene, lesson.metric, rows, logits, models)
    histories = {role: own for role, own in trained.items() if role != "teacher"}
    figures = training_figures(report, lesson, histories, weighing, False, plan.truncated)
    return figures | {"teacher_check": None} | ({"exits": exits} if exits else {})
