"""A language model as teacher: its targets and its answers, each computed once where the disk allows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from tutee import processes, progress
from tutee.data.examples import Example
from tutee.data.inputs import tensor_bytes
from tutee.errors import TuteeError
from tutee.losses import draw_tokens, forward_kl, hard_term
from tutee.losses.fused import map_logits
from tutee.models import hub
from tutee.models.dialect import Dialect
from tutee.models.fingerprint import fingerprint
from tutee.models.generation import Decoding, generate_batches, room_for
from tutee.models.hardware import Arithmetic, cast, cast_on_use
from tutee.models.language import LanguageModel
from tutee.models.memory import release_memory, within_memory
from tutee.models.sharding import shard_frozen
from tutee.teachers.cache import RaggedCache
from tutee.teachers.targets import DRAWS, LIKELIHOODS, STATES, Form, Targets, TokenTeacher

DRAW_BYTES = 56
"""For each token. The rest of 64 is left for a row's key and offset."""
BF16_TOLERANCE = 0.005
"""The mean KL from fp32 to bf16, in nats a token."""


class LanguageTeacher(TokenTeacher):
    """Its body can leave memory, and comes back when something is asked that the cache lacks."""

    def __init__(
        self, open_model: Callable[[], LanguageModel], root: Path, shard_on: torch.device | None = None
    ) -> None:
        """A model to `shard_on` a kind of device is opened on the CPU."""
        self._open, self.sharded = open_model, shard_on is not None
        self._model: LanguageModel | None = open_model()
        super().__init__(root, shard_on or self.model.device)
        self.name, self.parameters = self.model.name, self.model.model.num_parameters()
        self.fingerprint, self._stored_as = self._fingerprint(self.model), self.model.model.dtype

    @staticmethod
    def _fingerprint(model: LanguageModel) -> str:
        return fingerprint(model.model, hub.settings_text(model.model), model.fused, model.vocabulary)

    @property
    def model(self) -> LanguageModel:
        if self._model is None:
            self._model = self._open()
            if self._fingerprint(self._model) != self.fingerprint:
                raise TuteeError(f"{self.name} has changed since this run began. Run again.")
            self._compute_in(self.precision)
        return self._model

    def as_stored(self) -> LanguageModel:
        """With its weights not rounded to the precision that it runs in, to cut a student from."""
        return self.model if self._stored_as in (self.dtype, torch.bfloat16) else self._open()

    def release(self) -> None:
        """Only the head stays."""
        self._model = self._model if self.sharded else None
        release_memory()

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    def _compute_in(self, precision: str) -> None:
        self.precision = precision
        cast(self.model.parameters(), self.dtype)
        self.model.requires_grad_(False)
        self.model.arithmetic = replace(self.model.arithmetic, precision=precision)

    def settle(self, precision: str, sample: Sequence[Example], columns: np.ndarray | None) -> None:
        """Choose the precision, and lay the head out for a student with these `columns`."""
        if precision == "auto":
            precision = Arithmetic.choose(self.device, "auto", self.parameters).precision
            trusted = precision == "fp32" or (self.sharded and self._stored_as == torch.bfloat16)
            precision = precision if trusted or self._agrees_in_bf16(sample) else "fp32"
        self._compute_in(precision)
        if self.sharded:
            [blocks] = hub.stacks(self.model.model).values()
            shard_frozen(list(blocks), self.device)
            self.model.to(self.device).arithmetic = replace(self.model.arithmetic, device=self.device)
        head = self.model.head
        if head.weight is not None:
            # In fp32 the mean row comes off: it shifts all logits alike, in GPT-2 by more than bf16 can bear.
            centred = precision == "fp32" and not head.soft_cap
            head = replace(head, weight=head.weight - head.weight.mean(0) if centred else head.weight.clone())
        self.own_head = self.head = head
        self.vocabulary = self.model.vocabulary
        self.width = self.vocabulary if head.weight is None else head.weight.shape[1]
        if columns is not None and not np.array_equal(columns, np.arange(self.vocabulary)):
            self.head = replace(head, columns=torch.from_numpy(columns).to(self.device))

    @processes.once
    def _agrees_in_bf16(self, sample: Sequence[Example]) -> bool:
        known = RaggedCache.of(self.root, fingerprint(self.fingerprint, STATES), "bf16")
        if not known.info.get("agrees_with_fp32"):
            outputs, model = [], self.model
            for dtype in (torch.bfloat16, torch.float32):
                with torch.no_grad(), cast_on_use(model, dtype), model.arithmetic.active():
                    head = model.head
                    weight = head.weight if head.weight is None else head.weight.to(dtype)
                    outputs.append((model(sample).states, replace(head, weight=weight)))
            if not map_logits(lambda own, theirs, _: forward_kl(own, theirs), *outputs).mean() <= BF16_TOLERANCE:
                return False
            known.note(agrees_with_fp32=True, name=self.name, precision="bf16", paid=False, holds=STATES)
        return True

    def _layout(self, form: Form) -> tuple[torch.dtype, int]:
        if form.name == DRAWS:
            columns = self.vocabulary if self.head.columns is None else len(self.head.columns)
            dtype = torch.uint16 if columns <= 1 << 16 else torch.int32
            return dtype, DRAW_BYTES // dtype.itemsize
        return (self.dtype, self.width) if form.name == STATES else (torch.float32, 1)

    def _compute(self, examples: Sequence[Example], form: Form) -> Iterator[tuple[int, Targets]]:
        model = self.model

        def read(group: np.ndarray) -> tuple[Tensor, Tensor, Sequence[Tensor]]:
            part = [examples[index] for index in group]
            with torch.no_grad(), model.arithmetic.active():
                states, features = model(part)
                # On a GPU the look would stall a step, whose loss shows it anyway.
                if states.is_cpu or form.name == DRAWS:
                    self._refuse_not_finite(states)
                return states, features, self._in_form(states, part, form).split([len(own.places) for own in part])

        for group, (states, features, values) in within_memory(model.passes(examples), read):
            part = [examples[index] for index in group]
            apart = [None] * len(part) if features is states else features.split([len(e.ids) for e in part])
            self.computed += len(part)
            yield from zip(group.tolist(), map(Targets, values, apart), strict=True)

    def _in_form(self, states: Tensor, examples: Sequence[Example], form: Form) -> Tensor:
        dtype, count = self._layout(form)
        if form.name == DRAWS:
            seeded = (np.random.default_rng(list(e.key())).random(len(e.places), np.float32) for e in examples)
            offsets = torch.from_numpy(np.concatenate(list(seeded))).to(self.device)
            states = map_logits(
                lambda logits, _, at: draw_tokens(logits, count, offsets[at], form.temperature), (states, self.head)
            )
        elif form.name == LIKELIHOODS:
            labels = torch.from_numpy(np.concatenate([example.labels for example in examples])).to(self.device)
            states = -map_logits(lambda logits, _, at: hard_term(logits, labels[at]), (states, self.own_head))[:, None]
        return states.to(dtype)

    def answers(
        self,
        dialect: Dialect,
        prompts: Sequence[np.ndarray],
        decoding: Decoding,
        seed: int,
        keep_states: bool = False,
        draws: Sequence[int] = (),
    ) -> list[np.ndarray]:
        """Each is stored as it finishes. With `keep_states`, so are its word-level targets, from the same pass.

        Equal prompts get one answer, unless their numbers in `draws` differ.
        """
        settings = [
            asdict(decoding),
            dialect.stops,
            dialect.limit,
            dialect.start,
            dialect.forced,
            seed if decoding.temperature else None,
        ]
        cache, states = self._cache("answers", *settings), self.cache(Form())
        keys = [xxh3_128_digest(p.data, draw) for p, draw in zip(prompts, draws or [0] * len(prompts), strict=True)]
        found = {key: np.frombuffer(stored, np.int32) for key in keys if (stored := cache.get(key)) is not None}
        owned = processes.owns(np.frombuffer(b"".join(keys), np.uint8))
        missing = {key: p for key, p, own in zip(keys, prompts, owned, strict=True) if own and key not in found}
        names, asked, new, cache.first = list(missing), list(missing.values()), {}, states
        seeds = [(seed, xxh3_64_intdigest(key)) for key in names]
        with self._working(), cache.writing(), progress.bar("The teacher answers", len(asked)) as advance:
            for batch in (
                generate_batches(self.model, dialect, asked, decoding, seeds=seeds, keep_states=keep_states)
                if asked
                else ()
            ):
                for answer in batch:
                    new[names[answer.row]] = answer.ids
                    if answer.states is not None:
                        prompt = room_for(dialect, asked[answer.row], decoding.max_new_tokens)[0]
                        key = dialect.example([prompt], [answer.ids]).key()
                        states.put({key: tensor_bytes(answer.states.to(self.dtype)).tobytes()})
                cache.put({names[answer.row]: answer.ids.tobytes() for answer in batch})
                self.generated += len(batch)
                advance(len(batch))
        new |= {key: found[key] for key, own in zip(keys, owned, strict=True) if own and key in found}
        for part in processes.gathered(new):
            found |= part
        for own in (cache, states):
            own.refreshed()
        return [found[key] for key in keys]
