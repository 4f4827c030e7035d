"""One teacher or several, each asked only for the rows that its cache lacks."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import scipy

from tutee import files, processes, progress
from tutee.data.inputs import Inputs
from tutee.data.labels import class_order
from tutee.errors import TuteeError
from tutee.models.predictor import Chunk, Predictor, answering
from tutee.teachers.cache import Cache

SAMPLE_ROWS, SPOT_CHECK_ROWS = 48, 16
BLOCK_ROWS = 1024
"""A row's last digits depend on its neighbours. Blocks are stored whole, so after a kill the rest form as before."""
SAVE_SECONDS, PAID_SAVE_SECONDS = 5.0, 0.1


class CachedTeacher:
    def __init__(self, model: Predictor, root: Path, precision: str, inputs: Inputs, keys: np.ndarray) -> None:
        self.model, self.fingerprint = model, processes.once(model.fingerprint)()
        self.computed = 0
        try:
            self.precision = self._precision(root, inputs, keys) if precision == "auto" else precision
            self.cache = Cache.of(root, self.fingerprint, self.precision)
            self._spot_check(inputs, keys)
            self.cache.note(name=model.name, precision=self.precision, paid=model.paid, holds=model.holds)
            model.named_outputs, model.call_ms = (
                self.cache.info.get("named_outputs"),
                self.cache.info.get("call_ms", model.call_ms),
            )
        except OSError as error:
            raise TuteeError(f"The cache {root} cannot be written ({error.strerror}). See --cache-dir.") from None

    @processes.once
    def _precision(self, root: Path, inputs: Inputs, keys: np.ndarray) -> str:
        """bf16 if it is faster here and no output on a sample moves far."""
        if not self.model.gains_from_bf16():
            return "fp32"
        if self.model.stored_in_bf16:
            return "bf16"
        halved = Cache.of(root, self.fingerprint, "bf16")
        if not halved.info.get("agrees_with_fp32"):
            sample = inputs.take(np.argsort(keys)[:SAMPLE_ROWS])
            if not self.model.survives_rounding(*(self.model.logits(sample, p) for p in ("fp32", "bf16"))):
                return "fp32"
            halved.note(agrees_with_fp32=True)
        return "bf16"

    @processes.once
    def _spot_check(self, inputs: Inputs, keys: np.ndarray) -> None:
        """A user's code can depend on things that no fingerprint sees, so some stored rows are asked again."""
        if self.model.sealed:
            return
        stored = np.flatnonzero(self.cache.get(keys)[0])
        if len(stored):
            rows = stored[np.unique(np.linspace(0, len(stored) - 1, SPOT_CHECK_ROWS).astype(int))]
            old, new = self.cache.get(keys[rows])[1], self.model.logits(inputs.take(rows), self.precision)
            slack = (1e-4 if self.precision == "fp32" else 0.03) * (1 + np.abs(old).max())
            if old.shape != new.shape or np.abs(old - new).max() > slack:
                progress.say(f"{self.model.name} no longer gives the outputs in its cache, which starts afresh.")
                self.cache.clear()

    def logits(self, inputs: Inputs, keys: np.ndarray) -> np.ndarray:
        wanted, owners = inputs.answer_keys(keys)
        missing = np.unique(owners[~self.cache.get(wanted)[0]])
        missing = missing[np.sort(np.unique(keys[missing], return_index=True)[1])]
        # A paid teacher may count its calls, or be an API, so the first process asks it alone.
        missing = (
            missing[: len(missing) * (processes.rank() == 0)]
            if self.model.paid
            else missing[processes.owns(keys[missing])]
        )
        if len(missing):
            with self.model.hastened(inputs, self.precision):
                self._compute(inputs, keys, missing)
        self.cache.meet()
        with files.writing(self.cache.folder):
            self.cache.compact()
        self.computed += round(processes.summed([len(missing)])[0])
        if self.model.paid:
            self.model.named_outputs = processes.agreed(self.model.named_outputs)
        found, logits = self.cache.get(wanted)
        if not found.all():
            raise TuteeError(f"The cache {self.cache.folder} was cleared while in use. Run the command again.")
        return logits

    def _chunks(
        self, inputs: Inputs, keys: np.ndarray, rows: np.ndarray, advance: Callable[[int], None]
    ) -> Iterator[Chunk]:
        """Keys and logits. A paid teacher's come call by call."""
        for block in [rows] if self.model.paid else np.split(rows, range(BLOCK_ROWS, len(rows), BLOCK_ROWS)):
            asked, done = inputs.take(block), list[Chunk]()
            own = asked.answer_keys(keys[block])[0]
            for positions, logits in self.model.chunks(asked, self.precision):
                done.append((own[positions], logits))
                advance(len(positions))
                if self.model.paid:
                    yield done.pop()
            if done:
                yield np.concatenate([part for part, _ in done]), np.concatenate([part for _, part in done])

    def _compute(self, inputs: Inputs, keys: np.ndarray, rows: np.ndarray) -> None:
        unsaved: list[Chunk] = []
        saved_at, width = time.monotonic(), self.cache.width()

        def save() -> None:
            if unsaved:
                own, logits = map(np.concatenate, zip(*unsaved, strict=True))
                with files.writing(self.cache.folder):
                    if self.model.paid:
                        self.cache.note(named_outputs=self.model.named_outputs, call_ms=self.model.call_ms)
                    self.cache.put(own, logits)
                unsaved.clear()

        try:
            with answering(f"Asking {self.model.name}", inputs, rows) as advance:
                for own, logits in self._chunks(inputs, keys, rows, advance):
                    if (width := width or logits.shape[1]) != logits.shape[1]:
                        raise TuteeError(
                            f"{self.model.name} gave {width} classes before and gives {logits.shape[1]} now. "
                            "If it has changed, change its --teacher-id."
                        )
                    unsaved.append((own, logits))
                    if time.monotonic() - saved_at > (PAID_SAVE_SECONDS if self.model.paid else SAVE_SECONDS):
                        save()
                        saved_at = time.monotonic()
        finally:
            save()


class Ensemble:
    """The mean of its members' probabilities, with their classes matched by name."""

    def __init__(self, members: Sequence[CachedTeacher], classes: list[str], multi_label: bool) -> None:
        self.members, self.multi_label = members, multi_label
        self.name = " + ".join(member.model.name for member in members)
        self._orders = [class_order(m.model.classes or classes, classes, m.model.name) for m in members]

    @property
    def computed(self) -> int:
        return sum(m.computed if (bought := m.model.bought()) is None else bought for m in self.members)

    def logits(self, inputs: Inputs, keys: np.ndarray) -> np.ndarray:
        each = [m.logits(inputs, keys)[:, order] for m, order in zip(self.members, self._orders, strict=True)]
        if len(each) == 1:
            return np.ascontiguousarray(each[0])
        stacked = np.stack(each)
        if self.multi_label:
            yes, no = (scipy.special.logsumexp(scipy.special.log_expit(sign * stacked), 0) for sign in (1, -1))
            return (yes - no).astype(np.float32)
        return (scipy.special.logsumexp(scipy.special.log_softmax(stacked, -1), 0) - np.log(len(each))).astype(
            np.float32
        )
