import pytest
import torch
from torch import nn

from tutee import TuteeError
from tutee.models import hardware
from tutee.models.hardware import Arithmetic

CPU = torch.device("cpu")


@pytest.mark.parametrize("bias", [True, False])
def test_the_fast_fp32_route_gives_the_same_values_and_gradients(bias):
    layer, x = nn.Linear(256, 128, bias), torch.randn(40, 8, 256).transpose(0, 1).requires_grad_()
    results = []
    for small in (True, False):
        with Arithmetic(CPU, "fp32", small).active():
            y = layer(x)
        results.append((y, *torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("native", "parameters", "expected"), [(True, 10**7, "bf16"), (False, 10**7, "fp32"), (True, 99, "fp32")]
)
def test_bf16_is_chosen_only_where_it_pays(monkeypatch, native, parameters, expected):
    monkeypatch.setattr(hardware, "has_native_bf16", lambda device: native)
    assert Arithmetic.choose(CPU, "auto", parameters).precision == expected


def test_a_missing_device_is_named():
    with pytest.raises(TuteeError, match="--device cuda:99 cannot be used"):
        hardware.choose_device("cuda:99")
