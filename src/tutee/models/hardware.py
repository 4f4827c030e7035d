"""The device, and the fastest arithmetic on it. The one part that knows about precision."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tutee import processes
from tutee.errors import TuteeError, cause
from tutee.models import onednn
from tutee.models.blocks import forwarding
from tutee.models.memory import keep_freed_memory

# Under this many parameters a step is all overhead, and casts or rerouting only add to it.
SMALL_MODEL = 1_000_000


def choose_device(name: str) -> torch.device:
    if name == "auto":
        found = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        # A new thread starts on the first GPU, so each process's must be named.
        return found if processes.count() == 1 else torch.empty(0, device=found).device
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise TuteeError(f"--device {name} cannot be used ({cause(error)}). Try --device auto.") from None


def has_native_bf16(device: torch.device) -> bool:
    """Emulated bf16 works everywhere, and is many times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def has_idle_cores(device: torch.device) -> bool:
    """Whether work in another thread is free. Beside a model on the CPU it made steps two thirds slower."""
    return device.type != "cpu"


def sent(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """From pinned memory, the copy to a GPU waits in its queue and the host goes on."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@dataclass(frozen=True)
class Arithmetic:
    """Where and how a model computes. Weights and gradients stay in fp32 either way."""

    device: torch.device
    precision: str = "fp32"
    small: bool = False

    @classmethod
    def choose(cls, device: torch.device, precision: str, parameters: int) -> "Arithmetic":
        small = parameters < SMALL_MODEL
        if precision == "auto":
            precision = "bf16" if has_native_bf16(device) and not small else "fp32"
        return cls(device, precision, small)

    @classmethod
    def for_training(cls, device: torch.device, precision: str, parameters: int) -> "Arithmetic":
        """A GPU without bf16 trains in fp16. Only training can scale its numbers, so a teacher never runs in that."""
        chosen = cls.choose(device, precision, parameters)
        older = precision == "auto" and chosen.precision == "fp32" and device.type != "cpu" and not chosen.small
        return cls(device, "fp16") if older else chosen

    def active(self) -> AbstractContextManager[Any]:
        """The context for a forward pass."""
        if self.device.type == "cpu" and not self.small:
            keep_freed_memory()
        if self.precision != "fp32":
            return torch.autocast(self.device.type, torch.bfloat16 if self.precision == "bf16" else torch.float16)
        if self.device.type == "cpu" and not self.small and onednn.is_available():
            return onednn.FastLinear()
        return nullcontext()


def cast(parameters: Iterable[Tensor], dtype: torch.dtype) -> None:
    """Buffers stay as they are: a rotary embedding's frequencies do not survive bf16."""
    for parameter in parameters:
        if parameter.is_floating_point() and parameter.dtype != dtype:
            parameter.data = parameter.data.to(dtype)


def in_bf16(model: nn.Module) -> Any:
    """A twin to run under autocast, which would otherwise cast these weights again for every pass."""
    twins: dict[int, Any] = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    for module in model.modules():
        if type(module) in (nn.Linear, nn.Conv2d):
            twins |= {id(own): nn.Parameter(own.detach().bfloat16(), False) for own in module.parameters()}
    return copy.deepcopy(model, twins)


@contextmanager
def cast_for_now(parameters: Iterable[Tensor], dtype: torch.dtype) -> Iterator[None]:
    """For inference. The weights come back bit for bit."""
    kept = {parameter: parameter.data for parameter in parameters if parameter.dtype != dtype}
    cast(kept, dtype)
    try:
        yield
    finally:
        for parameter, data in kept.items():
            parameter.data = data


@contextmanager
def cast_on_use(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """For inference: each module's weights are cast only while it runs, so the model never stands in memory twice."""

    def run(parameters: list[nn.Parameter], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with cast_for_now(parameters, dtype):
            return forward(*args, **kwargs)

    with ExitStack() as undo:
        for module in model.modules():
            # With its children's, since a module may look at their type before it calls them, as T5's do.
            own = [p for part in (module, *module.children()) for p in part.parameters(recurse=False)]
            if any(parameter.dtype != dtype for parameter in own):
                undo.enter_context(forwarding(module, partial(run, own, module.forward)))
        yield
