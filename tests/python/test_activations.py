"""Python has every activation of the library's table, and knows which are gated."""

import typing

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

import gemm8
from gemm8 import _core
from gemm8._ops.operands import Activation

CURVES = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu2": lambda x: F.relu(x) ** 2,
}
GATES = {
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "geglu": lambda gate, up: CURVES["gelu_tanh"](gate) * up,
    "geglu_erf": lambda gate, up: F.gelu(gate) * up,
    "clamped_swiglu": lambda gate, up: F.silu(gate.clamp(max=7)) * up.clamp(-7, 7),
}


def test_the_annotation_lists_the_table():
    assert typing.get_args(Activation) == tuple(_core.is_gated)


@pytest.mark.parametrize("name", _core.is_gated)
def test_each_name_reaches_its_function(device, name):
    x = torch.linspace(-9, 9, 32 * 16, device=device).view(32, 16).mT.contiguous().roll(5, 1)
    identity = torch.eye(32, device=device)
    expected = GATES[name](*x.double().chunk(2, 1)) if name in GATES else CURVES[name](x.double())
    out = gemm8.scaled_mm(x, identity, activation=name, accumulate="exact")
    torch.testing.assert_close(out.double(), expected, rtol=1e-5, atol=1e-5)
    with FakeTensorMode() as mode:
        assert gemm8.linear(mode.from_tensor(x), mode.from_tensor(identity), activation=name).shape == expected.shape
