"""A fitted scikit-learn classifier, or anything with its interface."""

import pickle
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from tutee.data.inputs import Inputs, Table, Tensors, Texts
from tutee.errors import TuteeError, cause
from tutee.models.predictor import Chunk, Predictor, as_logits

ROWS_PER_CALL = 8192


def is_estimator(value: Any) -> bool:
    return hasattr(value, "fit") and hasattr(value, "predict")


class EstimatorTeacher(Predictor):
    def __init__(self, estimator: Any, name: str) -> None:
        self.estimator, self.name = estimator, name
        classes = getattr(estimator, "classes_", None)
        if classes is None and hasattr(estimator, "n_features_in_"):
            raise TuteeError(
                f"The teacher {name} has no classes. Of scikit-learn's models, Tutee distils classifiers only."
            )
        if classes is None:
            raise TuteeError(f"The teacher {name} is not a fitted classifier. Call its `fit` first.")
        self.per_class_outputs = isinstance(classes, list) and np.ndim(classes[0]) > 0
        if self.per_class_outputs and any(len(values) != 2 for values in classes):
            raise TuteeError(f"The teacher {name} has several outputs that are not yes or no. Distil each alone.")
        last = getattr(estimator, "best_estimator_", estimator)
        last = last.steps[-1][1] if hasattr(last, "steps") else last
        sigmoids = getattr(last, "out_activation_", None) == "logistic" and last.n_outputs_ > 1
        self.multi_label = self.per_class_outputs or sigmoids or bool(getattr(last, "multilabel_", False))
        # Such margins are between pairs of classes, so they are no logits.
        self.pairwise = getattr(last, "decision_function_shape", None) == "ovo" and len(classes) > 2
        self.classes = [str(label) for label in (range(len(classes)) if self.per_class_outputs else classes)]

    def _native(self, inputs: Inputs) -> Any:
        named = hasattr(self.estimator, "feature_names_in_")
        if isinstance(inputs, Tensors):
            return np.asarray(inputs.native())
        if isinstance(inputs, Texts) and named:
            return pd.DataFrame(inputs.values[:], columns=self.estimator.feature_names_in_)
        if isinstance(inputs, Table) and not named and hasattr(self.estimator, "n_features_in_"):
            return inputs.frame.to_numpy()
        return inputs.native()

    def _scores(self, rows: Any) -> tuple[Any, str]:
        if hasattr(self.estimator, "predict_proba"):
            chances = self.estimator.predict_proba(rows)
            return np.stack([p[:, 1] for p in chances], 1) if isinstance(chances, list) else chances, "probabilities"
        if hasattr(self.estimator, "decision_function") and not self.pairwise:
            return self.estimator.decision_function(rows), "logits"
        answers = np.asarray(self.estimator.predict(rows))
        return answers if self.multi_label else answers[:, None] == self.estimator.classes_, "probabilities"

    def chunks(self, inputs: Inputs, precision: str = "fp32") -> Iterator[Chunk]:
        for positions in np.array_split(np.arange(len(inputs)), -(-len(inputs) // ROWS_PER_CALL)):
            try:
                scores, kind = self._scores(self._native(inputs.take(positions)))
            except (ValueError, TypeError, KeyError, AttributeError) as error:
                raise TuteeError(f"The teacher {self.name} cannot read these rows ({cause(error)}).") from error
            yield positions, as_logits(scores, len(positions), kind, self.multi_label, self.name)

    def single_call(self, row: Inputs) -> Callable[[], Any]:
        native = self._native(row)
        return lambda: self._scores(native)

    def fingerprint(self) -> str | None:
        import joblib

        try:
            return f"{joblib.hash(self.estimator, 'sha1')}-{self.multi_label}"
        except (pickle.PicklingError, TypeError, AttributeError):  # it holds a lambda or the like
            return None

    def size(self) -> tuple[None, int | None]:
        try:
            return None, len(pickle.dumps(self.estimator))
        except (pickle.PicklingError, TypeError, AttributeError):
            return None, None

    def columns(self) -> tuple[list[Any] | None, dict[Any, bool]]:
        names = getattr(self.estimator, "feature_names_in_", None)
        return None if names is None else list(names), dict(_encoded_columns(self.estimator, names))


def _encoded_columns(step: Any, names: Any) -> Iterator[tuple[Any, bool]]:
    """The columns that a category encoder reads, and whether it knows them as numbers.

    An encoder that learnt the text "1" takes the number 1 for an unknown category, often without a word.
    """
    names = getattr(step, "feature_names_in_", names)
    known = getattr(step, "categories_", ())
    if names is not None and len(known) == len(names):
        for name, values in zip(names, known, strict=True):
            yield name, not any(isinstance(value, str) for value in values)
    for _, inner, *_ in (*getattr(step, "steps", ()), *getattr(step, "transformers_", ())):
        yield from _encoded_columns(inner, names if hasattr(step, "steps") else None)
    if hasattr(step, "best_estimator_"):
        yield from _encoded_columns(step.best_estimator_, names)
