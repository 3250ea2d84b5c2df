"""Every kernel in the table passes the same tests against float64."""

from dataclasses import replace
from functools import partial

import pytest

import gemm8
from support import four_bits, streams
from support.formats import ACTIVATIONS, BF16, CLAMPED_SWIGLU, E4M3, E5M2, FP16, FP32, INT8, OPERAND_PAIRS, name_of
from support.products import Case
from support.tensors import LAYOUTS, POISON, memory_of
from support.walk import SCALING_PAIRS, assert_table_reached, check_runs, family_or_all, path, runs, variant

# Ragged along every axis. M takes each token tile's range, with a K that can be split eight ways; the Ks run from less
# than one step of the pipeline to many times its depth.
ROW_MAJOR_B = (LAYOUTS["aligned"], LAYOUTS["transposed"])
LONG_K = (
    Case(1, 275, 4211),
    Case(3, 140, 2100),
    Case(13, 200, 2100),
    Case(30, 137, 2064),
    Case(61, 270, 2050),
    Case(100, 134, 2200),
    Case(300, 270, 1170),
    Case(11, 192, 2100, layouts=ROW_MAJOR_B),  # whole strips of 64 columns, which 16-bit kernels read in place
    Case(256, 320, 1170, layouts=ROW_MAJOR_B),
)
AS_QUANTIZE_STORES_THEM = (LAYOUTS["dense_transposed"],) * 2
OTHER_SHAPES = (
    Case(7, 300, 48),
    Case(128, 96, 16),
    Case(21, 75, 592),
    Case(200, 521, 100),
    Case(8, 256, 1024, scale_layouts=AS_QUANTIZE_STORES_THEM),
    Case(257, 70, 4211, scale_layouts=AS_QUANTIZE_STORES_THEM),
    Case(20, 150, 1040, batches=((3,), (3,))),
    Case(140, 100, 400, batches=((2, 1), (3,))),
)
# Last groups that are partial, as in gpt-oss, and a last 16 bytes that are.
FOUR_BIT_SHAPES = (
    Case(1, 272, 2880),
    Case(4, 144, 2888),
    Case(16, 200, 2880),
    Case(64, 256, 4096),
    Case(300, 264, 2880),
)
FOUR_BIT_PAIRS = [(a, b) for a in four_bits.TOKEN_TYPES for b in four_bits.FORMATS]
USUAL_FOUR_BIT_PAIRS = [
    (BF16, four_bits.INT4),
    (FP16, four_bits.UINT4),
    (BF16, four_bits.NVFP4),
    (E4M3, four_bits.INT4),
]
EPILOGUES = {
    "bf16": {"out_type": BF16},
    "fp16_bias": {"out_type": FP16, "bias": FP16},
    "addend": {"out_type": BF16, "bias": FP32, "addend": BF16},
    "accumulating": {"addend": "out"},
    "e4m3": {"out_type": E4M3, "out_scale": 0.01, "amax": True},
    "e5m2": {"out_type": E5M2, "out_scale": 0.5, "bias": BF16, "activation": "swiglu", "addend": FP32, "amax": True},
    "gated_bias": {"out_type": BF16, "bias": BF16, "activation": "swiglu"},
    "gated_clamped": {"out_type": FP16, "out_scale": 0.5, "activation": CLAMPED_SWIGLU},
    "gated_odd_rows": {"out_type": BF16, "activation": "geglu", "out_layout": LAYOUTS["odd_rows"]},
    "odd_rows": {"out_type": BF16, "out_layout": LAYOUTS["odd_rows"]},
    "transposed": {"out_type": FP16, "out_layout": LAYOUTS["transposed"], "addend": "out"},
    "constant_b": {"out_type": BF16, "constant_b": True},
    **{name: {"activation": name, "bias": FP32} for name in ACTIVATIONS},
}

every_type_pair = pytest.mark.parametrize("types", OPERAND_PAIRS, ids=name_of)
every_scaling = pytest.mark.parametrize("scalings", SCALING_PAIRS, ids=name_of)
plain_and_gated = pytest.mark.parametrize("activation", [None, "swiglu"], ids=["plain", "gated"])


def shaped(shapes, **options):
    return [replace(shape, **options) for shape in shapes]


def with_four_bits(shapes, types, **options):
    """Tokens have scales only in FP8."""
    scalings = ("row" if types[0] == E4M3 else None, None)
    return shaped(
        shapes, types=types, scalings=scalings, scale_layouts=(LAYOUTS["aligned"], four_bits.BY_GROUPS), **options
    )


@every_type_pair
@every_scaling
@plain_and_gated
def test_ragged_shapes(device, kernel_prefix, types, scalings, activation):
    cases = shaped(LONG_K + OTHER_SHAPES, types=types, scalings=scalings, activation=activation)
    check_runs(runs(cases, device, kernel_prefix, variant), device)


@every_scaling
@plain_and_gated
@pytest.mark.parametrize("shapes", [LONG_K, OTHER_SHAPES], ids=["long", "other"])
def test_ragged_shapes_with_a_16_bit_output(gpu, request, shapes, scalings, activation):
    """`turned` writes no other."""
    cases = shaped(shapes, scalings=scalings, activation=activation, out_type=BF16)
    check_runs(runs(cases, gpu, request.config.getoption("--kernels"), variant), gpu)


@pytest.mark.parametrize("types", FOUR_BIT_PAIRS, ids=name_of)
@plain_and_gated
def test_ragged_shapes_with_four_bits(device, kernel_prefix, types, activation):
    shapes = LONG_K + OTHER_SHAPES + FOUR_BIT_SHAPES if device.type == "cuda" else OTHER_SHAPES[:3] + LONG_K[1:3]
    cases = with_four_bits(shapes, types, activation=activation, out_type=FP16 if types[0] == FP16 else BF16)
    check_runs(runs(cases, device, kernel_prefix, variant), device)


@pytest.mark.parametrize("types", USUAL_FOUR_BIT_PAIRS, ids=name_of)
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_epilogues_with_four_bits(device, kernel_prefix, types, epilogue):
    shapes = FOUR_BIT_SHAPES[::-1] if device.type == "cuda" else OTHER_SHAPES[:1]
    check_runs(runs(with_four_bits(shapes, types, **EPILOGUES[epilogue]), device, kernel_prefix, path), device)


@pytest.mark.parametrize("types", USUAL_FOUR_BIT_PAIRS, ids=name_of)
@plain_and_gated
def test_blocks_that_run_many_four_bit_tiles(gpu, request, types, activation):
    shapes = (Case(2, 1103, 2880), Case(20, 1100, 272), Case(377, 776, 1136))
    cases = with_four_bits(shapes, types, activation=activation, out_type=BF16, bias=BF16, addend=BF16, constant_b=True)
    cases += [replace(cases[-1], addend=None)] if activation else []  # which `turned` takes
    with gemm8.configure(max_sms=4):
        check_runs(runs(cases, gpu, request.config.getoption("--kernels"), variant), gpu)


@pytest.mark.slow
def test_the_shapes_reach_every_kernel(device, kernel_prefix):
    """The tests of ragged shapes, streams and graphs all run every kernel that LONG_K reaches."""
    cases = [
        case
        for types in OPERAND_PAIRS
        for scalings in SCALING_PAIRS
        for activation in (None, "swiglu")
        for case in shaped(LONG_K, types=types, scalings=scalings, activation=activation, out_type=BF16)
    ]
    for types in FOUR_BIT_PAIRS:
        for activation in (None, "swiglu"):
            cases += with_four_bits(LONG_K + FOUR_BIT_SHAPES, types, activation=activation, out_type=BF16)
    assert_table_reached(runs(cases, device, kernel_prefix, path), device, kernel_prefix)


@every_type_pair
@every_scaling
@plain_and_gated
def test_blocks_that_run_many_tiles(gpu, request, types, scalings, activation):
    """352 tiles of 128 x 256 carry the pipeline's phases from tile to tile, with K shorter and longer than it."""
    shapes = [Case(2700, 3900, 272), Case(20, 40_100, 272)]
    if types == (E4M3, E4M3):
        shapes += [Case(2700, 3900, 1400), Case(150, 300, 48, batches=((90,), (90,)))]
    cases = shaped(shapes, types=types, scalings=scalings, activation=activation, out_type=BF16, bias=BF16)

    def distinct(case, config):
        return variant(case, config) if types == (E4M3, E4M3) else (case.m, path(case, config))

    check_runs(runs(cases, gpu, request.config.getoption("--kernels"), distinct), gpu)


@pytest.mark.parametrize("types", [(E4M3, E4M3), (INT8, INT8), (BF16, INT8), (BF16, BF16)], ids=name_of)
@pytest.mark.parametrize("scalings", SCALING_PAIRS[:2], ids=name_of)
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_epilogues(device, kernel_prefix, types, scalings, epilogue):
    cases = shaped(LONG_K[::-1], types=types, scalings=scalings, **EPILOGUES[epilogue])
    check_runs(runs(cases, device, kernel_prefix, path), device)


# With the usual 16-bit output, `wide` keeps whole tiles in its outboxes. A last tile of 8n columns is clipped by
# TMA; any other takes the general epilogue, between plain ones. K is in steps of the pipeline, the longest enough for
# six splits.
PLAIN_SHAPES = (
    (300, 776, 1),
    (384, 771, 3),  # whole rows of tiles, so pairs can share tokens, and one block may have nothing to store
    (377, 776, 3),  # a last row of tiles that has rows for every warp, but not all of them
    (150, 523, 25),
    (256, 520, 25),
)
PLAIN_OPERANDS = {
    "e4m3": {"out_type": BF16},
    "e4m3_block": {"out_type": BF16, "scalings": ("group", "block")},
    "bf16": {"out_type": BF16, "types": (BF16, BF16)},
    "fp16": {"out_type": FP16, "types": (FP16, FP16)},
}


one_and_many_tiles = pytest.mark.parametrize("max_sms", [0, 4], ids=["one_tile_a_block", "many_tiles_a_block"])


@pytest.mark.parametrize("operands", PLAIN_OPERANDS)
@pytest.mark.parametrize("bias", [None, FP32], ids=["unbiased", "biased"])
@one_and_many_tiles
def test_plain_outputs(device, kernel_prefix, operands, bias, max_sms):
    usual = Case(0, 0, 0, bias=bias, **PLAIN_OPERANDS[operands])
    step = 128 // usual.types[1].itemsize
    cases = [replace(usual, m=m, n=n, k=steps * step - 16) for m, n, steps in PLAIN_SHAPES]
    cases.append(replace(cases[0], m=140, n=264, batches=((3,), (3,)), constant_b=True))
    prefix = kernel_prefix or family_or_all("wide", device)
    with gemm8.configure(max_sms=max_sms):
        chosen = runs(cases, device, prefix, variant)
        if prefix == "wide":
            assert {run.config.share for run in chosen} == {"nothing", "weights", "tokens", "both", "tokens_by_four"}
            assert any(run.config.splits > 1 for run in chosen)  # on 4 SMs, only the last wave
        check_runs(chosen, device)


OUTBOX_OUTPUTS = {
    "plain": {},
    "fp16": {"out_type": FP16, "bias": FP16, "addend": FP16, "out_scale": 0.5},
    "residual": {"bias": BF16, "addend": BF16},
    "in_place": {"addend": "out"},
    "misaligned_addend": {"addend": BF16, "term_layout": LAYOUTS["offset"]},
    "misaligned_out": {"addend": BF16, "out_layout": LAYOUTS["offset"]},
    "gelu": {"activation": "gelu", "bias": FP32},
    "gelu_and_residual": {"activation": "gelu_tanh", "addend": BF16},
    "swiglu": {"activation": "swiglu"},
    "swiglu_and_residual": {"activation": "swiglu", "bias": BF16, "addend": BF16},
    "block_residual": {"scalings": ("group", "block"), "addend": BF16},
}
ONLY_WIDE_OUTPUTS = {
    "e4m3": {"out_type": E4M3, "activation": "silu", "out_scale": 0.01},
    "gated_e4m3": {"out_type": E4M3, "activation": "geglu", "out_scale": 0.01, "amax": True},
    "fp32": {"out_type": FP32, "bias": FP32},
    "fp32_in_place": {"out_type": FP32, "addend": "out"},
}
OUTBOX_RUNS = [("turned", name) for name in OUTBOX_OUTPUTS] + [
    ("wide", name) for name in OUTBOX_OUTPUTS | ONLY_WIDE_OUTPUTS
]


@pytest.mark.parametrize(("family", "output"), OUTBOX_RUNS)
@one_and_many_tiles
def test_outputs_that_pass_through_outboxes(gpu, request, family, output, max_sms):
    """Every tile and cluster, with a K that leaves the producer time to store a tile and one that does not."""
    usual = replace(Case(0, 0, 0, out_type=BF16), **(OUTBOX_OUTPUTS | ONLY_WIDE_OUTPUTS)[output])
    cases = [replace(usual, m=m, n=n, k=k) for m, n, k in ((377, 1040, 1136), (250, 523, 240))]
    cases.append(replace(usual, m=70, n=272, k=368, batches=((2, 1), (2,))))
    prefix = request.config.getoption("--kernels") or family_or_all(family, gpu)
    with gemm8.configure(max_sms=max_sms):
        check_runs(runs(cases, gpu, prefix, variant), gpu)


# `stream` takes few tokens and a K that is a multiple of 4. On 4 SMs, each block has several tiles of all but the last.
STREAMED_SHAPES = (Case(1, 1103, 2100), Case(3, 523, 1156), Case(8, 777, 272), Case(2, 650, 1040), Case(6, 7, 36))
STREAMED_TYPES = [(a, b) for b in (E4M3, INT8) for a in (b, BF16, FP16)]


@pytest.mark.parametrize("types", STREAMED_TYPES, ids=name_of)
@every_scaling
@one_and_many_tiles
def test_streamed_shapes(gpu, request, types, scalings, max_sms):
    shapes = STREAMED_SHAPES if max_sms else (*STREAMED_SHAPES, Case(5, 20_011, 144), Case(1, 100, 28_672))
    cases = shaped(shapes, types=types, scalings=scalings)
    cases += shaped(cases, activation="swiglu", bias=BF16, addend=BF16, constant_b=True)
    prefix = request.config.getoption("--kernels") or family_or_all("stream", gpu)
    with gemm8.configure(max_sms=max_sms):
        check_runs(runs(cases, gpu, prefix, variant), gpu)


@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_streamed_epilogues(gpu, request, epilogue):
    cases = shaped(STREAMED_SHAPES, **EPILOGUES[epilogue] | {"amax": False})
    prefix = request.config.getoption("--kernels") or family_or_all("stream", gpu)
    with gemm8.configure(max_sms=4):
        check_runs(runs(cases, gpu, prefix, variant), gpu)


def on_a_side_stream(arguments):
    """`a` is filled late on the same stream, so a launch on any other reads poison."""
    a = memory_of(arguments["a"])
    values = a.clone()
    a.fill_(POISON)
    with streams.on_side_stream(a.device):
        streams.delay(a.device)
        a.copy_(values)
        return gemm8.scaled_mm(**arguments)


def in_a_graph(arguments):
    """The graph is recorded and first run while `a` holds poison, so it has to read `a` anew each time."""
    a = memory_of(arguments["a"])
    values = a.clone()
    a.fill_(POISON)
    replay = streams.captured(partial(gemm8.scaled_mm, **arguments), a.device)
    replay()
    a.copy_(values)
    return replay()


@every_type_pair
@every_scaling
@pytest.mark.parametrize("launch", [on_a_side_stream, in_a_graph])
def test_streams_and_graphs(device, kernel_prefix, types, scalings, launch):
    options = {"types": types, "scalings": scalings, "out_type": BF16}
    cases = shaped(LONG_K, **options) + shaped(LONG_K, activation="swiglu", **options)
    chosen = runs(cases, device, kernel_prefix, lambda _, config: (config.kernel, config.splits > 1))
    check_runs(chosen, device, launch=launch)


@pytest.mark.parametrize("types", USUAL_FOUR_BIT_PAIRS, ids=name_of)
@pytest.mark.parametrize("launch", [on_a_side_stream, in_a_graph])
def test_streams_and_graphs_with_four_bits(gpu, request, types, launch):
    cases = with_four_bits(FOUR_BIT_SHAPES, types, out_type=BF16)
    check_runs(runs(cases, gpu, request.config.getoption("--kernels"), path), gpu, launch=launch)
