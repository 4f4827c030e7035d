"""The roles of a run's rows, and the split that classifiers and encoders make of them."""

from collections.abc import Callable

import numpy as np

from tutee.data.splits import Split, Splitter
from tutee.errors import TuteeError
from tutee.options import TrainOptions
from tutee.progress import Notes

ROLES = ("data", "unlabelled", "validation_data", "eval_data")


def data_by_role(options: TrainOptions) -> dict[str, object]:
    return {role: getattr(options, role) for role in ROLES}


def split_rows(splitter: Splitter, rows_of: Callable[[str], np.ndarray], options: TrainOptions, notes: Notes) -> Split:
    data, unlabelled, validation, evaluation = map(rows_of, ROLES)
    split = splitter.split(data, unlabelled, validation, evaluation, options.validation_share)
    if options.teacher_weight == 0 and not splitter.labelled[split.train].any():
        raise TuteeError("--teacher-weight 0 leaves nothing to learn from: no training row has a label.")
    notes.add(*split.notes())
    return split
