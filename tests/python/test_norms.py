"""`norm=` in `linear` and `mlp`, against the same steps in float64."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

import gemm8
from support import draw
from support.activity import check_each
from support.compare import assert_equals, assert_same_bits, assert_within
from support.formats import ACTIVATIONS, BF16, E4M3, E5M2, FLOATS, FP16, FP32, GATED, INT8, SCALINGS, name_of
from support.layers import NORMS, LayerCase, check_layers, drawn_layer
from support.tensors import LAYOUTS, normal, weight

pytestmark = pytest.mark.usefixtures("planned_and_streamed")

both_norms = pytest.mark.parametrize("norm", NORMS)
FEW_AND_MANY = ((3,), (150,))
KINDS = {
    "e4m3": {},
    "e5m2": {"weight_type": E5M2},
    "blocks": {"scaling": "block"},
    "int8": {"weight_type": INT8},
    "int8_groups": {"weight_type": INT8, "scaling": "group"},
    "static": {"scaling": "tensor", "input_scaling": "static"},
    "weight_only": {"weight_type": INT8, "input_scaling": None},
    "weight_only_blocks": {"scaling": "block", "input_scaling": None},
    "plain": {"weight_type": None},
}
every_kind = pytest.mark.parametrize("kind", KINDS)
# One of each way to make the tokens: by rows, by groups, and not quantised.
three_kinds = pytest.mark.parametrize("kind", ["e4m3", "blocks", "weight_only"])


def varied(base, **choices):
    """The case with each combination of the choices."""
    return [replace(base, **dict(zip(choices, each, strict=True))) for each in itertools.product(*choices.values())]


@both_norms
@pytest.mark.parametrize("x_type", FLOATS, ids=name_of)
def test_any_type_of_weight_and_bias_or_none(device, x_type, norm):
    base = LayerCase((), 304, norm=norm, x_type=x_type)
    biases = (None, *FLOATS) if norm == "layer" else (None,)
    check_layers(varied(base, tokens=[(3,), (20,)], norm_weight=(None, *FLOATS), norm_bias=biases), device)


@both_norms
@pytest.mark.parametrize("input_scaling", [*SCALINGS, "static"])
def test_every_input_scaling(device, input_scaling, norm):
    base = LayerCase((), 304, norm=norm, input_scaling=input_scaling)
    check_layers(varied(base, tokens=FEW_AND_MANY, weight_type=(E4M3, INT8), hidden=(None, 272)), device)


@both_norms
@every_kind
def test_every_kind_of_weight(device, kind, norm):
    base = LayerCase((), 304, norm=norm, bias=BF16, residual=BF16, constant=True, **KINDS[kind])
    cases = varied(base, tokens=FEW_AND_MANY, x_type=(BF16, FP16))
    check_layers(cases + [replace(case, hidden=272, activation="swiglu") for case in cases], device)


@both_norms
def test_every_activation_with_a_bias_and_a_residual(device, norm):
    base = LayerCase((5,), 304, norm=norm, bias=FP32, residual=BF16, out_type=BF16)
    cases = varied(base, activation=ACTIVATIONS, hidden=(None, 136))
    check_layers(cases + [replace(case, pair=True) for case in cases if case.activation in GATED], device)


@both_norms
@three_kinds
def test_every_token_count(device, kind, norm):
    counts = [*range(18), 33, 64, 65, 133, 700 if device.type == "cuda" else 134]
    check_layers([LayerCase((m,), 528, norm=norm, residual=BF16, **KINDS[kind]) for m in counts], device)


@both_norms
@three_kinds
def test_ragged_and_long_rows(device, kind, norm):
    """A GPU holds 16384 elements of a row at once, and reads a longer one again."""
    lengths = (0, 1, 2, 8, 77, 100, 136, 1043, 4096, 4104, 14_336, 16_384, 16_392, 32_760, 70_001)
    check_layers(varied(LayerCase((), 0, 19, norm=norm, **KINDS[kind]), k=lengths, tokens=[(1,), (3,)]), device)


@both_norms
@pytest.mark.parametrize("tokens", [(), (2, 3), (2, 1, 4), (3, 50), (2, 0), (0, 3)], ids=name_of)
def test_batch_axes(device, tokens, norm):
    base = LayerCase(tokens, 272, norm=norm, residual=BF16)
    check_layers(varied(base, input_scaling=("row", "group", "tensor", None), hidden=(None, 144)), device)


@both_norms
@three_kinds
def test_any_layout(device, kind, norm):
    base = LayerCase((), 304, norm=norm, residual=BF16, **KINDS[kind])
    cases = varied(base, tokens=[(5,), (2, 3), (40,)], layout=LAYOUTS.values())
    cases += varied(base, tokens=[(5,), (40,)], norm_layout=[LAYOUTS["offset"], LAYOUTS["stepped"]])
    check_layers(cases, device)


@both_norms
@pytest.mark.parametrize("x_type", [FP32, FP16], ids=name_of)
def test_values_far_from_zero(device, x_type, norm):
    """In fp32, the mean of the squares less the square of the mean would leave no digit of the variance."""
    base = LayerCase((), 0, norm=norm, x_type=x_type, mean=1000, deviation=1)
    cases = varied(base, tokens=[(1,), (7,), (40,)], k=[304, 1043], weight_type=(E4M3, None))
    check_layers([*cases, replace(base, tokens=(1,), k=16_392), replace(base, tokens=(2,), k=8192)], device)


@both_norms
def test_large_and_small_values(device, norm):
    """Squares overflow fp16 at the one end, and eps decides at the other."""
    base = LayerCase((4,), 256, norm=norm, mean=0)
    cases = varied(base, deviation=[1e-3], eps=[0, 1e-12, 1e-6, 1e-2])
    check_layers([*cases, replace(base, deviation=5000, x_type=FP16), replace(base, deviation=1e15)], device)


@both_norms
def test_the_normed_tokens_themselves(device, norm):
    """A product with the identity shows them, to far less than any 8- or 16-bit rounding."""

    def check(case):
        arguments = case.arguments(device)
        x = arguments["x"]
        out = gemm8.linear(x, torch.eye(case.k, device=device), norm=arguments["norm"])
        assert_within(out, NORMS[norm](x, *arguments["norm"]))

    check_each(varied(LayerCase((5,), 0, norm=norm, x_type=FP32, deviation=1), k=[77, 1024], mean=[0, 1000]), check)


def test_the_default_eps(device):
    x, w = normal((4, 256), BF16, device, 1e-3), weight(32, 256, device)
    for default, explicit in ((gemm8.RmsNorm(None), 1e-6), (gemm8.LayerNorm(None), 1e-5)):
        assert_same_bits(gemm8.linear(x, w, norm=default), gemm8.linear(x, w, norm=default._replace(eps=explicit)))


@both_norms
@every_kind
def test_a_token_that_is_not_finite_spoils_no_other(device, kind, norm):
    def check(case):
        arguments = case.arguments(device)
        clean, x = case.function(**arguments), arguments["x"]
        x[0, 0], x[2, -1], x[3, 130], x[5] = math.nan, math.inf, -math.inf, math.nan
        out, spoilt = case.function(**arguments), [0, 2, 3, 5]
        if case.quantized_type != INT8:  # which has no NaN
            assert out[spoilt].isnan().all()
        out[spoilt] = clean[spoilt]
        assert_same_bits(out, clean)

    base = LayerCase((), 304, norm=norm, **KINDS[kind])
    check_each(varied(base, tokens=[(7,), (13,), (70,)], hidden=(None, 144)), check)


@three_kinds
def test_a_token_with_nothing_to_norm_gives_zeros(device, kind):
    def check(subject):
        norm, value = subject
        arguments = LayerCase((3,), 304, norm=norm, norm_bias=None, **KINDS[kind]).arguments(device)
        arguments["x"][1] = value
        assert_equals(gemm8.linear(**arguments)[1], 0)

    check_each([("rms", 0), ("layer", 0), ("layer", 1000)], check)


@both_norms
def test_the_input_may_be_the_residual(device, norm):
    def check(case):
        arguments = case.arguments(device)
        arguments["residual"] = arguments["x"]
        assert_within(case.function(**arguments), case.expected(arguments))

    check_each(varied(LayerCase((), 272, 272, norm=norm), tokens=FEW_AND_MANY, hidden=(None, 144)), check)


@both_norms
def test_the_shapes_of_models(gpu, norm):
    """Each block of a kernel for few tokens has several tiles of weights."""
    base = LayerCase((), 4096, 6144, norm=norm, out_type=BF16, constant=True)
    cases = varied(base, tokens=[(1,), (7,), (16,)], scaling=("row", "block"))
    mlp = replace(base, k=2560, n=2560, hidden=9728, activation="swiglu", residual=BF16)
    check_layers(cases + varied(mlp, tokens=[(1,), (3,), (12,)]), gpu)


def test_any_layer_matches_float64(device, case_numbers):
    draw.for_each(case_numbers, lambda rng: drawn_layer(rng).check(device))
