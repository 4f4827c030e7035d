"""A teacher on a vLLM server, which scores the student's own tokens: its 20 likeliest at each place."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from threading import Event, local
from typing import Any

import torch

from tutee.data.examples import Example
from tutee.errors import TuteeError
from tutee.models.dialect import Dialect
from tutee.models.fingerprint import fingerprint
from tutee.models.hardware import sent
from tutee.teachers.budget import Budget
from tutee.teachers.chat import ENDED, Request
from tutee.teachers.connection import Connection, Server
from tutee.teachers.providers import TOP_LOGPROBS
from tutee.teachers.targets import Form, Targets, TokenTeacher

LEAST_LOG_P = -30.0
PROBE = "The quick brown fox jumps over 13 lazy dogs, def main(): return None"


class ServedTeacher(TokenTeacher):
    """Making one checks that the server gives scores, and reads tokens as the student does."""

    def __init__(self, server: Server, dialect: Dialect, root: Path, device: torch.device, concurrency: int) -> None:
        super().__init__(root, device)
        self.server, self.vocabulary = replace(server, budget=Budget(), halt=Event()), dialect.vocabulary
        self.name, self.precision = f"{server.endpoint.provider}:{server.endpoint.model}", "api"
        self.fingerprint = fingerprint(server.url, self.name, self.vocabulary)
        self._threads, self._own = ThreadPoolExecutor(concurrency), local()
        ids = [*dialect.plain([PROBE])[0].tolist(), dialect.end]
        for token, scores in zip(ids[1:], self._scores(ids)[1:], strict=True):
            theirs, own = scores.get(str(token), {}).get("decoded_token"), dialect.text([token], marks=True)
            if theirs and theirs.strip(" Ġ▁") != own.strip():
                raise TuteeError(
                    f"{self.name} reads the student's token {own!r} as {theirs!r}, so their tokenizers differ. Take a "
                    f"student of its family, or learn from its answers alone with --teacher "
                    f"openai:{server.endpoint.model}."
                )

    def _scores(self, ids: list[int]) -> list[Any]:
        self._own.connection = getattr(self._own, "connection", None) or Connection(self.server)
        reply = self._own.connection.send(Request((), 1, ids=ids))
        if reply.ending != ENDED:
            raise TuteeError(f"{self.name} failed to score a row ({reply.text}). The same command goes on from here.")
        if not isinstance(reply.scores, list) or len(reply.scores) != len(ids) or not all(reply.scores[1:]):
            raise TuteeError(
                f"{self.server.url} gives no prompt_logprobs, so it is no vLLM server. Name it as "
                f"openai:{self.server.endpoint.model}."
            )
        return reply.scores

    def _layout(self, form: Form) -> tuple[torch.dtype, int]:
        """The ids, which float32 holds exactly, and then their log-probabilities."""
        return torch.float32, 2 * TOP_LOGPROBS

    def _likeliest(self, scores: dict[str, Any]) -> list[float]:
        """The server adds the token that stands there, and may know tokens that the student lacks."""
        known = {int(token): own["logprob"] for token, own in scores.items() if int(token) < self.vocabulary}
        known = dict.fromkeys(range(TOP_LOGPROBS), LEAST_LOG_P) | {
            token: max(own, LEAST_LOG_P) for token, own in known.items()
        }
        ids = sorted(known, key=known.__getitem__, reverse=True)[:TOP_LOGPROBS]
        return [*ids, *map(known.__getitem__, ids)]

    def _compute(self, examples: Sequence[Example], form: Form) -> Iterator[tuple[int, Targets]]:
        def score(example: Example) -> list[list[float]]:
            scores = self._scores([*example.ids.tolist(), int(example.labels[-1])])
            return [self._likeliest(scores[place + 1]) for place in example.places]

        for index, values in enumerate(self._threads.map(score, examples)):
            self.computed += 1
            yield index, Targets(sent(torch.tensor(values), self.device))
