"""An NLI model as a classifier (Yin, Hay and Roth, 2019): each label is a hypothesis that the text may entail."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tutee.data.inputs import Inputs, Texts
from tutee.models.fingerprint import fingerprint
from tutee.models.predictor import Chunk, Predictor

USUAL_HYPOTHESIS = "This example is {}."
PAIRS_AT_ONCE = 2048


def entailment_columns(classes: Sequence[str]) -> tuple[int, int] | None:
    """The outputs for and against, if these are an NLI model's classes."""
    starts = (("entail",), ("contradict", "not_entail", "non_entail"))
    yes, no = ([i for i, name in enumerate(classes) if name.lower().startswith(start)] for start in starts)
    return (yes[0], no[0]) if yes and no else None


class ZeroShot(Predictor):
    sealed = True

    def __init__(self, model: Predictor, labels: Sequence[str], hypothesis: str) -> None:
        self.model, self.name, self.classes = model, model.name, list(labels)
        self.hypotheses = np.array([hypothesis.replace("{}", label.replace("_", " ")) for label in labels], object)
        self.columns_read = entailment_columns(model.classes or ())

    def _pairs(self, inputs: Inputs) -> Texts:
        assert isinstance(inputs, Texts)
        return Texts(
            np.column_stack([inputs.values.repeat(len(self.hypotheses)), np.tile(self.hypotheses, len(inputs))])
        )

    def chunks(self, inputs: Inputs, precision: str = "fp32") -> Iterator[Chunk]:
        size = max(1, PAIRS_AT_ONCE // len(self.hypotheses))
        for rows in np.split(np.arange(len(inputs)), range(size, len(inputs), size)):
            logits = self.model.logits(self._pairs(inputs.take(rows)), precision)[:, self.columns_read]
            yes, no = logits.T.reshape(2, len(rows), -1)
            yield rows, np.ascontiguousarray(yes - no if self.multi_label else yes)

    def single_call(self, row: Inputs) -> Callable[[], Any]:
        return lambda: self.logits(row)

    def truncated(self, inputs: Inputs) -> np.ndarray:
        assert isinstance(inputs, Texts)
        longest = max(self.hypotheses, key=len)
        return np.concatenate([self.model.truncated(Texts(np.insert(part, 1, longest, 1))) for part in inputs.parts()])

    def size(self) -> tuple[int | None, int | None]:
        return self.model.size()

    def gains_from_bf16(self) -> bool:
        return self.model.gains_from_bf16()

    def fingerprint(self) -> str:
        return fingerprint(self.model.fingerprint(), self.hypotheses.tolist(), self.multi_label)
