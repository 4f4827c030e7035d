"""A language model's output layer: what goes into it, and what the model does to its result."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tutee.losses import Head


class _ReachedError(Exception):
    """Ends a forward pass at the output layer."""


def head_input(model: Any, run: Callable[[], Any]) -> Tensor:
    """Run the model up to its output layer, which thus never sees all positions."""
    reached = []

    def stop(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        reached.append(inputs[0])
        raise _ReachedError

    with model.get_output_embeddings().register_forward_pre_hook(stop):
        try:
            run()
        except _ReachedError:
            return reached.pop()
    raise RuntimeError("The model never calls its output layer.")


def stated_head(model: Any, vocabulary: int) -> Head:
    """The head that the model's layer and config describe, less the columns that pad it past its tokenizer."""
    layer, config = model.get_output_embeddings(), model.config.get_text_config()
    weight, bias = layer.weight, layer.bias
    if (extra := getattr(model, "final_logits_bias", None)) is not None:
        bias = extra[0] if bias is None else bias + extra[0]
    if len(weight) > vocabulary:
        weight, bias = weight[:vocabulary], bias if bias is None else bias[:vocabulary]
    scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
    return Head(weight, bias, scale, getattr(config, "final_logit_softcapping", None))


def head_is_as_stated(model: Any, vocabulary: int, run: Callable[[], Tensor]) -> bool:
    """Feed the output layer states of its own, from small to huge, so that a cap or a scale cannot hide."""
    fed = []

    def feed(layer: Any, inputs: tuple[Tensor, ...]) -> Tensor:
        noise = torch.randn(inputs[0].shape, generator=torch.Generator().manual_seed(0)).to(inputs[0])
        sizes = torch.logspace(-1, 2, noise.shape[-2]).to(noise)[:, None]
        fed.append(noise * sizes / layer.weight[:256].float().norm(dim=1).mean())
        return fed[0]

    try:
        with model.get_output_embeddings().register_forward_pre_hook(feed):
            own = run()[..., :vocabulary].flatten(0, -2)
        head = stated_head(model, vocabulary)
        assert head.weight is not None
        projected = torch.cat([fed[0].flatten(0, -2) @ part.float().T for part in head.weight.split(8192)], 1)
        ours = head.finish(projected if head.bias is None else projected + head.bias)
    except (AttributeError, IndexError, RuntimeError):  # its head is no plain linear layer
        return False
    return ours.shape == own.shape and bool(((ours - own).abs().amax(1) <= 1e-3 * own.abs().amax(1)).all())
