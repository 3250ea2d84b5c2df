"""Every kernel on tiny problems whose tensors end where their memory does. In one process:

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --kernel-name regex=gemm8 \\
    pytest tests/python/test_sanitizer.py -k cuda

Without the allocator's cache each tensor is an allocation of its own, so the sanitizer sees a read past its end.
"""

from dataclasses import replace

import pytest

import gemm8
from gemm8._ops import planner
from support import four_bits, reference
from support.compare import assert_quantized, assert_within
from support.formats import BF16, E4M3, FP16, FP32, INT8, OPERAND_PAIRS, SCALINGS, name_of
from support.layers import NORMS, LayerCase, check_layers
from support.products import Case, Product
from support.tensors import LAYOUTS, normal, place, real, weight
from support.walk import SCALING_PAIRS, assert_table_reached, check_runs, family_or_all, runs

pytestmark = pytest.mark.sanitizer

SHARES = 12  # of the kernel table, so that several processes can take it

BARE = {name: replace(layout, guard_bytes=0) for name, layout in LAYOUTS.items()}


def bare_case(m, layout="aligned", **options):
    aligned = BARE["aligned"]
    layouts = {"scale_layouts": (BARE["dense"],) * 2, "out_layout": aligned, "term_layout": aligned}
    return Case(m, 139, 1043, layouts=(BARE[layout],) * 2, bias=BF16, out_type=BF16, **layouts, **options)


@pytest.mark.slow
@pytest.mark.parametrize("share", range(SHARES))
def test_every_kernel(device, kernel_prefix, share):
    cases = [
        bare_case(m, types=types, scalings=scalings, activation=activation)
        for types in OPERAND_PAIRS
        for scalings in SCALING_PAIRS
        for activation in (None, "swiglu")
        for m in (261, 100, 61, 30, 13, 3)
    ]
    row_major = (BARE["aligned"], BARE["transposed"])
    cases += [replace(bare_case(m, types=(t, t)), n=320, layouts=row_major) for t in (BF16, FP16) for m in (261, 13)]
    cases += [replace(bare_case(7, types=types), k=1040) for types in OPERAND_PAIRS]  # rows of whole 16 bytes
    cases += [
        replace(
            bare_case(m, types=(tokens, weights), activation=activation),
            k=1048,
            scalings=("row" if tokens == E4M3 else None, None),
            scale_layouts=(BARE["dense"], replace(four_bits.BY_GROUPS, guard_bytes=0)),
        )
        for tokens in four_bits.TOKEN_TYPES
        for weights in (four_bits.INT4, four_bits.UINT4, four_bits.NVFP4)
        for activation in (None, "swiglu")
        for m in (261, 100, 30, 3)
    ]
    chosen = runs(cases, device, kernel_prefix, lambda _, config: (config.kernel, config.splits > 1, config.share))
    assert_table_reached(chosen, device, kernel_prefix)
    names = sorted(planner.kernel_names(device))
    check_runs([run for run in chosen if names.index(run.config.kernel) * SHARES // len(names) == share], device)


@pytest.mark.parametrize(
    ("operand_type", "scalings"),
    [(E4M3, pair) for pair in SCALING_PAIRS] + [(each, SCALING_PAIRS[0]) for each in (INT8, BF16)],
    ids=name_of,
)
def test_blocks_that_run_several_tiles(device, kernel_prefix, operand_type, scalings):
    """On two SMs, one tile is stored while the next is multiplied. The last along N takes the general epilogue."""
    case = replace(bare_case(256, types=(operand_type,) * 2, scalings=scalings), n=523, k=144)
    with gemm8.configure(max_sms=2):
        check_runs(runs([case], device, kernel_prefix, lambda _, config: (config.kernel, config.share)), device)


@pytest.mark.parametrize("types", [(E4M3, E4M3), (INT8, INT8), (BF16, INT8)], ids=name_of)
def test_streamed_products(device, kernel_prefix, types):
    """Token counts and scalings take turns, with rows that end within 16 bytes and on them."""
    cases = [
        replace(bare_case(m, types=types, scalings=scalings, addend=BF16, activation=activation), k=k)
        for m, k, scalings, activation in zip(
            (1, 3, 8, 2), (1044, 272, 132, 528), SCALING_PAIRS * 2, (None, "swiglu") * 2, strict=False
        )
    ]
    with gemm8.configure(max_sms=2):
        prefix = kernel_prefix or family_or_all("stream", device)
        check_runs(runs(cases, device, prefix, lambda case, config: (case.m, config.kernel)), device)


def test_a_split_last_wave(device, kernel_prefix):
    """On two SMs, an odd number of tiles leaves one for the pair to split."""
    with gemm8.configure(max_sms=2):
        chosen = runs([bare_case(300)], device, kernel_prefix, lambda _, config: (config.kernel, config.splits))
        check_runs(chosen, device)


@pytest.mark.parametrize("options", [{"addend": BF16}, {"activation": "swiglu"}], ids=["residual", "gated"])
def test_shortcuts_on_several_tiles(device, kernel_prefix, options):
    """The addend of one tile is loaded into the outboxes that the tile before has just left."""
    case = replace(bare_case(250, **options), n=528, k=144)
    with gemm8.configure(max_sms=2):
        check_runs(runs([case], device, kernel_prefix, lambda _, config: config.kernel), device)


@pytest.mark.parametrize("m", [5, 261])
def test_rare_epilogue(device, m):
    case = bare_case(m, activation="gelu", addend=BF16, out_scale=0.1, amax=True, batches=((2,), (2,)))
    Product(replace(case, out_type=E4M3, out_layout=BARE["dense"]), device).check()


@pytest.mark.parametrize("types", [(E4M3, E4M3), (BF16, INT8), (FP32, FP32)], ids=name_of)
@pytest.mark.parametrize("layout", ["dense", "transposed", "dense_transposed", "offset", "stepped"])
def test_repacking(device, types, layout):
    Product(bare_case(261, layout, types=types, scalings=("group", "block")), device).check()


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("layout", ["aligned", "dense", "transposed"])
@pytest.mark.parametrize("shape", [(131, 267), (4, 512), (5, 264), (2, 70_003)], ids=name_of)
def test_quantizers(device, shape, layout, scaling):
    x = place(normal(shape, BF16, device), BARE[layout])
    scale = reference.dynamic_scale(x, scaling, E4M3)
    assert_quantized(gemm8.quantize(x, scale=scale), x, scale, E4M3)
    q = gemm8.quantize(x, scaling)
    assert_quantized(q, x, scale, E4M3)
    assert_within(gemm8.dequantize(q), reference.Expected.within(real(q)).stored_as(FP32))


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("k", [267, 512, 70_003])
def test_norm(device, k, scaling):
    x, residual = (normal((3, k), BF16, device) for _ in range(2))
    gain = normal((k,), BF16, device)
    expected = reference.rms_norm(x + residual, gain, 1e-6)
    q = gemm8.rms_norm_quantize(x, gain, scaling=scaling, residual=residual)
    assert_within(real(q), expected.requantized(E4M3, reference.each_scale(q.scale, x.shape)))


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("input_scaling", ["row", "group", None])
def test_layers_with_a_norm(device, input_scaling, norm):
    layouts = {"layout": BARE["dense"], "norm_layout": BARE["dense"]}
    base = LayerCase((20,), 0, 19, norm=norm, input_scaling=input_scaling, **layouts)
    check_layers([replace(base, k=267), replace(base, k=512), replace(base, tokens=(2,), k=16_395)], device)


@pytest.mark.parametrize("norm", [*NORMS, None])
@pytest.mark.usefixtures("planned_and_streamed")
def test_layers_with_few_tokens(device, norm):
    """On two SMs, each block of the streaming kernel has several tiles."""
    layouts = {"layout": BARE["dense"], "norm_layout": BARE["dense"]}
    base = LayerCase((1,), 1040, 139, norm=norm, bias=BF16, residual=BF16, out_type=BF16, constant=True, **layouts)
    cases = [
        base,
        replace(base, tokens=(3,), k=264, scaling="block", activation="swiglu", pair=True, norm_weight=FP32),
        replace(base, tokens=(8,), k=144, weight_type=INT8, input_scaling="tensor", x_type=FP16),
        replace(base, tokens=(5,), k=272, input_scaling=None),
    ]
    with gemm8.configure(max_sms=2):
        check_layers(cases, device)


@pytest.mark.parametrize("m", [5, 261])
def test_group_scales_from_the_epilogue(device, m):
    x, up, down = weight(m, 144, device), weight(2 * 267, 144, device), weight(70, 267, device)
    hidden = reference.product(real(x), real(up).mT).activated("swiglu")
    out = gemm8.mlp(x, up, down, input_scaling="group")
    assert_within(out, hidden.requantized_by("group").times(real(down).mT).stored_as(BF16))
