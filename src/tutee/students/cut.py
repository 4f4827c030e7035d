"""A shallower copy of a transformers teacher. Of an encoder-decoder model, the decoder is cut."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import nn

from tutee.errors import TuteeError, listed
from tutee.models import hub

DECODER_DEPTHS = ("num_decoder_layers", "decoder_layers")


def _stack(model: Any) -> tuple[str, nn.ModuleList, str]:
    """The path of the layers, the layers, and the config's name for their number."""
    config, stacks, name = model.config, hub.stacks(model), "num_hidden_layers"
    if getattr(config, "is_encoder_decoder", False):
        name = next((name for name in DECODER_DEPTHS if hasattr(config, name) and model.can_generate()), "")
        stacks = {path: stack for path, stack in stacks.items() if "decoder" in path}
    found = [(path, stack) for path, stack in stacks.items() if len(stack) == getattr(config, name, None)]
    if len(found) != 1 or len(found[0][1]) == 1:
        raise TuteeError(f"A student cannot be cut from this {type(model).__name__}. Name one with --student.")
    return *found[0], name


def depth(model: Any) -> int:
    return len(_stack(model)[1])


def evenly(count: int, of: int) -> list[int]:
    """From the first layer to the last. Six of twelve are DistilBERT's."""
    return np.linspace(0, of - 1, count).round().astype(int).tolist()


def view(teacher: Any, layers: Sequence[int]) -> Any:
    """A model of these layers that shares its weights with the teacher, to measure and not to train."""
    path, stack, name = _stack(teacher)
    if len(layers) >= len(stack):
        raise TuteeError(f"The teacher has {len(stack)} layers. Give --student-layers below that.")
    if list(layers) != sorted(set(layers)) or layers[-1] >= len(stack):
        raise TuteeError(f"--kept-layers must rise, from 0 to at most {len(stack) - 1}. It is {listed(layers)}.")
    shared: dict[int, Any] = {id(tensor): tensor for tensor in (*teacher.parameters(), *teacher.buffers())}
    student = copy.deepcopy(teacher, shared | {id(stack[i]): None for i in range(len(stack)) if i not in layers})
    student.set_submodule(path, nn.ModuleList(student.get_submodule(path)[index] for index in layers))
    for index, layer in enumerate(student.get_submodule(path)):
        for module in layer.modules():
            if hasattr(module, "layer_idx"):  # its place in the cache of keys and values
                module.layer_idx = index
    setattr(student.config, name, len(layers))
    for key, value in vars(student.config).items():
        if "layer" in key and isinstance(value, list) and len(value) == len(stack):  # such as `layer_types`
            setattr(student.config, key, [value[index] for index in layers])
    return student


def cut(teacher: Any, layers: Sequence[int]) -> Any:
    """An ordinary model of the teacher's family. It is built from its config, as it will be when it is loaded."""
    shown = view(teacher, layers)
    weights = copy.deepcopy(shown.state_dict())
    with hub.hushed():
        student, report = type(teacher).from_pretrained(
            None, config=shown.config, state_dict=weights, output_loading_info=True, ignore_mismatched_sizes=True
        )
    if report["missing_keys"] or report["mismatched_keys"]:
        raise TuteeError(
            f"The layers {listed(layers)} of this {type(teacher).__name__} do not make a whole model. "
            "Keep its first layers with --kept-layers, or name a student with --student."
        )
    if teacher.can_generate():
        student.generation_config = shown.generation_config
    return student.to(teacher.device)


def deepest(teacher: Any, fits: Callable[[Any], bool]) -> int | None:
    """The most layers with which a student `fits`, by bisection; None if even one is too many."""
    low, high = 0, depth(teacher) - 1
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if fits(view(teacher, range(middle))) else (low, middle - 1)
    return low or None


def within_parameters(teacher: Any, budget: int) -> int:
    layers = deepest(teacher, lambda model: model.num_parameters() <= budget)
    if layers is None:
        least = view(teacher, [0]).num_parameters()
        raise TuteeError(f"One layer of the teacher has {least:,} parameters. Raise --student-parameters.")
    return layers
