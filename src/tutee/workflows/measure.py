"""The figures of a report, from each model's logits on the evaluation rows."""

from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from tutee import metrics
from tutee.data.labels import labelled
from tutee.errors import TuteeError, cause, choice_hint
from tutee.metrics import Metric, confidences, predictions
from tutee.models import specs
from tutee.models.latency import median_ms
from tutee.models.predictor import Predictor
from tutee.options import METRICS
from tutee.workflows.scene import Scene

EXAMPLES, DISPUTED_FROM = 20, 0.9


def check_metric(given: Any) -> None:
    if isinstance(given, str) and given not in METRICS and not specs.is_import(given):
        hint = choice_hint(given, METRICS)
        raise TuteeError(f"There is no metric {given}. {hint}")


def choose_metric(given: Any, truth: np.ndarray, classes: int) -> Metric:
    if given is None:
        return Metric("macro-f1" if metrics.is_skewed(truth, classes) else "accuracy", classes)
    if given in METRICS:
        return Metric(given, classes)
    function = specs.function(given, "metric")
    metric = Metric(getattr(function, "__name__", "metric").replace("<lambda>", "metric"), classes, function)
    try:
        metric(truth, truth)
    except (TypeError, ValueError) as error:
        raise TuteeError(f"--metric must turn (labels, predictions) into a number ({cause(error)}).") from error
    return metric


def measure(
    scene: Scene, metric: Metric, rows: np.ndarray, logits: Mapping[str, np.ndarray], models: Mapping[str, Predictor]
) -> dict[str, Any]:
    """`logits` are by role: student, and any of teacher, control and distilled. `models` lacks the scene's.

    Scores are against the labels where the rows have any, and else against the teacher.
    """
    multi_label, classes = scene.multi_label, scene.classes
    answers = {role: predictions(values, multi_label) for role, values in logits.items()}
    scored, truth = reference(scene.labels[rows], answers.get("teacher"))
    by_labels = bool(labelled(scene.labels[rows]).any())
    costs = _costs(scene, rows, models)

    def figures(role: str) -> dict[str, Any]:
        own = answers[role][scored]
        has_teacher = role != "teacher" and "teacher" in answers
        return {
            **costs[role],
            "score": metric(truth, own),
            "interval": metric.interval(truth, own),
            "agreement": float(metrics.correct(answers["teacher"], answers[role]).mean()) if has_teacher else None,
            "scores": {name: Metric(name, len(classes))(truth, own) for name in METRICS},
            "classes_named": int(own.any(0).sum()) if multi_label else len(np.unique(own)),
            "per_class": metrics.per_class(truth, own, len(classes)),
            "calibration": metrics.calibration(truth, logits[role][scored]),
        }

    support = truth.sum(0) if multi_label else np.bincount(truth, minlength=len(classes))
    commonest = np.broadcast_to(support > len(truth) / 2 if multi_label else support.argmax(), truth.shape)

    against_teacher = {"accuracy": "agreement"}.get(metric.name, f"{metric.name} agreement")
    return {
        "task": scene.task,
        "multi_label": multi_label,
        "metric": metric.name if by_labels else against_teacher,
        "reference": "labels" if by_labels else "teacher",
        "classes": classes,
        "support": support.tolist(),
        "baseline": metric(truth, commonest.astype(np.int64)),
        "models": {"teacher": None, "student": None, "control": None} | {role: figures(role) for role in logits},
        "differences": {
            name: metric.difference(truth, answers[a][scored], answers[b][scored])
            for name, (a, b) in compared(logits).items()
            if by_labels
        },
        "disagreements": _disagreements(scene, rows, logits) if "teacher" in logits else [],
        "rows": {"eval": len(rows), "scored": len(truth), "skipped": scene.rows.skipped},
        "teacher_truncated": scene.count_shortened(rows),
    }


def compared(roles: Collection[str]) -> dict[str, tuple[str, str]]:
    """The differences that a report gives between models of these roles."""
    taught = "distilled" if "distilled" in roles else "student"
    pairs = {"student_minus_teacher": ("student", "teacher"), "distilled_minus_control": (taught, "control")}
    return {name: pair for name, pair in pairs.items() if pair[1] in roles}


def reference(labels: np.ndarray, teacher_answers: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Which rows can be scored, and their right answers."""
    scored = labelled(labels)
    if scored.any():
        return scored, labels[scored]
    if teacher_answers is None:
        raise TuteeError("No row has a label, so there is nothing to score. Give --label-column or --teacher.")
    return ~scored, teacher_answers


def _costs(scene: Scene, rows: np.ndarray, models: Mapping[str, Predictor]) -> dict[str, dict[str, Any]]:
    """Each role's name, size and latency. An ensemble's are the sums over its members."""
    row = scene.rows.inputs.take(rows).typical()
    timed = [models["student"], *(scene.teachers or [own for role, own in models.items() if role == "teacher"])]
    calls = {index: call for index, model in enumerate(timed) if (call := model.single_call(row))}
    times = dict(zip(calls, median_ms(list(calls.values())), strict=True))
    # The control is the student's architecture, so it shares the one measurement.
    costs = {role: _cost(model.name, [(*model.size(), times.get(role == "teacher"))]) for role, model in models.items()}
    if scene.teachers:
        members = [
            (*member.model.size(), times.get(index) or member.model.call_ms)
            for index, member in enumerate(scene.teacher.members, 1)
        ]
        costs["teacher"] = _cost(scene.teacher.name, members)
    return costs


def _cost(name: str, members: Sequence[tuple[Any, ...]]) -> dict[str, Any]:
    sums = (None if None in values else sum(values) for values in zip(*members, strict=True))
    return {"name": name, **dict(zip(("parameters", "bytes", "latency_ms"), sums, strict=True))}


def class_names(answers: np.ndarray, classes: Sequence[Any]) -> list[Any]:
    """Each row's class, or for multi-label the list of them."""
    if answers.ndim > 1:
        return [list(compress(classes, row)) for row in answers.tolist()]
    return [classes[index] for index in answers.tolist()]


def _example(scene: Scene, row: int, logits: Mapping[str, np.ndarray]) -> dict[str, Any]:
    label = scene.labels[row : row + 1]
    example = {
        "place": scene.rows.place(row),
        "text": scene.rows.inputs.show(row),
        "label": class_names(label, scene.classes)[0] if labelled(label)[0] else None,
    }
    for role, own in logits.items():
        [answer] = class_names(predictions(own[None], scene.multi_label), scene.classes)
        example[role] = {"label": answer, "confidence": float(confidences(own, scene.multi_label))}
    return example


def _disagreements(scene: Scene, rows: np.ndarray, logits: Mapping[str, np.ndarray]) -> list[dict[str, Any]]:
    """The rows where student and teacher differ most."""
    pair = {role: logits[role] for role in ("teacher", "student")}
    teacher, student = (metrics.probabilities(values, scene.multi_label) for values in pair.values())
    differ = np.flatnonzero(~metrics.correct(*(predictions(values, scene.multi_label) for values in pair.values())))
    worst = differ[np.argsort(-np.abs(teacher - student)[differ].sum(1), kind="stable")[:EXAMPLES]]
    return [_example(scene, rows[i], {role: values[i] for role, values in pair.items()}) for i in worst]


def disputed_labels(scene: Scene, rows: np.ndarray, teacher_logits: np.ndarray) -> dict[str, Any]:
    """The labels that the teacher confidently contradicts."""
    labels, sure = scene.labels[rows], confidences(teacher_logits, scene.multi_label)
    wrong = labelled(labels) & ~metrics.correct(labels, predictions(teacher_logits, scene.multi_label))
    found = np.flatnonzero(wrong & (sure >= DISPUTED_FROM))
    worst = found[np.argsort(-sure[found], kind="stable")[:EXAMPLES]]
    return {"count": len(found), "rows": [_example(scene, rows[i], {"teacher": teacher_logits[i]}) for i in worst]}
