"""Products whose right answer can be written down."""

import math

import pytest
import torch

import gemm8
from gemm8._ops import planner
from support.activity import check_each
from support.compare import assert_equals, assert_same_bits
from support.formats import BF16, E4M3, E5M2, FLOATS, FP8, FP16, FP32, INT8, MODES, name_of
from support.products import Case
from support.tensors import full, normal, ones, place, uneven


def on_every_kernel(check, **arguments):
    """Hands `check` the result of one config of each kernel that can run the product."""
    configs = {candidate.config.kernel: candidate.config for candidate in planner.candidates(**arguments)}
    assert configs

    def run(config):
        with planner.force(config):
            check(gemm8.scaled_mm(**arguments))

    check_each(configs.values(), run)


@pytest.mark.parametrize("accumulate", MODES)
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu", "quick_gelu"])
def test_activations_far_from_zero(device, activation, accumulate):
    bias = torch.tensor([-10000.0, -100, 14, 100, 10000], device=device)
    a, b = full((16, 32), 0, device), full((5, 32), 0, device).mT
    options = {"bias": bias, "activation": activation, "accumulate": accumulate, "out_dtype": FP32}
    on_every_kernel(lambda out: assert_equals(out, [0, 0, 14, 100, 10000], 1e-4), a=a, b=b, **options)


def test_an_empty_sum_is_zero_whatever_its_scales(device):
    scale, bias = full((1,), -math.inf, device, FP32), full((32,), 3, device, FP32)
    assert_equals(gemm8.scaled_mm(*ones(32, 32, 0, device), scale, math.nan, bias), 3)
    with pytest.raises(gemm8.Error, match="scale_a has shape"):
        gemm8.scaled_mm(*ones(32, 32, 0, device), scale.expand(5, 5))


def test_a_layers_empty_sum_is_zero_whatever_its_scales(device):
    x, bias = full((4, 0), 1, device, FP32), full((32,), 3, device, FP32)
    weight = gemm8.Quantized(full((32, 0), 1, device), full((32, 1), math.inf, device, FP32))
    assert_equals(gemm8.linear(x, weight, bias), 3)
    assert_equals(gemm8.linear(x, weight, bias, input_scale=math.nan), 3)
    gated = gemm8.linear(x, (weight, weight), (bias, bias), activation="swiglu")
    assert_equals(gated, 9 / (1 + math.exp(-3)), 1e-2)


def activated_on_every_kernel(device, activation, accumulate, values, wanted):
    """A product of zero has no error, so the values go in as the bias."""
    bias, wanted = (torch.tensor(each, dtype=FP32, device=device) for each in (values, wanted))
    a, b = full((16, 32), 0, device), full((len(bias), 32), 0, device).mT

    def check(out):
        torch.testing.assert_close(out, wanted.expand_as(out), rtol=1e-3, atol=0, equal_nan=True)

    on_every_kernel(check, a=a, b=b, bias=bias, activation=activation, accumulate=accumulate, out_dtype=FP32)


@pytest.mark.parametrize("accumulate", MODES)
def test_relu_squared(device, accumulate):
    values = [-math.inf, -3, 0, 3, 1e10, 1e20, math.inf, math.nan]
    wanted = [0, 0, 0, 9, 1e20, math.inf, math.inf, math.nan]
    activated_on_every_kernel(device, "relu2", accumulate, values, wanted)


@pytest.mark.parametrize("accumulate", MODES)
def test_the_clamp_holds_infinity_to_the_limit_and_keeps_nan(device, accumulate):
    at_limit = 7 / (1 + math.exp(-1.702 * 7))
    gates, ups, wanted = zip(
        (7, 7, at_limit * 8),
        (7.5, -7.5, at_limit * -6),
        (math.inf, math.inf, at_limit * 8),
        (1e30, -math.inf, at_limit * -6),
        (2, 0.5, 2 / (1 + math.exp(-1.702 * 2)) * 1.5),
        (2, -1, 0),
        (-1000, 3, 0),
        (math.nan, 1, math.nan),
        (1, math.nan, math.nan),
        strict=True,
    )
    activated_on_every_kernel(device, gemm8.clamped_swiglu(7, 1.702, 1), accumulate, gates + ups, wanted)


@pytest.mark.parametrize("accumulate", MODES)
def test_an_infinite_limit_clamps_nothing(device, accumulate):
    activation = gemm8.clamped_swiglu(math.inf)
    activated_on_every_kernel(device, activation, accumulate, [1000, 50, -2000, math.inf], [-2e6, math.inf])


@pytest.mark.parametrize(("value", "wanted"), [(127, 1032256), (-128, 1048576)])
@pytest.mark.parametrize("m", [1, 16, 200])
def test_int8_extremes(device, m, value, wanted):
    a, b = full((m, 64), value, device, INT8), full((32, 64), value, device, INT8).mT
    on_every_kernel(lambda out: assert_equals(out, wanted), a=a, b=b, out_dtype=FP32)


@pytest.mark.parametrize("m", [2, 130])
def test_int8_is_summed_in_int32(device, m):
    """The sum climbs to 2^30 and falls nearly all the way back, so a running sum in fp32 would lose its last digits."""
    k = 2**17 - 1
    a, b = full((m, k), 127, device, INT8), full((3, k), 127, device, INT8)
    b[:, k // 2 + 1 :] = -127
    b[:, 1 : k // 2 : 3] -= 1
    b[:, k // 2 + 2 :: 3] += 1
    wanted = (a[:1].double() @ b[:1].double().mT).item()
    on_every_kernel(lambda out: assert_equals(out, wanted), a=a, b=b.mT, out_dtype=FP32)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)], ids=str)
def test_one_element_scales(device, shape):
    scale_a, scale_b = (place(full(shape, value, device, FP32)) for value in (2, 3))
    assert_equals(gemm8.scaled_mm(*ones(16, 32, 32, device), scale_a, scale_b, out_dtype=FP32), 192)


@pytest.mark.parametrize("dtype", FP8 + FLOATS, ids=name_of)
def test_out_scale_divides(device, dtype):
    for out_scale in (2, 2.0, full((), 2, device, FP32), full((1,), 2, device, BF16)):
        assert_equals(gemm8.scaled_mm(*ones(16, 32, 32, device), out_dtype=dtype, out_scale=out_scale), 16)


def test_each_batch_entry_has_its_own_row_scales(device):
    a, b = full((2, 16, 32), 1, device), full((2, 32, 16), 1, device)
    scale_a = torch.arange(1.0, 33, device=device).reshape(2, 16, 1)
    assert_equals(gemm8.scaled_mm(a, b, scale_a, out_dtype=FP32), 32 * scale_a)


@pytest.mark.parametrize("bias_type", FLOATS, ids=name_of)
@pytest.mark.parametrize("out_type", FLOATS, ids=name_of)
def test_bias_types(device, out_type, bias_type):
    bias = full((32,), 0.5, device, bias_type)
    assert_equals(gemm8.scaled_mm(*ones(16, 32, 32, device), bias=bias, out_dtype=out_type), 32.5)


def test_addend_may_be_out(device):
    out = full((16, 32), 1, device, FP32)
    for wanted in (33, 65):
        assert_equals(gemm8.scaled_mm(*ones(16, 32, 32, device), out=out, addend=out), wanted)


@pytest.mark.parametrize("m", [3, 200])
@pytest.mark.parametrize(("dtype", "most"), [(E4M3, 448), (E5M2, 57344)], ids=name_of)
def test_fp8_output_saturates_but_keeps_non_finite_values(device, m, dtype, most):
    bias = torch.tensor([1e6, -1e6, 3e38, math.inf, -math.inf, math.nan], device=device)
    amax = torch.zeros(1, device=device)
    out = gemm8.scaled_mm(*ones(m, 6, 32, device), bias=bias, out_dtype=dtype, out_scale=0.5, amax=amax).float()
    assert_equals(out[:, :3], [most, -most, most])
    assert not out[:, 3:].isfinite().any()
    assert_same_bits(amax, bias[2:3])


@pytest.mark.parametrize(("before", "after"), [(0, 8), (8.5, 8.5)])
@pytest.mark.parametrize("m", [3, 200])
def test_amax_is_only_raised_and_only_by_live_elements(device, m, before, after):
    """A tile's rows beyond M would hold the bias alone, which is larger."""
    amax = full((1,), before, device, FP32)
    gemm8.scaled_mm(*ones(m, 20, 32, device), bias=full((20,), -40, device, FP32), out_scale=4.0, amax=amax)
    assert_equals(amax, after)


@pytest.mark.parametrize("types", [(E4M3, E4M3), (E5M2, E5M2), (BF16, E4M3), (FP16, E5M2), (BF16, BF16)], ids=name_of)
@pytest.mark.parametrize("accumulate", ["precise", "exact"])
def test_nan_reaches_its_row_and_column_and_no_other(device, types, accumulate):
    a, b = full((40, 160), 1, device, types[0]), full((50, 160), 1, device, types[1])
    a[3, 159] = b[7, 0] = math.nan
    wanted = torch.full((40, 50), 160.0, device=device)
    wanted[3] = wanted[:, 7] = -1
    arguments = {"a": a, "b": b.mT, "out_dtype": FP32, "accumulate": accumulate}
    on_every_kernel(lambda out: assert_equals(out.nan_to_num(-1), wanted), **arguments)


@pytest.mark.parametrize("b_type", [*FP8, INT8], ids=name_of)
@pytest.mark.parametrize("a_type", [None, BF16, FP16], ids=name_of)
@pytest.mark.parametrize("accumulate", ["precise", "exact"])
def test_every_finite_weight_byte_is_read_exactly(device, a_type, b_type, accumulate):
    """Subnormals and the extremes too, at every position in a fragment."""
    codes = (torch.arange(256, device=device) + torch.arange(64, device=device)[:, None]).to(torch.uint8)
    b = codes.view(b_type).float().nan_to_num(0, 0, 0).to(b_type).mT.contiguous().mT
    a = torch.eye(64, device=device).to(a_type or b_type)
    on_every_kernel(lambda out: assert_equals(out, b.float()), a=a, b=b, out_dtype=FP32, accumulate=accumulate)


@pytest.mark.parametrize("m", [4, 200])
def test_zero_and_negative_scales(device, m):
    """A kernel that rescaled its running sum by a ratio of scales would divide by zero."""
    a, b = ones(m, 40, 512, device)
    scale_a = torch.tensor([1.0, 0, -2, 4], device=device).expand(m, 4).contiguous()
    scale_b = torch.tensor([[3.0], [5], [1], [0]], device=device)
    on_every_kernel(lambda out: assert_equals(out, 128), a=a, b=b, scale_a=scale_a, scale_b=scale_b, out_dtype=FP32)


@pytest.mark.parametrize("m", [1, 200])
def test_a_gated_weight_split_inside_a_scale_block(device, m):
    x = torch.zeros(m, 128, device=device)
    x[:, 5] = 1
    weight = gemm8.Quantized(full((320, 128), 1, device), torch.tensor([[1.0], [2], [4]], device=device))
    silu_1, silu_2 = (value / (1 + math.exp(-value)) for value in (1, 2))
    wanted = [2 * silu_1] * 96 + [4 * silu_1] * 32 + [4 * silu_2] * 32
    tolerance = 4 * 2 * 3e-4  # the approximate activation's error at a gate of 2, times an up projection of 4
    assert_equals(gemm8.linear(x, weight, activation="swiglu"), wanted, tolerance)
    arguments = {"a": x.to(E4M3), "b": weight.mT, "activation": "swiglu", "out_dtype": FP32}
    on_every_kernel(lambda out: assert_equals(out, wanted, tolerance), **arguments)


def negated_view(values):
    view = torch.complex(values, -values).conj().imag
    assert view.is_neg()
    return view


@pytest.mark.parametrize("name", ["a", "b", "scale_a", "scale_b", "bias", "addend", "out_scale"])
def test_negated_views_in_a_product(device, name):
    inputs = Case(20, 30, 40, types=(FP32, FP32), bias=FP32, addend=FP32, out_scale=0.5).inputs(device)
    view = negated_view(inputs[name])
    assert_same_bits(gemm8.scaled_mm(**inputs | {name: view}), gemm8.scaled_mm(**inputs | {name: view.clone()}))


def test_negated_views_in_the_other_functions(device):
    x, gain, scale = normal((5, 200), FP32, device), normal((200,), FP32, device), uneven((5, 1), device)
    weight = gemm8.quantize(x)
    for call in (
        lambda wrap: gemm8.quantize(wrap(x)).data,
        lambda wrap: gemm8.quantize(x, scale=wrap(scale)).data,
        lambda wrap: gemm8.dequantize(gemm8.Quantized(weight.data, wrap(scale))),
        lambda wrap: gemm8.rms_norm_quantize(x, wrap(gain)).data,
        lambda wrap: gemm8.linear(wrap(x), weight),
    ):
        assert_same_bits(call(negated_view), call(lambda values: values))
