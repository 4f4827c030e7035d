"""`tutee train` and `tutee.distill`: options -> data -> teacher's targets -> fit -> measure -> save."""

import os
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tutee import progress
from tutee.errors import TuteeError, flag, listed
from tutee.metrics import predictions
from tutee.models.hardware import learning
from tutee.options import WITH_CUT, TrainOptions
from tutee.report import Report, model_card
from tutee.tasks.classifier import Classifier
from tutee.workflows import run_file
from tutee.workflows.control import train_control
from tutee.workflows.lesson import Lesson, Trained
from tutee.workflows.measure import Pair, disputed_labels, measure
from tutee.workflows.output import Output
from tutee.workflows.planning import Plan
from tutee.workflows.weighting import choose_weight

MEASURED = ("student_layers", "teacher_precision", "precision", "optimizer")
"""Options that the machine helps to decide, and that a resumed run therefore takes over."""
BY_CONTENT = ("teacher", "data", "unlabelled", "eval_data", "validation_data")


@dataclass(frozen=True)
class Result:
    student: Any = field(repr=False)
    """The trained torch module, in eval mode."""
    report: Report
    """The content of report.json."""
    tokenizer: Any = field(repr=False)
    """The student's, if it reads text."""
    recipe: dict[str, Any] = field(repr=False)
    """The content of run.yaml."""
    classifier: Classifier = field(repr=False)

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


def distill(teacher: Any = None, student: Any = None, **options: Any) -> Result:
    """Train a small model to stand in for `teacher`, and measure both. The objects passed in are not changed.

    >>> result = tutee.distill(teacher, student, data=(x, y), unlabelled=x_more, eval_data=(x_test, y_test))
    >>> print(result.report)

    `tutee train --help` lists the options. Nothing but the teacher's cache is written without `out=`.
    """
    return train(teacher=teacher, student=student, **options)


def train(file: str | os.PathLike[str] | None = None, /, **given: Any) -> Result:
    """`distill`, with its options from a YAML file and then from the keywords."""
    began = time.perf_counter()
    options = TrainOptions.parse(run_file.merged(file, given))
    _refuse_own_input(options)
    with progress.silenced(options.quiet), learning(), Output.claim(options.out, "train", options.overwrite) as output:
        plan = Plan(options)
        loaded = time.perf_counter()
        earlier = _run_to_resume(output, plan) if output else {}
        plan.settle({name: value for name, value in earlier.get("resolved", {}).items() if name in MEASURED})
        if output:
            output.rehearse(plan.student.save, ["run.yaml", "README.md", *Report.FILES])
        lesson = plan.lesson()
        weighing = earlier.get("weighing") or choose_weight(lesson, plan.scene.classes, plan.given)
        lesson = lesson.changed(**weighing["changes"])
        progress.say(weighing["reason"])
        resolved = lesson.options.replace(teacher_weight=weighing["weight"])
        recipe = run_file.plain(
            resolved, [n for n in resolved.applicable(plan.cases) if n not in ("overwrite", "quiet")]
        )
        if output and not earlier:
            output.remember(
                {
                    "asked": _deciding(options),
                    "resolved": _deciding(resolved),
                    "identity": plan.identity,
                    "weighing": weighing,
                }
            )
            if not output.finished:
                output.publish(partial(run_file.write, values=recipe), finished=False)

        trained = _teach(lesson, weighing["weight"], output, recipe)
        training_seconds = time.perf_counter() - loaded - plan.teacher_seconds

        report = _report(plan, lesson, trained, weighing)
        seconds = {"teacher": plan.teacher_seconds, "train": training_seconds, "total": time.perf_counter() - began}
        report = Report.with_verdict({**report, "seconds": seconds})
        delivered = trained["student"].model
        if output:
            output.publish(partial(_save, student=delivered, recipe=recipe, report=report), finished=True)
    return Result(delivered.model, report, getattr(delivered, "tokenizer", None), recipe, delivered)


def _teach(lesson: Lesson, weight: float, output: Output | None, recipe: dict[str, Any]) -> dict[str, Trained]:
    """The trained models by role. `student` is the one to deliver."""
    work = output.work if output else None
    if weight == 0:
        control = train_control(lesson, work)
        return {"student": control, "control": control}
    rows = lesson.transfer_rows
    student = lesson.train(rows, weight, judge=lesson.judge(weight), checkpoint=work and work / "student.pt")
    if not lesson.options.control or len(lesson.with_labels(rows)) < 2:
        return {"student": student}
    if output:
        output.publish(partial(_save, student=student.model, recipe=recipe), finished=False)
        progress.say(f"The student is saved in {output.folder}. Now the control, which --no-control skips.")
    control = train_control(lesson, work)
    if len(held := lesson.with_labels(lesson.split.validation)):
        answers = [predictions(lesson.logits(t.model, held), lesson.multi_label) for t in (control, student)]
        if lesson.metric.difference(lesson.labels[held], *answers)["interval"][0] > 0:
            return {"student": control, "control": control, "distilled": student}
    return {"student": student, "control": control}


def _report(plan: Plan, lesson: Lesson, trained: dict[str, Trained], weighing: dict[str, Any]) -> dict[str, Any]:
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
        "training": {
            role: {
                "steps": t.history.step,
                "best_step": t.history.best_step,
                "seconds": t.history.seconds,
                "losses": t.history.losses,
                "validations": t.history.validations,
            }
            for role, t in trained.items()
        },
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


def _save(folder: Path, student: Classifier, recipe: dict[str, Any], report: Report | None = None) -> None:
    student.save(folder)
    run_file.write(folder, recipe)
    if report:
        report.save(folder)
        (folder / "README.md").write_text(model_card(report, student.usage()), encoding="utf-8")


def _refuse_own_input(options: TrainOptions) -> None:
    given = [*(options.teacher if isinstance(options.teacher, list) else [options.teacher]), options.student]
    folders = [Path(model).expanduser().resolve() for model in given if isinstance(model, str | os.PathLike)]
    if options.out and options.out.resolve() in folders:
        raise TuteeError(f"--out {options.out} is the folder of a model that this run reads. Choose another.")


def _deciding(options: TrainOptions) -> dict[str, Any]:
    """The options that change the result, less those compared by content."""
    names = [name for name in TrainOptions.model_fields if options.trait(name, "changes_result")]
    return run_file.plain(options, [name for name in names if name not in BY_CONTENT])


def _run_to_resume(output: Output, plan: Plan) -> dict[str, Any]:
    earlier = output.unfinished_run()
    if not earlier:
        return {}
    asked, before = _deciding(plan.options), earlier["asked"]
    changed = [
        f"another {part}" if part != "data" else "other data"
        for part, own in plan.identity.items()
        if own != earlier["identity"][part]
    ]
    if asked != earlier["resolved"]:  # as when run.yaml is run
        differing = [name for name in asked | before if asked.get(name) != before.get(name)]
        changed += [f"{flag(name)} {before.get(name, 'left out')}" for name in differing]
        if differing:  # an option such as the seed also changes the student, which is not the cause to name
            changed = [part for part in changed if part != "another student"]
    if changed and not plan.options.overwrite:
        raise TuteeError(
            f"{output.folder} holds an unfinished run with {listed(changed)}. "
            "Repeat its command to resume it, or add --overwrite to start afresh."
        )
    return {} if changed else earlier
