"""A torch classifier: the user's kind of model, with the way from rows to its logits."""

from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from tutee.data.inputs import Inputs
from tutee.models.hardware import Arithmetic
from tutee.models.predictor import Chunk, Predictor, as_logits


class Encoded(Protocol):
    """Rows made ready for one kind of model."""

    def batches(self, rows: np.ndarray, max_rows: int | None, training: bool) -> Iterator[tuple[np.ndarray, Any]]:
        """Cover `rows` with inputs for `Classifier.forward`, each with its positions in `rows`."""
        ...


class Classifier(nn.Module, Predictor):
    output = "logits"

    def __init__(self, model: nn.Module, name: str, device: torch.device) -> None:
        super().__init__()
        self.model: Any = model.to(device)
        self.name, self.device = name, device
        self.eval()

    @abstractmethod
    def encode(self, inputs: Inputs) -> Encoded: ...

    @abstractmethod
    def forward(self, batch: Any) -> Tensor: ...

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    @abstractmethod
    def usage(self) -> str:
        """Python that loads and runs the saved model without Tutee, from the folder named `folder`."""

    def size(self) -> tuple[int, int]:
        weights = list(self.model.parameters())
        return sum(w.numel() for w in weights), sum(w.nbytes for w in weights)

    def arithmetic(self, precision: str) -> Arithmetic:
        return Arithmetic.choose(self.device, precision, self.size()[0])

    def gains_from_bf16(self) -> bool:
        return self.arithmetic("auto").precision == "bf16"

    def chunks(self, inputs: Inputs, precision: str = "fp32") -> Iterator[Chunk]:
        return self.encoded_chunks(self.encode(inputs), np.arange(len(inputs)), precision)

    def encoded_chunks(self, encoded: Encoded, rows: np.ndarray, precision: str = "fp32") -> Iterator[Chunk]:
        arithmetic = self.arithmetic(precision)
        self.eval()
        for positions, batch in encoded.batches(rows, None, training=False):
            with torch.no_grad(), arithmetic.active():
                scores = self(batch)
            yield positions, as_logits(scores, len(positions), self.output, self.multi_label, self.name)
