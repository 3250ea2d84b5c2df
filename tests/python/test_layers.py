"""`linear`, `mlp` and `rms_norm_quantize` against the same steps in float64."""

import math

import pytest
import torch

import gemm8
from support import reference
from support.activity import check_each
from support.compare import assert_equals, assert_same_bits, assert_within
from support.formats import (
    ACTIVATIONS,
    BF16,
    E4M3,
    E5M2,
    EIGHT_BIT,
    FLOATS,
    FP8,
    FP16,
    FP32,
    GATED,
    INT8,
    SCALINGS,
    grid_shape,
    name_of,
)
from support.tensors import LAYOUTS, assert_guards_intact, full, normal, ones, place, real, uneven, weight

few_and_many_tokens = pytest.mark.parametrize("m", [3, 150])
every_activation = pytest.mark.parametrize("activation", ACTIVATIONS)
# (tokens, K, hidden, N)
MLP_SHAPES = [((1,), 256, 384, 256), ((2, 9), 100, 333, 77), ((70,), 272, 130, 300), ((260,), 144, 528, 136)]


def as_quantized(x, scaling="row", dtype=E4M3, scale=None):
    """The real values that quantising `x` leaves."""
    scale = reference.dynamic_scale(x, scaling, dtype) if scale is None else scale
    return reference.real(reference.quantize(x, scale, dtype), scale)


def projection(x, w, bias=None, activation=None):
    bias = torch.cat(bias) if isinstance(bias, tuple) else bias
    return reference.product(x, real(w).mT).plus(bias).activated(activation)


def up_weight(hidden, k, activation, device, *kind):
    return weight(hidden * (2 if activation in GATED else 1), k, device, *kind)


@few_and_many_tokens
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("dtype", EIGHT_BIT, ids=name_of)
def test_linear_quantises_its_input_to_suit_the_weight(device, dtype, scaling, m):
    x, w, bias = (
        normal((2, m, 300), BF16, device),
        weight(140, 300, device, scaling, dtype),
        normal((140,), BF16, device),
    )
    input_scaling = "group" if scaling in ("group", "block") else "row"
    expected = projection(as_quantized(x, input_scaling, INT8 if dtype == INT8 else E4M3), w, bias)
    assert_within(gemm8.linear(x, w, bias), expected.stored_as(BF16))


@few_and_many_tokens
@pytest.mark.parametrize("input_scaling", SCALINGS)
@pytest.mark.parametrize("source", FLOATS, ids=name_of)
def test_linear_with_a_chosen_scaling(device, source, input_scaling, m):
    x, w = normal((m, 300), source, device), weight(140, 300, device)
    out = gemm8.linear(x, w, input_scaling=input_scaling)
    assert out.dtype == source
    assert_within(out, projection(as_quantized(x, input_scaling), w).stored_as(source))


@few_and_many_tokens
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("dtype", EIGHT_BIT, ids=name_of)
@pytest.mark.parametrize("source", [BF16, FP16], ids=name_of)
def test_linear_weight_only(device, source, dtype, scaling, m):
    x, w = normal((m, 300), source, device), weight(140, 300, device, scaling, dtype)
    assert_within(gemm8.linear(x, w, input_scaling=None, out_dtype=FP32), projection(real(x), w).stored_as(FP32))


@few_and_many_tokens
def test_linear_with_a_static_or_a_ready_input(device, m):
    x, w, scale = normal((m, 300), BF16, device), weight(140, 300, device), full((1,), 2**-8, device, FP32)
    expected = projection(as_quantized(x, scale=scale), w).stored_as(BF16)
    stored = reference.quantize(x, scale, E4M3)
    assert_within(gemm8.linear(x, w, input_scale=scale), expected)
    assert_within(gemm8.linear(x, w, input_scale=2**-8), expected)
    assert_within(gemm8.linear(stored, w, input_scale=scale), expected)
    assert_within(gemm8.linear(gemm8.Quantized(stored, scale[None]), w), expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize("shape", [(300,), (3, 300), (2, 3, 20, 300), (0, 300)], ids=name_of)
def test_linear_with_a_plain_weight(device, shape, dtype):
    x, w = normal(shape, dtype, device), normal((140, 300), dtype, device, 0.06)
    assert_within(gemm8.linear(x, w), projection(real(x), w).stored_as(dtype))


def test_linear_on_any_layout(device):
    x, w, residual = normal((2, 20, 300), BF16, device), weight(140, 300, device), normal((2, 20, 140), FP32, device)
    expected = projection(as_quantized(x), w).plus(residual).stored_as(BF16)

    def check(layout):
        placed = gemm8.Quantized(place(w.data, layout), place(w.scale, layout))
        assert_within(gemm8.linear(place(x, layout), placed, residual=place(residual, layout)), expected)

    check_each(LAYOUTS.values(), check)


@few_and_many_tokens
@every_activation
@pytest.mark.parametrize("out_type", [FP32, BF16, *FP8], ids=name_of)
def test_linear_with_the_whole_epilogue(device, out_type, activation, m):
    x, w = normal((m, 300), BF16, device), up_weight(203, 300, activation, device)
    bias, residual = normal(w.shape[:1], FP32, device), normal((m, 203), BF16, device)
    out = gemm8.linear(x, w, bias, activation=activation, residual=residual, out_dtype=out_type, out_scale=0.01)
    expected = projection(as_quantized(x), w, bias, activation).plus(residual)
    assert_within(out, expected.scaled(100).stored_as(out_type))


@few_and_many_tokens
@pytest.mark.parametrize("activation", GATED)
@pytest.mark.parametrize(
    "scalings", [*((each, each) for each in SCALINGS), ("tensor", "row"), ("block", "group")], ids=name_of
)
def test_a_gated_weight_in_two_tensors(device, scalings, activation, m):
    """The two halves need not share a layout or a scaling, and their bias may be one tensor or two."""
    x, biases = normal((m, 304), BF16, device), (normal((203,), FP32, device), normal((203,), FP32, device))
    gate, up = (weight(203, 304, device, scaling) for scaling in scalings)
    expected = projection(as_quantized(x), (gate, up), biases, activation).stored_as(FP32)

    def check(layout):
        pair = gate, gemm8.Quantized(place(up.data, layout), place(up.scale, layout))
        for bias in (biases, torch.cat(biases)):
            assert_within(
                gemm8.linear(x, pair, bias, activation=activation, input_scaling="row", out_dtype=FP32), expected
            )

    check_each([LAYOUTS[name] for name in ("aligned", "transposed", "odd_rows")], check)


@every_activation
@pytest.mark.parametrize("accumulate", ["precise", "exact"])
def test_activations_over_their_whole_range(device, activation, accumulate):
    """With operands of zero the sum has no error, so this holds each activation to its own bound."""
    most = 19 if activation == "relu2" else 30  # so that the result is finite
    x = torch.cat([torch.linspace(-12, 12, 4001, device=device), torch.logspace(-20, most, 101, device=device)])
    x = torch.cat([x, -x[4001:]])
    bias = torch.cat([x, torch.ones_like(x)]) if activation in GATED else x
    a, b = ones(1, len(bias), 16, device)
    out = gemm8.scaled_mm(a, b, 0.0, bias=bias, activation=activation, accumulate=accumulate, out_dtype=FP32)
    expected = reference.Expected.within(bias[None].double()).activated(activation, accumulate)
    assert_within(out, expected.stored_as(FP32))


@every_activation
@pytest.mark.parametrize("scaling", ["row", "block"])
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
def test_mlp(device, static, scaling, activation):
    def check(shape):
        tokens, k, hidden, n = shape
        x, residual = normal((*tokens, k), BF16, device), normal((*tokens, n), BF16, device)
        up, down = up_weight(hidden, k, activation, device, scaling), weight(n, hidden, device, scaling)
        up_bias, down_bias = normal(up.shape[:1], BF16, device), normal((n,), FP32, device)
        scales = (
            {"input_scale": uneven((1,), device, 0.02), "hidden_scale": uneven((1,), device, 0.02)} if static else {}
        )
        out = gemm8.mlp(x, up, down, up_bias, down_bias, activation=activation, residual=residual, **scales)

        by_groups = scaling == "block" and k > 128
        layer = projection(
            as_quantized(x, "group" if by_groups else "row", scale=scales.get("input_scale")), up, up_bias, activation
        )
        if static:
            layer = layer.requantized(E4M3, scales["hidden_scale"].double())
        else:
            layer = layer.requantized_by("group") if scaling == "block" else layer.stored_as(BF16).requantized_by("row")
        assert_within(out, layer.times(real(down).mT).plus(down_bias).plus(residual).stored_as(BF16))

    check_each(MLP_SHAPES, check)


@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
@pytest.mark.parametrize("m", [1, 13, 30, 61, 100, 300])
@pytest.mark.parametrize("hidden", [100, 512, 700])
def test_a_hidden_layer_with_group_scaling_is_written_in_e4m3(device, hidden, m, activation):
    """An identity matrix as `down` shows the hidden layer. Its groups differ too much in size to share a scale."""
    x, up = weight(m, 1040, device), up_weight(hidden, 1040, activation, device)
    up.scale.mul_(math.sqrt(1040))
    up.scale[-hidden:] *= 2.0 ** (20 * (torch.arange(hidden, device=device)[:, None] // 128 % 2))
    identity = gemm8.Quantized(torch.eye(hidden, device=device).to(E4M3), torch.ones(1, 1, device=device))
    layer = gemm8.mlp(x, up, identity, activation=activation, input_scaling="group", out_dtype=FP32)
    assert_within(layer, projection(real(x), up, None, activation).requantized_by("group"))
    stored = layer / reference.each_scale(reference.dynamic_scale(layer, "group", E4M3), layer.shape)
    assert_equals(stored, stored.float().to(E4M3).double(), 1e-6 * stored.abs())


@few_and_many_tokens
@pytest.mark.parametrize("activation", ["gelu_tanh", "geglu"])
def test_a_static_mlp_is_its_two_products(device, activation, m):
    x, up, down = weight(m, 272, device, "tensor"), up_weight(400, 272, activation, device), weight(136, 400, device)
    hidden = gemm8.scaled_mm(x, up.mT, activation=activation, out_dtype=E4M3, out_scale=2**-12)
    assert_same_bits(
        gemm8.mlp(x, up, down, activation=activation, hidden_scale=2**-12), gemm8.scaled_mm(hidden, down.mT, 2**-12)
    )


@few_and_many_tokens
@pytest.mark.parametrize("kind", ["pair", "e5m2", "int8", "weight_only", "plain"])
def test_mlp_with_other_weights(device, kind, m):
    dtype = {"pair": E4M3, "e5m2": E5M2}.get(kind, INT8)
    x, shapes = normal((m, 272), BF16, device), [(333, 272), (333, 272), (136, 333)]
    gate, up, down = (weight(*shape, device, dtype=dtype) for shape in shapes)
    if kind == "plain":
        gate, up, down = (real(each).to(BF16) for each in (gate, up, down))
    out = gemm8.mlp(x, (gate, up), down, input_scaling=None if kind == "weight_only" else "auto")

    if kind in ("weight_only", "plain"):
        layer = projection(real(x), (gate, up), None, "swiglu").stored_as(BF16)
    elif kind == "int8":
        layer = projection(as_quantized(x, dtype=INT8), (gate, up), None, "swiglu").stored_as(BF16)
        layer = layer.requantized_by("row", INT8)
    else:
        layer = projection(as_quantized(x), (gate, up), None, "swiglu").stored_as(BF16).requantized_by("row")
    assert_within(out, layer.times(real(down).mT).stored_as(BF16))


@pytest.mark.parametrize(("m", "k", "hidden"), [(0, 32, 48), (4, 0, 48), (4, 32, 0)])
def test_mlp_with_an_empty_axis(device, m, k, hidden):
    bias = normal((16,), BF16, device)
    out = gemm8.mlp(
        full((m, k), 1, device, BF16), weight(2 * hidden, k, device), weight(16, hidden, device), None, bias
    )
    assert_same_bits(out, bias.expand(m, 16))


def test_a_token_of_nan_or_zeros_stays_in_its_row_of_an_mlp(device):
    x, up, down = normal((6, 256), BF16, device), weight(768, 256, device), weight(128, 384, device)
    clean = gemm8.mlp(x, up, down)
    x[0], x[1] = math.nan, 0
    out = gemm8.mlp(x, up, down)
    assert out[0].isnan().all()
    assert_equals(out[1], 0)
    assert_same_bits(out[2:], clean[2:])


def check_norm(x, gain, scaling="row", residual=None, eps=1e-6):
    summed = x if residual is None else (residual.float() + x.float()).to(residual.dtype)
    expected = reference.rms_norm(summed, gain, eps)
    q = gemm8.rms_norm_quantize(x, gain, eps, scaling, residual=residual)
    if residual is not None:
        assert_same_bits(residual, summed)
        assert_guards_intact(residual)
    assert (q.data.dtype, q.scale.shape) == (E4M3, grid_shape(x.shape, scaling))
    scale = reference.dynamic_scale(expected.value, scaling, E4M3).double()
    assert_within(q.scale, reference.Expected.within(scale, reference.NORM_ERROR))
    assert_within(real(q), expected.requantized(E4M3, reference.each_scale(q.scale, x.shape)))


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize("with_residual", [False, True], ids=["alone", "residual"])
def test_norm(device, with_residual, dtype, scaling):
    def check(shape):
        x = (torch.randn(shape, device=device) * uneven((*shape[:-1], 1), device, 5)).to(dtype)
        residual = place(normal(shape, dtype, device)) if with_residual else None
        check_norm(x, normal(shape[-1:], dtype, device), scaling, residual)

    shapes = [(1, 1), (77,), (1, 4096), (5, 8192), (131, 267), (2, 3, 1152), (2, 16_392), (2, 70_001), (0, 64), (3, 0)]
    check_each(shapes, check)


@pytest.mark.parametrize("types", [(BF16, FP32, FP32), (FP32, BF16, BF16), (FP16, BF16, FP32)], ids=name_of)
def test_norm_on_any_layout_and_mixed_types(device, types):
    def check(layout):
        shapes = (2, 9, 304), (304,), (2, 9, 304)
        x, gain, residual = (place(normal(*kind, device), layout) for kind in zip(shapes, types, strict=True))
        check_norm(x, gain, "group", residual)

    check_each(LAYOUTS.values(), check)


def test_norm_of_small_rows_depends_on_eps(device):
    x = normal((4, 256), FP32, device, 1e-3)
    x[0] = 0
    check_each([1e-12, 1e-6, 1e-2], lambda eps: check_norm(x, normal((256,), FP32, device), eps=eps))
