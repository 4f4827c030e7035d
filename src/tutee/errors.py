"""The one exception for a user's mistake, and the phrases that its messages share."""

import difflib
import re
from collections.abc import Collection, Iterable, Mapping


class TuteeError(Exception):
    """A mistake in the input or the options. The message names the cause and the remedy."""


class NotFiniteError(TuteeError):
    """A model gave NaN or infinity. Callers that know more of the cause say it."""


def flag(option: str) -> str:
    """An option's name as the shell spells it."""
    return "--" + option.replace("_", "-")


def nearest(name: str, candidates: Iterable[str], likeness: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(name, list(candidates), 1, likeness)), None)


def choice_hint(name: object, choices: Collection[str]) -> str:
    """The nearest choice, or else all of them."""
    guess = nearest(name, choices) if isinstance(name, str) else None
    return f"Did you mean {guess}?" if guess else f"Choose from {listed(choices)}."


def shorten(text: str, limit: int = 60) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def listed(values: Iterable[object], limit: int = 12) -> str:
    names = [shorten(str(value)) for value in values]
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def cause(error: BaseException) -> str:
    """A library's exception in one line."""
    return f"{type(error).__name__}: {shorten(' '.join(str(error).split()), 300)}"


def printable(text: str) -> str:
    """Text without control characters, so that a user's data cannot command a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def refuse_any(conflicts: Mapping[str, object]) -> None:
    """Raise the first message whose condition holds."""
    for message, holds in conflicts.items():
        if holds:
            raise TuteeError(message)
