"""The ways in which `moe` runs: products that gather their tokens or take a sorted copy, and two launches for a few."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

import gemm8
from gemm8._ops import planner
from support import draw, streams
from support.activity import check_each
from support.compare import assert_same_bits, assert_within
from support.experts import ROUTINGS, Layer
from support.formats import ACTIVATIONS, BF16, E4M3, FLOATS, FP16, FP32, GATED, INT8, SCALINGS, name_of
from support.tensors import LAYOUTS
from test_sanitizer import BARE


@pytest.fixture
def restrict(request, gpu):
    if "stream" not in planner.kernel_names(gpu):
        pytest.skip("needs Hopper's kernels")
    yield planner.restrict_kernels
    planner.restrict_kernels(request.config.getoption("--kernels"))


@pytest.fixture
def streamed(restrict):
    restrict("stream_experts")


def kernels_of(layer, device):
    arguments = layer.arguments(device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        gemm8.moe(**arguments)
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if "gemm8" in event.name]


@pytest.mark.parametrize("tokens", [280, 300])
@pytest.mark.parametrize(
    "options",
    [{}, {"scaling": "block"}, {"static": True}, {"input_scaling": None}, {"routing": "dropped", "biases": BF16}],
    ids=str,
)
def test_either_side_of_where_rows_are_copied_rather_than_gathered(device, tokens, options):
    Layer(tokens, experts=3, hidden=512, residual=BF16, **options).check(device)


@pytest.mark.usefixtures("restrict", "free_planner")
@pytest.mark.parametrize("scaling", ["row", "block"])
def test_a_few_tokens_take_two_launches(gpu, scaling):
    names = kernels_of(Layer(2, 64, 8, scaling=scaling), gpu)
    assert len(names) == 2
    assert all("stream_experts" in name for name in names)


@pytest.mark.usefixtures("restrict", "free_planner")
@pytest.mark.parametrize(("input_scaling", "lists"), [("row", 0), ("group", 0), ("tensor", 2)])
def test_the_sort_lists_the_tiles_unless_one_scale_covers_the_hidden_layer(gpu, restrict, input_scaling, lists):
    restrict("skinny_e4m3_16x64")
    layer = Layer(70, 16, 4, routing="dropped", input_scaling=input_scaling)
    layer.check(gpu)
    assert sum("make_work_list" in name for name in kernels_of(layer, gpu)) == lists


@pytest.mark.usefixtures("streamed")
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("weight_type", [E4M3, INT8], ids=name_of)
def test_streaming_takes_every_kind_of_weight_and_input(gpu, weight_type, scaling):
    layer = Layer(3, top_k=3, weight_type=weight_type, scaling=scaling, biases=BF16, residual=BF16)
    changes = [{"input_scaling": each} for each in ("auto", "row", "group", None)]
    changes += [{"static": True}, {"pair": True}, {"x_type": FP32}, {"x_type": FP16, "input_scaling": None}]
    check_each([replace(layer, **change) for change in changes], lambda each: each.check(gpu))


@pytest.mark.usefixtures("streamed")
@pytest.mark.parametrize(
    "sizes",
    [(1, 16, 8, 2048, 768, 2048), (2, 16, 8, 7168, 128, 7168), (1, 4, 2, 1024, 14336, 512), (40, 40, 32, 48, 32, 1000)],
    ids=str,
)
@pytest.mark.parametrize("scaling", ["row", "block"])
def test_streaming_at_the_sizes_of_models(gpu, sizes, scaling):
    Layer(*sizes, scaling=scaling, residual=BF16).check(gpu)


@pytest.mark.usefixtures("streamed")
def test_any_streamed_layer_matches_float64(gpu, case_numbers):
    def check(rng):
        experts, activation = rng.choice([1, 3, 9, 33]), rng.choice([*GATED, *ACTIVATIONS, None])
        input_scaling = rng.choice(["auto", "auto", "row", "group", None])
        Layer(
            rng.randint(1, 12),
            experts,
            top_k=rng.randint(1, min(experts, 11)),
            k=16 * rng.randint(1, 90),
            hidden=16 * rng.randint(1, 40),
            n=draw.size(rng, 700),
            routing=rng.choice(ROUTINGS),
            x_type=rng.choice(FLOATS if input_scaling else (BF16, FP16)),
            weight_type=rng.choice([E4M3, INT8]),
            scaling=rng.choice(SCALINGS),
            pair=activation in GATED and rng.random() < 0.5,
            activation=activation,
            input_scaling=input_scaling,
            static=input_scaling is not None and rng.random() < 0.2,
            residual=draw.maybe(rng, 0.4, FLOATS),
            out_type=rng.choice(FLOATS),
            choice_types=(rng.choice([torch.int32, torch.int64]), rng.choice(FLOATS)),
            layout=rng.choice([*LAYOUTS.values()]) if rng.random() < 0.2 else BARE["aligned"],
            biases=draw.maybe(rng, 0.4, FLOATS),
        ).check(gpu)

    draw.for_each(case_numbers, check)


@pytest.mark.usefixtures("streamed")
def test_a_streamed_token_of_nan_spoils_no_other(gpu):
    arguments = Layer(4, routing="one").arguments(gpu)
    clean = gemm8.moe(**arguments)
    arguments["x"][0] = math.nan
    out = gemm8.moe(**arguments)
    assert out[0].isnan().all()
    assert_same_bits(out[1:], clean[1:])


@pytest.mark.parametrize(("tokens", "kernels"), [(2, "stream_experts"), (30, ""), (700, "")])
@pytest.mark.parametrize("scaling", ["row", "block"])
def test_layers_queue_without_a_wait(gpu, restrict, scaling, tokens, kernels):
    """Each layer's routing and input come from the kernels just before it, and all share one workspace."""
    restrict(kernels)
    arguments = Layer(tokens, 16, 4, k=1024, hidden=512, n=1024, scaling=scaling).arguments(gpu)

    def chain(pause):
        x, ids = arguments["x"], arguments["expert_ids"]
        for step in range(40):
            if step % 3 == 0:
                ids = (ids + 5) % 17
            x = gemm8.moe(**arguments | {"x": x, "expert_ids": ids, "residual": arguments["x"]} | weights)
            pause()
        return x

    weights = {"expert_weights": arguments["expert_weights"] / 16}
    wanted = chain(torch.cuda.synchronize)
    assert wanted.isfinite().all()
    replay = streams.captured(partial(chain, lambda: None), gpu)
    for _ in range(20):
        assert_same_bits(replay(), wanted)


@pytest.mark.sanitizer
@pytest.mark.usefixtures("streamed")
@pytest.mark.parametrize("scaling", ["row", "block"])
def test_streaming_stays_within_its_tensors(gpu, scaling):
    layer = Layer(3, top_k=4, n=77, routing="dropped", scaling=scaling, biases=BF16, layout=BARE["aligned"])
    check_each([layer, replace(layer, static=True), replace(layer, input_scaling=None)], lambda each: each.check(gpu))


@pytest.mark.parametrize("tokens", [5, 40, 333])
@pytest.mark.parametrize(
    "kind",
    [
        {},
        {"scaling": "block"},
        {"scaling": "group", "k": 267},
        {"weight_type": INT8},
        {"input_scaling": None, "k": 200},
        {"weight_type": BF16, "scaling": None, "k": 131},
    ],
    ids=str,
)
def test_every_kernel_gathers(gpu, restrict, kind, tokens):
    layer = Layer(tokens, 3, routing="skewed", **kind)
    arguments = layer.arguments(gpu)
    expected = layer.expected(**arguments)
    types = {E4M3: "e4m3", INT8: "int8", BF16: "bf16"}
    operands = ("bf16_" if layer.input_scaling is None else "") + types[layer.weight_type]
    prefixes = (f"wide_{operands}_1", f"skinny_{operands}_", "portable")

    def check(name):
        restrict(name)
        assert_within(gemm8.moe(**arguments), expected)

    check_each([name for name in planner.kernel_names(gpu) if name.startswith(prefixes)], check)
