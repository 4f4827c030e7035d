"""From options to an encoder's lesson: rows split, the student built, defaults filled in, the teacher asked."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tutee import options as case
from tutee import progress
from tutee.data import mixtures
from tutee.data.splits import Splitter
from tutee.engine.fit import Judgement
from tutee.errors import counted
from tutee.models import specs
from tutee.models.blocks import seeded
from tutee.models.fingerprint import fingerprint
from tutee.objectives.soft_targets import Targets
from tutee.options import TrainOptions
from tutee.report.figures import AGREEMENTS, score
from tutee.tallies import Tally, difference
from tutee.tasks.network import Network
from tutee.teachers.check import MIN_LABELS
from tutee.teachers.views import with_views
from tutee.workflows.defaults import recipe_defaults
from tutee.workflows.encoders.job import Job
from tutee.workflows.encoders.measure import headline
from tutee.workflows.encoders.scene import EncoderScene
from tutee.workflows.opening import Named
from tutee.workflows.planning import check_loss, open_student
from tutee.workflows.shaping import cut_network
from tutee.workflows.splitting import data_by_role, split_rows
from tutee.workflows.teaching import Judge, Teaching
from tutee.workflows.tutor import feature_cases, tutor_of


class _Splitter(Splitter):
    min_validation_labels = MIN_LABELS


@dataclass(frozen=True, kw_only=True)
class Lesson(Teaching):
    """Its arrays cover the job's answers and then the mixtures. The teacher's go on with the images' views."""

    job: Job
    teacher_outputs: np.ndarray
    labels: np.ndarray
    counted: np.ndarray
    """1 for each answer that the teacher gave."""

    def has_label(self, rows: np.ndarray) -> np.ndarray:
        return np.isin(rows, np.flatnonzero(self.job.has_label))

    @property
    def transfer_rows(self) -> np.ndarray:
        return np.concatenate([self.split.train, len(self.job.inputs) + np.arange(self.options.mixtures or 0)])

    def targets(self, teacher_weight: float) -> Targets:
        outputs, labels, counts = [
            torch.from_numpy(values) for values in (self.teacher_outputs, self.labels, self.counted)
        ]
        return self.job.target_kind(outputs, labels, counts, self.options.temperature or 1.0, self.loss, teacher_weight)

    def by_labels(self, rows: np.ndarray, outputs: np.ndarray) -> tuple[str, Tally]:
        tallies = self.job.tallies(rows, outputs)
        name = (
            self.options.metric
            if self.options.metric in tallies.keys() - AGREEMENTS
            else headline(self.job, tallies, None)
        )
        return str(name), tallies[str(name)]

    def judge(self, teacher_weight: float) -> Judge | None:
        """By the metric where validation rows have labels, then by the loss."""
        rows, targets = self.split.validation, self.targets(teacher_weight)
        scored = bool(self.has_label(rows).any())
        if self.options.validation_share == 0 or not len(rows) or not (scored or teacher_weight):
            return None

        def judgement(model: Network) -> Judgement:
            outputs = self.logits(model, rows, self.options.precision)
            own = self.by_labels(rows, outputs)[1].score if scored else None
            return Judgement(own, targets.mean_loss(outputs, self.job.answers_of(rows)))

        return judgement

    def clearly_better(self, first: Network, second: Network, rows: np.ndarray) -> bool:
        tallies = [self.by_labels(rows, self.logits(model, rows))[1] for model in (first, second)]
        return bool(difference(*tallies)["interval"][0] > 0)


class EncoderPlan:
    """Making one checks all the input, and costs at most one row of the teacher's."""

    def __init__(self, options: TrainOptions, task: str, teacher: Named) -> None:
        self.asked = self.options = options
        student = open_student(options)
        self.cut = student is None
        cases = {case.WITH_TRANSFORMERS, *[case.WITH_CUT] * self.cut} | feature_cases(options)
        self.scene = scene = EncoderScene(options, task, data_by_role(options), cases, teacher=teacher)
        self.cases, job = scene.cases, scene.job
        if case.WITH_LOGITS in self.cases:
            check_loss(options.loss, len(scene.teacher.classes))
        splitter = _Splitter(job.identities, job.has_label - 1, job.groups, not options.allow_duplicates)
        self.split = split_rows(splitter, lambda role: job.roles.get(role, np.zeros(0, int)), options, job.notes)
        if student:
            with seeded(options.seed):
                self.student = student.pretrained(task, options, scene.device, scene.teacher)
        loss, sizes = specs.imported(options.loss, "loss"), [len(rows) for rows in job.roles.values()]
        self.identity = {
            "other data": fingerprint(job.keys.tobytes(), job.labels.tobytes(), job.groups, sizes),
            "another teacher": scene.teacher.fingerprint(),
            "another student": self.student.fingerprint() if student else None,
            "another loss": fingerprint(loss if callable(loss) else None),
        }

    def settle(self, earlier: dict[str, Any]) -> None:
        """Build the student and fill in every option but the teacher's weight. `earlier` are a resumed run's."""
        scene, job, train = self.scene, self.scene.job, self.split.train
        options = scene.options = self.options.replace(**earlier)
        if self.cut:
            self.student, options = cut_network(
                scene.teacher, job.inputs.take(train), job.keys[train], options, job.notes.add
            )
        student = self.student
        student.dropout = options.dropout
        with seeded(options.seed):
            job.adapt(student, scene.teacher)
        tutor_of(scene.teacher, student, job.inputs.take(train[:8]), options, quiet=True)
        self.truncated = scene.count_truncated(student, scene.teacher)
        count = options.mixtures
        if count is None and case.WITH_MIXTURES in self.cases and not (options.epochs or options.steps):
            count = mixtures.usual_count(job.inputs, len(train))
        known = job.has_label[train]
        self.options = options.replace(
            **recipe_defaults(options, student, train[known], train[~known], count or 0),
            **job.columns(),
            task=scene.task,
            mixtures=count or 0,
            temperature=options.temperature or job.temperature,
            validation_share=self.split.validation_share,
            max_length=max(getattr(model, "max_length", 0) for model in (student, scene.teacher)) or None,
            device=str(scene.device),
        )

    def lesson(self) -> Lesson:
        """Ask the teacher for all rows, once."""
        scene, job, split, options = self.scene, self.scene.job, self.split, self.options
        used = np.sort(np.concatenate([split.train, split.validation, split.eval]))
        inputs, outputs = job.inputs, scene.teacher_outputs(used)
        assert scene.cached
        self.rows_computed = scene.cached.computed
        progress.say(f"The teacher answered {counted(self.rows_computed, 'new row')} in {scene.teacher_seconds:.1f} s.")
        job.heed(outputs, used, split.train)
        headline(job, job.tallies(split.eval, outputs[job.answers_of(split.eval)]), options.metric)
        labels, counts = job.labels, np.isin(np.arange(len(outputs)), job.answers_of(used)).astype(np.float32)
        if options.mixtures:
            mixed = mixtures.mix(inputs, job.keys, split.train, options.mixtures)
            inputs, outputs = inputs.join([inputs, mixed]), np.concatenate([outputs, scene.ask(mixed, mixed.keys())])
            labels, counts = (
                np.pad(own, (0, len(mixed)), constant_values=v) for own, v in ((labels, np.nan), (counts, 1))
            )
        with seeded(options.seed):
            job.prime(self.student, scene.teacher, split.train)
        self.options = options.replace(teacher_precision=scene.cached.precision)
        return Lesson(
            options=self.options,
            student=self.student,
            encoded=self.student.encode(inputs),
            split=split,
            tutor=tutor_of(scene.teacher, self.student, inputs, options),
            words=job.words,
            job=job,
            teacher_outputs=with_views(outputs, inputs, split.train, options.views, scene.ask),
            labels=labels,
            counted=counts,
        )


def weigh(lesson: Lesson) -> dict[str, Any]:
    """The teacher's share. One that the labels show to be no better than chance is not used."""
    job, split, given = lesson.job, lesson.split, lesson.options.teacher_weight
    if not len(lesson.with_labels(split.train)):
        return {"weight": 1.0, "rows": 0, "reason": ""}
    rows, weight = lesson.with_labels(np.concatenate([split.train, split.validation])), job.teacher_weight
    if len(rows) < MIN_LABELS:
        return {"weight": weight if given == "auto" else given, "rows": 0, "reason": ""}
    name, tally = lesson.by_labels(rows, lesson.teacher_outputs[job.answers_of(rows)])
    found = f"On your {counted(len(rows), 'labelled row')} the teacher scores {score(tally.score, name)} in {name}"
    if given != "auto":
        return {"weight": given, "rows": len(rows), "reason": f"{found}. Its weight is {given:g}, as given."}
    if job.is_hopeless(tally):
        ending = ", no better than chance, so it is not used. --teacher-weight overrides that."
        return {"weight": 0.0, "rows": len(rows), "reason": found + ending}
    return {"weight": weight, "rows": len(rows), "reason": f"{found}, and it gets the weight {weight:g}."}
