"""The quantisers, byte for byte."""

import math

import pytest
import torch

import gemm8
from support import reference
from support.activity import check_each
from support.compare import assert_equals, assert_quantized, assert_same_bits, assert_within
from support.formats import (
    BF16,
    E4M3,
    EIGHT_BIT,
    FLOATS,
    FP8,
    FP16,
    FP32,
    INT8,
    SCALINGS,
    SPANS,
    bits,
    grid_shape,
    name_of,
)
from support.tensors import LAYOUTS, full, normal, place, real, uneven

every_scaling = pytest.mark.parametrize("scaling", SCALINGS)
every_format = pytest.mark.parametrize("dtype", EIGHT_BIT, ids=name_of)
every_source = pytest.mark.parametrize("source", FLOATS, ids=name_of)

SHAPES = [(1,), (300,), (1, 1), (3, 17), (5, 128), (130, 129), (256, 1024), (3, 4304), (2, 3, 130, 260), (1300, 8)]


def varied(shape, dtype, device):
    """Magnitudes that reach every binade of the formats, and their subnormals."""
    return (torch.randn(shape, device=device) * (2 * torch.randn(shape, device=device)).clamp(max=8).exp()).to(dtype)


def check(x, scaling, dtype=E4M3, **options):
    q = gemm8.quantize(x, scaling, dtype, **options)
    assert_quantized(q, x, reference.dynamic_scale(x, scaling, dtype, **options), dtype)
    return q


def every_value(dtype, device):
    return torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype).reshape(256, 256)


@every_scaling
@every_format
@every_source
def test_shapes(device, source, dtype, scaling):
    check_each(SHAPES, lambda shape: check(varied(shape, source, device), scaling, dtype))


@every_scaling
@every_source
@pytest.mark.parametrize("shape", [(300,), (131, 267), (256, 384), (3, 130, 144)], ids=name_of)
def test_layouts(device, shape, source, scaling):
    x = varied(shape, source, device)
    check_each(LAYOUTS.values(), lambda layout: check(place(x, layout), scaling))


@every_scaling
def test_expanded_input(device, scaling):
    sources = [(1, 1, 200), (1, 140, 1), (3, 1, 1)]
    check_each(sources, lambda shape: check(varied(shape, BF16, device).expand(3, 140, 200), scaling))


@every_scaling
@pytest.mark.parametrize("source", [BF16, FP32], ids=name_of)
def test_long_rows(device, source, scaling):
    """Rows of every length around those that fit a block's registers or shared memory, with the largest value last."""

    def check_length(k):
        x = normal((2, k), source, device)
        x[:, -1] = 50
        check(x, scaling)

    check_each([2048, 2056, 4096, 8192, 8200, 16_384, 28_672, 32_776, 65_536, 131_080, 1_000_003], check_length)


@every_scaling
@pytest.mark.parametrize("shape", [(70_001, 24), (70_001, 1, 3), (2100, 2304)], ids=name_of)
def test_more_work_than_a_grid_holds(device, shape, scaling):
    check(normal(shape, BF16, device), scaling)


@every_scaling
@pytest.mark.parametrize("shape", [(0,), (0, 32), (16, 0), (0, 0), (0, 4, 200), (3, 0, 200), (3, 4, 0)], ids=name_of)
def test_empty(device, shape, scaling):
    q = check(torch.empty(shape, dtype=BF16, device=device), scaling)
    assert gemm8.dequantize(q).shape == shape


@every_scaling
@every_format
@pytest.mark.parametrize(
    "options", [{"power_of_two": True}, {"amax_limit": 1.5}, {"power_of_two": True, "amax_limit": 3.0}], ids=str
)
def test_options(device, dtype, scaling, options):
    check(varied((131, 400), BF16, device), scaling, dtype, **options)


@every_scaling
@every_format
@every_source
def test_non_finite_values_stay_out_of_the_scale(device, source, dtype, scaling):
    x = varied((140, 300), source, device)
    x[::7, ::13], x[1::7, 5::13], x[2::7, 299], x[3] = math.nan, math.inf, -math.inf, math.nan
    check(x, scaling, dtype)


@pytest.mark.parametrize("scaling", SPANS)
@every_format
@pytest.mark.parametrize("shape", [(300,), (131, 267), (2, 256, 384)], ids=name_of)
def test_static_grids(device, shape, dtype, scaling):
    x = varied(shape, BF16, device)
    scale = uneven(grid_shape(shape, scaling), device, 0.05)

    def check_layout(layout):
        assert_quantized(gemm8.quantize(place(x, layout), dtype=dtype, scale=place(scale, layout)), x, scale, dtype)

    check_each(LAYOUTS.values(), check_layout)


def test_static_scale_in_every_form(device):
    x = varied((5, 200), FP32, device)
    one, rows = torch.full((1, 1), 0.375, device=device), uneven((5, 1), device).to(BF16)
    for given, meant in [(0.375, one), (one.reshape(()), one), (one[0].half(), one), (rows[:, 0], rows.float())]:
        assert_quantized(gemm8.quantize(x, scale=given), x, meant, E4M3)


@every_format
@pytest.mark.parametrize("source", [BF16, FP16], ids=name_of)
@pytest.mark.parametrize("layout", ["aligned", "offset", "transposed"])
def test_every_16_bit_value(device, source, dtype, layout):
    """The GPU's bytes are the CPU's too, NaNs included."""
    x = place(every_value(source, device), LAYOUTS[layout])

    def check_scale(value):
        scale = torch.full((1, 1), value, device=device)
        q = gemm8.quantize(x, dtype=dtype, scale=scale)
        assert_quantized(q, x, scale, dtype)
        assert_same_bits(q.data.cpu(), gemm8.quantize(x.cpu(), dtype=dtype, scale=scale.cpu()).data)

    check_each(
        [1.0, 3.0, 13 / 448, 0.1, 1 - 2**-24, 2.0**-20, 1e-30 / 57344, 1e-40, 1e30, 3e38, -1.0, -0.3], check_scale
    )


@every_scaling
@every_format
@pytest.mark.parametrize("source", [BF16, FP16], ids=name_of)
def test_every_16_bit_value_with_computed_scales(device, source, dtype, scaling):
    x = every_value(source, device)
    q, on_host = check(x, scaling, dtype), gemm8.quantize(x.cpu(), scaling, dtype)
    assert_same_bits(q.data.cpu(), on_host.data)
    assert_same_bits(q.scale.cpu(), on_host.scale)


@every_format
@pytest.mark.parametrize("scaling", ["row", "group"])
def test_quotients_next_to_a_tie(device, dtype, scaling):
    """A division that is off by one bit rounds these the other way."""
    grid = torch.arange(128, device=device).to(torch.int8).view(dtype).float()
    grid = grid[grid.isfinite()]
    ties = torch.cat([(grid[1:] + grid[:-1]) / 2, grid[-1:]])
    x = ties * uneven((500, 1), device)
    nudges = torch.randint(-1, 2, x.shape, device=device, dtype=torch.int32)
    check((bits(x) + nudges).view(FP32), scaling, dtype)


@every_format
@pytest.mark.parametrize("out_type", FLOATS, ids=name_of)
@pytest.mark.parametrize("scaling", SPANS)
def test_dequantize(device, scaling, dtype, out_type):
    def check_one(subject):
        shape, layout = subject
        scale = uneven(grid_shape(shape, scaling), device, 0.1)
        q = gemm8.Quantized(place(normal(shape, dtype, device, 30), layout), place(scale, layout))
        assert_same_bits(gemm8.dequantize(q, out_type), real(q).float().to(out_type))

    check_each([((2, 131, 267), layout) for layout in LAYOUTS.values()] + [((300,), LAYOUTS["aligned"])], check_one)


@every_format
def test_dequantize_every_byte(device, dtype):
    data = torch.arange(256, device=device).to(torch.uint8).view(dtype).reshape(1, 256)
    result = gemm8.dequantize(gemm8.Quantized(data, torch.ones(1, 1, device=device)))
    torch.testing.assert_close(result, data.float(), rtol=0, atol=0, equal_nan=True)


@every_scaling
def test_dequantize_transposed(device, scaling):
    q = gemm8.quantize(varied((200, 300), BF16, device), scaling)
    assert_same_bits(gemm8.dequantize(q.mT), gemm8.dequantize(q).mT)


@every_scaling
@every_format
def test_round_trip_loses_half_a_unit_at_most(device, dtype, scaling):
    x = varied((140, 300), FP32, device)
    q = gemm8.quantize(x, scaling, dtype)
    expected = reference.Expected.within(x.double()).requantized(dtype, reference.each_scale(q.scale, x.shape))
    assert_within(gemm8.dequantize(q), expected)


@every_scaling
@every_format
@pytest.mark.parametrize("zero_rows", [1, 4])
def test_zeros_come_back_exactly(device, zero_rows, dtype, scaling):
    x = normal((4, 256), BF16, device)
    x[:zero_rows] = 0
    q = check(x, scaling, dtype)
    assert (q.scale.isfinite() & (q.scale > 0)).all()
    assert_equals(gemm8.dequantize(q)[:zero_rows], 0)


@every_scaling
@every_format
def test_tiny_values_get_a_usable_scale(device, dtype, scaling):
    q = check(full((16, 16), 1e-37, device, FP32), scaling, dtype)
    assert q.scale.isfinite().all()
    assert q.scale.reciprocal().isfinite().all()
    assert q.data.float().isfinite().all()


def test_saturation(device):
    x = torch.tensor([[448, 465, 1000, -1000, math.nan, math.inf]], device=device)
    stored = gemm8.quantize(x, scale=1.0).data.float()
    assert_equals(stored[0, :4], [448, 448, 448, -448])
    assert not stored[0, 4:].isfinite().any()
    assert_equals(gemm8.quantize(x, dtype=INT8, scale=1.0).data, [127, 127, 127, -127, 0, 127])


@pytest.mark.parametrize("dtype", FP8, ids=name_of)
def test_a_padding_row_of_nan_changes_nothing(device, dtype):
    live = normal((3, 256), BF16, device)
    padded = gemm8.quantize(torch.cat([live, full((1, 256), math.nan, device, BF16)]), "tensor", dtype)
    unpadded = gemm8.quantize(live, "tensor", dtype)
    assert_same_bits(padded.data[:3], unpadded.data)
    assert_same_bits(padded.scale, unpadded.scale)


@every_scaling
@every_source
def test_it_divides_rather_than_multiplies(device, source, scaling):
    assert_equals(gemm8.quantize(torch.tensor([[13, 2.4375]], dtype=source, device=device), scaling).data, [448, 80])


def test_power_of_two_rounds_up(device):
    edge = torch.full((1, 16), 448 * 2.0**10, device=device)
    x = torch.cat([edge, (bits(edge) + 1).view(FP32)])
    assert_equals(gemm8.quantize(x, power_of_two=True).scale, [[2**10], [2**11]])


def test_blocks_do_not_span_batch_entries(device):
    x = torch.stack([full((17, 128), 448, device, FP32), full((17, 128), 896, device, FP32)])
    assert gemm8.quantize(x, "block").scale.tolist() == [[[1]], [[2]]]


def test_quantized_moves_and_transposes_with_its_scale(device):
    q = gemm8.quantize(normal((200, 300), BF16, device), "group")
    assert (q.shape, q.mT.shape, q.mT.scale.shape) == ((200, 300), (300, 200), (3, 200))
    moved = q.to("cpu").to(device)
    assert_same_bits(moved.data, q.data)
    assert_same_bits(moved.scale, q.scale)
    assert len(torch.utils._pytree.tree_leaves(q)) == 2


@pytest.mark.parametrize("k", [40, 72], ids=["square", "oblong"])
def test_a_flat_scale_stays_with_its_rows_through_a_transpose(device, k):
    q = gemm8.quantize(normal((40, k), BF16, device))
    flat = gemm8.Quantized(q.data, q.scale.flatten())
    assert_same_bits(gemm8.dequantize(flat.mT), gemm8.dequantize(q).mT)
    assert_same_bits(gemm8.scaled_mm(flat, flat.mT), gemm8.scaled_mm(q, q.mT))
