"""Early exits: a model's first blocks, followed by a copy of what comes after its last. Each is an ordinary model."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from tutee.errors import TuteeError, cause
from tutee.models import hub
from tutee.students.anatomy import Anatomy

NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.LayerNorm, nn.GroupNorm)
POOLS = (nn.Flatten, nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d)


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


class Stack:
    """A model's blocks: the list of modules that holds most of its weights."""

    def __init__(self, model: nn.Module, name: str) -> None:
        self.model, self.name = model, name
        lists = {path: own for path, own in model.named_modules() if isinstance(own, nn.ModuleList | nn.Sequential)}
        found = [(path, *self._blocks(own, not path)) for path, own in lists.items()]
        found = [own for own in found if len(own[1]) > 1]
        if not found:
            raise TuteeError(
                f"{name} has no stack of blocks. Keep two or more in an nn.Sequential or an nn.ModuleList."
            )
        self.path, self.starts, self.tail = max(found, key=lambda own: _size(lists[own[0]]))
        self.depth = len(self.starts)

    @staticmethod
    def _blocks(modules: Any, is_whole: bool) -> tuple[list[int], int]:
        """Where each block starts, and where the layers that make the answer do. A norm belongs to the layer before."""
        starts = [
            place
            for place, own in enumerate(modules)
            if _size(own) and not isinstance(own, (*NORMS, nn.Embedding, nn.PReLU))
        ]
        pools = [place for place, own in enumerate(modules) if isinstance(own, POOLS) and starts and place > starts[0]]
        tail = min([*pools, *starts[-1:] * is_whole, len(modules)])
        return [place for place in starts if place < tail], tail

    def _kept(self, model: nn.Module, blocks: int) -> nn.Module:
        stack, end = model.get_submodule(self.path), [*self.starts, self.tail][blocks]
        kept = [(name, own) for place, (name, own) in enumerate(stack._modules.items()) if not end <= place < self.tail]
        numbered = all(name.isdigit() for name, _ in kept)
        stack._modules = OrderedDict((str(place) if numbered else name, own) for place, (name, own) in enumerate(kept))
        return model

    def shortened(self, blocks: int) -> Any:
        """A copy that may not run yet, as its last layers may expect another width."""
        model: Any = self._kept(copy.deepcopy(self.model), blocks)
        if hub.is_transformers(model):
            config = model.config
            if config.model_type == "resnet" and self.path.endswith("stages"):
                config.depths, config.hidden_sizes = config.depths[:blocks], config.hidden_sizes[:blocks]
                config.stage_names, config.out_indices = config.stage_names[: blocks + 1], [blocks]
            elif (anatomy := Anatomy.of(self.model)) and anatomy.depth == self.depth:
                return copy.deepcopy(anatomy.view(range(blocks)))
            else:
                raise TuteeError(
                    f"A {type(model).__name__} cannot be saved with fewer blocks, so it has no early exit."
                )
        return model

    def exit(self, blocks: int, run: Callable[[Any], Any]) -> Any:
        """It shares every layer up to its last block with the whole model. `run` calls a model on a few rows."""
        model, order = self.shortened(blocks), list[str]()
        last = model.get_submodule(self.path)[[*self.starts, self.tail][blocks] - 1]
        with ExitStack() as hooks, torch.no_grad():
            for path, module in model.named_modules():
                hooks.enter_context(module.register_forward_pre_hook(_refit))
                hooks.enter_context(module.register_forward_hook(lambda *_, path=path: order.append(path)))
            try:
                run(model)
            except TuteeError as error:
                raise TuteeError(
                    f"{self.name} does not run with only {blocks} of its blocks ({cause(error.__cause__ or error)})."
                ) from error
        done = order[: 1 + max(n for n, path in enumerate(order) if model.get_submodule(path) is last)]
        again = set(order[len(done) :])  # such as one activation that also serves the head
        for path in (path for path in reversed(done) if path != self.path):
            shared = self.model.get_submodule(path)
            if model.get_submodule(path) is not shared and (path not in again or _size(shared)):
                model.set_submodule(path, shared)
        for depth in range(self.path.count(".") + 2):  # what the modules around the stack hold, such as a class token
            own, whole = (root.get_submodule(".".join(self.path.split(".")[:depth])) for root in (model, self.model))
            own._parameters.update(whole._parameters)
        return model


def _resize(module: Any, width: int) -> None:
    if isinstance(module, nn.Linear):
        module.in_features, weight = width, torch.empty(module.out_features, width)
        module.weight = nn.Parameter(nn.init.uniform_(weight, -(width**-0.5), width**-0.5).to(module.weight))
    elif isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.LayerNorm):
        fresh = type(module)(width, eps=module.eps).to(module.weight).train(module.training)
        vars(module).update({name: value for name, value in vars(fresh).items() if "hook" not in name})


def _refit(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """Give a layer new weights if it now reads another width."""
    if inputs and isinstance(module, (nn.Linear, *NORMS)) and module.weight is not None:
        width = inputs[0].shape[-1 if isinstance(module, nn.Linear | nn.LayerNorm) else 1]
        if width != module.weight.shape[-1]:
            _resize(module, width)


def fitted_to(model: nn.Module, blocks: int, weights: Mapping[str, Tensor]) -> nn.Module:
    """A saved exit's shape, from the whole model as its code builds it."""
    model = Stack(model, type(model).__name__).shortened(blocks)
    for path, module in model.named_modules():
        if (stored := weights.get(f"{path}.weight")) is not None and stored.shape != module.weight.shape:
            _resize(module, stored.shape[-1])
    return model
