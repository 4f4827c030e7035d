"""A row on its way from a prompt to the file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from tutee.data.dialogues import Turn
from tutee.teachers.chat import FAILED, REJECTED, Reply

MALFORMED = "malformed"
PREAMBLE = re.compile(
    r"(?:(?:sure|certainly|of course|okay)[,.!]\s+)?(?:here(?:'s|’s| is| are)|below is)\b[^\n]{0,200}:[ \t]*\n\s*"
    r"|(?:sure|certainly)[.!]\s+",
    re.IGNORECASE,
)


@dataclass
class Draft:
    turns: Sequence[Turn]
    origin: dict[str, Any]
    text: str = ""
    """The answer. Where the prompt only served to get a text for pre-training, the whole row."""
    is_document: bool = False
    draw: int = 0
    reference: str | None = None
    """The data's own answer."""
    own_words: str = ""
    """The prompt, less what all prompts begin and end with."""
    flaw: str | None = None
    detail: str | None = None
    record: dict[str, Any] | None = field(default=None, repr=False)
    """A row that is only filtered, as it was read."""

    def reject(self, flaw: str | None, detail: str | None = None) -> None:
        if not self.flaw:
            self.flaw, self.detail = flaw, detail

    def take(self, reply: Reply, skipped: Sequence[str]) -> None:
        failed = reply.ending in (FAILED, REJECTED)
        self.text = "" if failed else reply.text.strip()
        self.reject(None if reply.flaw in skipped and self.text else reply.flaw, reply.text if failed else None)

    @property
    def prompt(self) -> str:
        return "" if self.is_document or not self.turns else self.turns[-1].text

    def row(self) -> dict[str, Any]:
        if self.record is not None:
            return self.record
        messages = [{"role": role, "content": text} for role, text in (*self.turns, ("assistant", self.text))]
        content = {"text": self.text} if self.is_document else {"messages": messages}
        return {**content, "origin": self.origin, "model_written": True}


class Source(Protocol):
    endless: bool

    def more(self, wanted: int) -> list[Draft]:
        """The next prompts. Which one is the nth does not depend on how many are taken at a time."""
        ...


def without_preamble(text: str) -> str:
    """Less a chat model's words about the text that follows."""
    found = PREAMBLE.match(text)
    return text[found.end() :] or text if found else text
