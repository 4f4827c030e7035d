"""A shallower copy of a transformers teacher."""

import copy
from collections.abc import Callable
from typing import Any

from torch import nn

from tutee.errors import TuteeError


def _stack(model: Any) -> tuple[str, nn.ModuleList]:
    depth = getattr(model.config, "num_hidden_layers", None)
    stacks = [(p, m) for p, m in model.named_modules() if isinstance(m, nn.ModuleList) and len(m) == depth]
    if len(stacks) != 1 or depth == 1 or getattr(model.config, "is_encoder_decoder", False):
        raise TuteeError(f"A student cannot be cut from this {type(model).__name__}. Name one with --student.")
    return stacks[0]


def depth(model: Any) -> int:
    return len(_stack(model)[1])


def cut(teacher: Any, layers: int) -> Any:
    """The teacher's first layers and its head, as an ordinary model of its family."""
    path, stack = _stack(teacher)
    if layers >= len(stack):
        raise TuteeError(f"The teacher has {len(stack)} layers. Give --student-layers below that.")
    student = copy.deepcopy(teacher, {id(layer): None for layer in stack[layers:]})
    student.set_submodule(path, student.get_submodule(path)[:layers])
    student.config.num_hidden_layers = layers
    if getattr(student.config, "layer_types", None):
        student.config.layer_types = student.config.layer_types[:layers]
    return student


def deepest(teacher: Any, fits: Callable[[Any], bool]) -> int | None:
    """The most layers with which a student `fits`, by bisection; None if even one is too many."""
    low, high = 0, depth(teacher) - 1
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if fits(cut(teacher, middle)) else (low, middle - 1)
    return low or None
