"""Who answers the prompts: the teacher, or a student whose drafts it revises (Bai et al., 2022)."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass

from tutee.synthesis.drafts import Draft, without_preamble
from tutee.teachers.chat import CUT_OFF, ENDED, Chat, Request, said

PRINCIPLES_AT_ONCE = 8
# What is to be done comes last, where small models heed it.
CRITIQUE = """Request: {prompt}

Answer: {draft}

An answer must keep to these rules:
{principles}

Which of the rules does this answer break? Say so in one or two sentences, and do not rewrite it."""
REVISION = """Request: {prompt}

First answer: {draft}

Criticism: {critique}

Rewrite the first answer so that it answers the request correctly and keeps to all of these rules:
{principles}

Write only the new answer."""


@dataclass(frozen=True)
class Answering:
    teacher: Chat
    like: Request
    """With the length and the temperature of the requests."""
    skipped: Sequence[str]

    def request(self, draft: Draft) -> Request:
        return self.like._replace(turns=draft.turns, draw=draft.draw if self.like.temperature else 0)

    def expected(self, drafts: Sequence[Draft]) -> list[tuple[Chat, list[Request]]]:
        """What writing these would ask of whom."""
        return [(self.teacher, list(map(self.request, drafts)))]

    def write(self, drafts: Sequence[Draft]) -> None:
        for draft, reply in zip(drafts, self.teacher.ask(list(map(self.request, drafts))), strict=True):
            draft.take(reply, self.skipped)
            draft.text = without_preamble(draft.text) if draft.is_document else draft.text


@dataclass(frozen=True)
class Revising(Answering):
    student: Chat
    principles: Sequence[str]

    def _about(self, template: str, draft: Draft, /, **parts: str) -> Request:
        chosen = self.principles
        if len(chosen) > PRINCIPLES_AT_ONCE:
            chosen = random.Random(draft.prompt).sample(chosen, PRINCIPLES_AT_ONCE)
        text = template.format(principles="\n".join(f"- {own}" for own in chosen), prompt=draft.prompt, **parts)
        return self.request(draft)._replace(turns=[*draft.turns[:-1], *said(text)])

    def expected(self, drafts: Sequence[Draft]) -> list[tuple[Chat, list[Request]]]:
        unknown = dict.fromkeys(("draft", "critique"), "word" * (self.like.max_tokens // 2))
        later = [self._about(template, draft, **unknown) for template in (CRITIQUE, REVISION) for draft in drafts]
        return [(self.student, list(map(self.request, drafts))), (self.teacher, later)]

    def write(self, drafts: Sequence[Draft]) -> None:
        for draft in drafts:
            draft.origin |= {"student": self.student.name, "draft": "", "critique": ""}
        drafts = self._note(self.student, "draft", drafts, list(map(self.request, drafts)))
        asked = [self._about(CRITIQUE, own, draft=own.origin["draft"]) for own in drafts]
        drafts = self._note(self.teacher, "critique", drafts, asked)
        asked = [
            self._about(REVISION, own, draft=own.origin["draft"], critique=own.origin["critique"]) for own in drafts
        ]
        for draft, reply in zip(drafts, self.teacher.ask(asked), strict=True):
            text = re.sub(
                r"(?i)^\W*(new|rewritten|revised|improved) answer\W*:\**\s*", "", without_preamble(reply.text.strip())
            )
            draft.take(reply._replace(text=text), self.skipped)

    def _note(self, chat: Chat, name: str, drafts: Sequence[Draft], requests: list[Request]) -> list[Draft]:
        """The drafts that go on. A first answer or a critique is of use even if it is cut off."""
        for draft, reply in zip(drafts, chat.ask(requests), strict=True):
            if reply.ending in (ENDED, CUT_OFF):
                draft.origin[name] = reply.text.strip()
            else:
                draft.take(reply, ())
        return [draft for draft in drafts if not draft.flaw]
