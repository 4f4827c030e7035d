"""The protocols: what a request looks like, and how a response is read."""

import importlib
import os
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlsplit

from tutee import extras
from tutee.errors import TuteeError
from tutee.teachers.chat import CUT_OFF, ENDED, REFUSED, Reply, Request
from tutee.teachers.choices import Token, chances

TOP_LOGPROBS = 20


class Protocol(ABC):
    sdk: str
    client: str
    home: str
    path: str
    extras: tuple[tuple[str, str], ...]
    """The parts of a request that a server may not know, each with the words by which its complaint names it."""

    def route(self, request: Request) -> str:
        return self.path

    @abstractmethod
    def body(self, request: Request, dropped: set[str]) -> dict[str, Any]: ...

    @abstractmethod
    def reply(self, content: Any, request: Request) -> Reply: ...


def _schema(request: Request) -> dict[str, Any]:
    label = {"type": "string", "enum": list(request.choices)}
    return {"type": "object", "properties": {"label": label}, "required": ["label"], "additionalProperties": False}


def _usage(content: Any, *names: str) -> list[int] | None:
    counts: list[Any] = [(content.get("usage") or {}).get(name) for name in names]
    return counts if all(type(count) is int and count >= 0 for count in counts) else None


class OpenAI(Protocol):
    sdk, client, home, path = "openai", "OpenAI", "https://api.openai.com/v1", "/chat/completions"
    extras = (
        ("top_logprobs", "top_logprobs.*(less|at most|between|greater|range)|greater than max"),
        ("logprobs", "logprobs|log.probabilit"),
        ("response_format", "response_format|schema|grammar"),
        ("temperature", "temperature"),
        ("max_tokens", "max_completion_tokens|(unknown|unrecogni|unsupported).*max_tokens"),
    )

    def body(self, request: Request, dropped: set[str]) -> dict[str, Any]:
        limit = "max_completion_tokens" if "max_tokens" in dropped else "max_tokens"
        messages = [{"role": role, "content": text} for role, text in request.turns]
        body = {"messages": messages, limit: request.max_tokens, "temperature": request.temperature}
        if request.choices:
            schema = {"name": "choice", "strict": True, "schema": _schema(request)}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        body = {name: value for name, value in body.items() if name not in dropped}
        if request.choices and "logprobs" not in dropped:
            body |= {"logprobs": True, "top_logprobs": 5 if "top_logprobs" in dropped else TOP_LOGPROBS}
        return body

    def reply(self, content: Any, request: Request) -> Reply:
        choice = content["choices"][0]
        text, reason = choice["message"].get("content") or "", choice.get("finish_reason")
        refused = choice["message"].get("refusal") or reason == "content_filter"
        ending = REFUSED if refused else CUT_OFF if reason == "length" else ENDED
        found = chances(text, _tokens(choice), request.choices) if request.choices and ending == ENDED else None
        text = re.sub(r"(?s)^\s*<think>.*?</think>\s*", "", text)
        return Reply(text, ending, found, usage=_usage(content, "prompt_tokens", "completion_tokens"))


def _tokens(choice: Any) -> list[Token]:
    def spelled(token: Any) -> bytes:
        return bytes(token.get("bytes") or token["token"].encode())

    try:
        return [
            Token(spelled(token), {spelled(own): float(own["logprob"]) for own in token["top_logprobs"][::-1]})
            for token in choice["logprobs"]["content"]
        ]
    except (LookupError, TypeError, ValueError, AttributeError):  # the answer itself is still good
        return []


class Vllm(OpenAI):
    home = "http://localhost:8000/v1"

    def route(self, request: Request) -> str:
        return "/completions" if request.ids else self.path

    def body(self, request: Request, dropped: set[str]) -> dict[str, Any]:
        if not request.ids:
            return super().body(request, dropped)
        return {"prompt": request.ids, "max_tokens": 1, "prompt_logprobs": TOP_LOGPROBS, "add_special_tokens": False}

    def reply(self, content: Any, request: Request) -> Reply:
        return (
            Reply(scores=content["choices"][0].get("prompt_logprobs"))
            if request.ids
            else super().reply(content, request)
        )


class Anthropic(Protocol):
    sdk, client, home, path = "anthropic", "Anthropic", "https://api.anthropic.com", "/v1/messages"
    extras = (("output_config", "output.(config|format)|schema"),)

    def body(self, request: Request, dropped: set[str]) -> dict[str, Any]:
        messages = [{"role": role, "content": text} for role, text in request.turns if role != "system"]
        body: dict[str, Any] = {"messages": messages, "max_tokens": request.max_tokens}
        if system := [text for role, text in request.turns if role == "system"]:
            body["system"] = "\n\n".join(system)
        if request.choices and "output_config" not in dropped:
            body["output_config"] = {"format": {"type": "json_schema", "schema": _schema(request)}}
        return body

    def reply(self, content: Any, request: Request) -> Reply:
        text = "".join(block["text"] or "" for block in content["content"] or () if block["type"] == "text")
        endings = {"refusal": REFUSED, "max_tokens": CUT_OFF, "model_context_window_exceeded": CUT_OFF}
        ending = endings.get(content.get("stop_reason"), ENDED)
        found = chances(text, [], request.choices) if request.choices and ending == ENDED else None
        return Reply(text, ending, found, usage=_usage(content, "input_tokens", "output_tokens"))


PROTOCOLS: dict[str, Protocol] = {"openai": OpenAI(), "anthropic": Anthropic(), "vllm": Vllm()}


@dataclass(frozen=True)
class Endpoint:
    """`openai:MODEL`, `anthropic:MODEL` or `vllm:MODEL`."""

    provider: str
    model: str

    @classmethod
    def of(cls, given: Any) -> Self | None:
        provider, colon, model = given.partition(":") if isinstance(given, str) else ("", "", "")
        if not colon or provider not in PROTOCOLS:
            return None
        if not model.strip():
            raise TuteeError(f"{given} names no model. Write {provider}:MODEL.")
        return cls(provider, model.strip())

    @property
    def protocol(self) -> Protocol:
        return PROTOCOLS[self.provider]

    @property
    def key_name(self) -> str:
        return f"{self.provider.upper()}_API_KEY"

    def key(self) -> str:
        key = os.environ.get(self.key_name, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise TuteeError(f"{self.key_name} holds characters that no key has. Copy it again.")
        return key

    def url(self, base_url: str | None = None) -> str:
        url = (base_url or os.environ.get(f"{self.provider.upper()}_BASE_URL") or self.protocol.home).strip()
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise TuteeError("--base-url must be a URL such as http://localhost:8080/v1.")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise TuteeError(
                f"--base-url is saved with the run, so it cannot hold a key or a query. Set {self.key_name}."
            )
        return url.rstrip("/")

    def sdk(self) -> Any:
        extras.require(self.protocol.sdk, f"{self.provider}:{self.model}")
        return importlib.import_module(self.protocol.sdk)
