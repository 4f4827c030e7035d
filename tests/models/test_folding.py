import pytest
import torch
from torch import nn

from tutee.models.folding import folded


class Network(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way, self.convolution, self.norm = way, nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3)
        for values in (self.norm.running_mean, self.norm.running_var, self.norm.weight):
            nn.init.uniform_(values, 0.5, 2)

    def forward(self, x):
        maps = self.convolution(x)
        if self.way == "in place":
            return self.norm(maps.relu_())
        return (
            self.norm(maps)
            + {"plain": 0, "read twice": maps, "run twice": self.way == "run twice" and self.convolution(x)}[self.way]
        )


@pytest.mark.parametrize("way", ["plain", "read twice", "run twice", "in place"])
@torch.no_grad()
def test_a_norm_is_folded_only_where_that_changes_no_output(way):
    model, (probe, x) = Network(way).eval(), torch.randn(2, 4, 3, 8, 8)
    expected = model(x)
    with folded(model, lambda: model(probe), torch.float32):
        assert torch.allclose(model(x), expected, atol=1e-5)
        assert torch.equal(model.norm(x), x) == (way == "plain")
    assert torch.equal(model(x), expected)
