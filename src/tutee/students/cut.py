"""A student made of some of the teacher's layers, heads and units."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tutee.errors import TuteeError
from tutee.students.anatomy import Anatomy, Shape
from tutee.students.families import Rule

Outputs = Callable[[Any], Iterator[Tensor]]
"""Runs a model on the user's rows, a few at a time."""

RIDGE, MAX_REFITTED = 1e-2, 1 << 29
"""The second limits the covariances that are held at once, in numbers."""


def anatomy_of(teacher: Any) -> Anatomy:
    if anatomy := Anatomy.of(teacher):
        return anatomy
    raise TuteeError(f"A student cannot be cut from this {type(teacher).__name__}. Name one with --student.")


def cut(teacher: Any, shape: Shape, outputs: Outputs | None = None) -> Any:
    """An ordinary model of the teacher's family. Without `outputs` it keeps the first units, to be timed."""
    shown = anatomy_of(teacher).view(shape.layers)
    anatomy = anatomy_of(shown)
    blank = anatomy.blank(shape.width, shape.units)
    weights = shown.state_dict()
    if shape[1:] == anatomy.whole[1:]:
        return anatomy.filled(blank, copy.deepcopy(weights))
    narrowing = _Narrowing(anatomy, blank)
    if outputs:
        narrowing.study(outputs)
    return anatomy.filled(blank, {name: narrowing.narrowed(name, tensor) for name, tensor in weights.items()})


def _input_axis(module: nn.Module) -> int | None:
    """Of the weight of a layer that mixes its inputs. GPT-2 stores its linear layers transposed."""
    return 1 if isinstance(module, nn.Linear | nn.Conv2d) else 0 if type(module).__name__ == "Conv1D" else None


class _Narrowing:
    def __init__(self, anatomy: Anatomy, blank: Any) -> None:
        self.anatomy = anatomy
        self.sizes = {name: tensor.shape for name, tensor in blank.state_dict().items()}
        rules = anatomy.rules()
        self.modules = dict(anatomy.model.named_modules(remove_duplicate=False))
        self.rules: dict[str, Rule] = {path: anatomy.rule_of(path, rules) for path in self.modules}
        self.scores: dict[str, Tensor] = {}
        self.moments: dict[str, Tensor] = {}
        self.refitted: dict[str, Tensor] = {}
        self.readers = {
            path: axis
            for path, module in self.modules.items()
            if (axis := _input_axis(module)) is not None
            and self.sizes[f"{path}.weight"][axis] < module.weight.shape[axis]
        }
        """The layers that lose some of their inputs."""

    def study(self, outputs: Outputs) -> None:
        """Score each unit by how far the outputs move when it is turned down, and note how inputs vary together.

        For a random direction in the outputs, a gate's squared gradient is on average its whole effect on them.
        """
        model, random = self.anatomy.model, torch.Generator().manual_seed(0)
        weights = [self.modules[path].weight for path in self.readers]
        with ExitStack() as undo, torch.enable_grad():
            for weight in weights:
                undo.callback(weight.requires_grad_, weight.requires_grad)
                weight.requires_grad_()
            room = MAX_REFITTED
            for path, axis in self.readers.items():
                weight = self.modules[path].weight
                if weight.ndim == 2 and (room := room - weight.shape[axis] ** 2) >= 0:
                    undo.enter_context(self.modules[path].register_forward_pre_hook(partial(self._note, path)))
            for output in outputs(model.eval()):
                along = (output * torch.randn(output.shape, generator=random).to(output)).sum()
                gates: dict[str, Any] = defaultdict(float)
                gradients = torch.autograd.grad(along, weights, materialize_grads=True)
                for (path, axis), weight, gradient in zip(self.readers.items(), weights, gradients, strict=True):
                    group, effect = self.rules[path].reads, (weight.detach() * gradient).float().movedim(axis, 0)
                    members = self.anatomy.members(group) or len(effect)
                    gates[group] += effect.reshape(members, -1).sum(1)
                self.scores = {group: self.scores.get(group, 0) + gate.square() for group, gate in gates.items()}

    def _note(self, path: str, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        with torch.autocast(inputs[0].device.type, enabled=False):
            x = inputs[0].detach().float().flatten(0, -2)
            x = nn.functional.pad(x, (0, 1), value=float(getattr(module, "bias", None) is not None))
            self.moments[path] = self.moments.get(path, 0) + x.T @ x

    def _kept(self, group: str, size: int, new_size: int, parts: int = 1) -> Tensor:
        members = self.anatomy.members(group) or size
        each = size // parts // members
        scores = self.scores.get(group, torch.zeros(members)).cpu()
        kept = scores.argsort(descending=True, stable=True)[: new_size // parts // each].sort().values
        return torch.arange(size).view(parts, members, each)[:, kept].flatten()

    def _refit(self, path: str) -> None:
        """What the dropped inputs gave is put on the kept ones and the bias, as far as least squares can tell it."""
        module, axis, moments = self.modules[path], self.readers[path], self.moments.pop(path).cpu().double()
        weight, bias = module.weight.detach().cpu().movedim(axis, 0), getattr(module, "bias", None)
        inputs = self._kept(self.rules[path].reads, len(weight), self.sizes[f"{path}.weight"][axis])
        kept = torch.cat([inputs, torch.tensor([len(weight)])])
        lost = nn.functional.pad(weight.double(), (0, 0, 0, 1)).index_fill(0, kept, 0)
        known = moments[kept][:, kept]
        known.diagonal().add_(RIDGE * known.diagonal().median() + 1e-9)
        gain = torch.linalg.solve(known, moments[kept] @ lost).to(weight.dtype)
        self.refitted = {f"{path}.weight": weight.index_add(0, kept[:-1], gain[:-1]).movedim(0, axis)}
        if bias is not None:
            self.refitted[f"{path}.bias"] = bias.detach().cpu() + gain[-1]

    def narrowed(self, name: str, tensor: Tensor) -> Tensor:
        path = name.rpartition(".")[0]
        # An output layer that is the embeddings must stay them.
        if path in self.moments and not self._is_tied(path):
            self._refit(path)
        tensor, rule = self.refitted.get(name, tensor).to(tensor.device), self.rules[path]
        for axis, (size, new_size) in enumerate(zip(tensor.shape, self.sizes[name], strict=True)):
            if new_size < size:
                reads = name.endswith(".weight") and axis == self.readers.get(path)
                kept = self._kept(
                    *((rule.reads, size, new_size) if reads else (rule.writes, size, new_size, rule.parts))
                )
                tensor = tensor.index_select(axis, kept.to(tensor.device))
        return tensor.clone(memory_format=torch.contiguous_format)

    def _is_tied(self, path: str) -> bool:
        weight = self.modules[path].weight
        return sum(getattr(module, "weight", None) is weight for module in self.modules.values()) > 1
