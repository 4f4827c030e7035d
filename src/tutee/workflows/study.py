"""`tutee study`: where the gain comes from, over seeds, on one pass of the teacher."""

import os
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import scipy

from tutee import processes, progress
from tutee.data.labels import NO_LABEL
from tutee.errors import TuteeError
from tutee.losses import gradient_balance
from tutee.metrics import predictions
from tutee.models.blocks import learning
from tutee.options import CLASSIFIERS, StudyOptions
from tutee.report import Study
from tutee.report.documents import HEADER
from tutee.report.terminal import ARMS
from tutee.workflows import run_file
from tutee.workflows.control import labelled_steps, train_control
from tutee.workflows.launch import in_processes
from tutee.workflows.lesson import Lesson
from tutee.workflows.opening import task_of
from tutee.workflows.output import Output
from tutee.workflows.planning import Plan, open_teachers
from tutee.workflows.student import new_student
from tutee.workflows.weighting import choose_weight, neutral_sample, weight_for

GAINS = {
    "soft_targets": ("labelled", "no_teacher"),
    "unlabelled_data": ("all", "labelled"),
    "mixtures": ("mixtures", "all"),
}


def study(
    teacher: Any = None, student: Any = None, *, file: str | os.PathLike[str] | None = None, **given: Any
) -> Study:
    """Train without the teacher, with it on the labelled rows, and with it on all rows; then any sweeps.

    It takes the options of `distill`. A student given by name or by a factory gets new weights for each seed;
    a module starts each seed from the weights that it has.
    """
    options = StudyOptions.parse(run_file.merged(file, {"teacher": teacher, "student": student, **given}))
    return in_processes(partial(_study, options), options.processes, options.device)


def _study(options: StudyOptions) -> Study:
    began = time.perf_counter()
    options.refuse_changed(["track"], "in a study, whose result is its table")
    processes.refuse_unshared(options.cache_folder(), "--cache-dir")
    with progress.silenced(options.quiet), learning(), Output.claim(options.out, "study", options.overwrite) as output:
        if output:
            output.refuse_foreign(list(Study.FILES))
        if task_of(teachers := open_teachers(options), options.task, options.labels) not in (None, *CLASSIFIERS):
            raise TuteeError("`tutee study` is for classifiers. For other models, `tutee train` gives the control.")
        plan = Plan(options, teachers, output.ledger if output else None)
        if options.dry_run:
            raise TuteeError("A study asks what `tutee train` asks. Give --dry-run to that.")
        plan.check_losses(options.losses)
        _refuse_too_few_labels(plan, options)
        plan.buy()
        plan.settle({})
        lesson = plan.lesson()
        weighing = choose_weight(lesson, plan.scene.classes, options.model_fields_set)
        lesson = lesson.changed(**weighing["changes"])
        progress.say(weighing["reason"])
        runs = _Runs(plan, lesson, options.seeds or [options.seed + offset for offset in range(3)])
        arms = runs.arms(lesson, weighing["weight"])
        sweeps: dict[str, list[dict[str, Any]]] = {}
        for name, value, point in _sweeps(runs, lesson, options, weighing):
            sweeps.setdefault(name, []).append({"value": value, **point})
        result = Study(
            HEADER,
            task=plan.scene.task,
            metric=lesson.metric.name,
            seeds=runs.seeds,
            cut=plan.cut,
            teacher=runs.score(lesson.teacher_logits[runs.rows]),
            teacher_weight=weighing["weight"],
            teacher_check=weighing,
            arms=arms,
            gains={
                name: _summary(np.subtract(arms[better]["scores"], arms[worse]["scores"]))
                for name, (better, worse) in GAINS.items()
                if better in arms
            },
            sweeps=sweeps,
            gradient_balance=asdict(gradient_balance(*neutral_sample(lesson), loss=lesson.loss)),
            rows={
                "train": len(lesson.split.train),
                "labelled": len(lesson.with_labels(lesson.split.train)),
                "eval": len(runs.rows),
            },
            teacher_rows_computed=plan.rows_computed,
            seconds={"teacher": plan.teacher_seconds, "total": time.perf_counter() - began},
            notes=plan.scene.notes,
        )
        if output:
            output.publish(result.save, finished=True)
    return result


def _refuse_too_few_labels(plan: Plan, options: StudyOptions) -> None:
    train, evaluation = (int(plan.splitter.labelled[rows].sum()) for rows in (plan.split.train, plan.split.eval))
    if not train or not evaluation:
        raise TuteeError("A study needs labelled rows to train on and to score. Give them in --data and --eval-data.")
    if max(options.label_counts, default=0) > train:
        raise TuteeError(f"--label-counts asks for {max(options.label_counts):,} labels, and training has {train:,}.")
    if not options.control:
        raise TuteeError("--no-control does nothing in a study, where the control is the first arm. Leave it out.")


class _Runs:
    def __init__(self, plan: Plan, lesson: Lesson, seeds: list[int]) -> None:
        self.lesson, self.seeds, self.classes = lesson, seeds, plan.scene.classes
        self.rows = lesson.with_labels(lesson.split.eval)
        # Nothing in a cut is random.
        self.students = [
            lesson.student
            if plan.cut
            else new_student(plan.scene, lesson.options.replace(seed=seed), lesson.split.train)
            for seed in seeds
        ]

    def score(self, logits: np.ndarray) -> float:
        return self.lesson.metric(self.lesson.labels[self.rows], predictions(logits, self.lesson.multi_label))

    def over_seeds(self, lesson: Lesson, rows: np.ndarray, weight: float, label: str) -> dict[str, Any]:
        scores = []
        for seed, student in zip(self.seeds, self.students, strict=True):
            own = replace(lesson, student=student, options=lesson.options.replace(seed=seed))
            trained = own.train(rows, weight, judge=own.judge(weight), label=label) if weight else train_control(own)
            scores.append(self.score(own.logits(trained.model, self.rows)))
            progress.say(f"{label}, seed {seed}: {scores[-1]:.4f}")
        return _summary(np.array(scores))

    def arms(self, lesson: Lesson, weight: float) -> dict[str, dict[str, Any]]:
        train = lesson.split.train
        rows = {"labelled": lesson.with_labels(train), "all": train}
        rows |= {"mixtures": lesson.transfer_rows} if lesson.options.mixtures else {}
        last = self.over_seeds(lesson, train, 0, "No teacher")
        arms, size = {"no_teacher": last}, 0
        for name, own in rows.items():
            if weight and len(own) > size:  # else it would repeat the arm before
                sized = lesson.changed(steps=labelled_steps(lesson)) if name == "labelled" else lesson
                last, size = self.over_seeds(sized, own, weight, ARMS[name].capitalize()), len(own)
            arms[name] = last
        return arms


def _sweeps(
    runs: _Runs, lesson: Lesson, options: StudyOptions, weighing: dict[str, Any]
) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Each point changes one thing in the last arm. Under `auto` the weight moves so that the pull stays."""

    def point(changed: Lesson, weight: float, label: str) -> dict[str, Any]:
        return {"teacher_weight": weight, **runs.over_seeds(changed, changed.transfer_rows, weight, label)}

    for name, values in (("temperature", options.temperatures), ("loss", options.losses)):
        for value in values:
            changed = lesson.changed(**{name: value})
            weight = weighing["weight"] if weighing["pull"] is None else weight_for(changed, weighing["pull"])
            shown = getattr(value, "__name__", value)
            yield name, shown, point(changed, weight, f"{name} {shown}")
    for weight in options.teacher_weights:
        yield "teacher_weight", weight, point(lesson, weight, f"weight {weight:g}")
    for count in options.label_counts:
        changed = _with_fewer_labels(lesson, count)
        control = runs.over_seeds(changed, changed.split.train, 0, f"{count} labels, no teacher")
        own = choose_weight(changed, runs.classes, options.model_fields_set)
        changed = changed.changed(**own["changes"])
        yield "labels", count, {**point(changed, own["weight"], f"{count} labels"), "no_teacher": control}


def _with_fewer_labels(lesson: Lesson, count: int) -> Lesson:
    """Keep `count` labels, spread over the classes as they are. Labels held out of the same data go too."""
    rows = np.random.default_rng(0).permutation(lesson.with_labels(lesson.split.train))
    strata = lesson.splitter.strata[rows]
    standing = np.empty(len(rows))
    for stratum in np.unique(strata):
        standing[strata == stratum] = np.linspace(0, 1, (strata == stratum).sum(), endpoint=False)
    labels = lesson.labels.copy()
    labels[rows[np.argsort(standing, kind="stable")[count:]]] = NO_LABEL
    if lesson.options.validation_data is None:
        labels[lesson.split.validation] = NO_LABEL
    return replace(lesson, labels=labels)


def _summary(scores: np.ndarray) -> dict[str, Any]:
    """The mean over seeds, and its 95% t interval where there are several."""
    mean, count = float(scores.mean()), len(scores)
    half = float(scipy.stats.t.ppf(0.975, count - 1) * scipy.stats.sem(scores)) if count > 1 else None
    return {"mean": mean, "interval": None if half is None else [mean - half, mean + half], "scores": scores.tolist()}
