"""The untrained language student: cut from the teacher, and made ready to train."""

import warnings
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tutee.losses import forward_kl
from tutee.losses.fused import Outputs, map_logits
from tutee.models import hub
from tutee.models.blocks import seeded
from tutee.models.hardware import Arithmetic, cast
from tutee.models.language import LanguageModel
from tutee.models.latency import median_ms
from tutee.models.memory import free_memory
from tutee.options import MASKED, SEQ2SEQ, TrainOptions
from tutee.students import lora
from tutee.workflows.language.measure import TIMED_TOKENS
from tutee.workflows.language.scene import LanguageScene
from tutee.workflows.shaping import Probe, cut_model, settle_shape

STUDIED_ROWS = 48
ACTIVATION_BYTES = {"bf16": 8, "fp16": 8, "fp32": 14}
"""Kept for the backward pass, for each output of a linear layer."""


def _plain_call(scene: LanguageScene, model: Any, rows: np.ndarray) -> Callable[[], Any]:
    """As a user runs it. transformers spends more time between tokens than Tutee's generator, and no cut saves that."""
    row = scene.typical(rows)
    read = scene.corpus.pair(row).teacher.ids if scene.kind == MASKED else scene.prompts_of(row)[1]
    ids = torch.from_numpy(read[-max(1, scene.corpus.max_length - TIMED_TOKENS) :]).long()[None].to(model.device)
    if scene.kind == MASKED:
        return lambda: model(input_ids=ids).logits[0, 0].cpu()
    count = min(TIMED_TOKENS, scene.corpus.max_length - 1)
    lengths = {"min_new_tokens": count, "max_new_tokens": count, "num_beams": 1, "do_sample": False}

    def call() -> Any:
        from transformers import DynamicCache, EncoderDecoderCache

        # Left to itself, transformers sizes T5's cache by the encoder, which a deeper decoder overruns.
        own = {"past_key_values": EncoderDecoderCache(DynamicCache(), DynamicCache())} if scene.kind == SEQ2SEQ else {}
        return model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **lengths, **own).cpu()

    return call


def language_probe(scene: LanguageScene, teacher: LanguageModel, rows: np.ndarray) -> Probe:
    sample = scene.sample(rows)

    @cache
    def whole() -> Outputs:
        return teacher(sample).states, teacher.head

    def distance(model: Any) -> float:
        rest = teacher.with_model(model)
        with teacher.arithmetic.active():
            student = rest(sample).states, rest.head
            return float(map_logits(lambda own, theirs, _: forward_kl(own, theirs), student, whole()).mean())

    def speedup(model: Any) -> float:
        cast(model.parameters(), teacher.model.dtype)
        with hub.hushed(), warnings.catch_warnings(action="ignore", category=FutureWarning):
            slow, fast = median_ms([_plain_call(scene, own, rows) for own in (teacher.model, model)], min_rounds=3)
        return slow / fast

    def outputs(model: Any) -> Iterator[Tensor]:
        for example in scene.sample(rows, STUDIED_ROWS):
            with teacher.arithmetic.active():
                states = teacher.with_model(model)([example]).states
            yield states

    # Timing a language model is slow, and a layer costs time however narrow it is, so only the shallowest is tried.
    return Probe(speedup, None if scene.kind == MASKED else distance, outputs, least_share=1, tries=1)


def cut_student(scene: LanguageScene, options: TrainOptions, rows: np.ndarray) -> tuple[LanguageModel, TrainOptions]:
    assert scene.teacher
    teacher = scene.teacher.model
    probe = language_probe(scene, teacher, rows)
    options = settle_shape(teacher.model, probe, options, scene.notes.add)
    model, name = cut_model(scene.teacher.as_stored().model, teacher.name, options, probe.outputs)
    return LanguageModel(model, teacher.tokenizer, name, teacher.kind, teacher.device), options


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
