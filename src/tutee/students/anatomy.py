"""The parts of a teacher that a student can do without, and how a model is put together from the rest."""

import copy
import re
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tutee.errors import TuteeError, listed
from tutee.models import hub
from tutee.students.families import FAMILIES, HEADS, HIDDEN, Rule

DECODER_DEPTHS = ("num_decoder_layers", "decoder_layers")
MLP_NORMS = (nn.BatchNorm1d, nn.LayerNorm)
MLP_OTHERS = (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Dropout, nn.Identity, nn.Flatten)


class Shape(NamedTuple):
    layers: Sequence[int]
    width: int
    """The hidden size, which the heads follow. Of a ResNet or an MLP, the widest layer's, which the others follow."""
    units: int
    """Feed-forward units. A size that cannot be cut is 0."""


class Anatomy(ABC):
    model: Any
    whole: Shape
    fixed: Sequence[int] = (0,)
    """The layers that Tutee never chooses to drop."""
    widths: Sequence[int] = (0,)
    """All that the family allows, rising."""

    @staticmethod
    def of(model: Any) -> "Anatomy | None":
        """None where nothing can be cut."""
        if hub.is_transformers(model):
            return _ResNet(model) if model.config.model_type == "resnet" else _Stack.find(model)
        return _Chain.find(model)

    @property
    def depth(self) -> int:
        return len(self.whole.layers)

    @abstractmethod
    def view(self, layers: Sequence[int]) -> Any:
        """A model of these layers that shares its weights with the teacher, to measure and not to train."""

    @abstractmethod
    def rules(self) -> Sequence[Rule]: ...

    def members(self, group: str) -> int | None:
        """How many a group has, where each is several units."""
        return None

    @abstractmethod
    def blank(self, width: int, units: int) -> Any:
        """A model of all the layers in another width, whose weights are only shapes."""

    @abstractmethod
    def filled(self, blank: Any, weights: dict[str, Tensor]) -> Any: ...

    def rule_of(self, path: str, rules: Sequence[Rule]) -> Rule:
        for rule in rules:
            if match := re.search(rule.path, path):
                return rule._replace(writes=match.expand(rule.writes), reads=match.expand(rule.reads))
        return Rule(path, HIDDEN, HIDDEN)

    def check(self, shape: Shape) -> None:
        layers, width, units = shape
        if list(layers) != sorted(set(layers)) or layers[-1] >= self.depth:
            raise TuteeError(f"--kept-layers must rise, from 0 to at most {self.depth - 1}. It is {listed(layers)}.")
        for option, given, own in (("width", width, self.whole.width), ("units", units, self.whole.units)):
            if given and not own:
                raise TuteeError(f"--student-{option} cannot be cut in a {type(self.model).__name__}. Leave it out.")
            if given > own:
                raise TuteeError(f"--student-{option} can be at most the teacher's, which is {own:,}.")
        if width not in self.widths:
            near = sorted(sorted(self.widths, key=lambda own: abs(own - width))[:6])
            raise TuteeError(f"--student-width cannot be {width} for this teacher. The nearest are {listed(near)}.")
        if (len(layers), width, units) == (self.depth, *self.whole[1:]):
            raise TuteeError(f"The teacher has {self.depth} layers. Give --student-layers below that.")

    def _copy_without(self, dropped: Sequence[nn.Module]) -> Any:
        shared: dict[int, Any] = {id(tensor): tensor for tensor in (*self.model.parameters(), *self.model.buffers())}
        return copy.deepcopy(self.model, shared | {id(module): None for module in dropped})


class _Configured(Anatomy):
    """A transformers model. A student is built from its config, as it will be when it is loaded."""

    def __init__(self, model: Any, depth: int) -> None:
        self.model, config = model, model.config
        self.family = family = FAMILIES.get(config.model_type)
        self.whole = Shape(range(depth), 0, 0)
        if family:
            width = int(np.max(getattr(config, family.widths[-1])))
            units = (getattr(config, family.units) or 4 * width) if family.units else 0
            self.whole = Shape(range(depth), width, units)
            steps = self.members(HEADS) or 8
            sizes = np.hstack([getattr(config, name) for name in family.widths])
            self.widths = [width * n // steps for n in range(1, steps + 1) if not (sizes * n % steps).any()]

    def rules(self) -> Sequence[Rule]:
        return self.family.rules(self.model.config) if self.family else ()

    def members(self, group: str) -> int | None:
        if self.family and self.family.heads and group.startswith(HEADS):
            return int(getattr(self.model.config, self.family.heads[-1]))
        return None

    def blank(self, width: int, units: int) -> Any:
        config = copy.deepcopy(self.model.config)
        if self.family:
            for name in (*self.family.widths, *self.family.heads):
                setattr(config, name, (np.array(getattr(config, name)) * width // self.whole.width).tolist())
            if self.family.units:
                setattr(config, self.family.units, units)
        with torch.device("meta"), hub.hushed():
            return type(self.model)(config)

    def filled(self, blank: Any, weights: dict[str, Tensor]) -> Any:
        model = self.model
        with hub.hushed():
            student, report = type(model).from_pretrained(
                None, config=blank.config, state_dict=weights, output_loading_info=True, ignore_mismatched_sizes=True
            )
        missing = report["missing_keys"]
        if getattr(model, "pooler", True) is None:
            student.pooler, missing = None, [name for name in missing if not name.startswith("pooler.")]
        if missing or report["mismatched_keys"]:
            raise TuteeError(
                f"These layers of this {type(model).__name__} do not make a whole model. "
                "Keep its first layers with --kept-layers, or name a student with --student."
            )
        if model.can_generate():
            student.generation_config = copy.deepcopy(model.generation_config)
        return student.to(model.device).eval()


class _Stack(_Configured):
    """One list of layers. Of an encoder-decoder model, it is the decoder's."""

    def __init__(self, model: Any, path: str, count_name: str) -> None:
        self.path, self.count_name, self.stack = path, count_name, model.get_submodule(path)
        super().__init__(model, len(self.stack))

    @classmethod
    def find(cls, model: Any) -> "_Stack | None":
        config, stacks, name = model.config, hub.stacks(model), "num_hidden_layers"
        if getattr(config, "is_encoder_decoder", False):
            name = next((name for name in DECODER_DEPTHS if hasattr(config, name) and model.can_generate()), "")
            stacks = {path: stack for path, stack in stacks.items() if "decoder" in path}
        found = [path for path, stack in stacks.items() if len(stack) == getattr(config, name, None)]
        return cls(model, found[0], name) if len(found) == 1 and not hasattr(config, "depths") else None

    def view(self, layers: Sequence[int]) -> Any:
        student = self._copy_without([layer for index, layer in enumerate(self.stack) if index not in layers])
        student.set_submodule(self.path, nn.ModuleList(student.get_submodule(self.path)[index] for index in layers))
        for index, layer in enumerate(student.get_submodule(self.path)):
            for module in layer.modules():
                if hasattr(module, "layer_idx"):  # its place in the cache of keys and values
                    module.layer_idx = index
        setattr(student.config, self.count_name, len(layers))
        for key, value in vars(student.config).items():
            if "layer" in key and isinstance(value, list) and len(value) == self.depth:  # such as `layer_types`
                setattr(student.config, key, [value[index] for index in layers])
        if hasattr(student.config, "stage_names"):  # the outputs of a backbone
            student.config.stage_names = student.config.stage_names[: len(layers) + 1]
            student.config.out_indices = [len(layers)]
        return student


class _ResNet(_Configured):
    """Its layers are its blocks, counted through all stages. The first of a stage changes the map's size, and stays."""

    def __init__(self, model: Any) -> None:
        self.places = [(stage, index) for stage, depth in enumerate(model.config.depths) for index in range(depth)]
        self.fixed = [number for number, (_, index) in enumerate(self.places) if index == 0]
        super().__init__(model, len(self.places))

    def view(self, layers: Sequence[int]) -> Any:
        if not set(self.fixed) <= set(layers):
            raise TuteeError(
                f"A ResNet keeps the first block of each stage, so --kept-layers needs {listed(self.fixed)}."
            )
        student, kept = self._copy_without([]), [self.places[number] for number in layers]
        for number, stage in enumerate(student.base_model.encoder.stages):
            stage.layers = nn.Sequential(*(stage.layers[index] for own, index in kept if own == number))
        student.config.depths = list(Counter(stage for stage, _ in kept).values())
        return student


class _Chain(Anatomy):
    """An MLP as a flat `nn.Sequential`. Its layers are the hidden ones, and only a square one can be dropped."""

    def __init__(self, model: nn.Sequential) -> None:
        self.model, self.names = model, list(model._modules)
        self.starts = [place for place, module in enumerate(model) if isinstance(module, nn.Linear)]
        hidden: list[Any] = [model[place] for place in self.starts[:-1]]
        self.fixed = [n for n, layer in enumerate(hidden) if n == 0 or layer.in_features != layer.out_features]
        self.whole = Shape(range(len(hidden)), max((layer.out_features for layer in hidden), default=0), 0)
        self.widths = range(min(4, self.whole.width), self.whole.width + 1)

    @classmethod
    def find(cls, model: Any) -> "_Chain | None":
        plain = type(model) is nn.Sequential and all(type(m) in (nn.Linear, *MLP_NORMS, *MLP_OTHERS) for m in model)
        return chain if plain and (chain := cls(model)).depth else None

    def view(self, layers: Sequence[int]) -> Any:
        if not set(self.fixed) <= set(layers):
            raise TuteeError(
                f"Only square layers of an MLP can be dropped, so --kept-layers needs {listed(self.fixed)}."
            )
        spans = [range(*span) for number, span in enumerate(pairwise(self.starts)) if number not in layers]
        modules = enumerate(self._copy_without([])._modules.values())
        return nn.Sequential(*(module for place, module in modules if not any(place in span for span in spans)))

    def rules(self) -> Sequence[Rule]:
        before = [sum(start <= place for start in self.starts) for place in range(len(self.names))]
        return [Rule(f"^{re.escape(name)}$", f"{n}", f"{n - 1}") for name, n in zip(self.names, before, strict=True)]

    def blank(self, width: int, units: int) -> Any:
        modules: dict[str, Any] = OrderedDict(copy.deepcopy(self.model)._modules)
        size = 0
        for place, (name, module) in enumerate(modules.items()):
            if isinstance(module, nn.Linear):
                narrow = max(1, module.out_features * width // self.whole.width)
                inputs, size = size or module.in_features, module.out_features if place == self.starts[-1] else narrow
                modules[name] = nn.Linear(inputs, size, module.bias is not None, "meta")
            elif isinstance(module, nn.LayerNorm) and size:
                modules[name] = nn.LayerNorm(size, module.eps, module.elementwise_affine, module.bias is not None)
            elif isinstance(module, nn.BatchNorm1d) and size:
                settings = (module.eps, module.momentum, module.affine, module.track_running_stats)
                modules[name] = nn.BatchNorm1d(size, *settings)
        return nn.Sequential(modules)  # type: ignore[call-overload]

    def filled(self, blank: Any, weights: dict[str, Tensor]) -> Any:
        blank.load_state_dict(weights, assign=True)
        return blank.eval()
