"""Shapes and layouts that other libraries refuse or get wrong."""

from dataclasses import replace

import pytest
import torch

import gemm8
from support import reference, streams
from support.activity import check_each
from support.compare import assert_equals, assert_quantized, assert_same_bits, assert_within
from support.formats import BF16, E4M3, FP32, INT8, SCALINGS, SPANS, name_of
from support.products import Case, Product
from support.tensors import ALIGNED, LAYOUTS, Layout, normal, place, real, weight


def check_cases(cases, device):
    check_each(cases, lambda case: Product(case, device).check())


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize(("m", "k", "n"), [(0, 32, 16), (16, 0, 16), (16, 32, 0), (0, 0, 0)])
def test_empty_axes(device, m, k, n, scaling):
    x, w, bias = normal((m, k), BF16, device), normal((n, k), BF16, device), normal((n,), BF16, device)
    qx, qw = gemm8.quantize(x, scaling), gemm8.quantize(w, scaling)
    for out in (gemm8.scaled_mm(qx, qw.mT, bias=bias), gemm8.linear(x, qw, bias)):
        assert_same_bits(out, bias.expand(m, n))


def test_no_k_still_runs_the_epilogue(device):
    case = Case(140, 150, 0, bias=FP32, activation="swiglu", addend=BF16, out_scale=0.5, amax=True, out_type=E4M3)
    check_cases([case, Case(3, 5, 0), Case(3, 5, 7, batches=((0, 2), (2,)))], device)


@pytest.mark.sanitizer
@pytest.mark.parametrize("m", [1, 127, 129, 257, 8352])
def test_ragged_m(device, m):
    check_cases([Case(m, 256, 256, out_type=out_type) for out_type in (FP32, BF16)], device)


@pytest.mark.parametrize("m", [5, 260])
@pytest.mark.parametrize(
    ("n", "k"), [(64, 576), (576, 64), (64, 64), (576, 576), (50257, 128), (192, 2880), (192, 4304)]
)
def test_ragged_blocks(device, m, n, k):
    dense = LAYOUTS["dense"]
    case = Case(m, n, k, scalings=("group", "block"), scale_layouts=(dense, dense), out_layout=dense)
    Product(case, device).check()


@pytest.mark.parametrize("m", [5, 260])
def test_every_pair_of_scalings(device, m):
    scalings = [*SPANS, "number", None]
    check_cases([Case(m, 270, 400, scalings=(a, b)) for a in scalings for b in scalings], device)


@pytest.mark.parametrize("types", [(E4M3, E4M3), (INT8, INT8), (BF16, INT8), (BF16, BF16), (FP32, FP32)], ids=name_of)
@pytest.mark.parametrize("m", [5, 140])
def test_every_layout_of_every_argument(device, m, types):
    case = Case(m, 150, 300, types, ("group", "block"), ((2,), (2,)), out_type=BF16, bias=BF16, addend=FP32)
    changes = [
        change
        for layout in LAYOUTS.values()
        for change in (
            {"layouts": (layout, ALIGNED), "term_layout": layout},
            {"layouts": (ALIGNED, layout), "scale_layouts": (layout, layout)},
            {"out_layout": layout},
        )
    ]
    check_cases([replace(case, **change) for change in changes], device)


@pytest.mark.parametrize("m", [9, 130])
def test_out_is_the_left_of_a_wider_tensor(device, m):
    product = Product(Case(m, 466, 256, out_type=BF16, out_layout=Layout(aligned=False, gap=512 - 466)), device)
    assert product.check().stride() == (512, 1)


def test_out_may_interleave_with_an_input(device):
    both = normal((20, 128), BF16, device)
    a, out, b = both[:, :64], both[:, 64:], normal((64, 64), BF16, device)
    expected = reference.scaled_mm(a, b).stored_as(BF16)
    assert_within(gemm8.scaled_mm(a, b, out=out), expected)


def test_a_slice_of_a_batch_gives_the_bits_of_its_copy(device):
    x, w = normal((2, 8, 128), BF16, device)[:, :5], weight(96, 128, device)
    stored = normal((2, 8, 128), E4M3, device)[:, :5]
    assert x.stride() == stored.stride() == (1024, 128, 1)
    assert_same_bits(gemm8.quantize(x).data, gemm8.quantize(x.contiguous()).data)
    assert_same_bits(gemm8.linear(x, w), gemm8.linear(x.contiguous(), w))
    assert_same_bits(gemm8.scaled_mm(stored, w.mT), gemm8.scaled_mm(stored.contiguous(), w.mT))


@pytest.mark.parametrize("name", ["a", "b"])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_expanded_operands(device, name, axis):
    case = Case(300, 280, 150, batches=((2,), (2,)))
    Product(case, device, lambda inputs: {name: inputs[name].narrow(axis, 0, 1).expand_as(inputs[name])}).check()


def test_rows_that_overlap_one_another(device):
    windows = normal((16 * 50 + 200,), E4M3, device).unfold(0, 200, 16)
    Product(Case(51, 70, 200), device, lambda _: {"a": windows}).check()


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((200,), (200, 30)), ((30, 200), (200,)), ((200,), (200,)), ((200,), (2, 200, 30)), ((2, 30, 200), (200,))],
    ids=name_of,
)
def test_vectors_as_in_matmul(device, a_shape, b_shape):
    a, b = normal(a_shape, E4M3, device), normal(b_shape, E4M3, device)
    addend = torch.randn_like(a.float() @ b.float())
    expected = reference.scaled_mm(a, b, 0.5, addend=addend).stored_as(FP32)
    assert_within(gemm8.scaled_mm(a, b, 0.5, addend=addend, out_dtype=FP32), expected)


def test_batches(device):
    batches = [
        ((4,), ()),
        ((), (4,)),
        ((3, 1), (1, 2)),
        ((2, 1, 2, 1, 2, 1), (1, 2, 1, 2, 1, 2)),
        ((2, 3), (3,)),
    ]
    cases = [
        Case(m, 40, 200, batches=pair, scalings=scalings)
        for pair in batches
        for m in (1, 130)
        for scalings in (("row", "row"), ("block", "block"))
    ]
    check_cases([*cases, Case(2, 3, 16, batches=((70_000,), (70_000,)))], device)


def test_two_hundred_values_of_m(device, tuning_folder):
    """None may stall. A capture fails if anything in it waits for the GPU, and tuning would leave a table."""
    product, counts = Product(Case(600, 80, 272), device), range(1, 600, 3)

    def multiply(m):
        inputs = product.inputs | {name: product.inputs[name][:m] for name in ("a", "scale_a")}
        return gemm8.scaled_mm(**inputs, out_dtype=FP32)

    outs = streams.captured(lambda: {m: multiply(m) for m in counts}, device)()
    check_each(counts, lambda m: assert_within(outs[m], product.expected[:m]))
    assert not tuning_folder.exists()


def test_one_layout_at_several_alignments(device):
    """A plan that is cached by shape and strides must not serve an address that its kernel cannot read."""
    layouts = [Layout(offset=offset) for offset in (0, 1, 16, 8, 0)]
    check_cases([Case(m, 64, 256, layouts=(each, each), out_layout=each) for m in (4, 200) for each in layouts], device)
    x = normal((8, 256), BF16, device)
    scale = reference.dynamic_scale(x, "row", E4M3)
    check_each(layouts, lambda layout: assert_quantized(gemm8.quantize(place(x, layout)), x, scale, E4M3))


def past_2_to_the_31(dtype, device):
    """A matrix whose last row starts past element 2^31. On the CPU its rows lie far apart, in pages never touched."""
    if device.type == "cuda":
        return torch.zeros(61_682, 34_816, dtype=dtype, device=device)
    return torch.empty_strided((130, 384), (2**31 // 129 // 16 * 16 + 16, 1), dtype=dtype).zero_()


@pytest.fixture
def frees_gpu_memory():
    yield
    torch.cuda.empty_cache()


@pytest.mark.slow
@pytest.mark.usefixtures("frees_gpu_memory")
class TestPast2ToThe31:
    @pytest.mark.parametrize("first_column", [0, 1], ids=["aligned", "repacked"])
    def test_operand(self, device, first_column):
        large = past_2_to_the_31(E4M3, device)[:, first_column:]
        rows, k = large.shape
        large[-3:] = normal((3, k), E4M3, device)
        small = place(normal((16, k), E4M3, device))
        expected = reference.scaled_mm(large[-4:], small.mT).stored_as(FP32)
        as_a = gemm8.scaled_mm(large, small.mT, out_dtype=FP32)
        as_b = gemm8.scaled_mm(small, large.mT, out_dtype=FP32).mT
        for out in (as_a, as_b):
            assert_within(out[-4:], expected)
            assert_equals(out[: rows - 4], 0)

    def test_output(self, device):
        out = past_2_to_the_31(BF16, device)
        out[-2:] = 1
        a, b = (weight(rows, 32, device) for rows in out.shape)
        gemm8.scaled_mm(a, b.mT, out=out, addend=out)
        for rows, addend in ((slice(2), 0.0), (slice(-2, None), 1.0)):
            expected = reference.product(reference.real(a.data[rows], a.scale[rows]), real(b).mT)
            assert_within(out[rows], expected.plus(torch.tensor(addend, device=device)).stored_as(BF16))

    @pytest.mark.parametrize("scaling", SCALINGS)
    def test_quantize_and_dequantize(self, device, scaling):
        x = past_2_to_the_31(BF16, device)
        last = x[len(x) // 128 * 128 :]
        last.normal_()
        q = gemm8.quantize(x, scaling)
        scale = reference.dynamic_scale(last, scaling, E4M3)
        tail = gemm8.Quantized(q.data[-len(last) :], q.scale[-len(scale) :])
        assert_quantized(tail, last, scale, E4M3)
        wanted = real(tail).float().to(BF16)
        del x, last
        assert_same_bits(gemm8.dequantize(q, BF16)[-len(wanted) :], wanted)
