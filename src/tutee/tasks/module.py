"""Any torch module that turns tensors into logits."""

import inspect
import json
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, load_model, save_file
from torch import Tensor, nn

from tutee.data.images import Images
from tutee.data.inputs import Inputs
from tutee.errors import TuteeError, cause
from tutee.models import hub
from tutee.models.fingerprint import fingerprint
from tutee.models.memory import is_out_of_memory
from tutee.models.pixels import Look, scaled_to
from tutee.models.predictor import as_logits
from tutee.students.exits import fitted_to
from tutee.tasks.network import Network
from tutee.tasks.slices import Slices

FORMAT = 1
COLLATED_ROWS = 64

# A Sequential of these is saved as data, and so loads again without the user's code.
STANDARD_LAYERS = {
    name: getattr(nn, name)
    for name in (
        *("Linear", "Conv1d", "Conv2d", "LayerNorm", "BatchNorm1d", "BatchNorm2d", "Dropout", "Identity"),
        *("ReLU", "LeakyReLU", "ELU", "GELU", "SiLU", "Tanh", "Sigmoid", "LogSoftmax", "Flatten", "Unflatten"),
        *("MaxPool1d", "MaxPool2d", "AvgPool2d", "AdaptiveAvgPool2d"),
    )
}


class ModuleClassifier(Network):
    def __init__(
        self,
        model: nn.Module,
        name: str,
        device: torch.device,
        collate: Callable[[list[Any]], Any] | None = None,
        read_logits: Callable[[Any], Tensor] | None = None,
    ) -> None:
        super().__init__(model.float(), name, device)
        self.collate, self.read_logits = collate, read_logits
        self.factory: str | None = None
        self.feature_columns: list[str] | None = None
        self.image_size: tuple[int, int] | None = None
        self.blocks: int | None = None
        """Of an early exit: how many of the blocks that its code builds it keeps."""
        self.gives_vectors = False

    def _look(self) -> Look:
        """A timm model states its size and normalisation. Any other reads values from 0 to 1."""
        first = next((module for module in self.model.modules() if isinstance(module, nn.Conv2d | nn.Linear)), None)
        pixels = math.prod(self.image_size or (0,))
        channels = 1 if getattr(first, "in_channels", 0) == 1 or getattr(first, "in_features", -1) == pixels else 3
        if getattr(self.model, "pretrained_cfg", None):
            from timm import data

            own = data.resolve_model_data_config(self.model)
            own["input_size"] = (channels, *(self.image_size or own["input_size"][1:]))
            own |= {name: own[name][:channels] for name in ("mean", "std")}
            return Look(data.create_transform(**own), channels)
        if self.image_size is None:
            raise TuteeError(f"The images differ in size, and {self.name} states none. Give --image-size or --collate.")
        return Look(scaled_to(self.image_size), channels)

    def _pixels(self, images: Images) -> Slices:
        """With channels last in memory, which is faster, unless the model's code cannot take that."""
        slices = Slices.of_images(images, self._look(), self.device)
        try:
            with torch.no_grad():
                self.eval()(slices.take(np.zeros(2, int)))
        except TuteeError:
            return replace(slices, taking=lambda rows: slices.take(rows).clone(memory_format=torch.contiguous_format))
        return slices

    def encode(self, inputs: Inputs) -> Slices:
        collate, device = self.collate, self.device
        if collate is None and isinstance(inputs, Images):
            return self._pixels(inputs)
        if collate is None:
            return Slices.of(inputs.tensors(), device)
        from accelerate.utils import send_to_device

        def collated(rows: np.ndarray) -> Any:
            try:
                return send_to_device(collate(inputs.take(rows).rows()), device)
            except (TypeError, ValueError, LookupError, AttributeError) as error:
                raise TuteeError(f"--collate failed on a list of {len(rows)} rows ({cause(error)}).") from error

        return Slices(collated, COLLATED_ROWS)

    def run(self, batch: Any) -> Tensor:
        try:
            if isinstance(batch, Mapping):
                output = self.model(**batch)
            else:
                output = self.model(*batch) if isinstance(batch, tuple) else self.model(batch)
        except (RuntimeError, TypeError, ValueError, LookupError) as error:
            if is_out_of_memory(error):
                raise
            given = f"{batch.dtype} of shape {tuple(batch.shape)}" if isinstance(batch, Tensor) else "these rows"
            raise TuteeError(f"{self.name} cannot read {given} ({cause(error)}).") from error
        if self.read_logits is not None:
            output = self.read_logits(output)
        elif not isinstance(output, Tensor):
            output = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
        if not isinstance(output, Tensor):
            raise TuteeError(f"{self.name} returns neither logits nor something with .logits. Give --read-logits.")
        if self.gives_vectors:
            return output.flatten(1)
        if self.output == "logits" and not self.multi_label and output.shape[1:] in ((), (1,)):
            return nn.functional.pad(output.reshape(-1, 1), (1, 0))  # one logit, for the second of two classes
        return output

    def dry_run(self, inputs: Inputs, remedy: str | None) -> int:
        """The number of classes. Given a `remedy`, a model that returns probabilities for logits is refused."""
        rows = np.arange(min(len(inputs), 16))
        encoded = self.encode(inputs.take(rows))
        with torch.no_grad():
            scores = self.eval()(encoded.take(rows))
        last = list(self.model.modules())[-1]
        sums_to_one = scores.ndim == 2 and scores.min() >= 0 and ((scores.sum(1) - 1).abs() < 1e-4).all()
        squashed = isinstance(last, nn.Sigmoid) and scores.min() >= 0 and scores.max() <= 1
        if remedy and (sums_to_one or squashed):
            raise TuteeError(f"{self.name} returns probabilities, not logits. {remedy}")
        return as_logits(scores, len(rows), self.output, self.multi_label, self.name).shape[1]

    def single_call(self, row: Inputs) -> Callable[[], Any]:
        batch = self.eval().encode(row).take(np.zeros(1, int))
        return lambda: self(batch).cpu()

    def fingerprint(self) -> str:
        sight = [self.image_size] * self.reads_images
        return fingerprint(self.model, self.collate, self.read_logits, self.output, self.multi_label, *sight)

    def columns(self) -> tuple[list[Any] | None, dict[Any, bool]]:
        return self.feature_columns, {}

    def _config(self) -> dict[str, Any]:
        return {
            "classes": self.classes,
            "multi_label": self.multi_label,
            "feature_columns": self.feature_columns,
            "image_size": self.image_size,
            "factory": self.factory,
            "layers": _describe(self.model),
        } | {name: value for name in ("blocks", "gives_vectors") if (value := getattr(self, name))}

    def save(self, folder: Path) -> None:
        if hub.is_transformers(self.model):
            with hub.hushed():
                return self.model.save_pretrained(folder)
        save_weights(self.model, folder)
        config = json.dumps({"tutee_format": FORMAT, **self._config()}, indent=1, ensure_ascii=False)
        (folder / "config.json").write_text(config, encoding="utf-8")
        return None

    @classmethod
    def restore(
        cls, folder: Path, config: dict[str, Any], factory: Callable[[], nn.Module] | None, **settings: Any
    ) -> "ModuleClassifier":
        """A saved folder names its factory, but only the user's own word imports code."""
        if factory is None and config["layers"] is None:
            raise TuteeError(
                f"{folder} holds the weights of a module with code of its own. Name the function that builds it: "
                f"--factory {config['factory'] or 'package.module:function'}."
            )
        model = factory() if factory else _build(config["layers"])
        try:
            if factory and config.get("blocks"):
                model = fitted_to(model, config["blocks"], load_file(folder / "model.safetensors"))
            load_model(model, folder / "model.safetensors")
        except Exception as error:  # safetensors has no common base with torch's errors
            raise TuteeError(f"The weights in {folder} cannot be loaded ({cause(error)}).") from None
        classifier = cls(model, folder.absolute().name, **settings)
        classifier.classes, classifier.multi_label = config["classes"], config["multi_label"]
        classifier.feature_columns, classifier.gives_vectors = config["feature_columns"], "gives_vectors" in config
        classifier.image_size = config.get("image_size") and tuple(config["image_size"])
        return classifier

    def usage(self) -> str:
        return (
            "from safetensors.torch import load_file\n\n"
            f"model = ...  # build the module as for "
            f"training{f', with its first {self.blocks} blocks' * bool(self.blocks)}\n"
            'model.load_state_dict(load_file(f"{folder}/model.safetensors"))\n'
            "model.eval()"
        )


def save_weights(model: nn.Module, folder: Path) -> None:
    """Tied weights are written under each of their names, so that a plain `load_state_dict` works."""
    weights = {name: own.cpu().clone(memory_format=torch.contiguous_format) for name, own in model.state_dict().items()}
    save_file(weights, folder / "model.safetensors")


def _describe(module: nn.Module) -> dict[str, Any] | None:
    kind = type(module)
    if module._forward_pre_hooks or module._forward_hooks:
        return None
    if kind is nn.Sequential:
        layers = {name: _describe(layer) for name, layer in module._modules.items() if layer is not None}
        return None if None in layers.values() else {"type": "Sequential", "layers": layers}
    if STANDARD_LAYERS.get(kind.__name__) is not kind:
        return None
    settings = {name: getattr(module, name) for name in inspect.signature(kind).parameters if hasattr(module, name)}
    if "bias" in settings:
        settings["bias"] = settings["bias"] is not None
    return {"type": kind.__name__, "settings": settings}


def _build(description: dict[str, Any]) -> nn.Module:
    if description["type"] == "Sequential":
        return nn.Sequential(OrderedDict((name, _build(layer)) for name, layer in description["layers"].items()))
    return STANDARD_LAYERS[description["type"]](**description["settings"])
