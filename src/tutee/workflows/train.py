"""`tutee train` and `tutee.distill`: options -> data -> teacher's targets -> fit -> measure -> save."""

import os
import time
from functools import partial
from pathlib import Path
from typing import Any

from tutee import processes, progress, tracking
from tutee.data.dialogues import NO_HEAD
from tutee.errors import TuteeError
from tutee.models.blocks import learning
from tutee.models.memory import naming_memory
from tutee.options import DIFFUSION, ENCODERS, LANGUAGE_MODELS, MASKED, OWN_TEACHERS, RunOptions, TrainOptions
from tutee.report import Estimate, Report
from tutee.workflows import resume, run_file
from tutee.workflows.delivery import deliver, rehearse, teach
from tutee.workflows.diffusion.train import train as train_diffusion
from tutee.workflows.encoders.train import train as train_encoder
from tutee.workflows.language.train import train as train_language_model
from tutee.workflows.launch import in_processes
from tutee.workflows.opening import Named, task_of
from tutee.workflows.output import Output
from tutee.workflows.own.train import train as train_itself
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


def train(file: str | os.PathLike[str] | None = None, /, **given: Any) -> Any:
    """`distill`, with its options from a YAML file and then from the keywords. A dry run gives an `Estimate`."""
    began = time.perf_counter()
    options = TrainOptions.parse(run_file.merged(file, given))
    _refuse_own_input(options)
    job = partial(_train, options, time.perf_counter() - began)
    return job() if options.dry_run else in_processes(job, options.processes, options.device)


def _train(options: TrainOptions, seconds_so_far: float) -> Result | Estimate:
    began, out = time.perf_counter() - seconds_so_far, None if options.dry_run else options.out
    processes.refuse_unshared(options.cache_folder(), "--cache-dir")
    with (
        progress.silenced(options.quiet),
        learning(),
        naming_memory(),
        Output.claim(out, "train", options.overwrite) as output,
        tracking.to(options.track or (), options.out),
    ):
        result = _by_task(options, output, began)
        if isinstance(result, Result):
            scores = {role: model["score"] for role, model in result.report["models"].items() if model}
            tracking.curve(f"Report ({result.report['metric']})")(0, scores)
        return result


def _by_task(options: TrainOptions, output: Output | None, began: float) -> Result | Estimate:
    if isinstance(options.teacher, str) and options.teacher in OWN_TEACHERS:
        _need_data(options)
        return train_itself(options, output, began)
    teachers = open_teachers(options)
    task = task_of(teachers, options.task, options.labels)
    if task == DIFFUSION:
        return train_diffusion(options, teachers[0], output, began)
    if task in LANGUAGE_MODELS or options.unlabelled is None:
        _need_data(options)
    if task == MASKED and not options.task and (options.labels or options.label_column):
        raise TuteeError(f"{teachers[0].name} is a masked language model. {NO_HEAD}")
    if task in LANGUAGE_MODELS:
        return train_language_model(options, task, teachers[0], output, began)
    if task in ENCODERS:
        return train_encoder(options, task, teachers[0], output, began)
    return _train_classifier(options, teachers, output, began)


def _train_classifier(
    options: TrainOptions, teachers: list[Named], output: Output | None, began: float
) -> Result | Estimate:
    plan = Plan(options, teachers, output.ledger if output else None)
    if options.dry_run:
        return plan.estimate()
    loaded = time.perf_counter()
    measured, earlier_weighing = resume.recall(output, plan)
    plan.settle(measured)
    rehearse(output, plan.student)
    if bought := plan.buy():
        plan.settle(measured)  # for the rows that are left
    earlier_weighing = resume.if_bought_alike(earlier_weighing, bought)

    lesson = plan.lesson()
    weighing = earlier_weighing or choose_weight(lesson, plan.scene.classes, options.model_fields_set) | resume.mark(
        bought
    )
    progress.say(weighing["reason"])
    lesson = lesson.changed(**weighing["changes"])
    resolved = lesson.options.replace(teacher_weight=weighing["weight"])
    recipe = resume.begin(output, plan, resolved, weighing, fresh=not earlier_weighing)

    trained = teach(lesson, weighing["weight"], output, recipe)
    training_seconds = time.perf_counter() - loaded - plan.teacher_seconds

    figures = run_figures(plan, lesson, trained, weighing)
    seconds = {"teacher": plan.teacher_seconds, "train": training_seconds, "total": time.perf_counter() - began}
    return deliver(output, trained["student"].model, recipe, Report.with_verdict({**figures, "seconds": seconds}))


def _need_data(options: TrainOptions) -> None:
    if options.data is None:
        if hasattr(options.student, "shape") or isinstance(options.student, list):
            raise TuteeError("The second argument is the student. Name the rows: data=x, or data=(x, y).")
        raise TuteeError(f"--data is needed. {RunOptions.help('data')}")


def _refuse_own_input(options: TrainOptions) -> None:
    given = [*(options.teacher if isinstance(options.teacher, list) else [options.teacher]), options.student]
    folders = [
        Path(model).expanduser().resolve()
        for model in given
        if isinstance(model, str | os.PathLike) and model not in OWN_TEACHERS
    ]
    if options.out and options.out.resolve() in folders:
        raise TuteeError(f"--out {options.out} is the folder of a model that this run reads. Choose another.")
