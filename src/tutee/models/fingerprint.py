"""A model's identity, from all that can be seen to shape its output."""

from types import CodeType
from typing import Any

import numpy as np
from torch import Tensor, nn
from xxhash import xxh3_128_hexdigest

from tutee.data.inputs import content_hash


def fingerprint(*parts: Any) -> str:
    """Of modules, functions and plain values."""
    return xxh3_128_hexdigest(content_hash([_describe(part) for part in parts]))


def _describe(value: Any) -> Any:
    if isinstance(value, nn.Module):
        modules = list(value.named_modules())
        kinds = dict.fromkeys(kind for _, module in modules for kind in type(module).__mro__)
        own = [kind for kind in kinds if kind.__module__.split(".")[0] not in ("torch", "transformers", "builtins")]
        return [
            [(name, tensor.to_dense()) for name, tensor in (*value.named_parameters(), *value.named_buffers())],
            [(name, type(module).__name__, _settings(module)) for name, module in modules],
            [[_describe(method) for method in vars(kind).values() if hasattr(method, "__code__")] for kind in own],
        ]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, [_describe(constant) for constant in value.co_consts]]
    if hasattr(value, "__code__"):
        return _describe(value.__code__)
    if isinstance(value, list | tuple):
        return [_describe(part) for part in value]
    if isinstance(value, dict):
        return {str(key): _describe(part) for key, part in value.items()}
    if value is None or isinstance(value, Tensor | np.ndarray | np.generic | str | bytes | int | float):
        return value
    return type(value).__name__


def _settings(module: nn.Module) -> dict[str, Any]:
    """A module's plain attributes, less torch's bookkeeping and where it was loaded from."""
    ignored = ("training", "name_or_path")
    public = {name: value for name, value in vars(module).items() if name[0] != "_" and name not in ignored}
    return {name: _describe(value) for name, value in public.items() if not isinstance(value, nn.Module)}
