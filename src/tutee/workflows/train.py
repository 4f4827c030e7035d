"""`tutee train` and `tutee.distill`: options -> data -> teacher's targets -> fit -> measure -> save."""

import os
import time
from functools import partial
from pathlib import Path
from typing import Any

from tutee import progress
from tutee.errors import TuteeError
from tutee.metrics import predictions
from tutee.models.hardware import learning
from tutee.options import TrainOptions
from tutee.report import Report, model_card
from tutee.tasks.classifier import Classifier
from tutee.workflows import resume, run_file
from tutee.workflows.control import train_control
from tutee.workflows.language.scene import language_kind
from tutee.workflows.language.train import train as train_language_model
from tutee.workflows.lesson import Lesson, Trained
from tutee.workflows.opening import Named
from tutee.workflows.output import Output
from tutee.workflows.planning import Plan, open_teachers
from tutee.workflows.result import Result
from tutee.workflows.run_report import run_figures
from tutee.workflows.weighting import choose_weight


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
        teachers = open_teachers(options)
        if kind := language_kind(teachers, options.task):
            return train_language_model(options, kind, teachers[0], output, began)
        return _train_classifier(options, teachers, output, began)


def _train_classifier(options: TrainOptions, teachers: list[Named], output: Output | None, began: float) -> Result:
    plan = Plan(options, teachers)
    loaded = time.perf_counter()
    measured, earlier_weighing = resume.recall(output, plan)
    plan.settle(measured)
    if output:
        output.rehearse(plan.student.save, ["run.yaml", "README.md", *Report.FILES])

    lesson = plan.lesson()
    weighing = earlier_weighing or choose_weight(lesson, plan.scene.classes, options.model_fields_set)
    progress.say(weighing["reason"])
    lesson = lesson.changed(**weighing["changes"])
    resolved = lesson.options.replace(teacher_weight=weighing["weight"])
    recipe = resume.begin(output, plan, resolved, weighing, fresh=not earlier_weighing)

    trained = _teach(lesson, weighing["weight"], output, recipe)
    training_seconds = time.perf_counter() - loaded - plan.teacher_seconds

    figures = run_figures(plan, lesson, trained, weighing)
    seconds = {"teacher": plan.teacher_seconds, "train": training_seconds, "total": time.perf_counter() - began}
    report = Report.with_verdict({**figures, "seconds": seconds})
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
