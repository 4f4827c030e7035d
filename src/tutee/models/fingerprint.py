"""A model's identity, from all that can be seen to shape its output."""

import inspect
from functools import partial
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
    if isinstance(value, partial):
        return _describe([value.func, value.args, value.keywords])
    if inspect.isfunction(value) or inspect.ismethod(value):
        return _function(value, set())
    if isinstance(value, list | tuple):
        return [_describe(part) for part in value]
    if isinstance(value, dict):
        return {str(key): _describe(part) for key, part in value.items()}
    if value is None or isinstance(value, Tensor | np.ndarray | np.generic | str | bytes | int | float):
        return value
    return type(value).__name__


def _function(function: Any, seen: set[CodeType]) -> Any:
    """Its code, and the constants and neighbouring functions that it reads.

    Lists and dicts are left to the cache's spot check, since a function may well keep a tally in one.
    """
    seen.add(code := function.__code__)
    scope = inspect.getclosurevars(function)
    read = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    read += [value for names in (scope.nonlocals, scope.globals) for _, value in sorted(names.items())]
    helpers = (f for f in read if inspect.isfunction(f) and f.__module__ == function.__module__)
    constants = [value for value in read if isinstance(value, Tensor | np.ndarray | tuple | str | int | float)]
    return [_describe([code, constants]), [_function(f, seen) for f in helpers if f.__code__ not in seen]]


def _settings(module: nn.Module) -> dict[str, Any]:
    """A module's plain attributes, less torch's bookkeeping and where it was loaded from."""
    ignored = ("training", "name_or_path")
    public = {name: value for name, value in vars(module).items() if name[0] != "_" and name not in ignored}
    return {name: _describe(value) for name, value in public.items() if not isinstance(value, nn.Module)}
