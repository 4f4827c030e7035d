"""Asking an API for a run's rows: in which order a budget is spent, and what is said of rows without an answer."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from tutee.data.splits import Split
from tutee.data.spread import spread_order
from tutee.errors import TuteeError
from tutee.options import ApiOptions
from tutee.report import Estimate
from tutee.teachers.api import ApiChat
from tutee.teachers.budget import Budget
from tutee.teachers.chat import NOT_ASKED, Request
from tutee.teachers.connection import Server
from tutee.teachers.providers import Endpoint

EVAL_SHARE, VALIDATION_SHARE, CHECK_SHARE = 0.2, 0.05, 0.1
"""Of a budget that does not buy all rows."""
LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Account:
    """A run's APIs, on one budget."""

    def __init__(self, options: ApiOptions, root: Path, ledger: Path | None = None) -> None:
        self.options, self.root, self.chats = options, root, dict[Endpoint, ApiChat]()
        self.budget = Budget(options.max_requests, options.max_cost, options.input_price, options.output_price, ledger)
        self.left_out: Counter[str] = Counter()

    def chat(self, endpoint: Endpoint) -> ApiChat:
        options = self.options
        if options.base_url and any(other.provider != endpoint.provider for other in self.chats):
            raise TuteeError(
                "--base-url cannot serve two providers. Set OPENAI_BASE_URL or ANTHROPIC_BASE_URL instead."
            )
        if endpoint.provider == "anthropic" and getattr(options, "sampling_temperature", None) is not None:
            raise TuteeError("Anthropic's models take no --sampling-temperature. Leave it out.")
        if endpoint not in self.chats:
            server = Server(endpoint, endpoint.url(options.base_url), self.budget, options.request_timeout)
            self.chats[endpoint] = ApiChat(server, self.root, options.concurrency)
        return self.chats[endpoint]

    def affords(self, requests: Sequence[Request]) -> float:
        """About how many rows the budget buys, where each API gets one such request for a row."""
        chat = next(iter(self.chats.values()))
        return self.budget.affords(np.mean([chat.usual_tokens(own) for own in requests], 0).tolist()) / len(self.chats)

    def usable(self, flaws: Sequence[str | None]) -> np.ndarray:
        self.left_out.update(filter(None, flaws))
        return np.array([flaw is None for flaw in flaws], bool)

    def refuse_too_few(self, **sides: np.ndarray) -> None:
        for side in (side for side, rows in sides.items() if not len(rows)):
            counts = ", ".join(f"{count:,} {flaw}" for flaw, count in self.left_out.items())
            remedy = " Raise --max-requests or --max-cost; what was bought is kept." * (NOT_ASKED in self.left_out)
            raise TuteeError(f"No {side} row has an answer of the teacher's that can be used ({counts}).{remedy}")

    def figures(self) -> dict[str, Any]:
        servers = [chat.server for chat in self.chats.values()]
        told = {
            "turned_away": sum(own.turned_away for own in servers),
            "notes": [note for own in servers for note in own.notes],
        }
        return {"api": self.budget.figures() | {"left_out": dict(self.left_out), **told}} if servers else {}

    def estimate(self, parts: Iterable[dict[str, Any]]) -> Estimate:
        total: Counter[str] = Counter()
        for part in parts:
            total.update(part)
        budget, read = self.budget, total["input_tokens"]
        cost, most = (budget.cost([read, total[name]]) for name in ("output_tokens", "most_output_tokens"))
        share = min(1.0, budget.max_requests / max(1, total["requests"]), budget.max_cost / cost if cost else 1.0)
        costs = {"cost": cost, "most_cost": most} if budget.prices else {"cost": None, "most_cost": None}
        return Estimate(
            teacher=" and ".join(chat.name for chat in self.chats.values()), **total, **costs, affordable=share
        )


def buying_order(
    split: Split, affordable: float, keys: np.ndarray, labelled: np.ndarray, texts: Callable[[np.ndarray], list[str]]
) -> np.ndarray:
    """Random samples to report on, to steer by and to check the teacher on; then training rows, for spread."""
    check = split.train[labelled[split.train]]
    samples = [rows[np.argsort(keys[rows], kind="stable")] for rows in (split.eval, split.validation, check)]
    train = split.train[~labelled[split.train]]
    if affordable >= 1.5 * (len(train) + sum(map(len, samples))):
        return np.concatenate([*samples, train])
    sizes = [int(np.ceil(affordable * share)) for share in (EVAL_SHARE, VALIDATION_SHARE, CHECK_SHARE)]
    first, rest = zip(*(np.split(rows, [size]) for rows, size in zip(samples, sizes, strict=True)), strict=True)
    return np.concatenate([*first, train[spread_order(texts(train), keys[train])], *rest[::-1]])


def refuse_unnamed_host(teachers: Any, base_url: Any, file: Any) -> None:
    """A run file may come from anyone, so its word alone sends no key to another machine."""
    for endpoint in filter(None, map(Endpoint.of, teachers if isinstance(teachers, list) else [teachers])):
        named, *known = (urlsplit(url) for url in (endpoint.url(str(base_url)), endpoint.url(), endpoint.protocol.home))
        if endpoint.key() and (host := named.hostname) not in LOOPBACK and named[:2] not in [own[:2] for own in known]:
            raise TuteeError(
                f"{file} would send {endpoint.key_name} to {host}. If you mean that, repeat it with --base-url "
                f"{base_url}."
            )
