"""An MLP that carries its own preprocessing. It needs only torch, NumPy and safetensors.

from mlp import MLP

model = MLP.load(folder)
model.predict(rows)    # a DataFrame with the columns it was trained on, or an array
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn


def category_name(cell: Any) -> str:
    """One spelling for a category, whichever way a table was read. Empty for a missing cell."""
    if isinstance(cell, str):
        return cell.strip()
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if str(cell) in ("None", "nan", "<NA>", "NaT") else str(cell)


class MLP(nn.Module):
    """Reads (rows, numbers + categories) floats: numbers with NaN for a gap, then the categories' codes.

    A number is spread over `bins` ramps between its quantiles, which lets a small network follow the
    steps of a tree model, and has a flag for being missing if `gaps`. A category is one-hot.
    """

    starts: Tensor
    widths: Tensor
    medians: Tensor
    offsets: Tensor

    def __init__(
        self,
        classes: list[str],
        columns: list[str] | int,
        categories: dict[str, list[str]],
        bins: int,
        gaps: bool,
        hidden: list[int],
        multi_label: bool,
    ) -> None:
        super().__init__()
        self.classes, self.columns, self.categories = classes, columns, categories
        self.numbers = [] if isinstance(columns, int) else [name for name in columns if name not in categories]
        self.bins, self.gaps, self.hidden, self.multi_label = bins, gaps, hidden, multi_label
        self.codes = {name: {value: i for i, value in enumerate(known, 1)} for name, known in categories.items()}
        count = columns if isinstance(columns, int) else len(self.numbers)
        slots = np.cumsum([0, *(len(known) + 1 for known in categories.values())])
        self.slots = int(slots[-1])
        self.register_buffer("starts", torch.zeros(count, bins))
        self.register_buffer("widths", torch.ones(count, bins))
        self.register_buffer("medians", torch.zeros(count))
        self.register_buffer("offsets", torch.tensor(slots[:-1]), persistent=False)
        sizes = [count * (bins + gaps) + self.slots, *hidden]
        body = [part for i, size in enumerate(hidden) for part in (nn.Linear(sizes[i], size), nn.ReLU())]
        self.layers = nn.Sequential(*body, nn.Linear(sizes[-1], len(classes)))

    def settings(self) -> dict[str, Any]:
        names = ("classes", "columns", "categories", "bins", "gaps", "hidden", "multi_label")
        return {name: getattr(self, name) for name in names}

    @classmethod
    def load(cls, folder: str | Path) -> "MLP":
        model = cls(**json.loads(Path(folder, "config.json").read_text(encoding="utf-8"))["mlp"])
        model.load_state_dict(load_file(Path(folder, "model.safetensors")))
        return model.eval()

    def prepare(self, rows: Any) -> Tensor:
        """A DataFrame or an array as the input of `forward`. An unknown category has the code 0."""
        if isinstance(self.columns, int) or not hasattr(rows, "columns"):
            return torch.tensor(np.asarray(rows, np.float32)).reshape(len(rows), -1)
        place = {str(name): index for index, name in enumerate(rows.columns)}
        # For a few rows, pandas takes longer to find a column than to turn all cells into objects.
        few = rows.to_numpy(object, na_value=np.nan) if len(rows) < 1000 else None

        def column(name: str, kind: Any) -> Any:
            return rows.iloc[:, place[name]].to_numpy(kind, na_value=np.nan) if few is None else few[:, place[name]]

        columns = [column(name, np.float32) for name in self.numbers]
        for name, codes in self.codes.items():
            columns.append([codes.get(category_name(cell), 0) for cell in column(name, object)])
        return torch.from_numpy(np.array(columns, np.float32).T.copy())

    def forward(self, x: Tensor) -> Tensor:
        x = x.reshape(x.shape[0], -1).float()  # under torch.export, len() fixes the number of rows
        numbers, codes = x[:, : len(self.medians)], x[:, len(self.medians) :]
        missing = numbers.isnan()
        ramps = (torch.where(missing, self.medians, numbers)[:, :, None] - self.starts) / self.widths
        parts = [(ramps.clamp(0, 1) - 0.5 if self.bins > 1 else ramps.clamp(-5, 5)).flatten(1)]
        if self.gaps:
            parts.append(missing.float())
        if self.slots:
            parts.append(x.new_zeros(x.shape[0], self.slots).scatter_(1, codes.long() + self.offsets, 1.0))
        return self.layers(torch.cat(parts, 1))

    @torch.no_grad()
    def predict_proba(self, rows: Any) -> np.ndarray:
        logits = self(self.prepare(rows).to(self.medians.device))
        return (logits.sigmoid() if self.multi_label else logits.softmax(-1)).cpu().numpy()

    def predict(self, rows: Any) -> list[Any]:
        """Each row's class name; for multi-label, a list of them."""
        chances = self.predict_proba(rows)
        if self.multi_label:
            return [[self.classes[index] for index in np.flatnonzero(row > 0.5)] for row in chances]
        return [self.classes[index] for index in chances.argmax(1)]
