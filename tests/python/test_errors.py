"""Bad input to the functions other than scaled_mm, whose faults the property test draws."""

from functools import partial

import pytest
import torch

import gemm8
from support.compare import assert_same_bits
from support.faults import assert_refused
from support.formats import BF16, E4M3, FP32, INT8
from support.tensors import full, normal, ones, weight


class Makers:
    def __init__(self, device):
        self.device = device
        self.x = self.floats(4, 256)

    def floats(self, *shape, dtype=BF16):
        return torch.ones(shape, device=self.device).to(dtype)

    def elsewhere(self, *shape):
        return torch.ones(shape, device="cpu" if self.device.type == "cuda" else "meta")

    def weight(self, rows, k=256):
        return weight(rows, k, self.device)


def good_arguments(function, make):
    return {
        "quantize": {"x": make.x},
        "dequantize": {"q": make.weight(4)},
        "linear": {"x": make.x, "weight": make.weight(32)},
        "mlp": {"x": make.x, "up": make.weight(96), "down": make.weight(32, 48)},
        "rms_norm_quantize": {"x": make.x, "weight": make.floats(256), "residual": make.floats(4, 256)},
    }[function]


# function, what is wrong, the arguments that make it so, and what the error must show
FAULTS = [
    ("quantize", "scaling", lambda make: {"scaling": "column"}, ["scaling", "column", "block"]),
    ("quantize", "dtype", lambda make: {"dtype": BF16}, ["dtype", "int8"]),
    ("quantize", "x_dtype", lambda make: {"x": make.x.double()}, ["x", "dtype"]),
    ("quantize", "x_8_bit", lambda make: {"x": make.x.to(E4M3)}, ["x", "dtype"]),
    ("quantize", "no_axes", lambda make: {"x": make.floats()}, ["x"]),
    ("quantize", "nine_axes", lambda make: {"x": make.floats(*[1] * 9)}, ["8"]),
    ("quantize", "not_a_tensor", lambda make: {"x": [1.0]}, ["x"]),
    ("quantize", "sparse", lambda make: {"x": make.x.cpu().to_sparse()}, ["x"]),
    ("quantize", "gradient", lambda make: {"x": make.x.clone().requires_grad_()}, ["x", "gradient"]),
    ("quantize", "scale_shape", lambda make: {"scale": make.floats(4, 3)}, ["scale", (4, 3), (4, 256), (4, 2)]),
    ("quantize", "static_power", lambda make: {"scale": 1.0, "power_of_two": True}, ["power_of_two"]),
    ("quantize", "limit", lambda make: {"amax_limit": -1.0}, ["amax_limit"]),
    ("dequantize", "plain_tensor", lambda make: {"q": make.x}, ["q"]),
    ("dequantize", "dtype", lambda make: {"dtype": INT8}, ["dtype"]),
    (
        "dequantize",
        "scale",
        lambda make: {"q": gemm8.Quantized(make.x.to(E4M3), make.floats(3, 1))},
        [(3, 1), (4, 256)],
    ),
    ("linear", "k", lambda make: {"weight": make.weight(32, 128)}, [(4, 256), (32, 128)]),
    ("linear", "bias", lambda make: {"bias": make.floats(31)}, ["bias", (31,)]),
    ("linear", "residual", lambda make: {"residual": make.floats(4, 31)}, ["residual", (4, 31)]),
    ("linear", "activation", lambda make: {"activation": "tanh"}, ["activation", "tanh", "swiglu"]),
    ("linear", "input_scaling", lambda make: {"input_scaling": "token"}, ["input_scaling", "token"]),
    ("linear", "odd_width", lambda make: {"weight": make.weight(33), "activation": "swiglu"}, [(33, 256)]),
    ("linear", "ungated_pair", lambda make: {"weight": (make.weight(32),) * 2}, ["swiglu"]),
    ("linear", "three_weights", lambda make: {"weight": (make.weight(32),) * 3, "activation": "swiglu"}, ["weight"]),
    (
        "linear",
        "unequal_pair",
        lambda make: {"weight": (make.weight(32), make.weight(48)), "activation": "geglu"},
        [(32, 256), (48, 256)],
    ),
    ("linear", "two_scales", lambda make: {"x": make.weight(4), "input_scale": 1.0}, ["input_scale"]),
    ("linear", "gradient", lambda make: {"weight": torch.nn.Parameter(make.floats(32, 256))}, ["weight", "gradient"]),
    ("mlp", "k", lambda make: {"up": make.weight(96, 128)}, [(4, 256), (96, 128)]),
    ("mlp", "no_chain", lambda make: {"down": make.weight(32, 96)}, [(96, 256), (32, 96)]),
    ("mlp", "no_chain_ungated", lambda make: {"activation": "gelu"}, [(96, 256), (32, 48)]),
    ("mlp", "odd_width", lambda make: {"up": make.weight(97)}, [(97, 256)]),
    ("mlp", "activation", lambda make: {"activation": "reglu"}, ["activation", "reglu"]),
    ("mlp", "down_bias", lambda make: {"down_bias": make.floats(48)}, ["down_bias", (48,)]),
    ("mlp", "hidden_scale", lambda make: {"hidden_scale": make.floats(4, 1)}, ["hidden_scale", (4, 1)]),
    ("mlp", "residual", lambda make: {"residual": make.x}, ["residual", (4, 256)]),
    ("rms_norm_quantize", "weight", lambda make: {"weight": make.floats(255)}, ["weight", (255,), (4, 256)]),
    ("rms_norm_quantize", "residual", lambda make: {"residual": make.floats(1, 256)}, ["residual", (1, 256)]),
    ("rms_norm_quantize", "overlap", lambda make: {"residual": make.x}, ["residual", "x", "overlaps"]),
    ("rms_norm_quantize", "eps", lambda make: {"eps": -1.0}, ["eps"]),
    ("rms_norm_quantize", "scaling", lambda make: {"scaling": "token"}, ["scaling", "token"]),
]

# what is wrong, the norm that makes it so, and what the error must show
BAD_NORMS = [
    ("length", lambda make: gemm8.RmsNorm(make.floats(255)), ["norm.weight", (255,), (4, 256), (256,)]),
    ("one_element", lambda make: gemm8.LayerNorm(make.floats(1)), ["norm.weight", (1,), (256,)]),
    ("matrix", lambda make: gemm8.RmsNorm(make.floats(1, 256)), ["norm.weight", (1, 256), (256,)]),
    ("no_axes", lambda make: gemm8.RmsNorm(make.floats()), ["norm.weight", ()]),
    ("bias_length", lambda make: gemm8.LayerNorm(None, make.floats(32)), ["norm.bias", (32,), (256,)]),
    ("bias_no_axes", lambda make: gemm8.LayerNorm(None, make.floats()), ["norm.bias", ()]),
    ("8_bits", lambda make: gemm8.RmsNorm(make.floats(256, dtype=E4M3)), ["norm.weight", "e4m3", "bf16"]),
    ("64_bits", lambda make: gemm8.LayerNorm(None, make.floats(256).double()), ["norm.bias", "float64"]),
    ("list", lambda make: gemm8.RmsNorm([1.0] * 256), ["norm.weight", "list"]),
    ("eps_for_bias", lambda make: gemm8.LayerNorm(make.floats(256), 1e-5), ["norm.bias", "float"]),
    ("device", lambda make: gemm8.RmsNorm(make.elsewhere(256)), ["norm.weight", "x"]),
    ("bias_device", lambda make: gemm8.LayerNorm(None, make.elsewhere(256)), ["norm.bias", "x"]),
    ("negative_eps", lambda make: gemm8.RmsNorm(None, -1.0), ["norm.eps", "-1"]),
    ("nan_eps", lambda make: gemm8.LayerNorm(None, eps=float("nan")), ["norm.eps", "nan"]),
    ("no_eps", lambda make: gemm8.RmsNorm(None, None), ["norm.eps"]),
    ("module", lambda make: torch.nn.RMSNorm(256), ["norm", "RMSNorm", "gemm8.RmsNorm"]),
    ("tensor", lambda make: make.floats(256), ["norm", "Tensor", "gemm8.RmsNorm"]),
    ("tuple", lambda make: (make.floats(256), 1e-6), ["norm", "tuple", "gemm8.LayerNorm"]),
]
for layer in ("linear", "mlp"):
    FAULTS += [
        (layer, f"norm_{name}", lambda make, norm=norm: {"norm": norm(make)}, words) for name, norm, words in BAD_NORMS
    ]
    FAULTS += [
        (layer, "norm_of_quantized", lambda make: {"x": make.weight(4), "norm": gemm8.RmsNorm(None)}, ["norm", "x"]),
        (layer, "norm_of_8_bits", lambda make: {"x": make.x.to(E4M3), "norm": gemm8.LayerNorm(None)}, ["norm", "x"]),
    ]


@pytest.mark.parametrize(
    ("function", "changes", "phrases"), [pytest.param(f, *rest, id=f"{f}-{name}") for f, name, *rest in FAULTS]
)
def test_bad_input(device, function, changes, phrases):
    make = Makers(device)
    good = good_arguments(function, make)
    assert_refused(partial(getattr(gemm8, function), **good | changes(make)), function, *phrases)
    if "residual" in good:
        assert_same_bits(good["residual"], make.floats(4, 256))
    getattr(gemm8, function)(**good)


def test_an_error_names_the_rule_the_value_and_the_way_out(device):
    with pytest.raises(gemm8.Error) as caught:
        gemm8.scaled_mm(*ones(16, 32, 512, device), torch.ones(16, 3, device=device))
    assert str(caught.value) == (
        "gemm8.scaled_mm: scale_a has shape [16, 3], but a is [16, 512]. Use [1, 1], [16, 1], [16, 4] or [1, 4]."
    )
    assert isinstance(caught.value, ValueError)


def test_a_batched_scale_needs_its_operands_rank(device):
    """[E, N] could be a scale for each expert's columns, or one grid that all share."""
    a, b = full((4, 16, 512), 1, device), full((4, 512, 32), 1, device)
    assert_refused(partial(gemm8.scaled_mm, a, b, None, normal((4, 32), FP32, device)), "scaled_mm", "scale_b", (4, 32))


def test_limits(device):
    def expanded(dtype, *shape):
        return full((1, 1), 1, device, dtype).expand(shape)

    too_long = expanded(INT8, 1, 2**17)
    assert_refused(partial(gemm8.scaled_mm, too_long, too_long.mT), "scaled_mm", "131072")
    assert_refused(partial(gemm8.scaled_mm, expanded(E4M3, 1, 2**31), expanded(E4M3, 2**31, 1)), "scaled_mm", "2^31")
