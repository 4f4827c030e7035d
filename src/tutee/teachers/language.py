"""A language model as teacher: its targets and its answers, each computed once where the disk allows."""

import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from tutee import progress
from tutee.data.examples import Example
from tutee.data.inputs import tensor_bytes
from tutee.errors import TuteeError
from tutee.losses import draw_tokens, forward_kl, hard_term
from tutee.losses.fused import map_logits
from tutee.models import hub
from tutee.models.dialect import Dialect
from tutee.models.fingerprint import fingerprint
from tutee.models.generation import Decoding, generate, room_for
from tutee.models.hardware import Arithmetic, cast, cast_on_use, release_memory
from tutee.models.language import LanguageModel
from tutee.teachers.cache import RaggedCache

STATES, DRAWS, LIKELIHOODS = "last hidden states", "sampled tokens", "likelihoods"
DRAW_BYTES = 56
"""For each token. The rest of 64 is left for a row's key and offset."""
ROW_BYTES = 24
BF16_TOLERANCE = 0.005
"""The mean KL from fp32 to bf16, in nats a token."""
ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class Form:
    """What is kept of the teacher's output for each supervised token."""

    name: str = STATES
    temperature: float = 1.0
    """At which tokens are drawn."""


class Targets(NamedTuple):
    values: Tensor
    features: Tensor | None = None


class LanguageTeacher:
    """Its body can leave memory, and comes back when something is asked that the cache lacks."""

    def __init__(self, open_model: Callable[[], LanguageModel], root: Path) -> None:
        self._open, self.root = open_model, root
        self._model: LanguageModel | None = open_model()
        self.name, self.device, self.parameters = self.model.name, self.model.device, self.model.model.num_parameters()
        self.fingerprint = self._fingerprint(self.model)
        self._stored_as = self.model.model.dtype
        self.precision, self.stores = "", True
        self.reserve = 0
        """Bytes of the disk that the run needs for other things."""
        self.computed = self.generated = 0
        self.seconds = 0.0
        self._caches: dict[str, RaggedCache] = {}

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
        self._model = None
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
            precision = precision if precision == "fp32" or self._agrees_in_bf16(sample) else "fp32"
        self._compute_in(precision)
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

    def _cache(self, holds: str, *settings: object) -> RaggedCache:
        if (name := fingerprint(self.fingerprint, holds, *settings)) not in self._caches:
            facts = {"name": self.name, "precision": self.precision, "paid": False, "holds": holds}
            self._caches[name] = RaggedCache.of(self.root, name, self.precision).keeping(facts, self._has_room)
        return self._caches[name]

    def cache(self, form: Form) -> RaggedCache:
        return self._cache(form.name, *((form.temperature, self.head.columns) if form.name == DRAWS else ()))

    def room(self) -> int:
        """The bytes that a cache may take: half of what the disk can spare."""
        return (shutil.disk_usage(self.root).free - self.reserve) // 2

    def _has_room(self, size: int) -> bool:
        return size <= self.room()

    def _layout(self, form: Form) -> tuple[torch.dtype, int]:
        """The type and the number of the values kept for a token."""
        if form.name == DRAWS:
            columns = self.vocabulary if self.head.columns is None else len(self.head.columns)
            dtype = torch.uint16 if columns <= 1 << 16 else torch.int32
            return dtype, DRAW_BYTES // dtype.itemsize
        return (self.dtype, self.width) if form.name == STATES else (torch.float32, 1)

    def missing_bytes(self, examples: Iterable[Example], form: Form) -> int:
        (dtype, count), cache = self._layout(form), self.cache(form)
        return sum(len(e.places) * count * dtype.itemsize + ROW_BYTES for e in examples if e.key() not in cache)

    @contextmanager
    def _working(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self.seconds += time.perf_counter() - began

    def _compute(self, examples: Sequence[Example], form: Form) -> Iterator[tuple[int, Targets]]:
        model = self.model
        for group in model.passes(examples):
            part = [examples[index] for index in group]
            with torch.no_grad(), model.arithmetic.active():
                states, features = model(part)
                if not states.isfinite().all():
                    raise TuteeError(f"{self.name} gives NaN or infinity. Try --teacher-precision fp32.")
                values = self._in_form(states, part, form).split([len(example.places) for example in part])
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

    def fill(self, examples: Iterable[Example], count: int, form: Form) -> bool:
        """Put these examples' targets in the cache. False if the disk ran short."""
        cache, waiting = self.cache(form), iter(examples)
        with self._working(), cache.writing(), progress.bar("Asking the teacher", count) as advance:
            while not cache.full and (part := list(islice(waiting, ROWS_AT_ONCE))):
                missing = list({key: e for e in part if (key := e.key()) not in cache}.values())
                advance(len(part) - len(missing))
                for index, targets in self._compute(missing, form) if missing else ():
                    cache.put(missing[index].key(), tensor_bytes(targets.values).tobytes())
                    advance(1)
        return not cache.full

    def targets(self, examples: Sequence[Example], form: Form, cached: bool = True) -> Targets:
        """For all supervised tokens in order: from the cache, or else computed now."""
        (dtype, count), found = self._layout(form), {}
        for index, example in enumerate(examples if cached and self.stores else ()):
            if (stored := self.cache(form).get(example.key())) is not None:
                found[index] = Targets(torch.frombuffer(bytearray(stored), dtype=dtype).view(-1, count).to(self.device))
        if missing := [index for index in range(len(examples)) if index not in found]:
            with self._working():
                found |= {missing[at]: own for at, own in self._compute([examples[i] for i in missing], form)}
        values, features = zip(*(found[index] for index in range(len(examples))), strict=True)
        joined = torch.cat([part.long() for part in values] if form.name == DRAWS else values)
        return Targets(joined, None if features[0] is None else torch.cat(features))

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
        missing = {key: prompt for key, prompt in zip(keys, prompts, strict=True) if key not in found}
        if missing:
            names, asked = list(missing), list(missing.values())
            seeds = [(seed, xxh3_64_intdigest(key)) for key in names]
            with (
                self._working(),
                cache.writing(),
                states.writing(),
                progress.bar("The teacher answers", len(asked)) as advance,
            ):
                for answer in generate(self.model, dialect, asked, decoding, seeds=seeds, keep_states=keep_states):
                    found[names[answer.row]] = answer.ids
                    cache.put(names[answer.row], answer.ids.tobytes())
                    if answer.states is not None:
                        prompt = room_for(dialect, asked[answer.row], decoding.max_new_tokens)[0]
                        key = dialect.example([prompt], [answer.ids]).key()
                        states.put(key, tensor_bytes(answer.states.to(self.dtype)).tobytes())
                    self.generated += 1
                    advance(1)
        return [found[key] for key in keys]
