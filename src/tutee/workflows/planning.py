"""From options to a `Lesson`: rows split, the student built, defaults filled in, the teacher asked."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tutee import options as case
from tutee import processes, progress
from tutee.data import mixtures
from tutee.data.inputs import Inputs, Texts
from tutee.data.labels import NO_LABEL, labelled
from tutee.data.splits import Splitter
from tutee.data.weights import ClassWeights
from tutee.errors import TuteeError, cause, choice_hint, counted
from tutee.losses import soft_term, yes_no_logits
from tutee.metrics import predictions
from tutee.models import specs
from tutee.models.blocks import seeded
from tutee.models.fingerprint import fingerprint
from tutee.models.predictor import SMALLEST_PROBABILITY
from tutee.options import LOSSES, TrainOptions
from tutee.report import Estimate
from tutee.tasks.image import ImageClassifier
from tutee.teachers.function import FunctionTeacher
from tutee.teachers.views import with_views
from tutee.workflows.buying import buying_order
from tutee.workflows.defaults import recipe_defaults
from tutee.workflows.lesson import Lesson
from tutee.workflows.measure import check_metric, choose_metric
from tutee.workflows.opening import Named
from tutee.workflows.scene import Scene, teachers_of
from tutee.workflows.shaping import cut_network
from tutee.workflows.splitting import ROLES, data_by_role, split_rows
from tutee.workflows.student import new_student, student_cases
from tutee.workflows.tutor import feature_cases, tutor_of

NEED_SEVERAL_CLASSES = {
    "dkd": "its second term is zero",
    "dist": "its term along rows has no gradient",
    "standardised-kl": "it erases the teacher's confidence",
}


def check_loss(loss: Any, classes: int, multi_label: bool = False) -> None:
    if loss in LOSSES:
        return
    if isinstance(loss, str) and not specs.is_import(loss):
        hint = choice_hint(loss, LOSSES)
        raise TuteeError(f"There is no loss {loss}. {hint}")
    student, teacher = torch.arange(14.0 * classes).sin().view(2, 7, -1)
    pair = [student.clone().requires_grad_(), teacher]
    pair = [yes_no_logits(logits) for logits in pair] if multi_label else pair
    labels = torch.zeros(pair[0].shape[:-1], dtype=torch.long)
    try:
        soft_term(pair[0], pair[1], 2.0, specs.function(loss, "loss"), labels).sum().backward()
    except (TypeError, RuntimeError, AttributeError, ValueError) as error:
        raise TuteeError(
            f"--loss must turn (student_logits, teacher_logits) into a value a row ({cause(error)})."
        ) from error


def open_teachers(options: TrainOptions) -> list[Named]:
    with seeded(0):  # a factory's random weights must not depend on what ran before
        teachers = teachers_of(options.teacher, "teacher")
    if not teachers:
        raise TuteeError("--teacher is an empty list. Give at least one.")
    return teachers


def open_student(options: TrainOptions) -> Named | None:
    with seeded(options.seed):
        return None if options.student is None else Named.of(options.student, "student")


def _attention_helps(scene: Scene, options: TrainOptions) -> bool:
    """Where it is measured to: for new weights that learn images. A stated length is part of a stated recipe."""
    is_new = isinstance(scene.teachers[0], ImageClassifier) and str(options.student).endswith(".json")
    return is_new and not (options.epochs or options.steps or options.teacher_weight == 0)


class Plan:
    """Making one checks all the input, and costs at most one row of the teacher's."""

    def __init__(self, options: TrainOptions, teachers: Sequence[Named], ledger: Path | None = None) -> None:
        check_metric(options.metric)
        student = open_student(options)
        self.scene = scene = Scene(options, teachers, student=student, data=data_by_role(options), ledger=ledger)
        self.cases = scene.cases | student_cases(scene, student, options) | feature_cases(options)
        self.cut = case.WITH_CUT in self.cases
        options.refuse_idle(self.cases)
        self.asked = self.options = options
        rows = scene.rows
        self.check_losses([options.loss])
        identities = rows.inputs.identities(rows.keys)
        self.splitter = Splitter(identities, scene.labels, rows.groups, not options.allow_duplicates)
        self.split = split = split_rows(self.splitter, rows.of, options, scene.notes)
        self._class_weights = ClassWeights(options.class_weight, scene.classes, scene.multi_label)
        self.teacher_seconds, self.answered = 0.0, np.ones(len(rows), bool)
        self.truncated: int | None = None
        if not self.cut:
            self.student = new_student(scene, options, split.train)

    def check_losses(self, losses: Sequence[Any]) -> None:
        scene = self.scene
        for loss in losses:
            check_loss(loss, len(scene.classes), scene.multi_label)
            if loss in NEED_SEVERAL_CLASSES and scene.multi_label:
                raise TuteeError(f"--loss {loss} does not suit multi-label data. Use forward-kl.")
            if loss in NEED_SEVERAL_CLASSES and len(scene.classes) == 2:
                scene.notes.add(f"With two classes {loss} loses some of its point: {NEED_SEVERAL_CLASSES[loss]}.")

    @cached_property
    def identity(self) -> dict[str, str | None]:
        """What a resumed run must share with the one it continues, beside its options, by what a change is called."""
        scene, options = self.scene, self.options
        groups = None if scene.rows.groups is None else scene.rows.groups.tobytes()
        functions = [specs.imported(getattr(options, name), name) for name in ("loss", "metric")]
        sizes = [len(scene.rows.of(role)) for role in ROLES]
        return {
            "other data": fingerprint(scene.rows.keys.tobytes(), scene.labels.tobytes(), groups, sizes),
            "another teacher": fingerprint(
                [member.fingerprint or member.model.name for member in scene.teacher.members]
            ),
            "another student": None if self.cut else self.student.fingerprint(),
            "another loss or metric": fingerprint([function for function in functions if callable(function)]),
        }

    def _wanted(self) -> np.ndarray:
        """The rows for an API, the most useful first."""
        scene, inputs = self.scene, self.scene.rows.inputs
        assert isinstance(inputs, Texts)
        affordable = scene.account.affords(scene.apis[0].requests(inputs.take(np.argsort(scene.rows.keys)[:1000])))
        return buying_order(
            self.split,
            affordable,
            scene.rows.keys,
            labelled(scene.labels),
            lambda rows: list(map(" ".join, inputs.values[rows])),
        )

    def estimate(self) -> Estimate:
        scene, split = self.scene, self.split
        inputs = scene.rows.inputs.take(np.concatenate([split.eval, split.validation, split.train]))
        return scene.account.estimate(api.chat.estimate(api.requests(inputs)) for api in scene.apis)

    def buy(self) -> str | None:
        """Ask the APIs, and leave out rows with neither an answer nor a label. Returns a mark of what they gave."""
        scene, split, began = self.scene, self.split, time.perf_counter()
        if not scene.apis:
            return None
        wanted = self._wanted()
        self.answered[wanted] = scene.answered(wanted)
        useful = self.answered | labelled(scene.labels)
        train, validation = (rows[useful[rows]] for rows in (split.train, split.validation))
        self.split = replace(split, train=train, validation=validation, eval=split.eval[self.answered[split.eval]])
        scene.account.refuse_too_few(evaluation=self.split.eval, training=train[self.answered[train]])
        self.teacher_seconds = time.perf_counter() - began
        return fingerprint(self.answered.tobytes())

    def settle(self, earlier: dict[str, Any]) -> None:
        """Build the student and fill in every option but the teacher's weight. `earlier` are a resumed run's."""
        scene, train = self.scene, self.split.train
        options = scene.options = self.asked.replace(**earlier)
        if self.cut:
            sample = scene.rows.inputs.take(train), scene.rows.keys[train]
            cut, options = cut_network(scene.teachers[0], *sample, options, scene.notes.add)
            self.student = new_student(scene, options, train, cut)
        if options.features is None and _attention_helps(scene, options):
            options = options.replace(features=["attention"])
        tutor_of(scene.teachers[0], self.student, scene.rows.inputs.take(train[:8]), options, quiet=True)
        if scene.task == case.IMAGE and not options.views and any(teacher.paid for teacher in scene.teachers):
            options = options.replace(views=1)
        if self.truncated is None:
            self.truncated = scene.count_truncated(*scene.teachers, *[self.student] * (not self.cut))
        count = options.mixtures
        if count is None:
            # A stated length is part of a stated recipe, and a callable may charge for every row.
            free = not (options.epochs or options.steps or options.collate or any(t.paid for t in scene.teachers))
            count = mixtures.usual_count(scene.rows.inputs, len(train)) if free else 0
        has_label = labelled(scene.labels[train])
        # An API tells of its few likeliest labels at most, so a higher temperature would show nothing more.
        gives_labels = all(
            t in scene.apis or (isinstance(t, FunctionTeacher) and t.output == "labels") for t in scene.teachers
        )
        usual_temperature = 1.0 if gives_labels else 2.0 if options.loss == "standardised-kl" else 4.0
        limits = [model.max_length for model in (self.student, *scene.teachers) if hasattr(model, "max_length")]
        self.options = options.replace(
            **recipe_defaults(options, self.student, train[has_label], train[~has_label], count),
            task=scene.task,
            multi_label=scene.multi_label,
            mixtures=count,
            temperature=options.temperature or usual_temperature,
            validation_share=self.split.validation_share,
            max_length=max(limits, default=None),
            device=str(scene.device),
            **{"text_column" if case.WITH_TEXT in self.cases else "feature_columns": scene.rows.columns or None},
        )

    def lesson(self) -> Lesson:
        """Ask the teacher for all rows, once."""
        scene, split, options = self.scene, self.split, self.options
        inputs: Inputs = scene.rows.inputs
        began = time.perf_counter()
        used = np.sort(np.concatenate([split.train, split.validation, split.eval]))
        logits = np.zeros((len(inputs), len(scene.classes)), np.float32)
        asked, unasked = used[self.answered[used]], used[~self.answered[used]]
        logits[asked] = scene.teacher_logits(asked)
        if len(unasked):  # they teach their labels in both terms
            logits[unasked] = np.log(np.eye(len(scene.classes))[scene.labels[unasked]] + SMALLEST_PROBABILITY)
        self.rows_computed = scene.teacher.computed
        labels = scene.labels
        if options.mixtures:
            mixed = mixtures.mix(inputs, scene.rows.keys, split.train, options.mixtures)
            logits = np.concatenate([logits, scene.teacher.logits(mixed, mixed.keys())])
            labels = np.concatenate([labels, np.full((len(mixed), *labels.shape[1:]), NO_LABEL)])
            inputs = inputs.join([inputs, mixed])
        others = scene.teacher.computed
        logits = with_views(logits, inputs, split.train, options.views, scene.teacher.logits)
        self.views_computed = scene.teacher.computed - others
        self.teacher_seconds += time.perf_counter() - began
        progress.say(f"The teacher answered {counted(self.rows_computed, 'new row')} in {self.teacher_seconds:.1f} s.")
        answers = predictions(logits[: len(labels)], scene.multi_label)
        known = split.train[labelled(labels[split.train])]
        metric = choose_metric(
            options.metric, labels[known] if len(known) else answers[split.train], len(scene.classes)
        )
        precisions = {member.precision for member in scene.teacher.members}
        self.options = options.replace(
            metric=options.metric or metric.name,
            teacher_precision=precisions.pop() if len(precisions) == 1 else options.teacher_precision,
        )
        encoded = self.student.encode(inputs)
        passes = encoded.batches(split.train[: options.batch_size], options.micro_batch_size, training=True)
        if options.loss == "dist" and (len(list(passes)) > 1 or processes.count() > 1):
            scene.notes.add("Steps are split into several passes, and dist correlates classes within each pass.")
        return Lesson(
            options=self.options,
            student=self.student,
            encoded=encoded,
            split=split,
            tutor=tutor_of(scene.teachers[0], self.student, inputs, options),
            teacher_logits=logits,
            labels=labels,
            row_weights=self._class_weights.of_rows(labels, answers, split.train),
            splitter=self.splitter,
            metric=metric,
            unanswered=np.flatnonzero(~self.answered),
        )
