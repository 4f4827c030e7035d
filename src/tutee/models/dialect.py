"""How one model writes a dialogue: its chat template, its end token, and which tokens are the answers."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from jinja2 import TemplateError

from tutee.data import examples
from tutee.data.dialogues import Turn
from tutee.data.examples import Example, tokens
from tutee.errors import TuteeError, cause
from tutee.models import hub
from tutee.models.language import LanguageModel
from tutee.options import CAUSAL, MASKED, SEQ2SEQ

# Stands for an answer while the template runs. It is a noncharacter, so no text means anything by it.
BLANK = "\ufdd0answer\ufdd0"
FIXED_DATE = "{% macro strftime_now(format) %}26 Jul 2024{% endmacro %}"
"""For templates that write today's, which would make every row a new one at midnight."""
PLAIN_TEMPLATE = (
    "{{ %s }}{%% for message in messages %%}{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '%s' }}{%% endfor %%}"
)


class Dialect:
    def __init__(self, model: LanguageModel, joins: bool = False) -> None:
        """A causal model without a chat template gets a plain one: with `joins`, answers follow prompts directly."""
        self.tokenizer, self.kind, self.name = model.tokenizer, model.kind, model.name
        self.vocabulary, self.limit = model.vocabulary, model.token_limit
        tokenizer, settings = self.tokenizer, getattr(model.model, "generation_config", None)
        self.opening = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
        stops = getattr(settings, "eos_token_id", None)
        stops = [tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])]
        self.stops = [token for token in dict.fromkeys(stops) if token is not None and token < self.vocabulary]
        if self.kind == MASKED and tokenizer.mask_token_id is None:
            raise TuteeError(f"The tokenizer of {self.name} has no mask token.")
        if self.kind != MASKED and not self.stops:
            raise TuteeError(f"{self.name} has no end token. Set its tokenizer's eos_token.")
        self.start: Any = getattr(settings, "decoder_start_token_id", None)
        self.forced = getattr(settings, "forced_bos_token_id", None) if self.kind == SEQ2SEQ else None
        """The first token of every answer, which for some translators names the language."""
        own = getattr(tokenizer, "chat_template", None) and tokenizer.get_chat_template()
        self.template: str = own or PLAIN_TEMPLATE % ("bos_token" if self.opening else "''", "\\n" * (not joins))
        self.end, self.lead = next(iter(self.stops), -1), ""
        if self.kind == CAUSAL:
            self._study_template()

    def _study_template(self) -> None:
        before, after = self._render([Turn("user", "a"), Turn("assistant", BLANK)], self.name)
        self.lead = " " * before.endswith(" ")  # that space is part of an answer's first token
        marks = {*self.stops, *self.tokenizer.all_special_ids, *self.tokenizer.added_tokens_decoder}
        closing = (token for token in self.plain([after])[0] if token in marks and self.text([token], True).strip())
        self.end = int(next(closing, self.end))
        self.stops = list(dict.fromkeys([self.end, *self.stops]))

    def plain(self, texts: Sequence[str], **settings: Any) -> list[np.ndarray]:
        found = self.tokenizer(
            list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False, **settings
        )
        return [tokens(ids) for ids in found["input_ids"]]

    def text(self, ids: Sequence[int] | np.ndarray, marks: bool = False) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=not marks, clean_up_tokenization_spaces=False)

    def answer_text(self, ids: np.ndarray) -> str:
        return self.text(ids[:-1] if self.ended(ids) else ids).removeprefix(self.lead)

    def ended(self, answer: np.ndarray) -> bool:
        return bool(len(answer) and answer[-1] in self.stops)

    def _render(self, turns: Sequence[Turn], place: str) -> list[str]:
        """The template's text around the blanks."""
        messages = [{"role": role, "content": text} for role, text in turns]
        try:
            text = self.tokenizer.apply_chat_template(
                messages, chat_template=FIXED_DATE + self.template, tokenize=False, enable_thinking=False
            )
        except TemplateError as error:
            if [role for role, _ in turns[:2]] == ["system", "user"]:  # some templates know no system
                return self._render([Turn("user", f"{turns[0].text}\n\n{turns[1].text}"), *turns[2:]], place)
            raise TuteeError(f"{place} does not fit the chat template of {self.name} ({cause(error)}).") from None
        if text.count(BLANK) != sum(turn == ("assistant", BLANK) for turn in turns):
            raise TuteeError(f"{place}: the chat template of {self.name} does not write each answer once.")
        return text.split(BLANK)

    def contexts(self, turns: Sequence[Turn], answered: Sequence[int], place: str) -> list[np.ndarray]:
        """The tokens before each of the `answered` turns, back to the end token of the one before."""
        blanked = [Turn("assistant", BLANK) if index in answered else turn for index, turn in enumerate(turns)]
        first, *later = self.plain([text.removesuffix(self.lead) for text in self._render(blanked, place)[:-1]])
        later = [ids[1 + np.argmax(ids[:3] == self.end) :] if self.end in ids[:3] else ids for ids in later]
        return [first if len(first) else tokens(self.opening or [self.end]), *later]

    def prompt(self, turns: Sequence[Turn], place: str) -> np.ndarray:
        """What the model reads before it answers."""
        if self.kind == SEQ2SEQ:
            return tokens(self.tokenizer("\n".join(turn.text for turn in turns), verbose=False)["input_ids"])
        return self.contexts([*turns, Turn("assistant", "")], [len(turns)], place)[0]

    def bare(self, turns: Sequence[Turn]) -> np.ndarray:
        """A prompt as raw text, to be continued."""
        return tokens(self.opening, self.plain(["\n".join(turn.text for turn in turns)])[0])

    @cached_property
    def _line_break(self) -> np.ndarray:
        return self.plain(["\n"])[0]

    def answer(self, text: str, ended: bool = True) -> np.ndarray:
        """A mark such as `</s>` in an answer stays text."""
        if self.kind == SEQ2SEQ:
            ids = tokens(self.tokenizer(text_target=text, split_special_tokens=True, verbose=False)["input_ids"])
            return ids if ended else ids[:-1]
        # On its own, a text gets a leading space from some tokenizers, which it has not got in a dialogue.
        ids, alone = self.plain([f"\n{self.lead}{text}", self.lead + text], split_special_tokens=True)
        follows = np.array_equal(ids[: len(self._line_break)], self._line_break)
        return tokens(ids[len(self._line_break) :] if follows else alone, [self.end] * ended)

    def example(self, contexts: Sequence[np.ndarray], answers: Sequence[np.ndarray]) -> Example:
        """Contexts give way where the whole is more than the model can read."""
        if self.kind == SEQ2SEQ:
            return examples.translation(examples.without_middle(contexts[0], self.limit), answers[0], self.start)
        return examples.continuation(examples.squeezed(contexts, self.limit - sum(map(len, answers))), answers)

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The marks around a masked model's input."""
        return hub.frame(self.tokenizer)

    def masked(self, block: np.ndarray, seed: Sequence[int]) -> Example:
        framed, special = tokens(self.frame[0], block, self.frame[1]), self.tokenizer.all_special_ids
        return examples.masked(framed, special, self.tokenizer.mask_token_id, self.vocabulary, seed)
