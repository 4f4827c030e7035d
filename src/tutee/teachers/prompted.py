"""A chat model as a classifier: it is shown the labels and a text, and names one."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from tutee.data.inputs import Inputs, Texts
from tutee.errors import TuteeError
from tutee.models import hub
from tutee.models.choosing import Chooser
from tutee.models.dialect import Dialect
from tutee.models.fingerprint import fingerprint
from tutee.models.hardware import Arithmetic, cast, cast_for_now, has_native_bf16
from tutee.models.language import LanguageModel
from tutee.models.predictor import Chunk, Predictor, as_logits
from tutee.teachers.api import ApiChat
from tutee.teachers.chat import ENDED, OUTSIDE, Request, said

USUAL_INSTRUCTION = "Classify this text."
ANSWER_TOKENS = 24
LEAST_TEXT_TOKENS, RELATIVE_LIMIT, ROWS_AT_ONCE = 16, 2048, 8192


@dataclass(frozen=True)
class Question:
    """Paid answers are found by their prompts, so this wording is fixed."""

    labels: Sequence[str]
    instruction: str | None = None

    def about(self, texts: Sequence[str]) -> str:
        """The text comes last, so that all prompts begin alike and that part is read once."""
        plain = not any(mark in label for label in self.labels for mark in ",.\n")
        labels = f" {', '.join(self.labels)}." if plain else "".join(f"\n- {label}" for label in self.labels)
        names = ["Text"] if len(texts) == 1 else ["First text", "Second text"]
        shown = "\n".join(f"{name}: {text}" for name, text in zip(names, texts, strict=True))
        return f"{self.instruction or USUAL_INSTRUCTION}\nAnswer with one label:{labels}\n\n{shown}"


class ApiClassifier(Predictor):
    """Its answers are kept by the chat, so it needs no cache of logits."""

    paid = sealed = True

    def __init__(self, chat: ApiChat, question: Question, max_tokens: int | None = None) -> None:
        self.chat, self.question, self.name, self.classes = chat, question, chat.name, list(question.labels)
        self.max_tokens = max_tokens or ANSWER_TOKENS + max(len(label.encode()) for label in question.labels)

    def requests(self, inputs: Inputs) -> list[Request]:
        assert isinstance(inputs, Texts)
        prompts = map(self.question.about, inputs.each())
        return [Request(said(prompt), self.max_tokens, choices=self.question.labels) for prompt in prompts]

    def flaws(self, inputs: Inputs) -> list[str | None]:
        """Ask, and say for each row why it has no answer."""
        replies = self.chat.ask(self.requests(inputs))
        if times := [reply.ms for reply in replies if reply.ms]:
            self.call_ms = statistics.median(times)
        return [None if own.chances else OUTSIDE if own.ending == ENDED else own.ending for own in replies]

    def chunks(self, inputs: Inputs, precision: str = "fp32") -> Iterator[Chunk]:
        """Only for rows without a flaw."""
        found = [self.chat.stored(request).chances or {} for request in self.requests(inputs)]
        chances = [[own.get(label, 0.0) for label in self.question.labels] for own in found]
        yield np.arange(len(inputs)), as_logits(chances, len(inputs), "probabilities", False, self.name)

    def fingerprint(self) -> None:
        return None

    def bought(self) -> int:
        return self.chat.bought


class LocalClassifier(Predictor):
    sealed = True

    def __init__(self, model: LanguageModel, question: Question, max_length: int | None = None) -> None:
        self.model, self.question, self.name, self.classes = model, question, model.name, list(question.labels)
        if not has_native_bf16(model.device):
            cast(model.parameters(), torch.float32)
        self.stored_in_bf16 = model.model.dtype == torch.bfloat16
        self.dialect = Dialect(model)
        self.chooser = Chooser(model, self.dialect, question.labels)
        absolute = (
            getattr(model.model.config, "max_position_embeddings", None) or "t5" not in model.model.config.model_type
        )
        limit = (model.token_limit if absolute else RELATIVE_LIMIT) - self.chooser.depth
        frame = len(self._prompt([""]))
        if frame + LEAST_TEXT_TOKENS > limit:
            raise TuteeError(
                f"The instruction and the labels take {frame:,} tokens, and {self.name} reads {limit:,}. "
                "Shorten them, or choose another --teacher."
            )
        self.limit = min(limit, frame + (max_length or limit))

    def _prompt(self, texts: Sequence[str]) -> np.ndarray:
        return self.dialect.prompt(said(self.question.about(texts)), "The question")

    def _fitting(self, texts: Sequence[str]) -> np.ndarray:
        """The texts are cut, and never the labels."""
        longest = max(map(len, texts))
        while len(prompt := self._prompt([text[:longest] for text in texts])) > self.limit and longest:
            longest = int(longest * min(0.95, self.limit / len(prompt)))
        return prompt

    def truncated(self, inputs: Inputs) -> np.ndarray:
        assert isinstance(inputs, Texts)
        room = self.limit - len(self._prompt([""] * inputs.values.shape[1]))
        rows = inputs.each()
        return np.array([len("".join(row).encode()) >= room and len(self._prompt(row)) > self.limit for row in rows])

    def chunks(self, inputs: Inputs, precision: str = "fp32") -> Iterator[Chunk]:
        assert isinstance(inputs, Texts)
        model, before = self.model, self.model.arithmetic
        model.arithmetic = replace(before, precision=precision)
        try:
            with cast_for_now(model.parameters(), torch.bfloat16 if precision == "bf16" else torch.float32):
                for start in range(0, len(inputs), ROWS_AT_ONCE):
                    prompts = list(map(self._fitting, inputs.values[start : start + ROWS_AT_ONCE].tolist()))
                    for rows, chances in self.chooser.chances(prompts):
                        yield start + rows, as_logits(chances, len(rows), "probabilities", False, self.name)
        finally:
            model.arithmetic = before

    def single_call(self, row: Inputs) -> Callable[[], Any]:
        return lambda: self.logits(row, "bf16" if self.stored_in_bf16 else "fp32")

    def gains_from_bf16(self) -> bool:
        return Arithmetic.choose(self.model.device, "auto", self.size()[0]).precision == "bf16"

    def size(self) -> tuple[int, int]:
        return self.model.model.num_parameters(), sum(weight.nbytes for weight in self.model.parameters())

    def fingerprint(self) -> str:
        model, dialect = self.model, self.dialect
        reading = [
            self.question.about([""]),
            dialect.template,
            sorted(dialect.tokenizer.get_vocab().items()),
            self.limit,
        ]
        return fingerprint(model.model, hub.settings_text(model.model), repr(reading))
