"""The fused cast gives what two calls of `quantize` give."""

import gc
import math
import random
from dataclasses import replace

import pytest
import torch
from torch.utils._pytree import tree_leaves

import gemm8
from gemm8.training._cast import quantize_both_ways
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
