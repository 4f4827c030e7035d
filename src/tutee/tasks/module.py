"""Any torch module that turns tensors into logits."""

import inspect
import json
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_model, save_file
from torch import Tensor, nn

from tutee.data.inputs import Inputs
from tutee.errors import TuteeError, cause
from tutee.models import hub
from tutee.models.fingerprint import fingerprint
from tutee.models.predictor import as_logits
from tutee.tasks.classifier import Classifier

FORMAT = 1
VALUES_PER_PASS, COLLATED_ROWS = 1 << 19, 64

# A Sequential of these is saved as data, and so loads again without the user's code.
STANDARD_LAYERS = {
    name: getattr(nn, name)
    for name in (
        *("Linear", "Conv1d", "Conv2d", "LayerNorm", "BatchNorm1d", "BatchNorm2d", "Dropout", "Identity"),
        *("ReLU", "LeakyReLU", "ELU", "GELU", "SiLU", "Tanh", "Sigmoid", "LogSoftmax", "Flatten", "Unflatten"),
        *("MaxPool1d", "MaxPool2d", "AvgPool2d", "AdaptiveAvgPool2d"),
    )
}


@dataclass(frozen=True)
class Slices:
    """Batches of rows that need no grouping."""

    take: Callable[[np.ndarray], Any]
    rows_per_pass: int

    def batches(self, rows: np.ndarray, max_rows: int | None, training: bool) -> Iterator[tuple[np.ndarray, Any]]:
        size = max_rows or (len(rows) if training else self.rows_per_pass)
        # Passes of like size, so that none is a single row, which BatchNorm cannot train on.
        for positions in np.array_split(np.arange(len(rows)), -(-len(rows) // size)):
            yield positions, self.take(rows[positions])

    @classmethod
    def of(cls, tensors: Tensor | dict[str, Tensor], device: torch.device) -> "Slices":
        def take(rows: np.ndarray) -> Any:
            index = torch.from_numpy(rows)
            if isinstance(tensors, Tensor):
                return tensors.index_select(0, index).to(device)
            return {name: tensor.index_select(0, index).to(device) for name, tensor in tensors.items()}

        values = sum(tensor[0].numel() for tensor in ([tensors] if isinstance(tensors, Tensor) else tensors.values()))
        # A whole number is likely to be a token, which a model widens to a vector.
        dense = isinstance(tensors, Tensor) and tensors.is_floating_point()
        return cls(take, int(np.clip(VALUES_PER_PASS // (values if dense else 64 * values), 16, 4096)))


class ModuleClassifier(Classifier):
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

    def encode(self, inputs: Inputs) -> Slices:
        collate, device = self.collate, self.device
        if collate is None:
            return Slices.of(inputs.tensors(), device)
        from accelerate.utils import send_to_device

        items = inputs.rows()
        return Slices(lambda rows: send_to_device(collate([items[row] for row in rows]), device), COLLATED_ROWS)

    def forward(self, batch: Any) -> Tensor:
        try:
            if isinstance(batch, Mapping):
                output = self.model(**batch)
            else:
                output = self.model(*batch) if isinstance(batch, tuple) else self.model(batch)
        except (RuntimeError, TypeError, ValueError, LookupError) as error:
            given = f"{batch.dtype} of shape {tuple(batch.shape)}" if isinstance(batch, Tensor) else "these rows"
            raise TuteeError(f"{self.name} cannot read {given} ({cause(error)}).") from error
        if self.read_logits is not None:
            output = self.read_logits(output)
        elif not isinstance(output, Tensor):
            output = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
        if not isinstance(output, Tensor):
            raise TuteeError(f"{self.name} returns neither logits nor something with .logits. Give --read-logits.")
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
        return fingerprint(self.model, self.collate, self.read_logits, self.output, self.multi_label)

    def columns(self) -> tuple[list[Any] | None, dict[Any, bool]]:
        return self.feature_columns, {}

    def _config(self) -> dict[str, Any]:
        return {
            "classes": self.classes,
            "multi_label": self.multi_label,
            "feature_columns": self.feature_columns,
            "factory": self.factory,
            "layers": _describe(self.model),
        }

    def save(self, folder: Path) -> None:
        if hub.is_transformers(self.model):
            with hub.hushed():
                return self.model.save_pretrained(folder)
        # Tied weights are written under each of their names, so that a plain `load_state_dict` works.
        weights = {
            name: w.cpu().clone(memory_format=torch.contiguous_format) for name, w in self.model.state_dict().items()
        }
        save_file(weights, folder / "model.safetensors")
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
            load_model(model, folder / "model.safetensors")
        except Exception as error:  # safetensors has no common base with torch's errors
            raise TuteeError(f"The weights in {folder} cannot be loaded ({cause(error)}).") from None
        classifier = cls(model, folder.absolute().name, **settings)
        classifier.classes, classifier.multi_label = config["classes"], config["multi_label"]
        classifier.feature_columns = config["feature_columns"]
        return classifier

    def usage(self) -> str:
        return (
            "from safetensors.torch import load_file\n\n"
            "model = ...  # build the module as for training\n"
            'model.load_state_dict(load_file(f"{folder}/model.safetensors"))\n'
            "model.eval()"
        )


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
