"""From whatever a user calls a model to a `Predictor`."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from tutee import files
from tutee.errors import TuteeError, cause, flag
from tutee.files import read_json
from tutee.models import hub, kinds, sentences, specs, vision
from tutee.models.predictor import Predictor
from tutee.options import (
    CAUSAL,
    CLASSIFIERS,
    DIFFUSION,
    IMAGE,
    IMAGE_VECTORS,
    REGRESSION,
    SEQ2SEQ,
    TAGGING,
    TEXT,
    TEXT_VECTORS,
    RunOptions,
)
from tutee.students.mlp import MLP
from tutee.tasks.embedding import TextEmbedder
from tutee.tasks.image import ImageClassifier, ImageEmbedder
from tutee.tasks.module import FORMAT, ModuleClassifier
from tutee.tasks.network import Network
from tutee.tasks.table import MLPClassifier
from tutee.tasks.tagging import Tagger
from tutee.tasks.text import TextClassifier, TextRegressor
from tutee.teachers.estimator import EstimatorTeacher, is_estimator
from tutee.teachers.function import FunctionTeacher
from tutee.teachers.providers import Endpoint

NETWORKS: dict[str, Any] = {
    TEXT: TextClassifier,
    IMAGE: ImageClassifier,
    TAGGING: Tagger,
    REGRESSION: TextRegressor,
    TEXT_VECTORS: TextEmbedder,
    IMAGE_VECTORS: ImageEmbedder,
}


@dataclass(frozen=True)
class Named:
    """A model as the user gave it. Factories have been called; nothing has been loaded."""

    option: str
    given: Any
    found: Any

    @classmethod
    def of(cls, given: Any, option: str) -> "Named":
        if isinstance(trained := getattr(given, "network", None), Network):  # the result of a run
            return cls(option, trained.name, trained)
        if getattr(given, "scheduler", None) and hasattr(given, "recipe"):  # that of a diffusion run
            plain = isinstance(given.student, nn.Module)
            return cls(
                option,
                given.report["models"]["student"]["name"],
                (given.student, given.scheduler) if plain else given.student,
            )
        if hasattr(given, "recipe") and hasattr(given, "student"):  # that of a run of language models
            model = given.student
            model = copy.deepcopy(model).merge_and_unload() if hasattr(model, "merge_and_unload") else model
            return cls(option, given.report["models"]["student"]["name"], (model, given.tokenizer))
        if endpoint := Endpoint.of(given):
            return cls(option, given, endpoint)
        found = specs.model(given, option)
        return cls(option, given, sentences.cross_encoder_parts(found) if kinds.is_a(found, "CrossEncoder") else found)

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
    def is_api(self) -> bool:
        return isinstance(self.found, Endpoint)

    @property
    def is_chat(self) -> bool:
        return self.is_api or self.task in (CAUSAL, SEQ2SEQ)

    @cached_property
    def task(self) -> str | None:
        """As far as the model itself tells."""
        if isinstance(self.found, Network):
            return next((task for task, kind in NETWORKS.items() if isinstance(self.found, kind)), None)
        return None if self.saved else kinds.kind_of(self.found)

    @property
    def needs_text(self) -> bool:
        """A bare transformers model can also take rows that are tokenized already."""
        return (
            self.is_chat
            or isinstance(self.found, TextClassifier)
            or (
                self.is_transformers
                and not isinstance(self.found, nn.Module)
                and self.task not in (IMAGE, IMAGE_VECTORS)
            )
        )

    def pretrained(self, task: str, options: RunOptions, device: torch.device, teacher: Any = None) -> Any:
        """A transformers model for the task. A student that has no tokenizer or processor takes its `teacher`'s."""
        found, trained, trust = self.found, self.option != "student", options.trust_remote_code
        if isinstance(found, NETWORKS[task]):
            return found.copied_to(device)
        images = (IMAGE, IMAGE_VECTORS)
        if self.task and (self.task in images) != (task in images):
            raise TuteeError(f"{self.name} reads {'text, not images' if task in images else 'images, not text'}.")
        if not self.is_transformers and self.task != TEXT_VECTORS:
            raise TuteeError(f"For {task}, {flag(self.option)} must be a transformers model, its name or its folder.")
        if task in images:
            spare = getattr(teacher, "processor", None)
            loaded = vision.load(found, head=task == IMAGE, trained=trained, trust=trust, spare_processor=spare)
            network = NETWORKS[task](*loaded, self.name, device)
            if isinstance(network, ImageEmbedder) and isinstance(found, str):
                network.load_projection(Path(found))
            return network
        spare = getattr(teacher, "tokenizer", None)
        if task == TEXT_VECTORS:
            return TextEmbedder(sentences.load(found, trust, spare), self.name, device, options.max_length)
        if kinds.is_a(found, "SentenceTransformer"):
            found = found[0].auto_model, found.tokenizer
        head = "Token" if task == TAGGING else "Sequence"
        model, tokenizer = hub.load(found, trained=trained, trust_remote_code=trust, spare_tokenizer=spare, head=head)
        if trained and task == TEXT and model.config.num_labels == 1:
            raise TuteeError(f"{self.name} has one output, so it is a regressor or a ranker, not a classifier.")
        if task == REGRESSION and isinstance(found, str):
            sentences.note_activation(model, kinds.stored_json(found, "config_sentence_transformers.json"))
        return NETWORKS[task](model, tokenizer, self.name, device, options.max_length)

    def open(self, options: RunOptions, device: torch.device, task: str | None, teacher: Any = None) -> Predictor:
        """A classifier. The user's torch objects are copied, so they stay as they were."""
        found = self.found
        if isinstance(found, Network):
            return found.copied_to(device)
        if self.task == DIFFUSION:
            raise TuteeError(
                f"{self.name} is a diffusion model, which only `tutee train` takes. Sample it with diffusers."
            )
        if self.is_api:
            raise TuteeError(f"{self.name} is behind an API, so it can only be a teacher.")
        if self.is_transformers and task in (TEXT, IMAGE):
            return self.pretrained(task, options, device, teacher)
        if self.is_transformers and not isinstance(found, nn.Module):
            raise TuteeError(f"{self.name} reads images. Give a folder of them.")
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


def task_of(models: Sequence[Named], task: str | None, labels: Any = None) -> str | None:
    """The task as given, or as the first model tells it. A chat model that is given `labels` classifies."""
    if not task and models:
        task = TEXT if labels and models[0].is_chat else CAUSAL if models[0].is_api else models[0].task
    if task not in (TEXT, CAUSAL, SEQ2SEQ) and (api := next((model for model in models if model.is_api), None)):
        raise TuteeError(f"{api.name} can classify texts, with --labels, or answer prompts. It cannot teach {task}.")
    if task not in (None, *CLASSIFIERS) and len(models) > 1:
        raise TuteeError("An ensemble can be made of classifiers only. Give one model as --teacher.")
    return task


def open_saved(folder: Path, config: dict[str, Any], factory: Any, **settings: Any) -> ModuleClassifier:
    files.refuse_newer(config["tutee_format"], FORMAT, folder)
    if not config.keys() >= {"classes", "multi_label", "feature_columns", "factory", "layers"} and "mlp" not in config:
        raise TuteeError(f"{folder / 'config.json'} is damaged: it lacks some of what Tutee wrote there.")
    if "mlp" not in config:
        return ModuleClassifier.restore(folder, config, specs.function(factory, "factory"), **settings)
    try:
        return MLPClassifier(MLP.load(folder), folder.absolute().name, settings["device"])
    except (OSError, RuntimeError, SafetensorError) as error:
        raise TuteeError(f"The weights in {folder} cannot be loaded ({cause(error)}).") from None
