"""What every verb starts with: the models opened, the rows read, and the classes that they agree on."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from tutee import files, progress
from tutee import options as case
from tutee.data.columns import USUAL_NAMES, Columns, refuse_half_a_pair
from tutee.data.delimited import plain_name
from tutee.data.images import Images
from tutee.data.inputs import Table, Tensors, Texts
from tutee.data.labels import ClassIndex, canonical, same_classes, unnamed
from tutee.data.read import Reader
from tutee.data.rows import Rows, Wanted
from tutee.data.source import Source
from tutee.errors import NotFiniteError, TuteeError, listed
from tutee.models.hardware import choose_device
from tutee.models.predictor import Predictor
from tutee.options import IMAGE, TABLE, TENSOR, TEXT, ApiOptions, RunOptions
from tutee.tasks.module import ModuleClassifier
from tutee.teachers.ensemble import CachedTeacher, Ensemble
from tutee.teachers.estimator import EstimatorTeacher
from tutee.teachers.function import FunctionTeacher
from tutee.teachers.prompted import ApiClassifier
from tutee.workflows.buying import Account
from tutee.workflows.opening import Named
from tutee.workflows.prompting import PROMPTED, chat_classifier, zero_shot_if_nli
from tutee.workflows.truncation import note_truncated

TURN_ROWS = 64


def teachers_of(given: Any, option: str) -> list[Named]:
    members = given if isinstance(given, list) else [] if given is None else [given]
    return [Named.of(member, option) for member in members]


class Scene:
    def __init__(
        self,
        options: RunOptions,
        teachers: Sequence[Named],
        *,
        model: Named | None = None,
        student: Named | None = None,
        data: Mapping[str, Any],
        recipe: Mapping[str, Any] | None = None,
        ledger: Path | None = None,
    ) -> None:
        """`model` is a trained one to run. A `student` is not opened here, and only helps to tell the task.

        `recipe` holds the options of the run that made `model`, whose columns are used where the data has them.
        """
        self.options, self.device = options, choose_device(options.device)
        self.notes = progress.Notes()
        self._image_size = options.image_size or int((recipe or {}).get("image_size", 0))
        named = [*([model] if model else []), *teachers]
        # transformers takes seconds to load a model, so a fault in the data is found first.
        late = [(n.is_transformers and n.task != case.DIFFUSION) or (n.is_chat and n is not model) for n in named]
        light = [None if slow else n.open(options, self.device, None) for n, slow in zip(named, late, strict=True)]
        features, numeric = _known_columns([opened for opened in light if opened])
        texts, label = (recipe or {}).get("text_column"), (recipe or {}).get("label_column")
        reader = self._reader([*(features or ()), *(texts or ()), label])
        sources = {role: reader.begin(given, role) for role, given in data.items() if given is not None}
        first = next(iter(sources.values()))
        images = isinstance(first.content, Images)
        text = not images and self._is_text([*named, *([student] if student else [])], first, features)
        if getattr(options, "task", None) not in ((None, IMAGE) if images else (None, TEXT, TENSOR, TABLE)):
            raise TuteeError(f"{first.name} holds {'' if images else 'no '}images. Leave --task out.")
        sources = {
            role: own if text or own.rest is None else reader.read(data[role], role) for role, own in sources.items()
        }
        reads = IMAGE if images else TEXT if text else None
        self.account = Account(
            options if isinstance(options, ApiOptions) else ApiOptions(), options.cache_folder(), ledger
        )
        self.model = (light[0] or model.open(options, self.device, reads)) if model else None
        choices = options.labels or (self.model.classes if self.model else None)
        instruction = options.instruction or (recipe or {}).get("instruction")
        limit = options.max_new_tokens or int((recipe or {}).get("max_new_tokens", 0)) or None
        self.teachers = [
            opened
            or (
                chat_classifier(n, choices, instruction, options.replace(max_new_tokens=limit), self.account)
                if n.is_chat
                else n.open(options, self.device, reads)
            )
            for opened, n in zip(light[bool(model) :], teachers, strict=True)
        ]
        self._share_out_ids()
        self.multi_label = self._settle_multi_label()
        wanted = Wanted(
            text,
            options.text_column or (texts if texts and _has_columns(first, texts) else features),
            features or options.feature_columns,
            getattr(options, "label_column", None) or (label if label and _has_columns(first, [label]) else None),
            getattr(options, "group_column", None),
            options.labels or next((opened.classes for opened in self.models if opened.classes), ()),
            numeric,
            self.multi_label,
            keep_empty="data" not in data,
        )
        if (
            features
            and options.feature_columns
            and {*map(plain_name, features)} != {*map(plain_name, options.feature_columns)}
        ):
            raise TuteeError(f"The model reads the columns {listed(features)}. Leave --feature-columns out.")
        if any(source.rest for source in sources.values()):
            with files.writing(options.cache_folder()):
                options.cache_folder().mkdir(parents=True, exist_ok=True)
        self.rows = Rows(sources, wanted, options.cache_folder())
        self.notes.add(*self.rows.notes)
        if isinstance(self.rows.inputs, Texts) and self.rows.inputs.values.shape[1] == 1:
            if not options.text_column:
                refuse_half_a_pair(first.name, recipe or {})
            self.teachers = [zero_shot_if_nli(own, choices, instruction, self.notes.add) for own in self.teachers]
            self._settle_multi_label()
        tabular = isinstance(self.rows.inputs, Table) or any(
            isinstance(own, EstimatorTeacher) for own in self.models[:1]
        )
        self.task = getattr(options, "task", None) or (reads or (TABLE if tabular else TENSOR))
        if isinstance(self.rows.inputs, Images):
            self.rows.inputs = replace(self.rows.inputs, flip=bool(getattr(options, "flip", False)))
        for opened in self.models:
            self.introduce(opened)
        self.cases = self._cases(text, [*named, *([student] if student else [])])
        self._cached: dict[int, CachedTeacher] = {}

    @property
    def models(self) -> list[Predictor]:
        return self.teachers if self.model is None else [self.model, *self.teachers]

    @property
    def apis(self) -> list[ApiClassifier]:
        return [teacher for teacher in self.teachers if isinstance(teacher, ApiClassifier)]

    def answered(self, rows: np.ndarray) -> np.ndarray:
        """Ask the APIs for these rows, in this order. Which of them have an answer from all?"""
        if not self.apis or not len(rows):
            return np.ones(len(rows), bool)
        # Several take turns, so that one does not spend the budget on rows that the others will not get.
        parts = np.array_split(rows, -(-len(rows) // TURN_ROWS) if len(self.apis) > 1 else 1)
        each = (zip(*(api.flaws(self.rows.inputs.take(part)) for api in self.apis), strict=True) for part in parts)
        return self.account.usable([next(filter(None, flaws), None) for part in each for flaws in part])

    def introduce(self, model: Predictor) -> None:
        """Tell a plain module that its rows are images, and their size. A timm teacher keeps its own."""
        if isinstance(model, ModuleClassifier) and isinstance(self.rows.inputs, Images):
            sizes, side = {picture.size for picture in self.rows.inputs.pictures}, self._image_size
            states_size = bool(getattr(model.model, "pretrained_cfg", None))
            usual = sizes.pop() if len(sizes) == 1 and not states_size else None
            resized = side and not (states_size and model in self.teachers)
            model.reads_images, model.image_size = True, (side, side) if resized else model.image_size or usual

    def _reader(self, known: list[Any]) -> Reader:
        options = self.options
        label, group = (getattr(options, name, None) for name in ("label_column", "group_column"))
        names = [*known, *(options.text_column or ()), *(options.feature_columns or ()), label, group]
        expected = USUAL_NAMES | {plain_name(name) for name in names if name is not None}
        return Reader(
            expected,
            label,
            group,
            keep_items=options.collate is not None,
            wants_columns=bool(options.text_column or options.feature_columns),
        )

    def _is_text(self, named: Sequence[Named], source: Source, features: list[Any] | None) -> bool:
        task, frame = getattr(self.options, "task", None), source.content
        if needing := next((n for n in named if n.needs_text), None):
            if task not in (None, TEXT):
                raise TuteeError(f"{needing.name} reads text, so the task is not {task}. Leave --task out.")
            return True
        if task or not isinstance(frame, pd.DataFrame):
            return task == TEXT
        if self.options.text_column or any(n.is_transformers for n in named):
            return True
        return not features and not self.options.feature_columns and bool(Columns(frame, source.name).usual_texts())

    def _settle_multi_label(self) -> bool:
        multi_label = getattr(self.options, "multi_label", None)
        multi_label = any(model.multi_label for model in self.models) if multi_label is None else multi_label
        for model in self.models:
            model.multi_label = multi_label
        return multi_label

    def _cases(self, text: bool, named: Sequence[Named]) -> set[str]:
        """Which kinds of option do anything here."""
        kinds = {type(teacher) for teacher in self.teachers}
        holds = {
            **dict.fromkeys((case.WITH_CLASSES, case.WITH_LABELS, case.WITH_LOGITS, case.WITH_NAMES), True),
            case.WITH_MIXTURES: self.task != IMAGE and not self.apis,
            case.WITH_API: bool(self.apis),
            case.WITH_PROMPTED: bool(kinds.intersection(PROMPTED)),
            case.WITH_TEXT: text,
            case.WITH_IMAGES: self.task == IMAGE,
            case.WITH_COLUMNS: isinstance(self.rows.inputs, Table),
            case.WITH_CALLABLE: FunctionTeacher in kinds,
            case.WITH_OWN_CODE: bool(kinds & {FunctionTeacher, ModuleClassifier}),
            case.WITH_MODULE: any(
                n.saved or (isinstance(n.found, nn.Module) and not (self.task in (TEXT, IMAGE) and n.is_transformers))
                for n in named
            ),
        }
        holds[case.WITH_IMAGE_MODULE] = holds[case.WITH_MODULE] and holds[case.WITH_IMAGES]
        return case.holding(holds)

    def _cached_teacher(self, index: int) -> CachedTeacher:
        if index not in self._cached:
            options, rows = self.options, self.rows
            where, precision = options.cache_folder(), options.teacher_precision
            self._cached[index] = CachedTeacher(self.teachers[index], where, precision, rows.inputs, rows.keys)
        return self._cached[index]

    def _share_out_ids(self) -> None:
        functions = [teacher for teacher in self.teachers if isinstance(teacher, FunctionTeacher)]
        if self.options.teacher_id and len(functions) > 1:
            ids = self.options.teacher_id.split(",")
            if len(set(ids)) != len(functions) or len(ids) != len(functions):
                raise TuteeError(f"Each of the {len(functions)} callables needs an id of its own: --teacher-id a,b.")
            for teacher, own in zip(functions, ids, strict=True):
                teacher.teacher_id = own.strip()

    @cached_property
    def classes(self) -> list[str]:
        """A trained model's own, else named by the options, by the first teacher with names, or by the data set."""
        names = self.options.labels
        if not self.models:
            return ClassIndex(names or self.rows.label_names() or self._classes_in_data()).classes
        for model in self.models:
            own = model.classes = model.classes or self._own_classes(model)
            if names and len(names) != len(own):
                raise TuteeError(f"--labels names {len(names)} classes, and {model.name} has {len(own)}.")
            if names and (not same_classes(own, names) or (unnamed(own) and model is not self.model)):
                model.classes = list(names)
            elif names and model is not self.model and list(map(canonical, own)) != list(map(canonical, names)):
                self.notes.add(
                    f"{model.name} names its classes {listed(own)}, so they are matched to --labels by name."
                )
        known = [model.classes or [] for model in self.models]
        from_data = self.rows.label_names() or []
        if names:
            return ClassIndex(known[0] if self.model else names).classes
        first = known[0]
        # The same numbers in another order name nothing, and are matched to the first model's.
        named = (own for own in (*known, from_data) if len(own) == len(first) and not same_classes(own, first))
        return ClassIndex(next((own for own in named if not unnamed(own)), first) if unnamed(first) else first).classes

    def _own_classes(self, model: Predictor) -> list[str]:
        rows = self.rows
        if isinstance(model, ModuleClassifier):
            declared = model is not self.model and self.options.teacher_output
            remedy = "Say --teacher-output probabilities, or remove its last layer."
            with self._naming_gaps():
                count = model.dry_run(rows.inputs, None if declared else remedy)
        elif isinstance(model, FunctionTeacher) and model.output == "labels":
            return self.options.labels or (self.model and self.model.classes) or self._classes_in_data()
        else:  # one row's answer shows it, and is kept
            cached = self._cached_teacher(self.teachers.index(model))
            count = cached.logits(rows.inputs.take(np.zeros(1, int)), rows.keys[:1]).shape[1]
        return model.named_outputs or [str(index) for index in range(count)]

    def _classes_in_data(self) -> list[str]:
        spellings = {canonical(label): str(label).strip() for label in reversed(self.rows.written_labels())}
        names = sorted(spellings.keys() - {"", "-1"}, key=lambda name: (len(name) * name.isdigit(), name))
        if len(names) < 2 or self.multi_label:
            why = "The teacher returns labels" if self.models else "The data's labels do not settle the classes"
            raise TuteeError(f"{why}, so name all the classes with --labels a,b,c.")
        return [name if name.isdigit() else spellings[name] for name in names]

    @cached_property
    def labels(self) -> np.ndarray:
        return self.rows.labels(self.classes)

    @cached_property
    def teacher(self) -> Ensemble:
        classes = self.classes
        return Ensemble([self._cached_teacher(i) for i in range(len(self.teachers))], classes, self.multi_label)

    def teacher_logits(self, rows: np.ndarray) -> np.ndarray:
        with self._naming_gaps():
            return self.teacher.logits(self.rows.inputs.take(rows), self.rows.keys[rows])

    @contextmanager
    def _naming_gaps(self) -> Iterator[None]:
        try:
            yield
        except NotFiniteError as error:
            inputs = self.rows.inputs
            row = inputs.first_row_with(torch.isnan) if isinstance(inputs, Tensors) else None
            remedy = "Check its weights." if row is None else f"{self.rows.place(row)} holds NaN. Fill it in."
            raise TuteeError(f"{error} {remedy}") from None

    def count_shortened(self, rows: np.ndarray) -> int:
        """The rows that a teacher reads only in part because of `max_length`."""
        if not self.options.max_length or not self.teachers:
            return 0
        limited = [t for t in self.teachers if getattr(t, "max_length", 0) < getattr(t, "token_limit", 0)]
        return int(np.any([teacher.truncated(self.rows.inputs.take(rows)) for teacher in limited], 0).sum())

    def count_truncated(self, *models: Predictor) -> int:
        return note_truncated(models, self.rows.inputs, self.rows.place, self.notes)


def _known_columns(models: Sequence[Predictor]) -> tuple[list[Any] | None, dict[Any, bool]]:
    known = [model.columns() for model in models]
    # A scikit-learn model insists on its order of columns; Tutee's own go by name.
    ordered = [names for model, (names, _) in zip(models, known, strict=True) if isinstance(model, EstimatorTeacher)]
    names = next((names for names in (*ordered, *(names for names, _ in known)) if names), None)
    return names, {name: is_number for _, numeric in known for name, is_number in numeric.items()}


def _has_columns(source: Source, names: Sequence[str]) -> bool:
    frame = source.content
    return isinstance(frame, pd.DataFrame) and None not in map(Columns(frame, source.name).find, names)
