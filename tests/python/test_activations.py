"""Python has every activation of the library's table, and knows which are gated."""

import io
import math
import typing

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

import gemm8
from gemm8 import _core
from gemm8._ops.activations import ActivationName
from support.formats import ACTIVATIONS, CLAMPED_SWIGLU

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
    assert typing.get_args(ActivationName) == tuple(_core.is_gated)


def test_the_other_tests_cover_the_table():
    assert {each.partition("(")[0] for each in ACTIVATIONS} == set(_core.is_gated)


@pytest.mark.parametrize("name", _core.is_gated)
def test_each_name_reaches_its_function(device, name):
    x = torch.linspace(-9, 9, 32 * 16, device=device).view(32, 16).mT.contiguous().roll(5, 1)
    identity = torch.eye(32, device=device)
    expected = GATES[name](*x.double().chunk(2, 1)) if name in GATES else CURVES[name](x.double())
    out = gemm8.scaled_mm(x, identity, activation=name, accumulate="exact")
    torch.testing.assert_close(out.double(), expected, rtol=1e-5, atol=1e-5)
    with FakeTensorMode() as mode:
        assert gemm8.linear(mode.from_tensor(x), mode.from_tensor(identity), activation=name).shape == expected.shape


def test_a_clamp_is_stored_as_a_plain_string():
    """Pickles and exported programs hold it."""
    activation = gemm8.clamped_swiglu(1.5, 1.702, 1)
    assert type(activation) is str
    assert activation == CLAMPED_SWIGLU


@pytest.mark.parametrize("limit", [1 / 3, 1.2345678e-20, 7.0000005, 3e38])
def test_a_limit_arrives_with_every_bit(device, limit):
    """With so steep a sigmoid and an up projection of zero, the result is the clamped gate times the offset."""
    bias, zeros = torch.tensor([math.inf, 0], device=device), torch.zeros(2, 16, device=device)
    out = gemm8.linear(zeros[:1], zeros, bias, activation=gemm8.clamped_swiglu(limit, 1e30, 0.5))
    assert out.item() == torch.tensor(limit).item() * 0.5


BAD_NUMBERS = {
    "limit": [0, -1.0, 1e-60, math.nan, -math.inf, "7", None, True, torch.tensor(7.0)],
    "alpha": [0.0, -1.702, 1e-60, 1e39, math.inf, math.nan],
    "up_offset": [math.inf, -1e39, math.nan, 1j],
}


@pytest.mark.parametrize("name", BAD_NUMBERS)
def test_a_bad_clamp_is_refused(name):
    for value in BAD_NUMBERS[name]:
        with pytest.raises(gemm8.Error, match=f"gemm8.clamped_swiglu: {name} is"):
            gemm8.clamped_swiglu(**{name: value})


@pytest.mark.parametrize("rest", ["(", "()", "(7", "(7,1)", "(7,1,0,0)", "(7,,0)", "(7,1,0)x", "(7\0,1,0)", "(0,1,0)"])
def test_a_damaged_clamp_is_refused(rest):
    with pytest.raises(gemm8.Error, match=r"activation is|has limit 0"):
        gemm8.scaled_mm(torch.ones(2, 2), torch.ones(2, 2), activation=f"clamped_swiglu{rest}")


def test_a_clamp_is_compiled_and_exported(device):
    class Layer(torch.nn.Module):
        def forward(self, x, weight, limit):
            return gemm8.linear(x, weight, activation=gemm8.clamped_swiglu(limit, 1.702, 1.0)) + 1

    x, weight, stored = torch.randn(4, 32, device=device), torch.randn(16, 32, device=device), io.BytesIO()
    compiled = torch.compile(Layer(), backend="aot_eager", fullgraph=True)
    for limit in (1.5, 0.25):
        assert torch.equal(compiled(x, weight, limit), Layer()(x, weight, limit))
    torch.export.save(torch.export.export(Layer(), (x, weight, 1.5)), stored)
    assert torch.equal(torch.export.load(stored).module()(x, weight, 1.5), Layer()(x, weight, 1.5))
