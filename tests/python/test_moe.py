"""`moe` against the same steps in float64."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

import gemm8
from support import draw, reference, streams
from support.activity import check_each
from support.compare import assert_equals, assert_same_bits
from support.experts import ROUTINGS, Layer, expert_weight
from support.faults import assert_refused
from support.formats import (
    ACTIVATIONS,
    BF16,
    E4M3,
    EIGHT_BIT,
    FLOATS,
    FP16,
    FP32,
    GATED,
    INT8,
    SCALINGS,
    name_of,
)
from support.tensors import LAYOUTS, POISON, full, normal
from test_sanitizer import BARE

few_and_many_tokens = pytest.mark.parametrize("tokens", [3, 300])
row_and_block_scales = pytest.mark.parametrize("scaling", ["row", "block"])


@row_and_block_scales
@pytest.mark.parametrize("routing", ROUTINGS)
def test_every_routing(device, routing, scaling):
    layers = (Layer(tokens, routing=routing, scaling=scaling, residual=BF16) for tokens in (1, 7, 70, 450))
    check_each(layers, lambda layer: layer.check(device))


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"), [(5, 1, 1), (140, 1, 1), (3, 128, 8), (40, 1024, 3), (9, 40, 40), (5000, 7, 4)]
)
def test_few_and_many_experts(device, tokens, experts, top_k):
    Layer(tokens, experts, top_k, k=48, hidden=32, n=24).check(device)


@few_and_many_tokens
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("weight_type", EIGHT_BIT, ids=name_of)
def test_every_kind_of_weight_and_input_scaling(device, weight_type, scaling, tokens):
    layer = Layer(tokens, weight_type=weight_type, scaling=scaling)
    layers = [replace(layer, input_scaling=each) for each in ("auto", "tensor", "row", "group", None)]
    check_each([*layers, replace(layer, static=True), replace(layer, pair=True)], lambda layer: layer.check(device))


@few_and_many_tokens
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_plain_weights(device, dtype, tokens):
    Layer(tokens, x_type=dtype, weight_type=dtype, scaling=None, out_type=dtype).check(device)


@few_and_many_tokens
@pytest.mark.parametrize("activation", [*ACTIVATIONS, None])
def test_every_activation(device, activation, tokens):
    Layer(tokens, activation=activation, input_scaling=None, out_type=FP32).check(device)


@few_and_many_tokens
@row_and_block_scales
def test_biases(device, scaling, tokens):
    layer = Layer(tokens, scaling=scaling, biases=BF16, routing="dropped")
    changes = [{}, {"pair": True}, {"activation": "gelu", "biases": FP32}, {"static": True}, {"input_scaling": None}]
    check_each([replace(layer, **change) for change in changes], lambda layer: layer.check(device))
    for name in ("up_bias", "down_bias"):
        layer.check(device, lambda _, name=name: {name: None})


def test_one_bias_serves_a_pair_of_weights(device):
    arguments = Layer(9, pair=True, biases=BF16).arguments(device)
    joined = torch.cat(arguments["up_bias"], 1)
    for bias in (joined, joined.mT.contiguous().mT):
        assert_same_bits(gemm8.moe(**arguments | {"up_bias": bias}), gemm8.moe(**arguments))


def test_the_down_bias_is_weighted_with_its_expert(device):
    zeros, bias = full((3, 16, 16), 0, device, BF16), torch.tensor([[1.0], [10], [100]], device=device).expand(3, 16)
    ids, weights = torch.tensor([[2, 0], [1, -1]], device=device), torch.tensor([[2.0, 3], [5, 7]], device=device)
    out = gemm8.moe(full((2, 16), 1, device, BF16), zeros, zeros, ids, weights, activation=None, down_bias=bias)
    assert_equals(out, [[203], [50]])


@few_and_many_tokens
@pytest.mark.parametrize("scaling", ["tensor", "row", "group"])
def test_an_input_that_is_quantised_already(device, scaling, tokens):
    layer = Layer(tokens, input_scaling=scaling)
    arguments = layer.arguments(device)
    ready = arguments | {"x": gemm8.quantize(arguments["x"], scaling)}
    assert_same_bits(layer.check(device, lambda _: ready), gemm8.moe(**arguments))


@few_and_many_tokens
def test_it_is_its_two_grouped_products(device, tokens):
    """The bounds against float64 must allow for rounding the hidden layer to e4m3. This one need not."""
    layer = Layer(tokens, top_k=3, out_type=FP32)
    arguments = layer.arguments(device)
    ids, choices = arguments["expert_ids"].flatten().sort(stable=True)
    offsets = ids.bincount(minlength=layer.experts).cumsum(0)
    rows = gemm8.quantize(arguments["x"][choices // layer.top_k])
    hidden = gemm8.grouped_mm(rows, arguments["up"].mT, None, None, offsets, activation="swiglu")
    results = gemm8.grouped_mm(gemm8.quantize(hidden), arguments["down"].mT, None, None, offsets, out_dtype=FP32)
    terms = results[choices.argsort()].view(tokens, layer.top_k, -1).double() * arguments["expert_weights"][..., None]
    assert_equals(gemm8.moe(**arguments), terms.sum(1), reference.EPILOGUE_ERROR * terms.abs().sum(1))


def test_the_sum_runs_in_float32_in_the_order_of_the_choices(device):
    identity = torch.eye(16, dtype=BF16, device=device).expand(3, 16, 16)
    ids = torch.tensor([[2, 0, 1]] * 3, device=device)
    weights = torch.tensor([[2**24, 1, -(2**24)], [2**24, -(2**24), 1], [2**12, 1, -(2**12)]], device=device).float()
    out = gemm8.moe(full((3, 16), 1, device, BF16), identity, identity, ids, weights, activation=None)
    assert_equals(out, [[0], [1], [1]])


@few_and_many_tokens
def test_any_layout_and_type(device, tokens):
    def check(subject):
        index, layout = subject
        types = {"x_type": FLOATS[index % 3], "out_type": FLOATS[index // 3], "residual": FLOATS[-index % 3]}
        choices = (torch.int32, torch.int64)[index % 2], FLOATS[index % 3]
        Layer(tokens, k=267, hidden=139, n=77, scaling="block", choice_types=choices, layout=layout, **types).check(
            device
        )

    check_each(enumerate(LAYOUTS.values()), check)


@pytest.mark.parametrize("axis", ["tokens", "top_k", "k", "hidden", "n"])
@pytest.mark.parametrize("input_scaling", ["row", "group"])
def test_an_empty_axis(device, input_scaling, axis):
    layer = replace(Layer(4, input_scaling=input_scaling, residual=BF16), **{axis: 0})
    arguments = layer.arguments(device)
    assert_same_bits(gemm8.moe(**arguments), arguments["residual"])


@pytest.mark.parametrize("leading", [(), (2, 3), (3, 1, 2), (2, 0)], ids=str)
@pytest.mark.parametrize("scaling", [None, "tensor", "row", "group"])
def test_leading_axes(device, leading, scaling):
    flat = Layer(math.prod(leading), residual=BF16).arguments(device)
    shaped = flat | {
        name: flat[name].reshape(*leading, flat[name].shape[1])
        for name in ("x", "expert_ids", "expert_weights", "residual")
    }
    for arguments in (flat, shaped) if scaling else ():
        arguments["x"] = gemm8.quantize(arguments["x"], scaling)
    assert_same_bits(gemm8.moe(**shaped), gemm8.moe(**flat).view(*leading, 136))


def batched(device):
    """Arguments for [2, 3] tokens."""
    flat = Layer(6).arguments(device)
    return flat | {name: flat[name].unflatten(0, (2, 3)) for name in ("x", "expert_ids", "expert_weights")}


@pytest.mark.parametrize("shape", [(), (136,), (3, 136), (2, 1, 136), (1, 1, 136), (2, 3, 1)], ids=str)
def test_the_residual_broadcasts(device, shape):
    arguments, residual = batched(device), normal(shape, FP32, device)
    whole = residual.expand(2, 3, 136).contiguous()
    assert_same_bits(gemm8.moe(**arguments | {"residual": residual}), gemm8.moe(**arguments | {"residual": whole}))


@pytest.mark.sanitizer
@few_and_many_tokens
@row_and_block_scales
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=str)
def test_wild_ids_add_nothing_whatever_their_weights(device, index_type, scaling, tokens):
    limits = torch.iinfo(index_type)
    wild = [-1, 6, 1024, 65_537, limits.min, limits.max] + ([2**32 + 1, 1 - 2**32] if limits.bits == 64 else [])

    def spoil(arguments):
        ids, weights = arguments["expert_ids"], arguments["expert_weights"]
        spoilt = torch.rand(ids.shape, device=device) < 0.4
        spoilt[0] = True
        values = torch.tensor(wild, dtype=index_type, device=device)[torch.randint(len(wild), ids.shape, device=device)]
        ids.copy_(torch.where(spoilt, values, ids))
        weights.masked_fill_(spoilt, math.nan)[0, 0] = math.inf
        return {}

    sizes = {"top_k": 4, "k": 267, "hidden": 139, "n": 77}
    layer = Layer(tokens, **sizes, scaling=scaling, choice_types=(index_type, FP32), layout=BARE["aligned"])
    assert_equals(layer.check(device, spoil)[0], 0)


@pytest.mark.parametrize("input_scaling", ["tensor", "row", "group"])
@pytest.mark.parametrize("routing", ["dropped", "nowhere"])
def test_old_contents_of_the_workspace_change_no_bit(device, routing, input_scaling):
    """Dropped choices leave rows of it unused."""
    arguments = Layer(150, routing="dropped", input_scaling=input_scaling, residual=BF16).arguments(device)
    if routing == "nowhere":
        arguments["expert_ids"].fill_(-1)
    wanted = arguments["residual"] if routing == "nowhere" else gemm8.moe(**arguments)
    for byte in (POISON, 0x7E):  # NaN, then huge finite values
        scratch = [torch.full((2**power,), byte, dtype=torch.uint8, device=device) for power in range(12, 23)]
        del scratch
        assert_same_bits(gemm8.moe(**arguments), wanted)


@pytest.mark.parametrize("scaling", ["row", "group"])
def test_narrow_input_scales_are_widened(device, scaling):
    arguments = Layer(9, input_scaling=scaling).arguments(device)
    x = gemm8.quantize(arguments["x"], scaling, power_of_two=True)
    narrow = gemm8.Quantized(x.data, x.scale.to(BF16))
    assert_same_bits(gemm8.moe(**arguments | {"x": narrow}), gemm8.moe(**arguments | {"x": x}))


@row_and_block_scales
def test_a_token_of_nan_or_zeros_stays_in_its_row(device, scaling):
    arguments = Layer(40, scaling=scaling).arguments(device)
    clean = gemm8.moe(**arguments)
    arguments["x"][0], arguments["x"][1] = math.nan, 0
    out = gemm8.moe(**arguments)
    assert out[0].isnan().all()
    assert_equals(out[1], 0)
    assert_same_bits(out[2:], clean[2:])


@row_and_block_scales
@pytest.mark.parametrize("tokens", [16, 3000])
def test_the_same_bits_every_time(gpu, tokens, scaling):
    layer = Layer(tokens, experts=16, top_k=4, routing="skewed", scaling=scaling, out_type=FP32)
    arguments = layer.arguments(gpu)
    first = layer.check(gpu, lambda _: arguments)
    outs = torch.stack([gemm8.moe(**arguments) for _ in range(100)])
    assert_same_bits(outs, first.expand_as(outs))


def test_a_graph_reads_the_routing_on_every_replay(device):
    layer = Layer(70)
    arguments = layer.arguments(device)
    replay = streams.captured(partial(gemm8.moe, **arguments), device)
    for routing in ROUTINGS:
        arguments["expert_ids"].copy_(replace(layer, routing=routing).arguments(device)["expert_ids"])
        assert_same_bits(replay(), layer.check(device, lambda _: arguments))


def test_the_default_output_type(device):
    arguments = Layer(4, x_type=FP16).arguments(device) | {"out_dtype": None}
    assert gemm8.moe(**arguments).dtype == FP16
    assert gemm8.moe(**arguments | {"x": gemm8.quantize(arguments["x"])}).dtype == BF16
    with torch.autocast(device.type, BF16):
        out = gemm8.moe(**arguments)
    assert_same_bits(out, gemm8.moe(**arguments | {"out_dtype": BF16}))


@pytest.mark.slow
@pytest.mark.parametrize("scaling", [None, "group"])
def test_one_graph_serves_every_batch_and_length(device, scaling):
    torch.compiler.reset()
    weights = Layer(1, n=272, scaling="block").arguments(device)

    def layer(x, ids, scores):
        tokens = gemm8.quantize(x, scaling) if scaling else x
        return gemm8.moe(tokens, weights["up"], weights["down"], ids, scores, residual=x)

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for leading in [(2, 5), (3, 70), (4, 4)]:
        flat = Layer(math.prod(leading)).arguments(device)
        tensors = [flat[name].unflatten(0, leading).clone() for name in ("x", "expert_ids", "expert_weights")]
        for tensor in tensors:
            torch._dynamo.mark_dynamic(tensor, (0, 1))
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_same_bits(compiled(*tensors), layer(*tensors))


def test_any_layer_matches_float64(device, case_numbers):
    def check(rng):
        experts, activation = rng.choice([1, 2, 3, 5, 9]), rng.choice([*GATED, *ACTIVATIONS])
        input_scaling = rng.choice(["auto", "auto", "tensor", "row", "group", None])
        Layer(
            draw.size(rng, 200),
            experts,
            top_k=rng.randint(1, min(experts, 3)),
            **{name: draw.size(rng, 300) for name in ("k", "hidden", "n")},
            routing=rng.choice(ROUTINGS),
            x_type=rng.choice(FLOATS if input_scaling else (BF16, FP16)),
            weight_type=rng.choice([E4M3, *EIGHT_BIT]),
            scaling=rng.choice(SCALINGS),
            pair=activation in GATED and rng.random() < 0.5,
            activation=activation,
            input_scaling=input_scaling,
            static=input_scaling is not None and rng.random() < 0.2,
            residual=draw.maybe(rng, 0.4, FLOATS),
            out_type=rng.choice(FLOATS),
            choice_types=(rng.choice([torch.int32, torch.int64]), rng.choice(FLOATS)),
            layout=draw.layout(rng),
            biases=draw.maybe(rng, 0.4, FLOATS),
        ).check(device)

    draw.for_each(case_numbers, check)


def other_weight(*shape):
    return lambda weight: expert_weight(*shape, weight.data.device)


# The argument, how to spoil it, and what the error must show. x is [4, 272], up [6, 288, 272] and down [6, 136, 144].
FAULTS = {
    "scalar_x": ("x", lambda x: x[0, 0], [()]),
    "other_k": ("x", lambda x: x[:, :256], [(4, 256), (6, 288, 272)]),
    "one_matrix": ("up", lambda up: up.data[0], [(288, 272)]),
    "odd_width": ("up", other_weight(6, 289, 272), [(6, 289, 272)]),
    "three_weights": ("up", lambda up: (up,) * 3, []),
    "unequal_pair": ("up", lambda up: (up, other_weight(5, 288, 272)(up)), [(5, 288, 272)]),
    "scale_of_rank_2": ("up", lambda up: gemm8.Quantized(up.data, up.scale[..., 0]), [(6, 288)]),
    "other_experts": ("down", other_weight(5, 136, 144), [(5, 136, 144), (6, 288, 272)]),
    "other_hidden": ("down", other_weight(6, 136, 128), [(6, 136, 128)]),
    "ids_for_3": ("expert_ids", lambda ids: ids[:3], [(3, 2)]),
    "flat_ids": ("expert_ids", lambda ids: ids[:, 0], [(4,)]),
    "float_ids": ("expert_ids", lambda ids: ids.float(), ["int32"]),
    "listed_ids": ("expert_ids", lambda ids: ids.tolist(), ["list"]),
    "one_weight": ("expert_weights", lambda weights: weights[:, :1], [(4, 1), (4, 2)]),
    "integer_weights": ("expert_weights", lambda weights: weights.int(), []),
    "block_scaling": ("input_scaling", lambda _: "block", ["block"]),
    "activation": ("activation", lambda _: "tanh", ["tanh"]),
    "hidden_scales": ("hidden_scale", lambda scale: scale.expand(6), [(6,)]),
    "residual": ("residual", lambda residual: residual[:3], [(3, 136), (4, 136)]),
    "flat_up_bias": ("up_bias", lambda bias: bias[0], [(288,), (6, 288)]),
    "paired_up_bias": ("up_bias", lambda bias: bias.chunk(2, 1), ["pair"]),
    "other_down_bias": ("down_bias", lambda bias: bias[:5], [(5, 136), (6, 136)]),
    "fp8_result": ("out_dtype", lambda _: E4M3, []),
    "int8_result": ("out_dtype", lambda _: INT8, []),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_argument_is_refused(device, fault):
    arguments = Layer(4, static=fault == "hidden_scales", residual=BF16, biases=BF16).arguments(device)
    name, spoil, phrases = FAULTS[fault]
    assert_refused(partial(gemm8.moe, **arguments | {name: spoil(arguments[name])}), "moe", name, *phrases)


def test_refuses_block_scaled_tokens_and_too_many_experts(device):
    arguments = Layer(200).arguments(device)
    assert_refused(partial(gemm8.moe, **arguments | {"x": gemm8.quantize(arguments["x"], "block")}), "moe", (2, 3))
    assert_refused(partial(gemm8.moe, **Layer(4, 1025, k=16, hidden=8, n=8).arguments(device)), "moe", "1024")


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("expert_ids", (3, 2, 2)),
        ("expert_ids", (6, 2)),
        ("expert_weights", (1, 3, 2)),
        ("residual", (3, 2, 136)),
        ("residual", (6, 136)),
        ("residual", (1, 2, 3, 136)),
        ("input_scale", (3, 1)),
        ("input_scale", (3, 2, 1)),
    ],
    ids=str,
)
def test_leading_axes_must_match_and_not_only_their_product(device, name, shape):
    wrong = torch.ones(shape, dtype=torch.int64 if name == "expert_ids" else FP32, device=device)
    assert_refused(partial(gemm8.moe, **batched(device) | {name: wrong}), "moe", name, shape, (2, 3, 272))
