"""The fused cast gives what two calls of `quantize` give."""

import gc
import math
import random
from dataclasses import replace

import pytest
import torch
from torch.utils._pytree import tree_leaves

import gemm8
from gemm8.training._cast import quantize_both_ways, quantize_segments
from gemm8.training._weight import cast_columns, cast_rows
from support import calls, reference, streams
from support.activity import check_each
from support.compare import assert_equals, assert_quantized, assert_same_bits, assert_within
from support.formats import BF16, E4M3, E5M2, FLOATS, FP8, FP32, INT8, SCALINGS, ceil_div, name_of
from support.late_copy import late_copy
from support.tensors import LAYOUTS, POISON, memory_of, normal, place, uneven
from support.training import expected_sums

every_scaling = pytest.mark.parametrize("scaling", [*SCALINGS, "static"])


def options_for(scaling, device):
    if scaling != "static":
        return {"scaling": scaling}
    return {"scale": uneven((1, 1), device, 0.01), "amax": torch.zeros(1, device=device)}


def check(x, scaling, dtype=E4M3, power_of_two=False, rows=True, columns=True, column_sums=True):
    options = options_for(scaling, x.device)
    power_of_two &= scaling != "static"
    cast = quantize_both_ways(
        x, dtype=dtype, power_of_two=power_of_two, rows=rows, columns=columns, column_sums=column_sums, **options
    )
    for q, source, wanted in (cast.rows, x, rows), (cast.columns, x.mT, columns):
        if not wanted:
            assert q.shape == (0,)
            continue
        static = options.get("scale")
        scale = reference.dynamic_scale(source, scaling, dtype, power_of_two) if static is None else static
        assert_quantized(q, source, scale, dtype)
        alone = gemm8.quantize(source, options.get("scaling", "row"), dtype, power_of_two=power_of_two, scale=static)
        assert_same_bits(q.data, alone.data)
        assert q.scale.stride() == alone.scale.stride()
        assert q.data.stride() == (128 * max(ceil_div(source.shape[1], 128), 1), 1)
    if "amax" in options:
        assert_same_bits(options["amax"], reference.amax(x.float(), "tensor").flatten())
    if column_sums:
        finite = x.isfinite().all(0)
        assert torch.equal(cast.column_sums.isfinite(), finite)
        assert_within(cast.column_sums[finite], expected_sums(x[:, finite]))
    else:
        assert cast.column_sums.shape == (0,)


def spread_out(shape, dtype, device):
    """Rows and columns of different sizes, so that a scale in the wrong place shows."""
    return (normal(shape, FP32, device) * uneven((shape[0], 1), device) * uneven((1, shape[1]), device)).to(dtype)


@every_scaling
def test_shapes(device, scaling):
    shapes = [(0, 40), (40, 0), (0, 0), (1, 1), (1, 300), (300, 1), (128, 128), (39, 64), (129, 257), (1030, 640)]
    check_each(shapes, lambda shape: check(spread_out(shape, BF16, device), scaling))


@every_scaling
def test_layouts(device, scaling):
    x = spread_out((131, 267), BF16, device)
    views = {name: place(x, layout) for name, layout in LAYOUTS.items()}
    views |= {"one row": x[:1].expand_as(x), "one column": x[:, :1].expand_as(x), "one value": x[0, 0].expand_as(x)}
    check_each(views, lambda name: check(views[name], scaling))


@every_scaling
@pytest.mark.parametrize("dtype", FP8, ids=name_of)
def test_zeros_and_values_that_are_not_finite(device, scaling, dtype):
    x = spread_out((140, 270), BF16, device)
    x[3], x[:, 5], x[128:, 256:] = 0, 0, 0
    x[0, 0], x[7, 130], x[139, 9], x[20] = math.nan, math.inf, -math.inf, x[20] * 1e4
    check(x, scaling, dtype)
    check(torch.zeros_like(x), scaling, dtype)
    check(torch.full_like(x, math.nan), scaling, dtype)


def test_random_cases(device, case_numbers):
    def check_case(number):
        draw = random.Random(number)
        torch.manual_seed(number)
        shape = [draw.choice([draw.randint(1, 20), draw.randint(1, 400), 128 * draw.randint(1, 3)]) for _ in range(2)]
        x = place(spread_out(shape, draw.choice(FLOATS), device), draw.choice(list(LAYOUTS.values())))
        rows, columns = draw.choice([(True, True), (True, False), (False, True)])
        scaling = draw.choice([*SCALINGS, "static"])
        check(x, scaling, draw.choice(FP8), draw.random() < 0.3, rows, columns, draw.random() < 0.5)

    check_each(case_numbers[::2], check_case)


@pytest.mark.sanitizer
@every_scaling
@pytest.mark.parametrize("layout", ["aligned", "dense", "transposed"])
def test_a_tensor_that_ends_where_its_memory_does(device, scaling, layout):
    check(place(spread_out((131, 267), BF16, device), replace(LAYOUTS[layout], guard_bytes=0)), scaling)


def check_weight(weight, scaling):
    rows, known_scale = cast_rows(weight, scaling, True)
    for q, source in (rows, weight), (cast_columns(weight, scaling, known_scale), weight.mT):
        assert_quantized(q, source, reference.dynamic_scale(source, scaling, E4M3), E4M3)


@pytest.mark.parametrize("scaling", ["row", "block", "tensor"])
def test_a_weight_or_a_stack_one_way_at_a_time(device, scaling):
    def check_case(case):
        (*stack, n, k), dtype, layout = case
        weight = spread_out((math.prod(stack) * n, k), dtype, device).view(*stack, n, k)
        weight[..., :1, :1], weight[..., 2:3, :], weight[..., 1:2, 3:4] = math.inf, 0, math.nan
        check_weight(place(weight, LAYOUTS[layout]), scaling)

    shapes = [(1, 8), (130, 264), (3, 70, 1032), (2, 129, 131), (5, 4104), (3, 16392), (2, 9, 1), (0, 4, 8), (2, 0, 8)]
    if device.type == "cuda":
        shapes += [(9000, 2048), (40, 700, 768), (600, 14336), (300, 8192)]
    cases = [(shape, dtype, "dense") for shape in shapes for dtype in FLOATS]
    check_each(cases + [((2, 131, 264), BF16, layout) for layout in LAYOUTS], check_case)


def check_segments(x, sizes, scaling, dtype=E4M3, sources=None, rows=True, columns=True):
    offsets = torch.tensor(sizes, device=x.device).cumsum(0)
    cast, column_offsets = quantize_segments(
        x, offsets, scaling, dtype, source_rows=sources, rows=rows, columns=columns, column_sums=True
    )
    if sources is not None:
        x = x[sources.clamp(0, len(x) - 1)].where(((sources >= 0) & (sources < len(x)))[:, None], 0)
    x, first = x[: sum(sizes)], 0
    if rows:
        live = gemm8.Quantized(cast.rows.data[: len(x)], cast.rows.scale[: len(x)])
        assert_quantized(live, x, reference.dynamic_scale(x, scaling, dtype), dtype)
    for entry, segment in enumerate(x.split(sizes)):
        padded = torch.nn.functional.pad(segment.mT, (0, -len(segment) % 128))
        end = first + padded.shape[1]
        assert column_offsets[entry] == end
        assert_within(cast.column_sums[entry], expected_sums(segment))
        if columns:
            scale = cast.columns.scale[entry] if scaling == "row" else cast.columns.scale[:, first // 128 : end // 128]
            own = gemm8.Quantized(cast.columns.data[:, first:end], scale)
            assert_quantized(own, padded, reference.dynamic_scale(padded, scaling, dtype), dtype)
        first = end


def test_random_segments(device, case_numbers):
    def check_case(number):
        draw = random.Random(number)
        torch.manual_seed(number)
        sizes = [draw.choice([0, 1, 128, draw.randint(1, 300)]) for _ in range(draw.randint(1, 5))]
        count, k = sum(sizes) + draw.choice([0, 7, 200]), draw.choice([1, 64, 136, draw.randint(1, 300)])
        gathers = draw.random() < 0.5
        x = spread_out((draw.randint(1, 50) if gathers else count, k), draw.choice(FLOATS), device)
        sources = torch.randint(-1, len(x) + 1, (count,), device=device) if gathers else None
        if not gathers:
            x[sum(sizes) :] = math.nan
        x = place(x, draw.choice(list(LAYOUTS.values())))
        ways = draw.choice([(True, True), (True, False), (False, True)])
        check_segments(x, sizes, draw.choice(["row", "group"]), draw.choice(FP8), sources, *ways)

    check_each(case_numbers[::4], check_case)


@pytest.mark.parametrize("sizes", [[0, 3, 1] * 100, [5000, 0, 2100]], ids=["many", "long"])
def test_many_segments_and_long_ones(device, sizes):
    check_segments(spread_out((sum(sizes), 40), BF16, device), sizes, "row")


@pytest.mark.sanitizer
@pytest.mark.parametrize("scaling", ["row", "group"])
def test_segments_and_stacks_that_end_where_their_memory_does(device, scaling):
    tight = replace(LAYOUTS["dense"], guard_bytes=0)
    x = place(spread_out((131, 264), BF16, device), tight)
    check_segments(x, [1, 0, 130], scaling)
    check_segments(x, [129, 1], scaling, sources=torch.arange(140, device=device).flip(0))
    check_weight(
        place(spread_out((2 * 67, 264), BF16, device).view(2, 67, 264), tight), scaling.replace("group", "block")
    )


def test_the_other_operators_describe_their_results(device):
    x, offsets, ops = normal((150, 300), BF16, device), torch.tensor([7, 140], device=device), torch.ops.gemm8
    state = torch.ones((), device=device), torch.zeros(1, device=device), torch.zeros(8, device=device)
    cases = [(ops.quantize_both_ways_delayed, (x, "tensor", E5M2, False, True, False, True, *state))]
    for scaling, sources in ("row", None), ("group", offsets.repeat(100)):
        cases += [
            (ops.quantize_segments, (x, scaling, E4M3, way, True, way, offsets, sources)) for way in (False, True)
        ]
    for weight in x, x.view(3, 50, 300):
        cases += [(ops.quantize_weight, (weight, "row", False, True, None))]
        cases += [(ops.quantize_weight, (weight, "block", True, False, None))]
    for operator, arguments in cases:
        torch.library.opcheck(operator, arguments, test_utils="test_faketensor")


def test_amax_is_only_raised(device):
    amax = torch.full((1,), 100.0, device=device)
    quantize_both_ways(normal((5, 40), BF16, device), scale=torch.ones(1, 1, device=device), amax=amax)
    assert_equals(amax, 100)


def test_products_copy_neither_result(gpu):
    cast = quantize_both_ways(normal((39, 50), BF16, gpu), "row")
    for q in cast.rows, cast.columns:
        assert gemm8.explain(q, q.mT).workspace_bytes == 0


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 3, 4), {}),
        ((3, 4), {"dtype": INT8}),
        ((3, 4), {"scaling": "column"}),
        ((3, 4), {"rows": False, "columns": False}),
        ((3, 4), {"amax": torch.zeros(1)}),
        ((3, 4), {"scale": torch.ones(3, 1)}),
    ],
    ids=str,
)
def test_refusals(shape, options):
    with pytest.raises(gemm8.Error, match="quantize_both_ways"):
        quantize_both_ways(torch.ones(shape), **options)


@every_scaling
def test_the_operator_describes_its_results(device, scaling):
    options = options_for(scaling, device)
    name = "quantize_both_ways_amax" if scaling == "static" else "quantize_both_ways"
    state = (options["scale"], options["amax"]) if scaling == "static" else (None,)
    for shape, rows, columns in ((150, 300), True, True), ((150, 300), False, True), ((0, 5), True, False):
        arguments = (normal(shape, BF16, device), options.get("scaling", "row"), E5M2, False, rows, columns, columns)
        torch.library.opcheck(getattr(torch.ops.gemm8, name), (*arguments, *state), test_utils="test_faketensor")


def call_of(scaling, device):
    def cast(**arguments):
        return [each for each in tree_leaves(quantize_both_ways(**arguments)) if each is not arguments.get("scale")]

    written = ["amax"] if scaling == "static" else []
    return calls.Call(
        cast, written, x=normal((300, 272), BF16, device), column_sums=True, **options_for(scaling, device)
    )


@every_scaling
def test_on_a_side_stream_and_in_a_graph(device, scaling):
    call = call_of(scaling, device)
    replay = streams.captured(call.run, device)
    wanted = call.run_alone()
    memory_of(call.tensors[0]).fill_(POISON)
    with streams.on_side_stream(device):
        streams.delay(device)
        call.reset()
        results = call.run()
    calls.assert_same_results(results, wanted)
    call.arguments["x"].mul_(3)
    replay()
    call.reset()
    calls.assert_same_results(replay(), wanted)


@every_scaling
def test_it_waits_before_it_reads(device, scaling):
    call = call_of(scaling, device)
    wanted = call.run_alone()
    for tensor, contents in zip(call.tensors, call.first_contents, strict=True):
        call.reset()
        memory = memory_of(tensor).fill_(POISON)
        streams.synchronize(device)
        late_copy(memory, contents)
        calls.assert_same_results(call.run(), wanted)


@every_scaling
def test_it_waits_before_it_writes(gpu, scaling):
    """The allocator hands out memory that the predecessor still reads, and the predecessor still reads `amax`."""
    call = call_of(scaling, gpu)
    before = [torch.zeros_like(memory_of(result)) for result in call.run()]
    seen = [torch.ones_like(memory) for memory in before]
    gc.disable()  # It would change which memory comes next.
    try:
        for index in range(len(before)):
            memory = memory_of(call.run()[index]).zero_()
            address = memory.data_ptr()
            late_copy(seen[index], memory)
            del memory
            assert memory_of(call.run()[index]).data_ptr() == address, "the allocator did not reuse the memory"
            assert_same_bits(seen[index], before[index])
    finally:
        gc.enable()
