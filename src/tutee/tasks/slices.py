"""Rows of one shape, batch by batch."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tutee.data.batching import ahead
from tutee.data.images import Images
from tutee.data.inputs import Inputs
from tutee.errors import TuteeError
from tutee.models.hardware import has_idle_cores, sent
from tutee.models.pixels import Kept, Look

VALUES_PER_PASS, PIXELS_PER_PASS = 1 << 19, 1 << 19


@dataclass(frozen=True)
class Slices:
    """Batches of rows that need no grouping."""

    taking: Callable[[np.ndarray], Any]
    rows_per_pass: int
    slow: bool = False
    """Taking rows is work enough to do beside the model's."""

    def take(self, rows: np.ndarray) -> Any:
        return self.taking(rows)

    def batches(self, rows: np.ndarray, max_rows: int | None, training: bool) -> Iterator[tuple[np.ndarray, Any]]:
        size = max_rows or (len(rows) if training else self.rows_per_pass)
        # Passes of like size, so that none is a single row, which BatchNorm cannot train on.
        parts = np.array_split(np.arange(len(rows)), -(-len(rows) // size))
        taken = ((positions, self.take(rows[positions])) for positions in parts)
        return ahead(taken) if self.slow and len(parts) > 1 else taken

    @classmethod
    def of_images(cls, images: Inputs, look: Look, device: torch.device) -> "Slices":
        if not isinstance(images, Images):
            raise TuteeError("The model reads images. Give a folder of them.")
        kept: Kept = {}
        pixels = PIXELS_PER_PASS * (1 if device.type == "cpu" else 8)
        rows_per_pass = int(np.clip(pixels // math.prod(look.size), 4, 256))
        return cls(lambda rows: look.batch(images.take(rows), device, kept), rows_per_pass, slow=has_idle_cores(device))

    @classmethod
    def of(cls, tensors: Tensor | dict[str, Tensor], device: torch.device) -> "Slices":
        def take(rows: np.ndarray) -> Any:
            index = torch.from_numpy(rows)
            if isinstance(tensors, Tensor):
                return sent(tensors.index_select(0, index), device)
            return {name: sent(tensor.index_select(0, index), device) for name, tensor in tensors.items()}

        values = sum(tensor[0].numel() for tensor in ([tensors] if isinstance(tensors, Tensor) else tensors.values()))
        # A whole number is likely to be a token, which a model widens to a vector.
        dense = isinstance(tensors, Tensor) and tensors.is_floating_point()
        return cls(take, int(np.clip(VALUES_PER_PASS // (values if dense else 64 * values), 16, 4096)))
