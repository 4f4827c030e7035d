"""A row as a language model reads it, and which of its outputs are supervised."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

MASKED_SHARE = 0.15
NOTHING = np.zeros(0, np.int32)


def tokens(*parts: Sequence[int] | np.ndarray) -> np.ndarray:
    return np.concatenate([NOTHING, *(np.asarray(part, np.int32) for part in parts)])


class Example(NamedTuple):
    ids: np.ndarray
    places: np.ndarray
    """The positions in `ids` whose outputs are supervised."""
    labels: np.ndarray
    """The token that each of those outputs should name."""
    source: np.ndarray = NOTHING
    """What the encoder of an encoder-decoder model reads."""

    @property
    def size(self) -> int:
        return len(self.ids) + len(self.source)

    def key(self) -> bytes:
        """A hash of all of it."""
        return xxh3_128_digest(
            tokens([len(self.source), len(self.ids)], self.source, self.ids, self.places, self.labels).data
        )


class Pair(NamedTuple):
    """One row as each model reads it. With a shared tokenizer, their supervised tokens match one for one."""

    student: Example
    teacher: Example
    spans: tuple[np.ndarray, np.ndarray] | None = None
    """Else, for the supervised tokens of each, the span of text that they belong to; -1 for none."""
    log_chances: np.ndarray | None = None
    """Of an answer's tokens, if they were drawn from a mixture of the two models."""


def continuation(contexts: Sequence[np.ndarray], answers: Sequence[np.ndarray]) -> Example:
    """Contexts and answers in turn. Each token of an answer is predicted from the position before it."""
    parts = [part for turn in zip(contexts, answers, strict=True) for part in turn]
    line = tokens(*parts)
    supervised = np.flatnonzero((np.arange(len(parts)) % 2).repeat([len(part) for part in parts]))
    return Example(line[:-1], tokens(supervised - 1), line[supervised])


def translation(source: np.ndarray, answer: np.ndarray, start: int) -> Example:
    return Example(tokens([start], answer[:-1]), tokens(np.arange(len(answer))), answer, source)


def masked(block: np.ndarray, special: np.ndarray, mask: int, vocabulary: int, seed: Sequence[int]) -> Example:
    """BERT's corruption: of 15% of the tokens, 80% become the mask, 10% a random token, and 10% stay."""
    random = np.random.default_rng(seed)
    plain = np.flatnonzero(~np.isin(block, special))
    places = np.sort(random.permutation(plain)[: max(1, round(MASKED_SHARE * len(plain)))])
    fate, ids = random.random(len(places)), block.copy()
    swapped = np.where(fate < 0.9, random.integers(vocabulary, size=len(places)), block[places])
    ids[places] = np.where(fate < 0.8, mask, swapped)
    return Example(ids, tokens(places), block[places])


def without_middle(ids: np.ndarray, most: int) -> np.ndarray:
    """A prompt's two ends hold its instruction and the marks of its template."""
    return ids if len(ids) <= most else tokens(ids[: most // 2], ids[most // 2 - most :])


def squeezed(contexts: Sequence[np.ndarray], room: int) -> list[np.ndarray]:
    """Shorten the longest contexts until all fit."""
    lengths = np.array([len(context) for context in contexts])
    most = max(1, min(room, lengths.max()))
    while most > 1 and (excess := np.minimum(lengths, most).sum() - room) > 0:
        most -= max(1, excess // len(lengths))
    return [without_middle(context, max(1, most)) for context in contexts]


def fitted(
    contexts: Sequence[np.ndarray], answers: Sequence[np.ndarray], limit: int
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """At most `limit` tokens. Later turns go first. Of one turn, prompt and answer can each claim half.

    An answer that is cut loses its end token with its tail, so it does not teach the model to stop there.
    """
    ends = np.cumsum([len(context) + len(answer) for context, answer in zip(contexts, answers, strict=True)])
    if turns := int((ends <= limit).sum()):
        return list(contexts[:turns]), list(answers[:turns])
    answer = answers[0][: max(limit - len(contexts[0]), limit // 2)]
    return [without_middle(contexts[0], limit - len(answer))], [answer]


def common_start(rows: Sequence[np.ndarray]) -> int:
    """How many first tokens all rows share, short of any row's last."""
    most = min(map(len, rows)) - 1
    alike = (np.stack([row[:most] for row in rows]) == rows[0][:most]).all(0)
    return int(alike.cumprod().sum())
