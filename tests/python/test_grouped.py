"""`grouped_mm` against float64, one group at a time."""

import math
from dataclasses import replace
from functools import lru_cache, partial

import pytest
import torch

import gemm8
from support import calls, draw, streams
from support.activity import check_each
from support.compare import assert_equals, assert_same_bits
from support.experts import GroupedProduct, grouped
from support.faults import assert_refused
from support.formats import ACTIVATIONS, BF16, E4M3, FLOATS, FP8, FP16, FP32, INT8, OPERAND_PAIRS, SPANS, name_of
from support.products import forcing
from support.tensors import ALIGNED, LAYOUTS, POISON, full, memory_of, place, uneven
from support.walk import SCALING_PAIRS, path, runs
from test_dependent_launch import check_late_read, check_late_writes
from test_sanitizer import BARE

SIZES = {
    "even": (48,) * 4,
    "skewed": (3, 301, 1, 17, 66),
    "empty": (0, 0, 131, 0, 7, 0),
    "all_empty": (0, 0, 0),
    "one_chosen": (0, 150, 0),
    "one_expert": (150,),
    "one_row_each": (1,) * 40,
}
RAGGED = (162, 0, 2577, 446, 0, 83)
FEW, MANY = (2, 0, 5, 1), (140, 0, 3, 270)

every_scaling_pair = pytest.mark.parametrize("scalings", SCALING_PAIRS, ids=name_of)
few_and_many_rows = pytest.mark.parametrize("sizes", [FEW, MANY], ids=["few", "many"])


def check_runs(chosen, device, change=lambda inputs: {}):
    product = lru_cache(maxsize=1)(lambda case: GroupedProduct(case, device, change))
    check_each(chosen, lambda run: product(run.case).check(run.config))


def each_plan(case, config):
    return replace(case, accumulate="precise"), str(config)


def each_kernel(_, config):
    return config.kernel, config.splits > 1, config.share


@every_scaling_pair
@pytest.mark.parametrize("routing", SIZES)
def test_every_plan_on_every_routing(device, kernel_prefix, routing, scalings):
    case = grouped(SIZES[routing], 264, 528, spare_rows=9, scalings=scalings, out_type=BF16)
    check_runs(runs([case], device, kernel_prefix, each_plan), device)


@pytest.mark.parametrize("types", OPERAND_PAIRS, ids=name_of)
def test_every_kernel_with_a_bias_for_each_group(device, kernel_prefix, types):
    cases = [
        grouped(sizes, 139, 403, 3, types=types, scalings=scalings, bias=BF16, bias_axes=(4,), activation=activation)
        for sizes in (MANY, (60, 0, 3, 37), (13, 0, 3, 14), FEW)
        for scalings in SCALING_PAIRS
        for activation in (None, "swiglu")
    ]
    check_runs(runs(cases, device, kernel_prefix, path), device)


@every_scaling_pair
def test_groups_of_very_different_sizes(device, kernel_prefix, scalings):
    check_runs(runs([grouped(RAGGED, 200, 272, scalings=scalings)], device, kernel_prefix, each_kernel), device)


@every_scaling_pair
def test_a_segment_may_end_at_any_row_of_a_tile_that_others_follow(gpu, kernel_prefix, scalings):
    """Several waves, so a producer stores the tiles, and leaves each one's last rows to a consumer warp."""
    case = grouped([1 + 37 * index % 128 for index in range(144)], 264, 528, 9, scalings=scalings, out_type=BF16)
    check_runs(runs([case], gpu, kernel_prefix, each_kernel), gpu)


@pytest.mark.parametrize("experts", [33, 257, 1500])
def test_many_groups(device, kernel_prefix, experts):
    sizes = [0 if index % 5 and index < experts - 1 else index % 7 + 1 for index in range(experts)]
    check_runs(runs([grouped(sizes, 24, 144, 2)], device, kernel_prefix, each_kernel), device)


@few_and_many_rows
def test_every_grid_of_scales(device, sizes):
    """A grid over `a` takes no notice of the groups, so their edges fall inside its blocks."""
    cases = (grouped(sizes, 150, 300, scalings=(a, b)) for a in (*SPANS, "number") for b in (*SPANS, "number"))
    check_each(cases, lambda case: GroupedProduct(case, device).check())


@few_and_many_rows
@pytest.mark.parametrize("shape", [(4, 1, 1), (1, 1, 150), (1, 3, 2), (1,)], ids=name_of)
def test_scales_for_whole_experts_or_shared_by_them(device, sizes, shape):
    GroupedProduct(grouped(sizes, 150, 300), device, lambda _: {"scale_b": uneven(shape, device, 2e-3)}).check()


@few_and_many_rows
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_epilogue_leaves_spare_rows_zero(device, sizes, activation):
    def check(options):
        case = grouped(
            sizes, 203, 300, 140, activation=activation, bias=FP32, bias_axes=options[0], out_type=options[1]
        )
        assert_equals(GroupedProduct(case, device).check()[sum(sizes) :], 0)

    check_each(zip([(), (4,), (4, 1), (), (4,)], FLOATS + FP8, strict=True), check)


@few_and_many_rows
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=str)
def test_any_layout(device, sizes, index_type):
    def check(layout):
        layouts = {
            "layouts": (layout,) * 2,
            "scale_layouts": (layout,) * 2,
            "out_layout": layout,
            "term_layout": layout,
        }
        case = grouped(sizes, 139, 267, 5, scalings=("group", "block"), bias=FP16, index_type=index_type, **layouts)
        GroupedProduct(case, device).check()

    check_each(LAYOUTS.values(), check)


@pytest.mark.parametrize(("sizes", "n", "k"), [((0, 0), 16, 32), ((3, 4), 0, 32), ((3, 4), 16, 0)])
def test_an_empty_axis(device, sizes, n, k):
    GroupedProduct(grouped(sizes, n, k, 2 if sum(sizes) else 0, bias=FP32, bias_axes=(2,)), device).check()


@every_scaling_pair
def test_nan_in_idle_experts_spare_rows_and_neighbours_does_not_spread(device, kernel_prefix, scalings):
    def check(run):
        product = GroupedProduct(run.case, device)
        clean, arguments = product.check(run.config), product.arguments()
        for name, spoilt in [("a", slice(21, 26)), ("a", slice(166, None)), ("b", 1), ("b", 2)]:
            for tensor in (arguments[name], arguments[f"scale_{name}"]):
                tensor[spoilt] = math.nan
        with forcing(run.config):
            out = gemm8.grouped_mm(**arguments)
        assert out[21:26].isnan().all()
        assert_same_bits(out[:21], clean[:21])
        assert_same_bits(out[26:], clean[26:])

    check_each(
        runs([grouped((21, 0, 5, 140), 72, 272, 4, scalings=scalings)], device, kernel_prefix, each_kernel), check
    )


def test_quantized_operands_and_the_default_output(device):
    product = GroupedProduct(grouped(MANY, 64, 272, 5, out_type=BF16), device)
    a, b = (gemm8.Quantized(product.inputs[name], product.inputs[f"scale_{name}"]) for name in "ab")
    offsets = product.inputs["offsets"]
    assert_same_bits(gemm8.grouped_mm(a, b, None, None, offsets), product.check())
    with torch.autocast(device.type, FP16):
        assert gemm8.grouped_mm(a, b, None, None, offsets).dtype == FP16


@pytest.mark.usefixtures("free_planner")
def test_explain_names_the_kernel_and_the_copies(device):
    case = grouped(MANY, 64, 272)
    best = case.configs(device)[0]
    plan = gemm8.explain(**GroupedProduct(case, device).arguments())
    assert best.kernel in plan
    assert "4 groups, M 413, N 64, K 272" in plan
    if device.type == "cuda" and "portable" not in best.kernel:
        repacked = replace(case, layouts=(LAYOUTS["transposed"], ALIGNED))
        assert gemm8.explain(**GroupedProduct(repacked, device).arguments()).workspace_bytes >= case.m * case.k


def test_explain_refuses_under_its_own_name(device):
    arguments = GroupedProduct(grouped(FEW, 16, 32), device).arguments() | {"offsets": list(FEW)}
    assert_refused(lambda: gemm8.explain(**arguments), "explain", "offsets")


def test_any_grouped_product_matches_float64(device, kernel_prefix, case_numbers):
    """Each case runs as planned, then on one of the other candidates."""

    def check(rng):
        sizes = [draw.size(rng, 300) * (rng.random() < 0.7) // rng.choice([1, 8]) for _ in range(rng.randint(1, 6))]
        unsupported = {"addend": None, "out_scale": None, "amax": False, "constant_b": False}
        options = vars(draw.case(rng)) | unsupported | {"n": draw.size(rng, 300), "k": draw.size(rng, 700)}
        case = grouped(
            sizes,
            **options,
            spare_rows=rng.choice([0, draw.size(rng, 200)]),
            bias_axes=rng.choice([(), (len(sizes),), (len(sizes), 1)]),
            index_type=rng.choice([torch.int32, torch.int64]),
        )
        product = GroupedProduct(case, device)
        product.check()
        if configs := case.configs(device, kernel_prefix):
            product.check(rng.choice(configs))

    draw.for_each(case_numbers, check)


@every_scaling_pair
def test_every_kernel_waits_for_its_predecessor(device, kernel_prefix, scalings):
    def check(run):
        call = calls.Call(gemm8.grouped_mm, ["out"], **GroupedProduct(run.case, device).arguments())
        with forcing(run.config):
            check_late_writes(call)
            check_late_read(call, "out")

    cases = [grouped(sizes, 136, 528, 7, scalings=scalings, bias=BF16) for sizes in (MANY, FEW)]
    check_each(runs(cases, device, kernel_prefix, each_kernel), check)


@pytest.mark.parametrize("sizes", [RAGGED, (9, 0, 14, 1, 30)], ids=["many", "few"])
def test_2000_repeats_while_another_stream_copies(gpu, sizes):
    product = GroupedProduct(grouped(sizes, 264, 1040, 3, scalings=("group", "block"), out_type=BF16), gpu)
    first = product.check()
    outs = first.new_empty(100, *first.shape)
    source, target = torch.zeros(2, 2**22, device=gpu)
    other = torch.cuda.Stream()
    for _ in range(20):
        memory_of(outs).fill_(POISON)
        for out in outs:
            with torch.cuda.stream(other):
                target.copy_(source)
            gemm8.grouped_mm(**product.inputs, out=out)
        assert_same_bits(outs, first.expand_as(outs))
    torch.cuda.synchronize()


def test_a_graph_reads_the_offsets_on_every_replay(device):
    case = grouped(MANY, 72, 272)
    first = GroupedProduct(case, device)
    replay = streams.captured(partial(gemm8.grouped_mm, **first.inputs, out_dtype=FP32), device)
    for ends in ([0, 0, 0, 413], [1, 2, 3, 4], [400, 400, 411, 413]):
        first.inputs["offsets"].copy_(torch.tensor(ends))
        assert_same_bits(replay(), GroupedProduct(case, device, lambda _: first.inputs).check())


def bare(sizes, **options):
    aligned = BARE["aligned"]
    layouts = {"layouts": (aligned,) * 2, "scale_layouts": (BARE["dense"],) * 2}
    terms = {"bias": BF16, "bias_axes": (len(sizes),), "term_layout": aligned}
    return grouped(sizes, 139, 275, out_type=BF16, out_layout=aligned, **layouts, **terms, **options)


def bare_runs(device, prefix, **options):
    cases = [
        bare(sizes, types=types, scalings=scalings, activation=activation, **options)
        for types in ((E4M3, E4M3), (BF16, INT8))
        for scalings in SCALING_PAIRS
        for activation in (None, "swiglu")
        for sizes in (MANY, FEW)
    ]
    return runs(cases, device, prefix, each_kernel)


@pytest.mark.sanitizer
def test_every_kernel_stays_inside_its_tensors(device, kernel_prefix):
    check_runs(bare_runs(device, kernel_prefix), device)


WILD_OFFSETS = {
    "decreasing": ([7, 3, 300, 5], torch.int32),
    "extreme": ([-(2**31), 6, -1, 2**31 - 1], torch.int32),
    "beyond_32_bits": ([2 - 2**32, 3, 2**32 + 5, -(2**63)], torch.int64),
}


@pytest.mark.sanitizer
@pytest.mark.parametrize("kind", WILD_OFFSETS)
def test_a_gpu_clamps_wild_offsets(gpu, kind):
    ends, dtype = WILD_OFFSETS[kind]
    offsets = torch.tensor(ends, dtype=dtype, device=gpu)
    check_runs(bare_runs(gpu, "", index_type=dtype), gpu, lambda _: {"offsets": offsets})


@pytest.mark.parametrize("ends", [[2, 1, 7, 8], [-1, 2, 7, 8], [2, 2, 7, 9], [2, 2, 7, 2**32 + 8]], ids=str)
@pytest.mark.parametrize("k", [32, 0])
def test_the_cpu_refuses_wild_offsets_before_it_writes(ends, k):
    arguments = GroupedProduct(grouped(FEW, 16, k), torch.device("cpu")).arguments()
    assert_refused(partial(gemm8.grouped_mm, **arguments | {"offsets": torch.tensor(ends)}), "grouped_mm", "offsets")
    assert (memory_of(arguments["out"]) == POISON).all()


def floats(like, *shape):
    return full(shape, 1, like.device, FP32)


# The argument, how to spoil it, and what the error must show. a is [8, 256] and b is [4, 256, 32].
FAULTS = {
    "batched_a": ("a", lambda a: a[None], [(1, 8, 256)]),
    "one_matrix": ("b", lambda b: b[0], [(256, 32)]),
    "other_k": ("b", lambda b: b[:, :128], [(8, 256), (4, 128, 32)]),
    "not_a_tensor": ("b", lambda b: [b], ["list"]),
    "scale_a": ("scale_a", lambda scale: floats(scale, 4, 1), [(4, 1), (8, 256)]),
    "scale_b_of_rank_2": ("scale_b", lambda scale: scale[:, 0], [(4, 32)]),
    "scale_b_for_3": ("scale_b", lambda scale: scale[:3], [(3, 1, 32)]),
    "3_offsets": ("offsets", lambda offsets: offsets[:3], [(3,)]),
    "offsets_of_rank_2": ("offsets", lambda offsets: offsets[None], [(1, 4)]),
    "float_offsets": ("offsets", lambda offsets: offsets.float(), ["int32"]),
    "listed_offsets": ("offsets", lambda offsets: offsets.tolist(), ["list"]),
    "no_offsets": ("offsets", lambda _: None, []),
    "bias_for_3": ("bias", lambda bias: floats(bias, 3, 32), [(3, 32)]),
    "bias_for_rows": ("bias", lambda bias: floats(bias, 8, 32), [(8, 32)]),
    "narrow_out": ("out", lambda out: out[:, :31], [(8, 31)]),
    "activation": ("activation", lambda _: "tanh", ["tanh"]),
    "accumulate": ("accumulate", lambda _: "quick", ["quick"]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_argument_is_refused_before_anything_is_written(device, fault):
    arguments = GroupedProduct(grouped(FEW, 32, 256, bias=FP32), device).arguments()
    name, spoil, phrases = FAULTS[fault]
    assert_refused(
        partial(gemm8.grouped_mm, **arguments | {name: spoil(arguments[name])}), "grouped_mm", name, *phrases
    )
    assert (memory_of(arguments["out"]) == POISON).all()


def test_refuses_no_experts_a_second_scale_and_an_out_over_the_offsets(device):
    arguments = GroupedProduct(grouped(FEW, 32, 256), device).arguments()
    a, b, offsets, out = (arguments[name] for name in ("a", "b", "offsets", "out"))
    assert_refused(partial(gemm8.grouped_mm, a, b[:0], None, None, offsets[:0]), "grouped_mm", "b")
    twice_scaled = arguments | {"a": gemm8.Quantized(a, arguments["scale_a"])}
    assert_refused(partial(gemm8.grouped_mm, **twice_scaled), "grouped_mm", "scale_a")
    inside = out.view(torch.int32)[0, :4].copy_(offsets)
    assert_refused(partial(gemm8.grouped_mm, **arguments | {"offsets": inside}), "grouped_mm", "out", "offsets")


def test_offsets_stay_on_the_gpu(gpu):
    arguments = GroupedProduct(grouped(FEW, 32, 256), gpu).arguments()
    on_the_host = place(arguments["offsets"].cpu())
    assert_refused(partial(gemm8.grouped_mm, **arguments | {"offsets": on_the_host}), "grouped_mm", "offsets")
