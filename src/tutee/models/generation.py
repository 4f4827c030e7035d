"""The one generator, for teachers, students, reports and `tutee predict`.

It draws from the model's own distribution: the top-k, penalties and lengths of a checkpoint's generation config
play no part. A row's draws follow from its seed, not from the rows beside it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tutee.data.batching import group_by_length
from tutee.data.examples import tokens, without_middle
from tutee.errors import NotFiniteError
from tutee.losses import Head, draw_tokens
from tutee.models import hub
from tutee.models.decoders import decoder
from tutee.models.dialect import Dialect
from tutee.models.hardware import cast_for_now
from tutee.models.language import LanguageModel
from tutee.models.memory import memory_for_batches, within_memory
from tutee.options import SEQ2SEQ

# (rows, tokens of prompts and answers) in a batch.
CPU_BATCH, GPU_BATCH = (128, 1 << 15), (512, 1 << 16)


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    temperature: float = 0.0
    """0 is greedy."""
    beams: int = 1
    stops: bool = True
    """False runs on to the last token, for timing."""


class Generated(NamedTuple):
    row: int
    ids: np.ndarray
    """With the end token, unless the answer was cut off."""
    states: Tensor | None = None
    """What the head read for each token, if asked for."""
    log_chances: np.ndarray | None = None
    """Of each token, in the mixture that it was drawn from."""


class Guide(NamedTuple):
    """A second model whose distribution is mixed into the draws. It shares the first one's tokenizer."""

    model: LanguageModel
    dialect: Dialect
    head: Head
    prompts: Sequence[np.ndarray]
    columns: Tensor
    share: float


@contextmanager
def inferring(model: LanguageModel) -> Iterator[None]:
    """Without gradients or dropout, and with weights that are cast once, not for every token."""
    low, training = model.arithmetic.precision == "bf16", model.training
    with torch.no_grad(), cast_for_now(model.parameters(), torch.bfloat16) if low else model.arithmetic.active():
        model.eval()
        try:
            yield
        finally:
            model.train(training)


def room_for(dialect: Dialect, prompt: np.ndarray, max_new_tokens: int) -> tuple[np.ndarray, int]:
    """The prompt, and how many tokens may follow it, within what the model can read."""
    if dialect.kind == SEQ2SEQ:
        return without_middle(prompt, dialect.limit), min(max_new_tokens, dialect.limit)
    prompt = without_middle(prompt, dialect.limit - min(max_new_tokens, dialect.limit // 2))
    return prompt, min(max_new_tokens, dialect.limit - len(prompt))


def generate(
    model: LanguageModel, dialect: Dialect, prompts: Sequence[np.ndarray], decoding: Decoding, **settings: Any
) -> Iterator[Generated]:
    return chain.from_iterable(generate_batches(model, dialect, prompts, decoding, **settings))


def generate_batches(
    model: LanguageModel,
    dialect: Dialect,
    prompts: Sequence[np.ndarray],
    decoding: Decoding,
    *,
    seeds: Sequence[Sequence[int]] = (),
    keep_states: bool = False,
    guide: Guide | None = None,
) -> Iterator[list[Generated]]:
    """Answers, batch by batch as they finish. `seeds` has one for each prompt, where tokens are drawn."""
    if not len(prompts):
        return
    prompts, most = zip(*(room_for(dialect, prompt, decoding.max_new_tokens) for prompt in prompts), strict=True)
    max_rows, max_tokens = batch_limits(model)
    sizes = np.array([len(prompt) for prompt in prompts]) + most
    groups = group_by_length(
        sizes, max_tokens // decoding.beams or 1, max_rows // decoding.beams or 1, max_tokens // 8 or 1
    )
    if decoding.beams > 1:  # a search has one limit for all its rows
        groups = [group[np.take(most, group) == limit] for group in groups for limit in set(np.take(most, group))]

    def write(group: np.ndarray) -> list[Generated]:
        own, limits = [prompts[row] for row in group], np.array(most)[group]
        with inferring(model), inferring(guide.model) if guide else nullcontext():
            if decoding.beams > 1:
                return _search(model, dialect, own, decoding, limits)
            draws = [np.random.default_rng(seeds[row]).random(limits.max()) for row in group if decoding.temperature]
            part = guide and guide._replace(prompts=[guide.prompts[row] for row in group])
            return _draw(model, dialect, own, decoding, limits, np.array(draws), keep_states, part)

    for group, found in within_memory(groups, write):
        yield [answer._replace(row=int(group[answer.row])) for answer in found]


def batch_limits(model: LanguageModel) -> tuple[int, int]:
    max_rows, max_tokens = CPU_BATCH if model.device.type == "cpu" else GPU_BATCH
    return max_rows, min(max_tokens, max(1, memory_for_batches(model.device) // 3 // _cache_bytes(model)))


def _cache_bytes(model: LanguageModel) -> int:
    """About what the keys and values of one token take."""
    config = model.model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    width = config.hidden_size * (getattr(config, "num_key_value_heads", None) or heads) // heads
    return 2 * config.num_hidden_layers * width * (2 if model.arithmetic.precision == "bf16" else 4)


def _draw(
    model: LanguageModel,
    dialect: Dialect,
    prompts: Sequence[np.ndarray],
    decoding: Decoding,
    limits: np.ndarray,
    draws: np.ndarray,
    keep_states: bool,
    guide: Guide | None,
) -> list[Generated]:
    decoders, head = [decoder(model, prompts, dialect.start, int(limits.max()))], model.head
    if guide:
        fitting = [room_for(guide.dialect, prompt, decoding.max_new_tokens)[0] for prompt in guide.prompts]
        decoders.append(decoder(guide.model, fitting, guide.dialect.start, int(limits.max())))
    shape = (len(prompts), int(limits.max()))
    ids, log_chances, lengths = np.zeros(shape, np.int32), np.zeros(shape, np.float32), limits.copy()
    states = decoders[0].states.new_empty(*shape, decoders[0].states.shape[-1]) if keep_states else None
    rows = np.arange(len(prompts))
    for step in range(shape[1]):
        logits = head(decoders[0].states)
        if step == 0 and logits.isnan().any():
            raise NotFiniteError(f"{model.name} gives NaN or infinity. Check its weights.")
        if guide:
            pair = [(own / decoding.temperature).softmax(-1) for own in (logits, guide.head(decoders[1].states))]
            logits = torch.lerp(pair[0], pair[1], guide.share).log()
        if decoding.temperature:
            offsets = torch.from_numpy(draws[rows, step]).to(logits)
            chosen = draw_tokens(logits, 1, offsets, 1.0 if guide else decoding.temperature)[:, 0]
        else:
            chosen = logits.argmax(-1)
        if step == 0 and dialect.forced is not None:
            chosen.fill_(dialect.forced)
        ids[rows, step] = chosen.cpu().numpy()
        if guide:
            log_chances[rows, step] = logits.gather(1, chosen[:, None])[:, 0].cpu().numpy()
        if states is not None:
            states[rows, step] = decoders[0].states
        stopped = rows[np.isin(ids[rows, step], dialect.stops) & decoding.stops]
        lengths[stopped] = np.minimum(lengths[stopped], step + 1)
        going = np.flatnonzero(lengths[rows] > step + 1)
        if not len(going):
            break
        # Dropping rows copies the cache and makes new shapes, so it waits for a few, unless one is out of room.
        if len(going) <= 0.85 * len(rows) or (limits[rows] <= step + 1).any():
            rows, kept = rows[going], torch.from_numpy(going).to(model.device)
            chosen = chosen[kept]
            for own in decoders:
                own.keep(kept)
        decoders[0].advance(chosen)
        if guide:
            decoders[1].advance(guide.columns[chosen])
    return [
        Generated(row, ids[row, :size], None if states is None else states[row, :size], log_chances[row, :size])
        for row, size in enumerate(lengths)
    ]


def _search(
    model: LanguageModel, dialect: Dialect, prompts: Sequence[np.ndarray], decoding: Decoding, limits: np.ndarray
) -> list[Generated]:
    """Beam search, by transformers."""
    from transformers import GenerationConfig

    inner = model.model
    ids, mask = model.padded(prompts, left=model.kind != SEQ2SEQ)
    own = inner.generation_config
    inner.generation_config = GenerationConfig(
        num_beams=decoding.beams,
        max_new_tokens=int(limits.min()),
        eos_token_id=dialect.stops,
        pad_token_id=dialect.end,
        decoder_start_token_id=dialect.start,
        forced_bos_token_id=dialect.forced,
        suppress_tokens=model.spare_columns() or None,
    )
    try:
        with hub.hushed():
            found = inner.generate(input_ids=ids, attention_mask=mask)
    finally:
        inner.generation_config = own
    answers = found[:, 1 if model.kind == SEQ2SEQ else ids.shape[1] :].cpu().numpy()
    stops = np.isin(answers, dialect.stops)
    sizes = np.where(stops.any(1), stops.argmax(1) + 1, answers.shape[1])
    return [Generated(row, tokens(answers[row, :size])) for row, size in enumerate(sizes)]
