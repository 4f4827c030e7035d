"""Knowledge distillation in one call: a small model and an honest verdict on it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tutee.errors import TuteeError

__version__ = "0.3.0"

if TYPE_CHECKING:
    from tutee import losses
    from tutee.workflows.cache import clear_cache, list_cache
    from tutee.workflows.demo import demo
    from tutee.workflows.evaluate import evaluate
    from tutee.workflows.export import export
    from tutee.workflows.predict import predict
    from tutee.workflows.result import Result
    from tutee.workflows.study import study
    from tutee.workflows.synthesize import synthesize
    from tutee.workflows.train import distill, train
    from tutee.workflows.trained import load

__all__ = [
    "Result",
    "TuteeError",
    "clear_cache",
    "demo",
    "distill",
    "evaluate",
    "export",
    "list_cache",
    "load",
    "losses",
    "predict",
    "study",
    "synthesize",
    "train",
]

_WORKFLOW_OF = {
    "Result": "result",
    "clear_cache": "cache",
    "demo": "demo",
    "distill": "train",
    "evaluate": "evaluate",
    "export": "export",
    "list_cache": "cache",
    "load": "trained",
    "predict": "predict",
    "study": "study",
    "synthesize": "synthesize",
    "train": "train",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that `tutee --help` imports no torch.
    if name == "losses":
        return import_module("tutee.losses")
    if name in _WORKFLOW_OF:
        return getattr(import_module(f"tutee.workflows.{_WORKFLOW_OF[name]}"), name)
    raise AttributeError(f"module 'tutee' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
