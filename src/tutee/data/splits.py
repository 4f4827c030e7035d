"""Rows to train on, rows that steer training, and rows to report, with nothing shared between them."""

from dataclasses import dataclass

import numpy as np
import scipy

from tutee.data.labels import labelled
from tutee.errors import TuteeError, counted

EVAL_SHARE, VALIDATION_SHARE = 0.2, 0.1


@dataclass(frozen=True)
class Split:
    train: np.ndarray
    validation: np.ndarray
    eval: np.ndarray
    overlapping: int
    """Rows left out because their duplicate or their group is on a later side."""
    validation_share: float | None

    def notes(self, what: str = "duplicate") -> list[str]:
        left_out = f"Left out {counted(self.overlapping, 'row')}"
        return [f"{left_out} whose {what} or group is among the evaluation or validation rows."] * bool(
            self.overlapping
        )


class Splitter:
    """Holds rows out by whole units: duplicates, and rows of one group, are never parted.

    The choice follows from the rows' content, so it is the same for any seed and any order of the file.
    """

    max_eval_rows, max_validation_rows, min_validation_labels = 2000, 1000, 40
    min_eval_labels = 10

    def __init__(self, identities: np.ndarray, labels: np.ndarray, groups: np.ndarray | None, tie_equal: bool) -> None:
        count = len(identities)
        units = np.unique(identities, return_inverse=True)[1]
        if not tie_equal:
            units = np.random.default_rng(0).permutation(count)
        if groups is not None:
            grouped = groups >= 0
            size = count + int(groups.max()) + 1
            links = scipy.sparse.coo_array(
                (np.ones(grouped.sum()), (units[grouped], count + groups[grouped])), (size, size)
            )
            components = scipy.sparse.csgraph.connected_components(links, directed=False)[1]
            units = np.random.default_rng(0).permutation(components.max() + 1)[components[units]]
        self.units, self.labelled = units, labelled(labels)
        self.strata = labels if labels.ndim == 1 else _rarest_class(labels)

    def _queue(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's unit, each unit's stratum, and the units' sizes. Units are numbered in a random order."""
        _, unit, sizes = np.unique(self.units[rows], return_inverse=True, return_counts=True)
        strata = np.full(len(sizes), -1)
        np.maximum.at(strata, unit, self.strata[rows])
        return unit, strata, sizes

    def hold_out(
        self, rows: np.ndarray, labelled_share: float, unlabelled_share: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """(kept, held). Each class gives its share, and keeps at least one unit."""
        unit, strata, sizes = self._queue(rows)
        held = np.zeros(len(sizes), bool)
        owed = 0.0  # carried from class to class, so that many small classes still give their share
        for stratum in np.unique(strata):
            members = np.flatnonzero(strata == stratum)
            share = labelled_share if stratum >= 0 else unlabelled_share
            owed = share * sizes[members].sum() + (min(owed, 1.0) if stratum > 0 else 0.0)
            left = len(members)
            for member in members:
                if owed < 0.5 or left == 1:
                    break
                if sizes[member] <= 2 * owed:
                    held[member], owed, left = True, owed - sizes[member], left - 1
        return rows[~held[unit]], rows[held[unit]]

    def folds(self, rows: np.ndarray, count: int) -> list[np.ndarray]:
        """Stratified parts of labelled rows, for cross-validation."""
        unit, strata, _ = self._queue(rows)
        fold = np.empty(len(strata), int)
        fold[np.argsort(strata, kind="stable")] = np.arange(len(strata)) % count
        return [rows[fold[unit] == index] for index in range(min(count, len(strata)))]

    def apart_from(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        return rows[~np.isin(self.units[rows], self.units[others])]

    def split(
        self,
        data: np.ndarray,
        unlabelled: np.ndarray,
        validation: np.ndarray,
        evaluation: np.ndarray,
        share: float | None,
    ) -> Split:
        """Hold out whichever of `validation` and `evaluation` is empty."""
        given = len(data) + len(unlabelled) + len(validation) + len(evaluation)
        had_validation = len(validation) > 0
        validation = self.apart_from(validation, evaluation)
        train = self.apart_from(np.concatenate([data, unlabelled]), np.concatenate([validation, evaluation]))
        if had_validation and not len(validation):
            raise TuteeError("Every row of --validation-data is in --eval-data, and reported rows must not steer.")
        if not len(train):
            raise TuteeError(
                "Every training row has its duplicate or its group in --eval-data or --validation-data. "
                "Give other rows there, or add --allow-duplicates if equal rows are different cases."
            )
        if not len(evaluation):
            train, evaluation = self._evaluation_rows(train)
        if not had_validation:
            share = round(min(VALIDATION_SHARE, self.max_validation_rows / len(train)), 6) if share is None else share
            train, validation = self._validation_rows(train, share)
        return Split(train, validation, evaluation, given - len(train) - len(validation) - len(evaluation), share)

    def _evaluation_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with_label = int(self.labelled[rows].sum())
        without = len(rows) - with_label
        shares = [min(EVAL_SHARE, self.max_eval_rows / max(1, count)) for count in (with_label, without)]
        # A handful of labels cannot give a score, and teach more in training.
        too_few = shares[0] * with_label < self.min_eval_labels and without > with_label
        kept, held = self.hold_out(rows, 0.0 if too_few else shares[0], shares[1])
        if not len(held):  # large groups: take the smallest
            unit, _, sizes = self._queue(rows)
            kept, held = rows[unit != sizes.argmin()], rows[unit == sizes.argmin()]
        if not len(kept):
            raise TuteeError("The data has too few distinct rows or groups to hold any out. Give --eval-data.")
        return kept, held

    def _validation_rows(self, rows: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
        with_label = rows[self.labelled[rows]]
        # The usual share, not the capped one, says whether labels can be spared.
        labelled_share = share and max(share, min(VALIDATION_SHARE, self.max_validation_rows / max(1, len(with_label))))
        labelled_share = labelled_share if len(with_label) < len(rows) else share
        enough = labelled_share * len(with_label) >= max(
            self.min_validation_labels, len(np.unique(self.strata[with_label]))
        )
        return self.hold_out(rows, labelled_share if enough else 0.0, share)


def _rarest_class(labels: np.ndarray) -> np.ndarray:
    """A stratum for multi-label rows: the rarest class that a row has."""
    counts = np.where(labels == 1, (labels == 1).sum(0), np.inf)
    strata = np.where((labels == 1).any(1), counts.argmin(1), labels.shape[1])
    return np.where(labelled(labels), strata, -1)
