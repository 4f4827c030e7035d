"""Reading the inner layers of any module without changing it. Hooks last for one call."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tutee.errors import TuteeError


class Attended(NamedTuple):
    """What an attention was given: (rows, heads, tokens, size) each, after any rotary embedding."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def scores(self) -> Tensor:
        query, key = self.query.float(), self.key.float()
        key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
        scores = query @ key.mT * (self.scale or query.shape[-1] ** -0.5)
        seen = torch.ones_like(scores[0, 0], dtype=torch.bool).tril() if self.is_causal else self.attn_mask
        if seen is None:
            return scores
        return scores.masked_fill(~seen, -torch.inf) if seen.dtype == torch.bool else scores + seen


class Tap(NamedTuple):
    path: str
    attention: bool = False
    """Read the first attention inside the module, not its output."""


def first_tensor(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        return value
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return next((found for part in parts if (found := first_tensor(part)) is not None), None)


class _Enough(BaseException):
    """Ends a forward pass, past any handler of the model's own."""


class _OnAttention(TorchFunctionMode):
    def __init__(self, note: Callable[[Attended], None]) -> None:
        super().__init__()
        self.note = note

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if (
            function is nn.functional.scaled_dot_product_attention
            and (given := Attended(*args, **kwargs or {})).query.ndim == 4
        ):
            self.note(given)
        return function(*args, **(kwargs or {}))


@contextmanager
def recording(model: nn.Module, taps: Collection[Tap], then_stop: bool = False) -> Iterator[dict[Tap, Any]]:
    """What each tap reads first within the block. With `then_stop`, the block ends when all have read."""
    found: dict[Tap, Any] = {}
    listening: set[Tap] = set()

    def keep(tap: Tap, value: Any) -> None:
        found.setdefault(tap, value)
        if then_stop and len(found) == len(set(taps)):
            raise _Enough

    def leave(tap: Tap, module: nn.Module, inputs: Any, output: Any) -> None:
        listening.discard(tap)
        if not tap.attention and tap not in found and (value := first_tensor(output)) is not None:
            keep(tap, value.to(torch.float32, copy=True))  # a copy, which a ReLU in place cannot overwrite

    def attend(given: Attended) -> None:
        for tap in listening:
            keep(tap, given)

    with ExitStack() as hooks, suppress(_Enough):
        # On its fast path, torch's own transformer passes nested tensors from layer to layer.
        hooks.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        for tap in set(taps):
            module = model.get_submodule(tap.path)
            hooks.enter_context(module.register_forward_hook(partial(leave, tap)))
            if tap.attention:
                hooks.enter_context(module.register_forward_pre_hook(lambda *_, tap=tap: listening.add(tap)))
        if any(tap.attention for tap in taps):
            hooks.enter_context(_OnAttention(attend))
        yield found


class _Call(NamedTuple):
    path: str
    reads: tuple[int, ...]
    writes: tuple[int, ...]


class Outline:
    """What one run shows of a model: which modules give what, and which of them are its blocks."""

    def __init__(self, model: nn.Module, run: Callable[[], Any]) -> None:
        self.modules = dict(model.named_modules())
        if any(isinstance(module, torch.jit.ScriptModule) for module in self.modules.values()):
            raise TuteeError("--features cannot read the layers of a TorchScript model. Give the plain module.")
        self.calls: list[_Call] = []
        self.attending: set[str] = set()
        running: list[tuple[str, tuple[int, ...]]] = []

        def shape(value: Any) -> tuple[int, ...]:
            return tuple(found.shape) if (found := first_tensor(value)) is not None else ()

        def enter(path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
            running.append((path, shape([args, kwargs])))

        def leave(module: nn.Module, args: Any, output: Any) -> None:
            self.calls.append(_Call(*running.pop(), shape(output)))

        with ExitStack() as hooks, torch.no_grad():
            for path, module in self.modules.items():
                hooks.enter_context(module.register_forward_pre_hook(partial(enter, path), with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave))
            hooks.enter_context(_OnAttention(lambda _: self.attending.update(path for path, *_ in running)))
            run()
        self.shapes = {call.path: call.writes for call in reversed(self.calls) if call.path and len(call.writes) > 1}
        self.calls = [call for call in self.calls if self.shapes.get(call.path) == call.writes]
        kinds = {type(module) for module in self.modules.values()}
        self.channels_first = nn.Conv1d in kinds and not kinds & {nn.Embedding, nn.LayerNorm}
        """Its outputs of three axes are (rows, channels, length), not (rows, tokens, width)."""
        self._normalised = {m.normalized_shape for m in self.modules.values() if isinstance(m, nn.LayerNorm)}
        self.blocks = self._layers() or self._stages() or self._activations()
        self.embeddings = next((path for path in self.shapes if path.rpartition(".")[2] == "embeddings"), None)

    def arranged(self, x: Tensor) -> Tensor:
        """An output as (rows, width), (rows, tokens, width) or (rows, channels, height, width)."""
        x = x[..., None] if self.channels_first and x.ndim == 3 else x.flatten(3) if x.ndim > 4 else x
        channels_last = x.ndim == 4 and x.shape[1] == x.shape[2] != x.shape[3] and x.shape[3:] in self._normalised
        return x.movedim(3, 1) if channels_last else x

    def _layers(self) -> list[str]:
        """The last outermost list of modules that turn tokens into tokens, which is a decoder's if there is one."""
        lists: dict[str, list[str]] = {}
        for call in self.calls if not self.channels_first else ():
            parent = call.path.rpartition(".")[0]
            listed = isinstance(self.modules[parent], nn.ModuleList | nn.Sequential)
            if listed and len(call.reads) == len(call.writes) == 3 and any(self.modules[call.path].children()):
                lists.setdefault(parent, []).append(call.path)
        outermost = [own for path, own in lists.items() if not any(path.startswith(f"{other}.") for other in lists)]
        return list(dict.fromkeys(outermost[-1])) if outermost else []

    def _stages(self) -> list[str]:
        """For each size of map, the last output of those with the most channels."""
        axes = 3 if self.channels_first else 4
        maps = [call for call in self.calls if len(call.writes) == axes and call.writes[2] > 1]
        return [
            max((call for call in maps[::-1] if call.writes[2:] == size), key=lambda call: call.writes[1]).path
            for size in dict.fromkeys(call.writes[2:] for call in maps)
        ]

    def _activations(self) -> list[str]:
        """What each linear layer after the first reads."""
        return [
            before.path
            for before, call in pairwise(self.calls)
            if isinstance(self.modules[call.path], nn.Linear) and before.writes == call.reads
        ]
