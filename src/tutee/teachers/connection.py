"""One connection to an API through its SDK. Every attempt, the SDK's own retries too, goes through the budget."""

import json
import re
import ssl
import time
from dataclasses import dataclass, field
from functools import cached_property
from threading import Event
from typing import Any

from tutee.errors import TuteeError, cause, shorten
from tutee.files import encodable
from tutee.teachers.budget import Budget
from tutee.teachers.chat import FAILED, NOT_ASKED, REJECTED, Reply, Request
from tutee.teachers.providers import Endpoint

SDK_RETRIES, TRIES = 3, 3
TEMPLATE_TOKENS, TURN_TOKENS, SCHEMA_TOKENS = 100, 10, 400
"""The most that a server is taken to add: to a request, to each turn, and to explain a schema."""
NO_CREDIT = re.compile(
    r"insufficient_quota|exceeded your current quota|credit balance|API usage limits"
    r"|billing_(hard_limit|not_active|error)",
    re.I,
)
NO_MODEL = re.compile(r"model_not_found|(invalid|unknown) model|model\b.{0,100}(not found|not exist)", re.I)


class _Halted(BaseException):
    """Ends a call from inside the SDK, which would retry after an ordinary exception."""


@dataclass
class Server:
    """What all connections to one model share."""

    endpoint: Endpoint
    url: str
    budget: Budget
    timeout: float | None = None
    dropped: set[str] = field(default_factory=set)
    """The parts of a request that it turned out not to know."""
    notes: list[str] = field(default_factory=list)
    turned_away: int = 0
    answered: bool = False
    halt: Event = field(default_factory=Event)

    def __post_init__(self) -> None:
        # OpenAI has a newer name for the limit on tokens, which other servers may ignore without a word.
        self.dropped = self.dropped | (
            {"max_tokens"} if self.url == self.endpoint.protocol.home and self.endpoint.provider == "openai" else set()
        )

    @cached_property
    def tls(self) -> ssl.SSLContext:
        import httpx2

        return httpx2.create_ssl_context()

    def drop(self, extras: set[str]) -> None:
        new, self.dropped = extras - self.dropped, self.dropped | extras
        for name in new - {"max_tokens"}:
            self.notes.append(f"{self.url} does not take {name} as Tutee sends it, so requests do without.")

    def without_key(self, text: str) -> str:
        """Some servers repeat a key that they reject. A short one is a placeholder such as `none`."""
        key = self.endpoint.key()
        return text.replace(key, "[key]") if len(key) >= 8 else text


def most_tokens(request: Request) -> tuple[int, int]:
    """No text has more tokens than bytes."""
    texts = [*(text for _, text in request.turns), *request.choices]
    read = sum(len(text.encode()) + TURN_TOKENS for text in texts) + SCHEMA_TOKENS * bool(request.choices)
    return read + TEMPLATE_TOKENS, request.max_tokens


class Connection:
    """For one thread. A pool that many threads share spends more time on its bookkeeping than on requests."""

    def __init__(self, server: Server) -> None:
        self.server, self.protocol, self.sdk = server, server.endpoint.protocol, server.endpoint.sdk()
        self._charged, self._most, self._sent_at = False, (0, 0), 0.0
        key = server.endpoint.key()
        if not key and server.url == self.protocol.home and server.url.startswith("https"):
            raise TuteeError(f"{server.endpoint.key_name} is not set. Set it, or name your own server with --base-url.")
        hooks = {"request": [self._charge], "response": [self._inspect]}
        # A redirect would take the rows, and perhaps the key, to a host that nobody named.
        http = self.sdk.DefaultHttpxClient(verify=server.tls, follow_redirects=False, event_hooks=hooks)
        self.client = getattr(self.sdk, self.protocol.client)(
            api_key=key or "none", base_url=server.url, max_retries=SDK_RETRIES, http_client=http
        )

    def _settle(self, used: Any = None) -> None:
        if self._charged:
            self._charged = False
            self.server.budget.settle(self._most, used)

    def _charge(self, _: Any) -> None:
        self._settle()
        if self.server.halt.is_set() or not self.server.budget.reserve(self._most):
            raise _Halted
        self._charged, self._sent_at = True, time.perf_counter()

    def _inspect(self, response: Any) -> None:
        if 300 <= response.status_code < 500:  # turned away, and so not billed
            self._settle((0, 0))
            self.server.turned_away += response.status_code == 429
            if NO_CREDIT.search(response.read().decode(errors="replace")):
                response.headers["x-should-retry"] = "false"

    def send(self, request: Request) -> Reply:
        """A reply that FAILED has the cause as its text. What would fail for every row is raised."""
        server, tries, trouble, suspected = self.server, 0, "", set[str]()
        self._most = most_tokens(request)
        while tries < TRIES:
            dropped = server.dropped | suspected
            try:
                reply = self._post(request, dropped)
                server.drop(suspected)  # only now, since a complaint may just repeat a row's own words
                return reply
            except _Halted:
                return Reply(ending=NOT_ASKED)
            except self.sdk.APIStatusError as error:
                status, complaint = error.status_code, " ".join(server.without_key(error.response.text).split())
                trouble = f"HTTP {status}: {shorten(complaint, 300)}"
                if status in (400, 403, 422, 500, 501) and (extra := self._unknown_extra(complaint, request, dropped)):
                    suspected.add(extra)
                    continue
                self._refuse_hopeless(status, complaint, trouble)
                if status < 500 and status not in (408, 409, 429):
                    return Reply(trouble, REJECTED)
            except self.sdk.APIConnectionError as error:
                trouble = server.without_key(cause(error.__cause__ or error))
                if not server.answered:
                    raise TuteeError(
                        f"{server.url} does not answer ({trouble}). Check --base-url and the server."
                    ) from None
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                trouble = f"the response does not follow the protocol ({type(error).__name__})"
            finally:
                self._settle()
            tries += 1
        return Reply(trouble, FAILED)

    def _post(self, request: Request, dropped: set[str]) -> Reply:
        import httpx2

        server = self.server
        body = {"model": server.endpoint.model, **self.protocol.body(request, dropped)}
        timeout = server.timeout or 60 + request.max_tokens / 2
        # The SDK's typed methods take longer to check a request than to send it.
        response = self.client.post(
            self.protocol.route(request), cast_to=httpx2.Response, body=body, options={"timeout": timeout}
        )
        ms = round(1000 * (time.perf_counter() - self._sent_at), 1)
        reply = self.protocol.reply(json.loads(response.content), request)
        self._settle(reply.usage)
        server.answered = True
        return reply._replace(text=encodable(server.without_key(reply.text)), ms=ms)

    def _unknown_extra(self, complaint: str, request: Request, dropped: set[str]) -> str | None:
        sent = self.protocol.body(request, dropped).keys() - dropped
        return next(
            (name for name, words in self.protocol.extras if name in sent and re.search(words, complaint, re.I)), None
        )

    def _refuse_hopeless(self, status: int, complaint: str, trouble: str) -> None:
        url, endpoint = self.server.url, self.server.endpoint
        if status == 402 or NO_CREDIT.search(complaint):
            raise TuteeError(f"The quota at {url} is used up ({trouble}). All answers so far are kept.") from None
        if status in (401, 403):  # its complaint may show part of the key
            wrong = "is not set" if not endpoint.key() else f"is wrong, or gives no access to {endpoint.model}"
            raise TuteeError(f"{url} refused the key (HTTP {status}): {endpoint.key_name} {wrong}.") from None
        if status == 404 and "model" not in complaint.lower():
            usual = "does not end" if endpoint.provider == "anthropic" else "ends"
            raise TuteeError(
                f"{url} has no such route or model ({trouble}). A --base-url for {endpoint.provider} usually {usual} "
                f"in /v1."
            ) from None
        if status == 404 or NO_MODEL.search(complaint):
            raise TuteeError(
                f"{url} does not know the model {endpoint.model} ({trouble}). Check it and --base-url."
            ) from None
        if status < 400:
            raise TuteeError(
                f"{url} redirects elsewhere (HTTP {status}). Give the final address as --base-url."
            ) from None
