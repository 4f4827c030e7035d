"""Large fp32 linear layers on oneDNN. The default, MKL, leaves half of an AMD processor idle."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


@cache
def is_available() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.has_bias = bias is not None
        return _onednn_linear(x, weight.contiguous(), bias if bias is None else bias.contiguous())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        gradient = gradient.contiguous()
        for_x = _onednn_linear(gradient, weight.contiguous().t()) if ctx.needs_input_grad[0] else None
        for_weight = _onednn_linear(gradient.t(), x.contiguous().t()) if ctx.needs_input_grad[1] else None
        return for_x, for_weight, gradient.sum(0) if ctx.has_bias else None


class FastLinear(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is torch.nn.functional.linear and not kwargs:
            x, weight, *bias = args
            plain = x.dtype == weight.dtype == torch.float32 and x.layout == torch.strided and not x.is_nested
            if plain and weight.ndim == 2 and x.numel() * len(weight) >= 1 << 22:
                flat = _OneDnnLinear.apply(x.reshape(-1, x.shape[-1]), weight, bias[0] if bias else None)
                return flat.view(*x.shape[:-1], -1)
        return function(*args, **(kwargs or {}))
