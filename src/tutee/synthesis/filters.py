"""The filters. Each costs the same for a row however many came before it, and the judge, which costs money, is last."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rapidfuzz.distance import Indel
from rensa import RMinHash, RMinHashDeduplicator

from tutee.errors import TuteeError, cause, shorten
from tutee.synthesis.drafts import MALFORMED, Draft
from tutee.synthesis.self_instruct import SIMILAR
from tutee.synthesis.textbook import fault
from tutee.teachers.chat import CUT_OFF, EMPTY, FAILED, NOT_ASKED, REFUSED, REJECTED
from tutee.text_metrics import WORD

REPETITION, OVERLAP, CHECKER, DUPLICATE, NEAR, JUDGE = (
    "repetition",
    "overlap",
    "checker",
    "duplicate",
    "near-duplicate",
    "judge",
)
UNJUDGED, SURPLUS = "no score", "surplus"
FUNNEL = (
    NOT_ASKED,
    FAILED,
    REJECTED,
    SIMILAR,
    EMPTY,
    REFUSED,
    CUT_OFF,
    MALFORMED,
    REPETITION,
    OVERLAP,
    CHECKER,
    DUPLICATE,
    NEAR,
    UNJUDGED,
    JUDGE,
    SURPLUS,
)
OVERLAP_WORDS, SHINGLE_WORDS = 10, 3
NEAR_FROM, PERMUTATIONS, BANDS = 0.8, 128, 16
REPEATED_SHARE, LEAST_COMPRESSION = 0.5, 0.12


def _words(text: str) -> list[str]:
    return WORD.findall(text.casefold())


def _runs(words: Sequence[str], size: int) -> Iterator[tuple[str, ...]]:
    return zip(*(words[start:] for start in range(size)), strict=False)


def repeats(text: str, words: Sequence[str]) -> bool:
    runs = len(words) - SHINGLE_WORDS + 1
    if runs >= 8 and len(set(_runs(words, SHINGLE_WORDS))) < (1 - REPEATED_SHARE) * runs:
        return True
    return len(content := text.encode()) > 200 and len(zlib.compress(content, 1)) < LEAST_COMPRESSION * len(content)


class Filters:
    def __init__(
        self, skipped: Sequence[str], evaluation: Sequence[tuple[str, str]], checker: Callable[[Any], Any] | None
    ) -> None:
        self.skipped, self.checker = skipped, checker
        self._held_runs = {hash(run) for _, own in evaluation for run in _runs(_words(own), OVERLAP_WORDS)}
        self._held_whole = {tuple(_words(text)) for pair in evaluation for text in pair} - {()}
        self._seen: dict[tuple[int, int], Draft] = {}
        self._near, self._kept = RMinHashDeduplicator(NEAR_FROM, PERMUTATIONS, True, BANDS), list[Draft]()

    def _overlaps(self, words: Sequence[str]) -> bool:
        return bool(self._held_runs) and not self._held_runs.isdisjoint(map(hash, _runs(words, OVERLAP_WORDS)))

    def check_prompts(self, drafts: Sequence[Draft]) -> None:
        """Before they are answered, which may cost money."""
        for draft in drafts if self._held_runs or self._held_whole else ():
            forms = [_words(text) for text in (draft.prompt, draft.own_words)]
            if self._overlaps(forms[0]) or any(tuple(words) in self._held_whole for words in forms):
                draft.reject(OVERLAP, "the prompt is in the evaluation data")

    def check(self, drafts: Sequence[Draft]) -> None:
        for draft in (draft for draft in drafts if not draft.flaw):
            words = _words(draft.text)
            if MALFORMED not in self.skipped and (problem := fault(draft.origin.get("method", ""), draft.text)):
                draft.reject(MALFORMED, problem)
            elif REPETITION not in self.skipped and repeats(draft.text, words):
                draft.reject(REPETITION)
            elif self._overlaps(words) or (draft.is_document and tuple(words) in self._held_whole):
                draft.reject(OVERLAP, "the text is in the evaluation data")
            elif self.checker and not self._passes(self.checker, draft):
                draft.reject(CHECKER)
            else:
                self._check_novelty(draft, words)

    @staticmethod
    def _passes(checker: Callable[[Any], Any], draft: Draft) -> bool:
        parts = {"prompt": draft.prompt, "completion": draft.text, "reference": draft.reference}
        try:
            return bool(checker(parts | draft.row()))
        except Exception as error:  # the user's code may raise anything
            raise TuteeError(
                f"--checker failed on {draft.origin['source']} ({cause(error)}). The teacher's answers are kept."
            ) from error

    def _check_novelty(self, draft: Draft, words: list[str]) -> None:
        identity = hash(" ".join(draft.own_words.casefold().split())), hash(" ".join(draft.text.casefold().split()))
        if DUPLICATE not in self.skipped and identity in self._seen:
            return draft.reject(DUPLICATE, _name(self._seen[identity]))
        self._seen.setdefault(identity, draft)
        whole = _words(draft.own_words) + words
        if NEAR in self.skipped or len(whole) < 2 * SHINGLE_WORDS:
            return None
        sketch = RMinHash(PERMUTATIONS, 42)
        sketch.update(list(map(" ".join, _runs(whole, SHINGLE_WORDS))))
        # Two questions on one passage are mostly the same words, and are told apart by their answers.
        for near in (self._kept[number] for number in sorted(map(int, self._near.get_duplicates(sketch)))):
            if Indel.normalized_similarity(words, _words(near.text)) >= NEAR_FROM:
                return draft.reject(NEAR, _name(near))
        self._near.add(str(len(self._kept)), sketch)
        return self._kept.append(draft)


def _name(draft: Draft) -> str:
    return f"{draft.origin['source']}: {shorten(draft.prompt or draft.text)}"
