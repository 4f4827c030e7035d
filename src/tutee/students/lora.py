"""Low-rank adapters, by peft."""

import warnings
from typing import Any


def adapt(model: Any, rank: int) -> Any:
    """Freeze `model` and add adapters to all its linear layers but the head, in place. Returns peft's wrapper."""
    import peft

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it rightly by itself
        return peft.get_peft_model(model, peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"))


def merge(wrapper: Any) -> Any:
    """The plain model with the adapters added in, in fp32 so that small updates survive."""
    return wrapper.float().merge_and_unload().requires_grad_(True)
