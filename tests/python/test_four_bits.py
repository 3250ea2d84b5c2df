"""4-bit weights in the functions."""

import io
import math
from dataclasses import replace

import pytest
import torch

import gemm8
from gemm8._ops import planner
from support import draw, four_bits, layers, reference, tensors
from support.compare import assert_equals, assert_same_bits, assert_within
from support.formats import BF16, CLAMPED_SWIGLU, E4M3, FP16, FP32, bits
from support.four_bits import E2M1, E8M0, FORMATS, INT4, MXFP4, NVFP4, UINT4, USUAL, Format, real, weight
from support.products import Case, Product
from support.tensors import LAYOUTS, normal, poisoned

every_format = pytest.mark.parametrize("format", FORMATS, ids=str)
usual_formats = pytest.mark.parametrize("format", USUAL, ids=str)


def tokens(shape, dtype, device):
    x = normal(shape, BF16 if dtype == E4M3 else dtype, device)
    return gemm8.quantize(x) if dtype == E4M3 else x


def each_plan(*args, **kwargs):
    for candidate in {each.config.kernel: each for each in planner.candidates(*args, **kwargs)}.values():
        with planner.force(candidate.config):
            yield


@every_format
@pytest.mark.parametrize("dtype", four_bits.TOKEN_TYPES, ids=str)
@pytest.mark.parametrize("accumulate", ["exact", "precise"])
def test_every_code_at_every_place(device, format, dtype, accumulate):
    """Each output is one weight, so a scale that was narrowed on its way shows too, as a second rounding."""
    codes = ((torch.arange(16)[:, None] + torch.arange(160)) % 16).to(device, torch.uint8)
    w, identity = weight(codes.shape, format, device, codes=codes), torch.eye(160, device=device).to(dtype)
    wanted, options = real(w).mT, {"out_dtype": FP32, "accumulate": accumulate}
    assert_equals(gemm8.dequantize(w.mT), wanted, 2.0**-22 * wanted.abs())
    tolerance = 2.0**-21 * wanted.abs()
    for rows in (1, 4, 32, 160):
        for _ in each_plan(identity[:rows], w.mT, **options):
            assert_equals(
                torch.cat([gemm8.scaled_mm(x, w.mT, **options) for x in identity.split(rows)]), wanted, tolerance
            )


@every_format
def test_codes_go_in_and_come_out(device, format):
    w = weight((2, 5, 75), format, device)
    codes = four_bits.codes_of(w)
    made = gemm8.Quantized4.from_codes(codes, w.scale, format.dtype, format.group_size, zeros=w.zeros, factor=w.factor)
    assert (made.shape, made.mT.shape, made.dtype) == ((2, 5, 75), (2, 75, 5), format.dtype)
    assert torch.equal(real(made), real(w))
    assert torch.equal(w.mT.codes(), codes.mT)
    assert_same_bits(gemm8.dequantize(made.mT, BF16), gemm8.dequantize(w, BF16).mT)
    assert torch.equal(real(made.mT.to("cpu")), real(w).mT.cpu())


def test_any_layer_matches_float64(device, case_numbers):
    draw.for_each(case_numbers, lambda rng: layers.drawn_four_bit_layer(rng).check(device))


@pytest.mark.sanitizer
@every_format
@pytest.mark.parametrize("dtype", four_bits.TOKEN_TYPES, ids=str)
def test_many_tokens_get_an_exact_copy_where_there_is_one(gpu, format, dtype):
    """Each output is one weight. The rows end within a chunk, and N within a patch of the copy."""
    w, identity = weight((1301, 1051), format, gpu), torch.eye(1051, device=gpu).repeat(2, 1).to(dtype)
    if format.name == "uint4":
        w = replace(w, factor=tensors.uneven((1301, 1), gpu, 1))
    wanted = real(w).mT.repeat(2, 1)
    assert_equals(gemm8.scaled_mm(identity, w.mT, out_dtype=FP32), wanted, 2.0**-21 * wanted.abs())

    copied = {BF16: (MXFP4, NVFP4), FP16: (NVFP4,), E4M3: ()}[dtype]
    if format in USUAL:
        assert ("widen b" in str(gemm8.explain(identity, w.mT))) == (format in copied)
    assert "widen b" not in str(gemm8.explain(identity[:500], w.mT))
    assert "widen b" not in str(gemm8.explain(identity, w.mT, accumulate="exact"))


@pytest.mark.parametrize("types", [(BF16, NVFP4), (FP16, Format("uint4", None, FP16))], ids=str)
@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_an_exact_copy_serves_gates_and_batches(gpu, types, activation):
    case = Case(800, 1304, 1048, types, (None, None), ((2,), ()), BF16, BF16, activation, constant_b=True)
    assert "widen b" in str(gemm8.explain(**case.blank_arguments(gpu)))
    Product(case, gpu).check()


@usual_formats
def test_a_row_longer_than_the_cpus_slab(device, format):
    x, w = tokens((2, 33000), BF16, device), weight((50, 33000), format, device)
    assert_within(gemm8.linear(x, w, out_dtype=FP32), reference.product(x.double(), real(w).mT))


@usual_formats
@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=str)
def test_grouped_and_masked_products(device, format, dtype):
    a, w, ends = tokens((40, 200), dtype, device), weight((3, 24, 200), format, device), [3, 3, 38]
    out = gemm8.grouped_mm(a, w.mT, None, None, torch.tensor(ends, device=device), out_dtype=FP32)
    for expert, rows in ((0, slice(0, 3)), (2, slice(3, 38))):
        assert_within(out[rows], reference.product(tensors.real(a)[rows], real(w)[expert].mT))
    assert not out[38:].any()

    a, out = tokens((3, 10, 200), dtype, device), poisoned((3, 10, 24), FP32, device)
    gemm8.scaled_mm(a, w.mT, out=out, counts=torch.tensor([10, 0, 4], device=device))
    assert_within(out[::2, :4], reference.product(tensors.real(a), real(w).mT)[::2, :4])
    assert out[1].isnan().all()


def assert_near(actual, wanted, bound):
    assert (actual.double() - wanted).norm() <= bound * wanted.norm()


@usual_formats
@pytest.mark.parametrize("input_scaling", ["auto", "row"])
def test_a_decoders_layers(device, format, input_scaling):
    usual = layers.LayerCase(
        (), 2880, 72, weight_type=format, input_scaling=input_scaling, out_type=BF16, constant=True
    )
    kinds = (
        {},
        {"norm": None, "residual": BF16},
        {"hidden": 136, "activation": "swiglu", "pair": True, "residual": BF16},
    )
    counts = (1, 2, 3, 8, 16, 33, 200) if device.type == "cuda" else (1, 9)
    layers.check_layers([replace(usual, tokens=(count,), **kind) for count in counts for kind in kinds], device)


@usual_formats
@pytest.mark.parametrize(("input_scaling", "bound"), [("auto", 0.015), ("row", 0.15)])
@pytest.mark.parametrize("count", [1, 4, 20, 300])
@pytest.mark.parametrize("activation", ["swiglu", CLAMPED_SWIGLU])
def test_a_mixture(device, format, input_scaling, bound, count, activation):
    x, up, down = (
        tokens((count, 352), BF16, device),
        weight((8, 144, 352), format, device),
        weight((8, 352, 72), format, device),
    )
    up_bias, down_bias = normal((8, 144), BF16, device, 0.3), normal((8, 352), BF16, device, 0.1)
    shares, ids = torch.rand(count, 8, device=device).topk(2)
    options = {"activation": activation, "input_scaling": input_scaling}
    if activation == CLAMPED_SWIGLU:
        options |= {"up_bias": up_bias, "down_bias": down_bias}
    else:
        up_bias.zero_(), down_bias.zero_()
    hidden = reference.Expected.within(x.double() @ real(up).mT + up_bias[:, None]).activated(activation).value
    each = hidden @ real(down).mT + down_bias[:, None]
    wanted = (each[ids, torch.arange(count, device=device)[:, None]] * shares[..., None]).sum(1)
    assert_near(gemm8.moe(x, up, down, ids, shares, **options), wanted, bound)


def test_gradients_pass_around_the_weights(device):
    x, up, down = tokens((6, 64), BF16, device), weight((2, 64, 64), UINT4, device), weight((2, 64, 32), NVFP4, device)
    ids, shares = torch.ones(6, 1, dtype=torch.int64, device=device), torch.ones(6, 1, device=device)
    wide, x = x.double().requires_grad_(), x.requires_grad_()
    gate, other = (wide @ real(up)[1].mT).chunk(2, -1)
    (wanted,) = torch.autograd.grad((torch.nn.functional.silu(gate) * other @ real(down)[1].mT).sum(), wide)
    second = [each._map(lambda tensor: tensor[1]) for each in (up, down)]
    for out in (gemm8.moe(x, up, down, ids, shares), gemm8.mlp(x, *second)):
        assert_near(torch.autograd.grad(out.sum(), x)[0], wanted, 0.03)


def test_a_batch_does_not_change_a_rows_bits(device):
    x, w = tokens((70, 300), BF16, device), weight((40, 300), INT4, device)
    with gemm8.configure(batch_invariant=True):
        assert_same_bits(gemm8.linear(x[:1], w), gemm8.linear(x, w)[:1])


@pytest.mark.parametrize("count", [1, 16, 200])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_every_scale_of_the_float_formats(device, count, dtype):
    """One for each row: e4m3's subnormals, and e8m0 from 2^-127 to where the sum would overflow fp32."""
    x, byte = torch.ones(count, 256, dtype=dtype, device=device), torch.arange(244, device=device).byte()[:, None]
    codes = torch.full((244, 256), 7, dtype=torch.uint8, device=device)
    for scale, size in ((byte.view(E8M0), 32), (byte.clamp(max=126).view(E4M3), 16)):
        w = gemm8.Quantized4.from_codes(codes, scale.expand(-1, 256 // size), E2M1, size)
        for _ in each_plan(x, w.mT, out_dtype=FP32):
            assert_equals(gemm8.scaled_mm(x, w.mT, out_dtype=FP32), real(w).sum(-1))


@every_format
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_quantize_takes_the_nearest_code_and_wastes_no_range(device, format, dtype):
    x = tensors.place(
        normal((2, 19, 300), dtype, device) * tensors.uneven((19, 1), device).to(dtype), LAYOUTS["offset"]
    )
    q = gemm8.quantize(x, **format.options)
    assert (q.shape, q.dtype, q.group_size) == (x.shape, format.dtype, format.group_size)
    assert q.scale.dtype == (format.scale_dtype if format.name == "e2m1" else FP16 if dtype == FP16 else BF16)
    assert (q.scale.stride(-2), q.scale.stride(-1) % 16) == (1, 0)

    every_code = [real(replace(q, data=torch.full_like(q.data, 17 * code))) for code in range(16)]
    least, steps = (torch.stack(every_code) - x).abs().amin(0), four_bits.steps(q)
    assert ((real(q) - x).abs() <= least + 1e-5 * steps).all()
    assert (least <= (1.001 if format.name == "e2m1" else 0.57) * steps).all()
    size = format.group_size or 300
    amax = torch.nn.functional.pad(x.abs(), (0, -300 % size)).unflatten(-1, (-1, size)).amax(-1)
    assert (steps <= four_bits.for_each_element(q, amax) / (2.99 if format == MXFP4 else 5.6)).all()


@every_format
def test_the_search_never_loses_and_gives_the_same_bits_on_every_device(device, format):
    x = normal((64, 256), BF16, device)
    plain, searched = (gemm8.quantize(x, **format.options, search_clipping=each) for each in (False, True))
    before, after = (
        (real(q) - x).square().unflatten(-1, (-1, format.group_size or 256)).sum(-1) for q in (plain, searched)
    )
    assert (after <= before * 1.0001).all()
    assert after.sum() < 0.97 * before.sum()
    on_cpu = gemm8.quantize(x.cpu(), **format.options, search_clipping=True)
    for own, other in zip(searched._tensors(), on_cpu._tensors(), strict=True):
        assert own is other is None or torch.equal(bits(own).cpu(), bits(other))


@usual_formats
def test_zeros_stay_zeros_and_what_is_not_finite_shows(device, format):
    x = normal((4, 256), BF16, device)
    x[0], x[1, 3], x[2, 200] = 0, math.inf, math.nan
    out = gemm8.linear(torch.ones(1, 256, dtype=BF16, device=device), gemm8.quantize(x, **format.options))[0]
    assert out[0] == 0
    assert out.isfinite().tolist() == [True, False, False, True]
    for shape in ((0, 64), (3, 0), (0, 3, 64)):
        assert gemm8.dequantize(gemm8.quantize(x.new_empty(shape), **format.options)).shape == shape


@pytest.mark.parametrize("format", [UINT4, NVFP4], ids=str)
def test_compiled_code_gives_the_same_bits(device, format):
    def run(x, wide, w, experts, ids):
        q, eight = gemm8.quantize(wide, **format.options), gemm8.quantize(wide)
        return [
            gemm8.dequantize(q.mT),
            gemm8.scaled_mm(x, w.mT),
            gemm8.grouped_mm(x, experts.mT, None, None, ids[:2, 0] + 2),
            gemm8.linear(x, q, input_scaling="row", norm=gemm8.RmsNorm(None)),
            gemm8.mlp(x, (w, q), eight),
            gemm8.moe(x, (experts, experts), experts, ids, x[:, :1]),
        ]

    wide = normal((40, 40), BF16, device)
    arguments = [wide[:5], wide, gemm8.quantize(wide, **format.options), weight((2, 40, 40), format, device)]
    arguments.append(torch.ones(5, 1, dtype=torch.int64, device=device))
    compiled = torch.compile(run, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    for actual, wanted in zip(compiled(*arguments), run(*arguments), strict=True):
        assert_same_bits(actual, wanted)
    operands = (wide[:19], format.name, format.group_size, False)
    torch.library.opcheck(torch.ops.gemm8.quantize_4bit, operands, test_utils="test_faketensor")


@usual_formats
def test_a_weight_is_saved_and_loaded(format):
    w, file = gemm8.quantize(torch.randn(3, 50), **format.options), io.BytesIO()
    torch.save(w, file)
    file.seek(0)
    assert torch.equal(real(torch.load(file)), real(w))


REFUSED = {
    "K is both 64 and 63": lambda x, w: gemm8.scaled_mm(x, replace(w, k=63).mT),
    "pass its transpose": lambda x, w: gemm8.scaled_mm(x, w),
    "Quantise a weight of": lambda x, w: gemm8.linear(x, w.mT),
    "with a K of 65 are 48 uint8": lambda x, w: gemm8.linear(x, replace(w, k=65)),
    r"in groups of 32. Use \[64, 2\]": lambda x, w: gemm8.linear(x, replace(w, group_size=32)),
    "a group size of 48": lambda x, w: gemm8.linear(x, replace(w, group_size=48)),
    "has no zero points": lambda x, w: gemm8.linear(x, replace(w, zeros=None)),
    "Use 32 and e8m0": lambda x, w: gemm8.linear(x, replace(w, format="e2m1")),
    "bf16, fp16 or e4m3 a": lambda x, w: gemm8.scaled_mm(x.float(), w.mT),
    "Cast x to bf16 or fp16": lambda x, w: gemm8.linear(x.float(), w),
    "'row' or 'tensor' for FP8": lambda x, w: gemm8.linear(x, w, input_scaling="group"),
    "only a weight can have 4 bits": lambda x, w: gemm8.scaled_mm(w, w.mT),
    "Quantise both alike": lambda x, w: gemm8.linear(x, (w, replace(w, group_size=128)), activation="swiglu"),
    "overlaps b": lambda x, w: gemm8.scaled_mm(x[:1], w.mT, out=w.data.view(-1)[-128:].view(BF16)[None]),
    r"takes one of \[32, 64, 128\]": lambda x, w: gemm8.quantize(x, "group", torch.int4, group_size=16),
    "'row' without a group_size": lambda x, w: gemm8.quantize(x, dtype=torch.int4, group_size=32),
    "takes no scale": lambda x, w: gemm8.quantize(x, "group", torch.int4, scale=1.0),
    "groups are of 128": lambda x, w: gemm8.quantize(x, "group", group_size=32),
    r"Use \[..., N, K\]": lambda x, w: gemm8.quantize(x[0], "group", torch.int4),
    r"Use a tensor of \[64, 2\]": lambda x, w: gemm8.Quantized4.from_codes(w.codes(), w.scale, torch.int4, 32),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_calls_are_refused(device, message):
    with pytest.raises(gemm8.Error, match=message):
        REFUSED[message](tokens((3, 64), BF16, device), weight((64, 64), UINT4, device))


@pytest.mark.parametrize(
    ("factor", "found"),
    [
        (0.5, "type float"),
        (torch.ones(1, 1, dtype=torch.float64), "type torch.float64"),
        (torch.ones(16), "shape [16], but codes is [16, 64]"),
        (torch.ones(16, 2), "shape [16, 2], but codes is [16, 64]"),
        (torch.ones(1, 1, 1), "shape [1, 1, 1], but codes is [16, 64]"),
    ],
)
def test_a_bad_factor_is_refused(factor, found):
    w = weight((16, 64), UINT4, "cpu")
    with pytest.raises(gemm8.Error) as error:
        gemm8.Quantized4.from_codes(w.codes(), w.scale, w.dtype, w.group_size, zeros=w.zeros, factor=factor)
    assert str(error.value).endswith(f"from_codes: factor has {found}. Use a float32 tensor of [1, 1] or [16, 1].")


@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (2, 1, 1), (1, 16, 1), (2, 16, 1)])
def test_a_factor_serves_a_stack_a_matrix_or_a_row(shape):
    w, factor = weight((2, 16, 64), UINT4, "cpu"), torch.full(shape, 0.5)
    made = gemm8.Quantized4.from_codes(w.codes(), w.scale, w.dtype, w.group_size, zeros=w.zeros, factor=factor)
    assert torch.equal(gemm8.dequantize(made), gemm8.dequantize(w) / 2)
