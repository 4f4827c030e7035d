"""The default student for tables and tensors: an MLP that is saved with its preprocessing."""

import shutil
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from tutee.data.inputs import Inputs, Table
from tutee.errors import TuteeError, listed
from tutee.students import mlp
from tutee.tasks.module import ModuleClassifier
from tutee.tasks.slices import Slices

MAX_CATEGORIES, MAX_BINS, MAX_RAMPS = 255, 16, 512
WIDTHS = (128, 64, 32, 16)
SMALLER_BY = 8


class MLPClassifier(ModuleClassifier):
    def __init__(self, model: mlp.MLP, name: str, device: torch.device) -> None:
        super().__init__(model, name, device)
        self.classes, self.multi_label = model.classes, model.multi_label

    def encode(self, inputs: Inputs) -> Slices:
        x = self.model.prepare(inputs.frame if isinstance(inputs, Table) else _one_tensor(inputs))
        if x.shape[1] != (width := len(self.model.medians) + len(self.model.categories)):
            raise TuteeError(f"{self.name} reads {width} values a row, and these rows have {x.shape[1]}.")
        return Slices.of(x, self.device)

    def single_call(self, row: Inputs) -> Callable[[], Any]:
        if isinstance(row, Table):
            return lambda: self(self.model.prepare(row.frame).to(self.device)).softmax(-1).cpu()
        return super().single_call(row)

    def columns(self) -> tuple[list[Any] | None, dict[Any, bool]]:
        if isinstance(self.model.columns, int):
            return None, {}
        return self.model.columns, {name: name not in self.model.categories for name in self.model.columns}

    def _config(self) -> dict[str, Any]:
        return {"mlp": self.model.settings()}

    def save(self, folder: Path) -> None:
        super().save(folder)
        shutil.copyfile(mlp.__file__, folder / "mlp.py")

    def usage(self) -> str:
        return (
            "import sys\n\n"
            "sys.path.append(folder)\n"
            "from mlp import MLP\n\n"
            "print(MLP.load(folder).predict(rows))  # a DataFrame or an array"
        )


def _one_tensor(inputs: Inputs) -> Tensor:
    x = inputs.tensors()
    if not isinstance(x, Tensor):
        raise TuteeError("There is no default student for rows of several tensors. Name one with --student.")
    return x


def new_mlp(training: Inputs, classes: list[str], multi_label: bool, teacher_parameters: int | None) -> mlp.MLP:
    """An untrained MLP whose preprocessing suits the training rows, and that is well under a torch teacher's size."""
    columns: list[str] | int
    categories = {}
    if isinstance(training, Table):
        frame = training.frame
        if dates := [name for name in frame.columns if frame[name].dtype.kind in "mM"]:
            raise TuteeError(f"The default student cannot read the dates in {listed(dates)}. Turn them into numbers.")
        numeric = [name for name in frame.columns if pd.api.types.is_numeric_dtype(frame[name])]
        columns, values = list(map(str, frame.columns)), frame[numeric].to_numpy(np.float32, na_value=np.nan)
        for name in frame.columns.difference(numeric, sort=False):
            counts = Counter(map(mlp.category_name, frame[name].tolist()))
            categories[str(name)] = [value for value, _ in counts.most_common(MAX_CATEGORIES)]
    else:
        values = _one_tensor(training).reshape(len(training), -1).float().numpy()
        columns = values.shape[1]
    bins = 1 if teacher_parameters else int(np.clip(MAX_RAMPS // max(1, values.shape[1]), 1, MAX_BINS))
    missing = ~np.isfinite(values)
    for width in WIDTHS:
        model = mlp.MLP(classes, columns, categories, bins, bool(missing.any()), [width, width], multi_label)
        if not teacher_parameters or sum(p.numel() for p in model.parameters()) * SMALLER_BY <= teacher_parameters:
            break
    if values.size:
        known = np.where(missing, np.where(missing.all(0), 0, np.nan), values)
        if bins > 1:
            edges = np.nanquantile(known, np.linspace(0, 1, bins + 1), axis=0).T
            starts, widths = edges[:, :-1], np.diff(edges)
        else:
            starts, widths = np.nanmean(known, 0)[:, None], np.nanstd(known, 0)[:, None]
        model.starts.copy_(torch.from_numpy(starts))
        model.widths.copy_(torch.from_numpy(np.where(widths > 0, widths, 1e30)))  # an empty ramp stays flat
        model.medians.copy_(torch.from_numpy(np.nanmedian(known, 0)))
    return model
