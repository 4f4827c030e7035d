"""From options to a model that teaches itself, its rows and its recipe."""

import math
from functools import cached_property, partial
from typing import Any

import numpy as np

from tutee import options as case
from tutee.data import views
from tutee.data.inputs import Tensors
from tutee.data.labels import NO_LABEL, canonical, labelled
from tutee.data.splits import Splitter
from tutee.errors import TuteeError
from tutee.models.blocks import seeded
from tutee.models.fingerprint import fingerprint
from tutee.models.hardware import Arithmetic
from tutee.objectives.moving_average import Views
from tutee.options import EMA, IMAGE, TEXT, TrainOptions
from tutee.tasks.module import ModuleClassifier
from tutee.tasks.network import IMAGE_REUSE, Encoded, Network
from tutee.workflows.defaults import recipe_defaults
from tutee.workflows.measure import check_metric
from tutee.workflows.opening import Named
from tutee.workflows.planning import check_loss, open_student
from tutee.workflows.scene import Scene
from tutee.workflows.splitting import ROLES, data_by_role
from tutee.workflows.student import DEFAULT_TEXT_STUDENT, new_student

UNUSED = ("features", "mixtures", "views", "teacher_precision")
UNUSED_BY_AVERAGE = ("temperature", "loss", "multi_label")
UNUSED_WITHOUT_CLASSES = ("teacher_weight", "class_weight", "metric", "validation_data", "control")
JITTERS, PIXEL_RATES = {True: 0.4, False: 0.85}, {True: 3e-3, False: 1e-3}
"""By whether there are labels. Without any, brightness alone would tell two views of an image from other images."""
TEACHER_WEIGHTS = {"mean-teacher": 0.7, "exits": 0.5}
LEAST_EPOCHS, LEAST_STEPS, MOST_STEPS = 20, 500, 5000
MOMENTUM, HORIZONS = 0.996, 50
"""A short run's average follows within this share of its steps."""


class _Splitter(Splitter):
    min_eval_labels = 0  # there is no teacher to score against in their place


class OwnPlan:
    def __init__(self, options: TrainOptions) -> None:
        check_metric(options.metric)
        self.asked = self.options = options
        self.averages, why = options.teacher == EMA, f"with --teacher {options.teacher}"
        options.refuse_changed((*UNUSED, *UNUSED_BY_AVERAGE * self.averages, *["flip"] * (not self.averages)), why)
        named = open_student(options)
        self.scene = scene = Scene(options, [], student=named, data=data_by_role(options))
        is_pretrained = scene.task in (TEXT, IMAGE) and (named is None or named.is_transformers)
        self.cases = scene.cases | {case.WITH_EMA if self.averages else case.WITH_EXITS}
        self.cases |= {case.WITH_TRANSFORMERS} if is_pretrained else set()
        options.refuse_idle(self.cases)
        written = scene.rows.written_labels()
        any_label = any(isinstance(own, list) or canonical(own) not in ("", "-1") for own in written)
        if self.averages and any(isinstance(own, list) and len(own) > 1 for own in written):
            raise TuteeError("--teacher ema takes one label a row, or none. Give rows with several as --unlabelled.")
        self.labels = scene.labels if any_label else np.full(len(scene.rows), NO_LABEL)
        data, unlabelled, validation, evaluation = map(scene.rows.of, ROLES)
        taught = labelled(self.labels[data]).any()
        self.method = options.method or ("mean-teacher" if taught else "dino") if self.averages else "exits"
        self.classifies = self.method in ("mean-teacher", "exits")
        if self.classifies and not taught:
            other = (
                "Give --method dino or byol." if self.averages else "Without any, give the trained model as --teacher."
            )
            raise TuteeError(
                f"{'Mean Teacher' if self.averages else '--teacher self'} needs some labels in --data. {other}"
            )
        if options.teacher_weight == 1 and self.classifies:
            raise TuteeError(f"The labels are all that the model learns from {why}. Give a --teacher-weight below 1.")
        if named is None and (scene.task == IMAGE or (scene.task != TEXT and self.method != "mean-teacher")):
            raise TuteeError(f"--student is needed {why}. It is the model that teaches itself.")
        self.splitter = _Splitter(
            scene.rows.inputs.identities(scene.rows.keys), self.labels, scene.rows.groups, not options.allow_duplicates
        )
        # An average is steady, and a few held-out labels would choose worse than its last step.
        share = 0.0 if self.averages and options.validation_share is None else options.validation_share
        self.split = self.splitter.split(data, unlabelled, validation, evaluation, share)
        scene.notes.add(*self.split.notes())
        if self.classifies:
            check_loss(options.loss, len(scene.classes), scene.multi_label)
            self.student = new_student(scene, options, self.split.train)
        else:
            options.refuse_changed(UNUSED_WITHOUT_CLASSES, f"with --method {self.method}")
            if options.validation_share:
                raise TuteeError(f"--method {self.method} has nothing to validate on. Leave --validation-share out.")
            self.student = self._backbone(named)
        if options.flip and not self._has_pixels:
            raise TuteeError("--flip mirrors images, and these rows are none. Leave it out.")
        self.student.plain = not self.averages

    def _backbone(self, named: Named | None) -> Network:
        scene, options = self.scene, self.options
        named = named or Named.of(DEFAULT_TEXT_STUDENT, "student")
        with seeded(options.seed):
            if named.is_transformers or scene.task == TEXT:
                return named.pretrained(
                    case.IMAGE_VECTORS if scene.task == IMAGE else case.TEXT_VECTORS, options, scene.device
                )
        network = named.open(options, scene.device, scene.task)
        assert isinstance(network, ModuleClassifier)
        scene.introduce(network)
        network.gives_vectors, network.classes = True, None
        network.feature_columns = scene.rows.columns or None
        return network

    @cached_property
    def identity(self) -> dict[str, str | None]:
        scene = self.scene
        sizes = [len(scene.rows.of(role)) for role in ROLES]
        data = fingerprint(scene.rows.keys.tobytes(), self.labels.tobytes(), self.split.train, sizes)
        return {"other data": data, "another student": self.student.fingerprint()}

    def settle(self, earlier: dict[str, Any]) -> None:
        options, train, scene = self.options.replace(**earlier), self.split.train, self.scene
        has_label = labelled(self.labels[train]) & self.classifies
        if self.averages and self._has_pixels:
            options = options.replace(batch_size=options.batch_size or 128)
        recipe: dict[str, Any] = recipe_defaults(options, self.student, train[has_label], train[~has_label], 0) | {
            "views": None
        }
        if self.averages and not (options.steps or options.epochs) and scene.task != TEXT:  # views make each pass new
            recipe["steps"] = max(
                recipe["steps"],
                int(np.clip(math.ceil(LEAST_EPOCHS * len(train) / recipe["batch_size"]), LEAST_STEPS, MOST_STEPS)),
            )
        if self._has_pixels and not self.student.reads_images:
            recipe |= {
                "learning_rate": options.learning_rate or PIXEL_RATES[self.classifies],
                "precision": options.precision if options.precision != "auto" else self._pixel_precision(),
            }
        usual = TEACHER_WEIGHTS.get(self.method, 1.0)
        self.weight = usual if options.teacher_weight == "auto" else float(options.teacher_weight)
        self.truncated = scene.count_truncated(self.student)
        self.options = options.replace(
            **recipe,
            task=scene.task,
            method=self.method if self.averages else None,
            momentum=options.momentum
            or (round(max(0.5, min(MOMENTUM, 1 - HORIZONS / recipe["steps"])), 4) if self.averages else None),
            teacher_weight=self.weight if self.classifies else "auto",
            temperature=None if self.averages else options.temperature or 3.0,
            validation_share=self.split.validation_share,
            device=str(scene.device),
            **{"text_column" if scene.task == TEXT else "feature_columns": scene.rows.columns or None},
        )

    def _pixel_precision(self) -> str:
        return Arithmetic.for_training(self.scene.device, "auto", self.student.size()[0] * IMAGE_REUSE).precision

    @property
    def _has_pixels(self) -> bool:
        inputs = self.scene.rows.inputs
        x = inputs.values.get("") if isinstance(inputs, Tensors) else None
        return self.scene.task == IMAGE or (x is not None and x.ndim == 4 and x.is_floating_point())

    def views(self, encoded: Encoded) -> Views:
        if self._has_pixels and not self.options.collate:
            seeing = partial(views.of_pixels, flip=bool(self.options.flip), jitter=JITTERS[self.classifies])
            return lambda rows, seeds, strong: seeing(encoded.take(rows), seeds, strong)
        view = views.of_rows(self.scene.rows.inputs)

        def seen(rows: np.ndarray, seeds: np.ndarray, strong: bool) -> Any:
            return self.student.encode(view(rows, seeds)).take(np.arange(len(rows))) if strong else encoded.take(rows)

        return seen
