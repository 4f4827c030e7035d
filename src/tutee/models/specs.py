"""What a user's word for a model or a function stands for."""

import importlib
import inspect
import os
import re
import sys
from pathlib import Path
from typing import Any

from torch import nn

from tutee.errors import TuteeError, cause, flag

PICKLES = (".pkl", ".pickle", ".joblib", ".pt", ".pth", ".bin", ".ckpt")


def is_import(spec: Any) -> bool:
    return isinstance(spec, str) and re.fullmatch(r"([\w.]+|.+\.py):[\w.]+", spec) is not None


def imported(spec: Any, option: str) -> Any:
    """The object that `package.module:name` or `file.py:name` names. Any other value is returned as it is."""
    if not is_import(spec):
        return spec
    where, _, name = spec.rpartition(":")
    folder = str(Path(where).parent.absolute() if where.endswith(".py") else Path.cwd())
    sys.path.insert(0, folder)
    try:
        importlib.invalidate_caches()
        found: Any = importlib.import_module(Path(where).stem if where.endswith(".py") else where)
        for part in name.split("."):
            found = getattr(found, part)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise TuteeError(f"{flag(option)} {spec} cannot be imported ({cause(error)}).") from None
    finally:
        sys.path.remove(folder)
    return found


def function(spec: Any, option: str) -> Any:
    found = imported(spec, option)
    if found is not None and not callable(found):
        raise TuteeError(f"{flag(option)} {spec} is not a function. Name one as package.module:function.")
    return found


def is_factory(value: Any) -> bool:
    """A callable that needs no argument makes a model; one that needs rows is a model."""
    if isinstance(value, nn.Module) or not callable(value) or hasattr(type(value), "components"):  # or a pipeline
        return False
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return False
    if isinstance(value, type):
        return all(p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)
    return all(p.default is not p.empty or p.kind is p.VAR_KEYWORD for p in parameters)


def model(spec: Any, option: str) -> Any:
    """A model object, or a name or path that is still to be loaded."""
    found = imported(spec, option)
    found = found() if is_factory(found) else found
    if isinstance(found, str | os.PathLike):
        found = os.path.expanduser(found)  # noqa: PTH111 - a Path would respell a hub name
        if found.lower().endswith(PICKLES):
            raise TuteeError(
                f"{found} is a pickle, which can run any code, so Tutee does not open it. If you trust it, load it "
                f"in a function of your own and give {flag(option)} package.module:function."
            )
    return found


def display_name(spec: Any, found: Any) -> str:
    """A name fit to publish: a hub name or a folder's last part, never a whole path."""
    if isinstance(spec, str | os.PathLike):
        local = Path(spec).expanduser().exists() or ".py:" in str(spec)
        return Path(spec).absolute().name if local else str(spec)
    found = found[0] if isinstance(found, tuple) and found else found  # a model and its tokenizer or processor
    if origin := getattr(found, "name_or_path", None):
        return display_name(origin, None)
    return getattr(found, "__name__", type(found).__name__)
