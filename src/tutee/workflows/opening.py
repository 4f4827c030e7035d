"""From whatever a user calls a model to a `Predictor`."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from tutee import files
from tutee.errors import TuteeError, cause, flag
from tutee.models import hub, specs
from tutee.models.predictor import Predictor
from tutee.options import RunOptions
from tutee.students.mlp import MLP
from tutee.tasks.classifier import Classifier
from tutee.tasks.module import FORMAT, ModuleClassifier
from tutee.tasks.table import MLPClassifier
from tutee.tasks.text import TextClassifier
from tutee.teachers.estimator import EstimatorTeacher, is_estimator
from tutee.teachers.function import FunctionTeacher


def read_json(path: Path) -> dict[str, Any]:
    """A saved model's or run's description; empty where there is none."""
    try:
        return dict(json.loads(files.read_text(path))) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise TuteeError(f"{path} is damaged ({cause(error)}).") from None


@dataclass(frozen=True)
class Named:
    """A model as the user gave it. Factories have been called; nothing has been loaded."""

    option: str
    given: Any
    found: Any

    @classmethod
    def of(cls, given: Any, option: str) -> "Named":
        if isinstance(trained := getattr(given, "classifier", None), Classifier):  # the result of a run
            return cls(option, trained.name, trained)
        if hasattr(given, "recipe") and hasattr(given, "student"):  # that of a run of language models
            model = given.student
            model = copy.deepcopy(model).merge_and_unload() if hasattr(model, "merge_and_unload") else model
            return cls(option, given.report["models"]["student"]["name"], (model, given.tokenizer))
        return cls(option, given, specs.model(given, option))

    @property
    def name(self) -> str:
        return specs.display_name(self.given, self.found)

    @property
    def saved(self) -> dict[str, Any]:
        """The config of a plain module that Tutee saved; else empty."""
        config = read_json(Path(self.found, "config.json")) if isinstance(self.found, str) else {}
        return config if "tutee_format" in config else {}

    @property
    def is_transformers(self) -> bool:
        return (isinstance(self.found, str) and not self.saved) or hub.is_transformers(self.found)

    @property
    def needs_text(self) -> bool:
        """A bare transformers model can also take rows that are tokenized already."""
        return isinstance(self.found, TextClassifier) or (
            self.is_transformers and not isinstance(self.found, nn.Module)
        )

    def open(self, options: RunOptions, device: torch.device, text: bool, spare_tokenizer: Any = None) -> Predictor:
        """The user's torch objects are copied, so they stay as they were."""
        found = self.found
        if isinstance(found, Classifier):
            return copy.deepcopy(found)
        if self.is_transformers and text:
            model, tokenizer = hub.load(
                found,
                trained=self.option != "student",
                trust_remote_code=options.trust_remote_code,
                spare_tokenizer=spare_tokenizer,
            )
            if model.config.num_labels == 1 and self.option != "student":
                raise TuteeError(f"{self.name} has one output, so it is a regressor or a ranker, not a classifier.")
            return TextClassifier(model, tokenizer, self.name, device, options.max_length)
        if isinstance(found, MLP):
            return MLPClassifier(copy.deepcopy(found), self.name, device)
        if isinstance(found, nn.Module) or self.saved:
            return self._module(options, device)
        if self.option in ("teacher", "fallback", "model") and is_estimator(found):
            return EstimatorTeacher(found, self.name)
        if self.option in ("teacher", "fallback") and callable(found):
            return FunctionTeacher(found, self.name, options.teacher_output, options.teacher_id)
        raise TuteeError(
            f"{flag(self.option)} cannot be a {type(found).__name__}. Give a name, a folder or a torch module."
        )

    def _module(self, options: RunOptions, device: torch.device) -> ModuleClassifier:
        reading = {name: specs.function(getattr(options, name), name) for name in ("collate", "read_logits")}
        if self.saved:
            factory = getattr(options, "factory", None) if self.option == "model" else None
            return open_saved(Path(self.found), self.saved, factory, device=device, **reading)
        try:
            model = copy.deepcopy(self.found)
        except (RuntimeError, TypeError) as error:
            raise TuteeError(f"{self.name} cannot be copied, and Tutee works on a copy ({cause(error)}).") from None
        classifier = ModuleClassifier(model, self.name, device, **reading)
        classifier.factory = Path(self.given).name if specs.is_import(self.given) else None
        if hub.is_transformers(self.found):
            classifier.classes = hub.class_names(self.found)
        if self.option in ("teacher", "fallback") and options.teacher_output:
            if options.teacher_output == "labels":
                raise TuteeError("A plain module returns logits or probabilities. Wrap it in a function for labels.")
            classifier.output = options.teacher_output
        return classifier


def open_saved(folder: Path, config: dict[str, Any], factory: Any, **settings: Any) -> ModuleClassifier:
    if config["tutee_format"] > FORMAT:
        raise TuteeError(f"{folder} was written by a newer Tutee. Upgrade to open it.")
    if "mlp" not in config:
        return ModuleClassifier.restore(folder, config, specs.function(factory, "factory"), **settings)
    try:
        return MLPClassifier(MLP.load(folder), folder.absolute().name, settings["device"])
    except (OSError, RuntimeError, SafetensorError) as error:
        raise TuteeError(f"The weights in {folder} cannot be loaded ({cause(error)}).") from None
