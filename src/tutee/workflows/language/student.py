"""The untrained language student: cut from the teacher, and made ready to train."""

import math
from typing import Any

import numpy as np
import torch
from torch import nn

from tutee.errors import TuteeError
from tutee.models.hardware import Arithmetic, cast, free_memory, seeded
from tutee.models.language import LanguageModel
from tutee.options import MASKED, TrainOptions
from tutee.students import cut, lora
from tutee.students.importance import important_layers
from tutee.workflows.language.measure import latencies
from tutee.workflows.language.scene import LanguageScene
from tutee.workflows.student import DEFAULT_SPEEDUP

ACTIVATION_BYTES = {"bf16": 8, "fp32": 14}
"""Kept for the backward pass, for each output of a linear layer."""


def layers_to_keep(scene: LanguageScene, options: TrainOptions, rows: np.ndarray) -> list[int]:
    assert scene.teacher
    teacher = scene.teacher.model
    if options.kept_layers:
        return options.kept_layers
    if options.student_parameters:
        count = cut.within_parameters(teacher.model, options.student_parameters)
    else:
        count = options.student_layers or _depth_for_speed(scene, teacher, options, rows)
    if count >= (depth := cut.depth(teacher.model)):
        raise TuteeError(f"The teacher has {depth} layers. Give --student-layers below that.")
    return cut.evenly(count, depth) if scene.kind == MASKED else important_layers(teacher, scene.sample(rows), count)


def _depth_for_speed(scene: LanguageScene, teacher: LanguageModel, options: TrainOptions, rows: np.ndarray) -> int:
    """Time grows evenly with depth, so the whole teacher and one layer of it tell the rest."""
    depth, speedup = cut.depth(teacher.model), options.speedup or DEFAULT_SPEEDUP
    one = teacher.with_model(cut.cut(teacher.model, [0]))
    timed = latencies(scene, scene.typical(rows), {"teacher": teacher, "student": one})
    slow, fast = timed["teacher"], timed["student"]
    if slow / fast >= speedup:
        return min(depth - 1, 1 + math.floor((slow / speedup - fast) / (slow - fast) * (depth - 1)))
    reached = f"One layer of the teacher is {slow / fast:.1f} times faster, not {speedup:g}."
    if options.speedup:
        raise TuteeError(f"{reached} Lower --speedup, or name a narrower model with --student.")
    scene.note(reached)
    return 1


def cut_student(teacher: LanguageModel, layers: list[int]) -> LanguageModel:
    name = f"{teacher.name}, cut to {len(layers)} of {cut.depth(teacher.model)} layers"
    return LanguageModel(cut.cut(teacher.model, layers), teacher.tokenizer, name, teacher.kind, teacher.device)


def make_trainable(student: LanguageModel, options: TrainOptions, pass_tokens: int) -> Any:
    """Weights that train are fp32. Returns peft's wrapper under LoRA, whose frozen weights may stay in bf16."""
    model = student.model.requires_grad_(True)
    student.arithmetic = Arithmetic.choose(student.device, options.precision, model.num_parameters())
    student.dropout = options.dropout
    with seeded(options.seed):
        wrapper = lora.adapt(model, options.lora) if options.lora else None
    low = student.arithmetic.precision == "bf16"
    cast((p for p in model.parameters() if p.requires_grad or not low or p.dtype != torch.bfloat16), torch.float32)
    student.recompute = _short_of_memory(student, pass_tokens) if options.recompute is None else options.recompute
    return wrapper


def _short_of_memory(student: LanguageModel, tokens: int) -> bool:
    head = student.model.get_output_embeddings()
    layers = (m for m in student.model.modules() if m is not head and not isinstance(m, nn.Embedding))
    outputs = sum(getattr(layer, "out_features", 0) or getattr(layer, "nf", 0) for layer in layers)
    # Gradients, Adam's two moments and the cast weights are still to come.
    state = sum((14 if parameter.requires_grad else 2) * parameter.numel() for parameter in student.parameters())
    return state + tokens * outputs * ACTIVATION_BYTES[student.arithmetic.precision] > 0.8 * free_memory(student.device)
