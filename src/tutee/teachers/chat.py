"""What is asked of a chat model, local or behind an API, and what comes back."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from tutee.data.dialogues import Turn

ENDED, CUT_OFF, REFUSED, EMPTY, FAILED, NOT_ASKED = "ended", "cut-off", "refused", "empty", "failed", "not asked"
REJECTED, OUTSIDE = "not accepted", "outside the labels"
_UNABLE = r"i(?: (?:can ?not|can't|won't|will not|must decline)|(?: am|'m) (?:not able|unable) to)"
_LACKS = r"i(?: (?:do not|don't) have (?:access|the (?:cap)?ability|real-time|personal\b)|'m not (?:capable|equipped))"
_SERVICES = "help|assist|provide|comply|fulfil|answer|do (?:that|this)|generate|create|write|share|support|engage|give"
REFUSAL = re.compile(
    rf"(?:(?:i'm|i am) (?:\w+ )?sorry|sorry|i apologi[sz]e|unfortunately|as an? (?:ai|language model|chatbot))\b"
    rf"[^.]{{0,160}}?\.? (?:as an? [^.]{{0,100}})?(?:{_UNABLE}(?! wait| imagine)|{_LACKS})"
    rf"|i(?:'m| am) an? [\w -]{{0,30}}\b(?:ai|chatbot)\b.{{0,200}}?\b(?:{_UNABLE}|{_LACKS})"
    rf"|{_UNABLE} (?:{_SERVICES})(?! but\b)",
    re.IGNORECASE,
)


class Request(NamedTuple):
    turns: Sequence[Turn]
    max_tokens: int
    temperature: float = 0.0
    draw: int = 0
    """Tells apart requests that are alike and should each get an answer of their own."""
    choices: Sequence[str] = ()
    """The answer must be one of these."""
    ids: Sequence[int] = ()
    """In place of turns: tokens, for each of which the server is to give its likeliest."""


class Reply(NamedTuple):
    text: str = ""
    ending: str = ENDED
    chances: dict[str, float] | None = None
    """Of the choices, if the text is one of them."""
    ms: float | None = None
    usage: Sequence[int] | None = None
    """The tokens read and written."""
    scores: Any = None
    """For each of a request's `ids`."""

    @property
    def flaw(self) -> str | None:
        """Why this is no answer to learn from."""
        if self.ending != ENDED:
            return self.ending
        text = self.text.strip()
        return EMPTY if not text else REFUSED if REFUSAL.match(text[:300].replace("’", "'")) else None


class Chat(ABC):
    name: str

    @abstractmethod
    def ask(self, requests: Sequence[Request]) -> list[Reply]:
        """A reply to each, from the cache where it has one."""


def said(text: str) -> tuple[Turn]:
    return (Turn("user", text),)
