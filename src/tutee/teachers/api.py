"""A chat model behind an API: many requests at once, each answer paid for once."""

import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any

from xxhash import xxh3_128_hexdigest

from tutee import processes, progress
from tutee.data.dialogues import Turn
from tutee.errors import TuteeError, counted, listed, shorten
from tutee.teachers.chat import CUT_OFF, ENDED, FAILED, NOT_ASKED, REJECTED, Chat, Reply, Request
from tutee.teachers.connection import Connection, Server
from tutee.teachers.journal import Journal

ATTEMPTS = 3
HOPELESS_ROWS, FAILURES_IN_A_ROW = 20, 5
"""The rows without one usable answer, and the failures, after which no more is spent."""
UNANSWERED = (FAILED, REJECTED, NOT_ASKED)
GRACE_SECONDS = 10
BYTES_A_TOKEN = 4


class ApiChat(Chat):
    def __init__(self, server: Server, root: Path, concurrency: int) -> None:
        self.server, self.concurrency, endpoint = server, concurrency, server.endpoint
        self.name = f"{endpoint.provider}:{endpoint.model}"
        self.journal = Journal.of(root, f"{server.url} {self.name}", "api")
        self.bought, self.seconds, self.keeps_cut_off = 0, 0.0, False
        self._wasted: dict[bool, float] = {False: 0, True: 0}
        """The texts and the choices that were bought before a first usable one, after which it is minus infinity."""
        self._idle: list[Connection] = []

    def _attempts(self, request: Request) -> Iterator[tuple[str, Request]]:
        """With their keys. Caches hold answers under these, so what goes into them is fixed."""
        for attempt in range(ATTEMPTS):
            turns, max_tokens, temperature, draw, choices, *_ = request
            if attempt and choices:
                reminder = "\n\nReply with one of the labels, spelt as above, and nothing else."
                turns = [*turns[:-1], Turn("user", turns[-1].text + reminder)]
            content = json.dumps([turns, max_tokens, float(temperature), draw, choices, attempt])
            yield xxh3_128_hexdigest(content.encode()), request._replace(turns=turns)

    def _reply(self, request: Request, send: Callable[[Request], Reply]) -> Reply:
        """The first usable answer, stored or new, or else the last."""
        for key, attempt in self._attempts(request):
            stored = self.journal.get(key)
            reply = Reply(**stored) if stored else send(attempt)
            if reply.ending in UNANSWERED:
                break
            if not stored:
                self.journal.put(key, reply._asdict())
            if _is_usable(request, reply) or (reply.ending == CUT_OFF and not request.choices):
                break
        return reply

    def stored(self, request: Request) -> Reply:
        return self._reply(request, lambda _: Reply(ending=NOT_ASKED))

    def ask(self, requests: Sequence[Request]) -> list[Reply]:
        """They are sent in order, so a budget buys the first ones. Of several processes, the first asks for all."""
        replies = self._ask(requests)
        if not processes.is_first():
            self.journal = Journal(self.journal.folder)
        return replies

    @processes.once
    def _ask(self, requests: Sequence[Request]) -> list[Reply]:
        began = time.perf_counter()
        keys = [next(self._attempts(request))[0] for request in requests]
        distinct = dict(zip(keys, requests, strict=True))
        replies = {key: self.stored(request) for key, request in distinct.items()}
        for key, reply in replies.items():
            self._count(distinct[key], reply, bought=False)
        missing = {key: distinct[key] for key, reply in replies.items() if reply.ending == NOT_ASKED}
        if missing and not self.server.budget.exhausted:
            self.journal.begin(self.name)
            replies |= self._buy(missing)
            # An outage may have passed by now.
            if again := {key: own for key, own in missing.items() if replies[key].ending == FAILED}:
                replies |= {key: own for key, own in self._buy(again, stubborn=True).items() if own.ending != NOT_ASKED}
            for trouble in list({own.text: None for own in replies.values() if own.ending in (FAILED, REJECTED)})[:3]:
                progress.say(f"{self.name} did not answer a row: {trouble}")
        self.seconds += time.perf_counter() - began
        return [replies[key] for key in keys]

    def _buy(self, missing: dict[str, Request], stubborn: bool = False) -> dict[str, Reply]:
        server, waiting, replies = self.server, iter(list(missing.items())), dict[str, Reply]()
        arrived: SimpleQueue[tuple[str, Reply] | Exception | None] = SimpleQueue()
        threads: list[Thread] = []

        def work(connection: Connection) -> None:
            try:
                while not (server.halt.is_set() or server.budget.exhausted) and (job := next(waiting, None)):
                    arrived.put((job[0], self._reply(job[1], connection.send)))
                self._idle.append(connection)
                arrived.put(None)
            except Exception as error:
                server.halt.set()
                arrived.put(error)

        def widen(count: int) -> None:
            while len(threads) < min(count, len(missing)):
                connection = self._idle.pop() if self._idle else Connection(server)
                threads.append(Thread(target=work, args=[connection], daemon=True))
                threads[-1].start()

        server.halt.clear()
        finished = failures = 0
        try:
            with progress.bar(f"Asking {self.name}", len(missing)) as advance:
                # One goes alone, so a wrong key or a server's limits cost one request.
                widen(self.concurrency if server.answered else 1)
                while finished < len(threads):
                    if isinstance(news := arrived.get(), Exception):
                        raise news
                    if news is None:
                        finished += 1
                        continue
                    key, reply = news
                    replies[key], failures = reply, failures + 1 if reply.ending in (FAILED, REJECTED) else 0
                    self.bought += reply.ending not in UNANSWERED
                    self._count(missing[key], reply, bought=True)
                    if not stubborn:
                        self._refuse_waste(missing[key], reply, failures, len(missing))
                    widen(self.concurrency if server.answered else 1)
                    advance(1)
        finally:
            server.halt.set()
            deadline = time.monotonic() + GRACE_SECONDS  # what is in flight is paid for, and is stored if it comes
            for thread in threads:
                thread.join(max(0, deadline - time.monotonic()))
        return replies

    def _count(self, request: Request, reply: Reply, bought: bool) -> None:
        usable = reply.chances if request.choices else not reply.flaw or (reply.text and self.keeps_cut_off)
        self._wasted[bool(request.choices)] += -math.inf if usable else bought and reply.ending not in UNANSWERED

    def _refuse_waste(self, request: Request, reply: Reply, failures: int, asked: int) -> None:
        wasted = self._wasted[bool(request.choices)]
        # Once such requests are known to work, one that is rejected is so for its own row, and costs nothing.
        tolerated = wasted < 0 and (reply.ending == REJECTED or asked < FAILURES_IN_A_ROW)
        if not tolerated and failures >= (FAILURES_IN_A_ROW if self.server.answered else min(asked, 2)):
            raise TuteeError(
                f"{self.name} failed on {counted(failures, 'request')} in a row ({reply.text}). "
                "All answers so far are kept, and the same command goes on from here."
            )
        if wasted >= HOPELESS_ROWS and reply.ending not in UNANSWERED:
            if reply.ending == CUT_OFF:
                remedy = "Raise --max-new-tokens: a model that reasons first needs far more than its answer."
            else:
                remedy = (
                    f"Check --instruction and the labels {listed(request.choices)}."
                    if request.choices
                    else "Check the prompts."
                )
            last = repr(shorten(reply.text, 200)) if reply.ending == ENDED else reply.ending
            raise TuteeError(
                f"None of the first {wasted} answers of {self.name} can be used; the last is {last}. {remedy}"
            )

    def usual_tokens(self, request: Request) -> tuple[float, float]:
        """An estimate. A label is short, and another answer is taken to fill half of its limit."""
        texts = [*(text for _, text in request.turns), *request.choices]
        read = sum(len(text.encode()) / BYTES_A_TOKEN + 4 for text in texts) + 8
        labels = [len(label.encode()) / BYTES_A_TOKEN + 6 for label in request.choices]
        return read, sum(labels) / len(labels) if labels else request.max_tokens / 2

    def estimate(self, requests: Sequence[Request]) -> dict[str, Any]:
        """Of the requests that the cache lacks."""
        distinct = {next(self._attempts(request))[0]: request for request in requests}.values()
        missing = [request for request in distinct if self.stored(request).ending == NOT_ASKED]
        tokens = [self.usual_tokens(request) for request in missing]
        return {
            "cached": len(distinct) - len(missing),
            "requests": len(missing),
            "input_tokens": round(sum(read for read, _ in tokens)),
            "output_tokens": round(sum(written for _, written in tokens)),
            "most_output_tokens": sum(request.max_tokens for request in missing),
        }


def _is_usable(request: Request, reply: Reply) -> bool:
    return reply.chances is not None if request.choices else bool(reply.text.strip())
