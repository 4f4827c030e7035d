"""A torch model of the user's kind, with the way from rows to its outputs."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from tutee.data.inputs import Inputs
from tutee.errors import NotFiniteError
from tutee.losses import forward_kl, yes_no_logits
from tutee.models import hub
from tutee.models.folding import folded
from tutee.models.hardware import Arithmetic
from tutee.models.memory import within_memory
from tutee.models.predictor import Chunk, Predictor, as_logits

IMAGE_REUSE = 32
"""A model of images uses each weight at many places, so it is as much work as one of this many times its size."""


class Encoded(Protocol):
    """Rows made ready for one kind of model."""

    def batches(self, rows: np.ndarray, max_rows: int | None, training: bool) -> Iterator[tuple[np.ndarray, Any]]:
        """Cover `rows` with inputs for `Network.forward`, each with its positions in `rows`."""
        ...

    def take(self, rows: np.ndarray) -> Any:
        """One input for exactly these rows."""
        ...


class Network(nn.Module, Predictor):
    """Its outputs are a classifier's logits, unless a subclass says otherwise."""

    output = "logits"
    reads_images = False
    plain = False
    """Take no shortcut past the model's own `forward`, as hooks and exports need."""

    def __init__(self, model: nn.Module, name: str, device: torch.device) -> None:
        super().__init__()
        self.model: Any = model.to(device)
        self.name, self.device = name, device
        self.eval()

    @abstractmethod
    def encode(self, inputs: Inputs) -> Encoded: ...

    @abstractmethod
    def run(self, tensors: Any) -> Tensor:
        """From the model's own inputs to its output: all that an exported file holds."""

    def forward(self, batch: Any) -> Tensor:
        return self.run(batch)

    @abstractmethod
    def single_call(self, row: Inputs) -> Callable[[], Any]: ...

    def mask(self, batch: Any) -> Tensor | None:
        """Which tokens of a plain batch are real."""
        return batch.get("attention_mask") if hasattr(batch, "get") else None

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    @abstractmethod
    def usage(self) -> str:
        """Python that loads and runs the saved model without Tutee, from the folder named `folder`."""

    def copied_to(self, device: torch.device) -> Self:
        other = copy.deepcopy(self).to(device)
        other.device = device
        return other

    def whole(self) -> Any:
        """The model as its own library has it."""
        return self.model

    def with_model(self, model: Any) -> Self:
        """The same around a model that is cut from this one's."""
        other = copy.copy(self)
        other._modules = self._modules | {"model": model}
        return other

    def relabel(self, classes: Sequence[str]) -> None:
        if hub.is_transformers(self.model):
            hub.relabel(self.model, self.classes or classes, classes, self.multi_label)
        self.classes = list(classes)

    def distance(self, own: Tensor, theirs: Tensor) -> Tensor:
        """How far outputs lie from others, on average."""
        shaped = [yes_no_logits(logits) if self.multi_label else logits for logits in (own, theirs)]
        return forward_kl(shaped[0], shaped[1], 2.0).mean()

    def size(self) -> tuple[int, int]:
        weights = list(self.parameters())
        return sum(w.numel() for w in weights), sum(w.nbytes for w in weights)

    def arithmetic(self, precision: str, training: bool = False) -> Arithmetic:
        return (Arithmetic.for_training if training else Arithmetic.choose)(
            self.device, precision, self.size()[0] * (IMAGE_REUSE if self.reads_images else 1)
        )

    def gains_from_bf16(self) -> bool:
        return self.arithmetic("auto").precision == "bf16"

    def hastened(self, inputs: Inputs, precision: str) -> AbstractContextManager[None]:
        def run() -> Tensor:
            return self.eval()(self.encode(inputs.take(rows)).take(np.arange(len(rows))))

        rows = np.zeros(2, int)
        return folded(self.model, run, torch.bfloat16 if precision == "bf16" else torch.float32)

    def chunks(self, inputs: Inputs, precision: str = "fp32") -> Iterator[Chunk]:
        return self.encoded_chunks(self.encode(inputs), np.arange(len(inputs)), precision)

    def encoded_chunks(self, encoded: Encoded, rows: np.ndarray, precision: str = "fp32") -> Iterator[Chunk]:
        arithmetic = self.arithmetic(precision)
        self.eval()

        def run(positions: np.ndarray, whole: np.ndarray, batch: Any) -> Tensor:
            with torch.no_grad(), arithmetic.active():
                return self(batch if positions is whole else encoded.take(rows[positions]))

        for whole, batch in encoded.batches(rows, None, training=False):
            for positions, scores in within_memory([whole], partial(run, whole=whole, batch=batch)):
                yield positions, self.checked(scores, len(positions))

    def checked(self, scores: Tensor, rows: int) -> np.ndarray:
        return as_logits(scores, rows, self.output, self.multi_label, self.name)


class Pretrained(Network):
    """A transformers model."""

    sealed = True
    dropout = False

    def train(self, mode: bool = True) -> Self:
        # On CPU, dropout's masks cost a third of a step.
        super().train(mode and self.dropout)
        for module in self.modules():
            if isinstance(module, _BatchNorm):
                module.train(mode)
        return self


class Numbers(Network):
    """Its outputs are scores or vectors, to be matched as they are."""

    holds = "scores"

    def checked(self, scores: Tensor, rows: int) -> np.ndarray:
        if not scores.isfinite().all():
            raise NotFiniteError(f"{self.name} returned NaN or infinity.")
        return scores.float().cpu().numpy()

    def distance(self, own: Tensor, theirs: Tensor) -> Tensor:
        return (own - theirs).square().mean()

    def survives_rounding(self, exact: np.ndarray, rounded: np.ndarray) -> bool:
        return bool(np.square(exact - rounded).mean() <= 1e-3 * exact.var(0).mean())


class Embedder(Numbers):
    """Its outputs are vectors: a pooled state, which further layers may take into another space."""

    holds = "vectors"

    def with_model(self, model: Any) -> Self:
        other = super().with_model(model)
        if hub.width(model) != hub.width(self.model):
            other.unproject()
        return other

    def distance(self, own: Tensor, theirs: Tensor) -> Tensor:
        """By the angles between the rows, which a model of any width has."""
        first, second = (nn.functional.normalize(vectors - vectors.mean(0)) for vectors in (own, theirs))
        return (first @ first.T - second @ second.T).square().mean()

    @abstractmethod
    def unproject(self) -> None:
        """Keep the pooling and nothing after it."""

    @abstractmethod
    def project(self, layer: nn.Linear, like: Any) -> None:
        """End in this layer, and treat its vectors as the embedder `like` treats its own."""
