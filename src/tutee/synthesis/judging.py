"""A judge's score: the mean of 1 to 5 under the chances that it gives them."""

from collections.abc import Callable, Sequence

import numpy as np
import scipy

from tutee.data.inputs import Texts
from tutee.synthesis.drafts import Draft
from tutee.synthesis.filters import JUDGE, UNJUDGED
from tutee.teachers.chat import NOT_ASKED
from tutee.teachers.prompted import Question

QUESTION = Question(
    ["1", "2", "3", "4", "5"],
    "Rate how correct, clear and complete this is, as an example for a student to learn from. "
    "1 is useless, 3 is acceptable and 5 is excellent.",
)


def shown(drafts: Sequence[Draft]) -> Texts:
    texts = [own.text if own.is_document else f"Request: {own.prompt}\nAnswer: {own.text}" for own in drafts]
    return Texts(np.array(texts, object).reshape(-1, 1))


def judge(
    drafts: Sequence[Draft], flaws: Sequence[str | None], logits_of: Callable[[Texts], np.ndarray], least: float
) -> None:
    """`flaws` say which drafts the judge gave no score."""
    for draft, flaw in zip(drafts, flaws, strict=True):
        if flaw:
            draft.reject(NOT_ASKED if flaw == NOT_ASKED else UNJUDGED, f"the judge gave no score: {flaw}")
    if scored := [draft for draft in drafts if not draft.flaw]:
        for draft, score in zip(
            scored, scipy.special.softmax(logits_of(shown(scored)), 1) @ np.arange(1, 6), strict=True
        ):
            draft.origin["score"] = round(float(score), 2)
            if draft.origin["score"] < least:
                draft.reject(JUDGE, f"it scored {score:.2f}")
