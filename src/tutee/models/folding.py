"""Inference with each BatchNorm folded into the convolution before it, which saves a pass over every map."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from tutee.models.blocks import forwarding


def _pairs(layers: list[nn.Module], run: Callable[[], Tensor]) -> tuple[list[tuple[Any, Any]], Tensor]:
    """Each norm that reads a convolution's output, where both run once. Also what the run gives."""
    calls: list[tuple[Any, Tensor, Tensor]] = []
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda own, read, wrote: calls.append((own, read, wrote))))
        output = run()
    times = Counter(layer for layer, *_ in calls)
    calls = [call for call in calls if times[call[0]] == 1 and len(call[1])]
    writers = {id(wrote): layer for layer, _, wrote in calls if type(layer) is nn.Conv2d}
    norms = ((layer, id(read[0])) for layer, read, _ in calls if getattr(layer, "running_var", None) is not None)
    return [(writers.pop(read), norm) for norm, read in norms if read in writers], output


@contextmanager
def folded(model: nn.Module, run: Callable[[], Tensor], dtype: torch.dtype) -> Iterator[None]:
    """`run` calls the model in fp32, and shows that nothing else reads those maps. The weights stay as they are."""
    layers = [layer for layer in model.modules() if type(layer) in (nn.Conv2d, nn.BatchNorm2d)]
    with ExitStack() as undo:
        if any(isinstance(layer, nn.BatchNorm2d) for layer in layers):
            with torch.no_grad():
                pairs, expected = _pairs(layers, run)
                fused = [fuse_conv_bn_eval(*pair) for pair in pairs]
                for (convolution, norm), both in zip(pairs, fused, strict=True):
                    undo.enter_context(forwarding(convolution, both.forward))
                    undo.enter_context(forwarding(norm, nn.Identity().forward))
                if not (run() - expected).abs().max() <= 1e-4 * expected.abs().max():
                    undo.close()
            for both in fused:
                both.to(dtype)
        yield
