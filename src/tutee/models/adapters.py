"""A linear layer from one model's states into another's."""

import torch
from torch import Tensor, nn

RIDGE = 0.01


@torch.no_grad()
def fitted_linear(inputs: Tensor, outputs: Tensor) -> nn.Linear:
    """By ridge regression on (samples, width) each. The fewer the samples, the stronger the ridge."""
    x, y = (values.cpu().double() for values in (inputs, outputs))
    centred = x - x.mean(0)
    moments = centred.T @ centred
    moments.diagonal().add_(moments.diagonal().mean() * (RIDGE + 0.1 * x.shape[1] / len(x)) + 1e-9)
    weight = torch.linalg.solve(moments, centred.T @ y)
    layer = nn.Linear(*weight.shape)
    layer.weight.copy_(weight.T)
    layer.bias.copy_(y.mean(0) - x.mean(0) @ weight)
    return layer.to(inputs.device)
