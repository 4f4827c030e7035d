"""Which of some labels a chat model's answer names, and how likely each was by its tokens' log-probabilities."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tutee.data.delimited import plain_name

OPENING, CLOSING = b" \t\n\"'`*:", b"\"'`*.,}\n<"
ABSENT = -9999
"""OpenAI's log-probability for a token that is not among the likeliest."""


class Token(NamedTuple):
    text: bytes
    rivals: dict[bytes, float]
    """The log-probabilities of the likeliest tokens at its place."""


def chosen(text: str, labels: Sequence[str]) -> str | None:
    """The label that the whole answer is, plain or in JSON. A label inside a sentence may be denied there."""
    text = re.sub(r"^```\w*\n|\n```$", "", text.rpartition("</think>")[2].strip()).strip()
    try:
        value = json.loads(text) if text not in labels else text
    except (ValueError, RecursionError):
        value = text
    if isinstance(value, dict):
        value = next(iter(value.values())) if len(value) == 1 else value.get("label")
    if (text := str(value)) in labels and value is not None:
        return text
    bare = re.sub(r"(?i)^\W*(label|answer)\W*:", "", text).strip(" \n\"'`*.")
    found = [label for label in labels if plain_name(label) in (plain_name(text), plain_name(bare))]
    return found[0] if len(found) == 1 and value is not None else None


def chances(text: str, tokens: Sequence[Token], labels: Sequence[str]) -> dict[str, float] | None:
    """None for an answer that is no label. Without usable log-probabilities, the answer has all the chance."""
    label = chosen(text, labels)
    return None if label is None else _along_the_answer(label, tokens, labels) or {label: 1.0}


def _along_the_answer(label: str, tokens: Sequence[Token], labels: Sequence[str]) -> dict[str, float] | None:
    """Each of the answer's tokens parts it from some labels, which get the chance of the rivals that lead to them.

    A rival that begins several labels is shared out evenly, since the server says nothing of what would follow it.
    """
    spelled = {name: name.encode().lower().lstrip(OPENING) for name in labels}
    start = b"".join(token.text for token in tokens).lower().rfind(spelled[label])
    if start < 0:
        return None
    found: dict[str, float] = defaultdict(float)
    left, written, end, possible = 1.0, b"", 0, list(labels)
    for token in tokens:
        if (end := end + len(token.text)) <= start:
            continue
        if len(possible) == 1:
            break
        shares = {rival: math.exp(min(own, 0)) for rival, own in token.rivals.items() if own > ABSENT}
        leads = {rival: _continuing(written + rival, not rival, possible, spelled) for rival in shares}
        if not shares.get(token.text) or label not in leads[token.text]:
            return None
        total = sum(share for rival, share in shares.items() if leads[rival])
        for rival in shares.keys() - {token.text}:
            for name in leads[rival]:
                found[name] += left * shares[rival] / total / len(leads[rival])
        left, written, possible = left * shares[token.text] / total, written + token.text, leads[token.text]
    found[label] += left
    return {name: round(found[name], 9) for name in labels if name in found}


def _continuing(written: bytes, ended: bool, labels: Sequence[str], spelled: dict[str, bytes]) -> list[str]:
    """The labels of which this is a beginning, or the whole with what closes it."""
    text = written.lower().lstrip(OPENING)

    def fits(own: bytes) -> bool:
        if ended or len(text) > len(own):
            return text.startswith(own) and text[len(own) :].lstrip(b" ")[:1] in CLOSING
        return own.startswith(text)

    return [name for name in labels if text and fits(spelled[name])]
