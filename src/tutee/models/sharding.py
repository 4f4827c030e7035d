"""A model's weights spread over the processes with FSDP2."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from tutee import processes


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "placements")


def _shard(modules: Sequence[nn.Module], device: torch.device, **settings: Any) -> None:
    from torch.distributed import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (processes.count(),))
    for module in modules:
        fully_shard(module, mesh=mesh, **settings)


def shard_frozen(blocks: Sequence[Any], device: torch.device) -> None:
    """For a teacher. Its blocks may be on the CPU, and only their shards reach the device.

    The processes need not run it equally often: one that waits for the others takes part in their gathering.
    """
    _shard(blocks, device, reshard_after_forward=True)

    def serve() -> None:
        for block in blocks:
            block.unshard()
            block.reshard()

    blocks[0].register_forward_pre_hook(processes.serve_with(serve), prepend=True)


def in_full(state: Any) -> Any:
    """On the first process's CPU."""

    def full(tensor: Any) -> Tensor | None:
        tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
        return tensor.cpu() if processes.is_first() else None

    return tree_map_only(Tensor, full, state)


def shaped_like(tensor: Tensor, parameter: Any) -> Tensor:
    """This process's part of a whole tensor, where the parameter is sharded."""
    if not is_sharded(parameter) or tensor.shape != parameter.shape:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None)


class Sharded:
    """A student while it trains. Weights, gradients and the optimiser's moments are all spread."""

    def __init__(self, root: nn.Module, blocks: Sequence[nn.Module], device: torch.device) -> None:
        self.root = root
        self._before = {
            module: (
                type(module),
                set(vars(module)),
                {name: copy(own) for name, own in vars(module).items() if "hooks" in name},
            )
            for module in root.modules()
        }
        _shard([*blocks, root], device)

    def _gather(self, undo: ExitStack) -> None:
        processes.wait()
        sharded: Any = self.root.parameters()
        full = {own: nn.Parameter(own.detach().full_tensor(), own.requires_grad) for own in sharded}
        for module, (_, _, hooks) in self._before.items():
            plain = hooks | {"_parameters": {name: full.get(own) for name, own in module._parameters.items()}}
            undo.callback(vars(module).update, {name: vars(module)[name] for name in plain})
            vars(module).update(plain)

    @contextmanager
    def whole(self) -> Iterator[None]:
        """For a while an ordinary model, which each process may run as often as it likes."""
        with ExitStack() as undo:
            self._gather(undo)
            yield

    def end(self) -> None:
        """FSDP has no way back of its own."""
        self._gather(ExitStack())
        for module, (kind, names, _) in self._before.items():
            module.__class__ = kind
            for name in [
                name for name in vars(module) if name not in names and ("fsdp" in name or "composable" in name)
            ]:
                del vars(module)[name]
