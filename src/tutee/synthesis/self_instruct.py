"""Self-Instruct (Wang et al., 2023): the teacher sees eight tasks and invents more, unlike all so far."""

import math
import random
import re
from collections import deque
from collections.abc import Sequence
from typing import Any

from rapidfuzz import process
from rapidfuzz.distance import Indel

from tutee.errors import shorten
from tutee.synthesis.drafts import MALFORMED, Draft
from tutee.teachers.chat import CUT_OFF, ENDED, NOT_ASKED, Chat, Reply, Request, said
from tutee.text_metrics import WORD

SHOWN, SHOWN_NEW, ASKED, FIRST_GENERATION = 8, 2, 4, 16
SIMILAR_FROM, LEAST_WORDS, SHOWN_CHARACTERS = 0.7, 4, 400
SIMILAR = "similar task"
PROMPT = """Here are some tasks that people gave to an assistant:

{tasks}

Write {count} more tasks, on other subjects and of different kinds. Each must stand on its own, with any text that it \
refers to. Do not answer them. Write only a numbered list, one task a line."""
ITEM = re.compile(r"^[ \t*#]*(?:task )?\d+[.):]+\**[ \t]*", re.IGNORECASE | re.MULTILINE)


def listed_tasks(reply: Reply) -> list[str]:
    """An item runs to the next number. Words after the list are dropped, and an item that was cut off."""
    *tasks, last = ITEM.split(reply.text)[1:] or [""]
    tasks += [last.strip().split("\n\n")[0]] * (reply.ending != CUT_OFF)
    tasks = [re.sub(r"^\*\*[^*]{1,60}\*\*[: ]+(?=\S)", "", task.strip()) for task in tasks]
    return [re.sub(r'^"([^"]*)"$', r"\1", task) for task in tasks if task]


class SelfInstruct:
    endless = True

    def __init__(self, teacher: Chat, seeds: Sequence[str], like: Request, origin: dict[str, Any], seed: int) -> None:
        """`like` has the length and the temperature of the requests."""
        self.teacher, self.seeds, self.like, self.origin, self.seed = teacher, seeds, like, origin, seed
        self._brief = [task for task in seeds if len(task) <= SHOWN_CHARACTERS] if len(seeds) > 4 * SHOWN else []
        self._letters: dict[str, str] = {}
        self._pool, self._tasks = list(map(self._spelled, seeds)), list(seeds)
        self._asked, self._shown, self._waiting = 0, list[str](), deque[Draft]()

    def _spelled(self, task: str) -> str:
        """A letter for each word, so that Indel similarity is ROUGE-L."""
        words = WORD.findall(task.casefold())
        return "".join([self._letters.setdefault(word, chr(len(self._letters) % 0x110000)) for word in words])

    def request(self, number: int) -> Request:
        draw, seeds = random.Random(f"{self.seed} {number}"), self._brief if len(self._brief) > SHOWN else self.seeds
        shown = draw.sample(self._shown, min(SHOWN_NEW, len(self._shown)))
        shown += draw.sample(seeds, min(SHOWN - len(shown), len(seeds)))
        draw.shuffle(shown)
        tasks = "\n".join(
            f"{n}. {shorten(' '.join(task.split()), 4 * SHOWN_CHARACTERS)}" for n, task in enumerate(shown, 1)
        )
        return self.like._replace(turns=said(PROMPT.format(tasks=tasks, count=ASKED)), draw=self.seed << 32 | number)

    def stand_ins(self, count: int) -> list[Draft]:
        """Tasks as long as the new ones will be, for an estimate."""
        return [Draft(said(f"{self.seeds[number % len(self.seeds)]} {number}"), {}) for number in range(count)]

    def more(self, wanted: int) -> list[Draft]:
        while len(self._waiting) < wanted and self._invent(math.ceil((wanted - len(self._waiting)) / ASKED)):
            pass
        return [self._waiting.popleft() for _ in range(min(wanted, len(self._waiting)))]

    def _invent(self, requests: int) -> bool:
        """New tasks are shown from the next power of two on, so a longer run begins with a shorter one's requests."""
        generation_ends = max(FIRST_GENERATION, 1 << self._asked.bit_length())
        numbers = range(self._asked, min(self._asked + requests, generation_ends))
        for number, reply in zip(numbers, self.teacher.ask(list(map(self.request, numbers))), strict=True):
            if reply.ending == NOT_ASKED:
                return False
            self._asked, origin = number + 1, self.origin | {"source": f"request {number + 1}"}
            tasks = listed_tasks(reply) if reply.ending in (ENDED, CUT_OFF) else []
            self._waiting += [self._checked(Draft(said(task), dict(origin), own_words=task)) for task in tasks]
            if not tasks:
                flaw = reply.flaw or MALFORMED
                self._waiting.append(Draft((), origin, reply.text, flaw=flaw, detail="no numbered list of tasks"))
        if self._asked == generation_ends:
            self._shown = self._tasks[len(self.seeds) :]
        return True

    def _checked(self, draft: Draft) -> Draft:
        spelled = self._spelled(draft.prompt)
        if len(spelled) < LEAST_WORDS or draft.prompt.endswith(":"):
            draft.reject(MALFORMED, "it is too short to be a task, or lacks the text that it announces")
        elif near := process.extractOne(
            spelled, self._pool, scorer=Indel.normalized_similarity, score_cutoff=SIMILAR_FROM
        ):
            draft.reject(SIMILAR, shorten(self._tasks[near[2]], 200))
        else:
            self._pool.append(spelled)
            self._tasks.append(draft.prompt)
        return draft
