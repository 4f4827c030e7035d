"""A teacher that gives only the text of its answers."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tutee.options import ScoringOptions
from tutee.tasks.language import Corpus, Row
from tutee.teachers.chat import Reply, Request
from tutee.teachers.providers import Endpoint
from tutee.teachers.served import ServedTeacher
from tutee.workflows.buying import Account

USUAL_LIMIT = 1024
"""An answer that is cut off is paid for and not used, so the limit is wide."""


class RemoteTeacher:
    def __init__(self, endpoint: Endpoint, options: ScoringOptions, account: Account) -> None:
        self.account, self.chat = account, account.chat(endpoint)
        self.name, self.max_tokens = self.chat.name, options.max_new_tokens or USUAL_LIMIT
        self.temperature = getattr(options, "sampling_temperature", None) or 0.0
        self.draw = getattr(options, "seed", 0) if self.temperature else 0
        self.served: ServedTeacher | None = None

    @property
    def seconds(self) -> float:
        return self.chat.seconds + (self.served.seconds if self.served else 0)

    @property
    def computed(self) -> int:
        return self.chat.bought + (self.served.computed if self.served else 0)

    def requests(self, rows: Iterable[Row]) -> list[Request]:
        return [Request(row.turns, self.max_tokens, self.temperature, self.draw) for row in rows]

    def buy(self, corpus: Corpus, rows: np.ndarray) -> np.ndarray:
        """Those of the rows that get a whole answer."""
        replies = self.chat.ask(self.requests(corpus.rows[index] for index in rows))
        return rows[self.account.usable([reply.flaw for reply in replies])]

    def replies(self, rows: Iterable[Row]) -> list[Reply]:
        return list(map(self.chat.stored, self.requests(rows)))

    def figures(self, corpus: Corpus, rows: Sequence[Row], timed_tokens: int) -> dict[str, Any]:
        """Its speed is that of whole answers as they were bought, in the student's tokens."""
        replies = self.replies(rows)
        tokens = sum(len(corpus.student.answer(reply.text)) for reply in replies)
        pace = 1000 * tokens / max(0.1, sum(reply.ms or 0 for reply in replies))
        return {
            "name": self.name,
            "parameters": None,
            "latency_ms": 1000 * timed_tokens / pace,
            "tokens_per_second": pace,
        }
