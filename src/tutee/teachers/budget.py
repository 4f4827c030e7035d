"""What a run may spend on an API. A request is charged the most that it can cost, on disk, before it is sent."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from threading import Condition, Lock
from typing import Any

from tutee import files
from tutee.errors import TuteeError

FIELDS = ("requests", "input_tokens", "output_tokens")


class Budget:
    def __init__(
        self,
        max_requests: int | None = None,
        max_cost: float | None = None,
        input_price: float | None = None,
        output_price: float | None = None,
        ledger: Path | None = None,
    ) -> None:
        """The `ledger` holds what the run spent before it was resumed."""
        if (input_price is None) != (output_price is None) or (max_cost is not None and input_price is None):
            raise TuteeError("Costs need both --input-price and --output-price, each for a million tokens.")
        self.max_requests = math.inf if max_requests is None else max_requests
        self.max_cost = math.inf if max_cost is None else max_cost
        self.prices = None if input_price is None or output_price is None else (input_price, output_price)
        self.ledger, self.spent, self.exhausted = ledger, Counter[str](), False
        self._file: files.Appender | None = None
        self._in_flight, self._turn, self._settled = 0, Lock(), Condition()
        for line in ledger.read_bytes().splitlines() if ledger and ledger.exists() else ():
            try:
                self.spent.update(dict(zip(FIELDS, json.loads(line), strict=True)))
            except (ValueError, TypeError):  # cut short by a kill, and so never acted on
                continue

    def cost(self, tokens: Sequence[float]) -> float:
        return sum(count * price for count, price in zip(tokens, self.prices or (0, 0), strict=True)) / 1e6

    def affords(self, tokens: Sequence[float]) -> float:
        """How many requests of this size the whole budget buys."""
        return min(self.max_requests, self.max_cost / cost if (cost := self.cost(tokens)) else math.inf)

    def requests_left(self) -> float:
        """About, if they cost what those so far did."""
        sent, paid = self.spent["requests"], self.cost([self.spent[name] for name in FIELDS[1:]])
        by_cost = (self.max_cost - paid) / paid * sent if paid else 0 if self.max_cost < math.inf else math.inf
        return min(self.max_requests - sent, by_cost)

    def _fits(self, tokens: Sequence[int]) -> bool:
        total = [self.spent[name] + count for name, count in zip(FIELDS[1:], tokens, strict=True)]
        return self.spent["requests"] < self.max_requests and self.cost(total) <= self.max_cost

    def _record(self, *change: int) -> None:
        if self.ledger:
            self._file = self._file or files.Appender(self.ledger)
            self._file.write(b"\n" + json.dumps(change).encode())
        self.spent.update(dict(zip(FIELDS, change, strict=True)))

    def reserve(self, most: Sequence[int]) -> bool:
        """False once the budget is spent. It waits for requests in flight, which may give some of theirs back."""
        with self._turn, self._settled:
            self._settled.wait_for(lambda: self._fits(most) or not self._in_flight)
            self.exhausted = self.exhausted or not self._fits(most)
            if not self.exhausted:
                self._record(1, *most)
                self._in_flight += 1
            return not self.exhausted

    def settle(self, most: Sequence[int], used: Sequence[int] | None) -> None:
        """A request whose use is not known keeps its charge, as it may have been billed."""
        with self._settled:
            self._in_flight -= 1
            self._settled.notify_all()
            if used is not None:
                self._record(0, used[0] - most[0], used[1] - most[1])

    def figures(self) -> dict[str, Any]:
        cost = self.cost([self.spent[name] for name in FIELDS[1:]]) if self.prices else None
        return {**{name: self.spent[name] for name in FIELDS}, "cost": cost, "budget_spent": self.exhausted}
