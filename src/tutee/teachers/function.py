"""A function from a batch of rows to logits, probabilities or labels."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch

from tutee.data.inputs import Inputs, Texts
from tutee.data.labels import ClassIndex, labelled
from tutee.errors import TuteeError, cause, counted, listed
from tutee.models.fingerprint import fingerprint
from tutee.models.predictor import Chunk, Predictor, as_logits

TEXTS_PER_CALL, ROWS_PER_CALL, TIMED_CALLS = 64, 512, 3


class FunctionTeacher(Predictor):
    paid = sealed = True

    def __init__(self, function: Callable[[Any], Any], name: str, output: str | None, teacher_id: str | None) -> None:
        if output is None:
            raise TuteeError(f"Say what the teacher {name} returns: --teacher-output logits, probabilities or labels.")
        self.function, self.name, self.output, self.teacher_id = function, name, output, teacher_id
        self._times: list[float] = []

    def chunks(self, inputs: Inputs, precision: str = "fp32") -> Iterator[Chunk]:
        start = 0
        while start < len(inputs):
            # The first rows go alone, which times the teacher without asking it anything twice.
            timed = len(self._times) < TIMED_CALLS
            size = 1 if timed else TEXTS_PER_CALL if isinstance(inputs, Texts) else ROWS_PER_CALL
            positions = np.arange(start, min(start + size, len(inputs)))
            rows = inputs.take(positions).native()
            began = time.perf_counter()
            try:
                with torch.no_grad():
                    answer = self.function(rows)
            except (TypeError, ValueError, LookupError, AttributeError, RuntimeError) as error:
                given = f"a {type(rows).__name__} of {counted(len(positions), 'row')}"
                raise TuteeError(f"The teacher {self.name} failed on {given} ({cause(error)}).") from error
            if timed:
                self._times.append(time.perf_counter() - began)
                self.call_ms = 1000 * statistics.median(self._times)
            yield positions, self._logits(answer, len(positions))
            start += size

    def _logits(self, answer: Any, rows: int) -> np.ndarray:
        who = f"The teacher {self.name}"
        if self.output != "labels":
            return as_logits(self._scores(answer, who), rows, self.output, self.multi_label, who)
        assert self.classes is not None
        labels = answer.tolist() if hasattr(answer, "tolist") else answer
        if rows == 1 and isinstance(labels, str | int):
            labels = [labels]
        if not isinstance(labels, list | tuple) or len(labels) != rows:
            raise TuteeError(f"{who} is given a batch of rows, and must return a list with a label for each.")
        index = ClassIndex(self.classes)
        ids = (index.several if self.multi_label else index.single)(labels, lambda _: who)
        if not labelled(ids).all():
            raise TuteeError(f"{who} returned an empty label. It must name a class for every row.")
        chosen = ids if self.multi_label else np.eye(len(self.classes))[ids]
        return as_logits(chosen, rows, "probabilities", self.multi_label, who)

    def _scores(self, answer: Any, who: str) -> Any:
        """Scores under the classes' names, as a DataFrame or a dict a row, are put in the order of those names."""
        if isinstance(answer, list) and answer and isinstance(answer[0], Mapping):
            answer = pd.DataFrame(answer)
            if "label" in answer and "score" in answer:
                raise TuteeError(f"{who} gives one class a row. Return all classes' scores, or only the label.")
        if not isinstance(answer, pd.DataFrame):
            return answer.get("logits", answer) if isinstance(answer, Mapping) else getattr(answer, "logits", answer)
        if isinstance(answer.columns, pd.RangeIndex):
            return answer
        answer = answer.rename(columns=str)
        self.named_outputs = self.named_outputs or list(answer.columns)
        if set(answer.columns) != set(self.named_outputs):
            raise TuteeError(f"{who} gave the classes {listed(self.named_outputs)}, and now {listed(answer.columns)}.")
        return answer[self.named_outputs]

    def fingerprint(self) -> str | None:
        classes = self.classes if self.output == "labels" else None
        return self.teacher_id and fingerprint(self.teacher_id, self.output, classes, self.multi_label)
