"""scaled_mm's second output, its rounding before the bias, and its two launch options, on every kernel family."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

import gemm8
from support import reference
from support.activity import check_each, doing
from support.compare import assert_equals, assert_same_bits, assert_within
from support.faults import assert_refused
from support.formats import BF16, E4M3, FP16, FP32, INT8, name_of
from support.products import Case, Product, forcing
from support.tensors import ALIGNED, LAYOUTS, POISON, assert_guards_intact, full, memory_of, ones, poisoned
from support.walk import SCALING_PAIRS, runs

SHAPES = (Case(300, 270, 400), Case(61, 137, 2050), Case(5, 200, 2100), Case(20, 50, 144, batches=((3,), (3,))))
some_types = pytest.mark.parametrize("types", [(E4M3, E4M3), (INT8, INT8), (BF16, INT8), (FP32, FP32)], ids=name_of)


def each_family(device, prefix, check, second_output=False, **traits):
    """Calls `check(product)` with a plan forced: one for each tile, with and without a split."""
    cases = [replace(shape, **traits) for shape in SHAPES]
    chosen = runs(cases, device, prefix, lambda case, config: (case.batches, config.kernel, config.splits > 1))
    if second_output:  # The planner never gives one to these.
        chosen = [run for run in chosen if not run.config.kernel.startswith(("turned", "stream"))]
    products = {case: Product(case, device) for case in {run.case for run in chosen}}

    def forced(run):
        with forcing(run.config):
            check(products[run.case])

    check_each(chosen, forced)


def scaled_product(product):
    return reference.scaled_mm(**{key: product.inputs[key] for key in ("a", "b", "scale_a", "scale_b", "accumulate")})


def run_with_second_output(product, layout=ALIGNED, **options):
    arguments, second = product.arguments(), poisoned(product.case.out_shape, BF16, product.device, layout)
    out = gemm8.scaled_mm(**arguments, out_before_bias=second, **options)
    with doing("in out_before_bias"):
        assert_within(second, scaled_product(product).stored_as(BF16))
        assert_guards_intact(second)
    assert_guards_intact(out)
    return out, second


@some_types
@pytest.mark.parametrize("layout", ["aligned", "transposed"])
def test_a_second_output_leaves_the_first_unrounded(device, kernel_prefix, types, layout):
    def check(product):
        assert_within(run_with_second_output(product, LAYOUTS[layout])[0], product.expected)

    each_family(device, kernel_prefix, check, second_output=True, types=types, bias=BF16)


@pytest.mark.parametrize(
    "traits",
    [
        {},
        {"scalings": SCALING_PAIRS[1], "out_type": BF16},
        {"activation": "gelu_tanh", "out_type": E4M3, "out_scale": 0.25},
        {"types": (BF16, INT8), "activation": "relu", "addend": FP32, "out_type": FP16},
    ],
    ids=["fp32", "blocks", "gelu_e4m3", "weight_only"],
)
def test_the_epilogue_goes_on_from_the_rounded_product(device, kernel_prefix, traits):
    def check(product):
        case, inputs = product.case, product.inputs
        out, rounded = run_with_second_output(product, round_before_bias=True)
        wanted = reference.Expected.within(rounded.double()).plus(inputs["bias"])
        wanted = wanted.activated(case.activation, case.accumulate).plus(inputs["addend"])
        assert_within(out, wanted.scaled(1 / (case.out_scale or 1)).stored_as(case.out_type))
        with doing("with no second output"):
            assert_same_bits(gemm8.scaled_mm(**product.arguments(), round_before_bias=True), out)

    each_family(device, kernel_prefix, check, second_output=True, bias=BF16, **traits)


@pytest.mark.parametrize(("k", "rounds", "wanted"), [(257, False, 1), (257, True, 0), (0, True, -256)])
def test_257_is_256_in_bf16(device, k, rounds, wanted):
    second, bias = poisoned((3, 5), BF16, device), full((5,), -256, device, BF16)
    out = gemm8.scaled_mm(*ones(3, 5, k, device), bias=bias, round_before_bias=rounds, out_before_bias=second)
    assert_equals(out, wanted)
    assert_equals(second, min(k, 256))


@pytest.mark.parametrize("constant_b", [False, True])
def test_launch_options_change_no_bit(device, kernel_prefix, constant_b):
    def check(product):
        wanted = product.check()
        for overlap, prefetch in ((-1, 0), (0, -1), (0.3, 0.5), (1, 1)):
            with doing(f"overlap {overlap}, prefetch {prefetch}"):
                assert_same_bits(gemm8.scaled_mm(**product.arguments(), overlap=overlap, prefetch=prefetch), wanted)

    each_family(device, kernel_prefix, check, out_type=BF16, constant_b=constant_b)


def test_explain_shows_the_launch_options(device):
    operands = ones(16, 256, 512, device)
    plans = [
        gemm8.explain(*operands, **option) for option in ({}, {"overlap": 0.25}, {"overlap": -1}, {"prefetch": 0.75})
    ]
    assert len(set(plans)) == len(plans)
    assert ("0.25" in plans[1], "0.75" in plans[3]) == (True, True)


FAULTS = {
    "overlap": (lambda new: {"overlap": 1.5}, ["overlap", "1.5"]),
    "overlap_nan": (lambda new: {"overlap": math.nan}, ["overlap"]),
    "overlap_text": (lambda new: {"overlap": "half"}, ["overlap"]),
    "prefetch": (lambda new: {"prefetch": 2}, ["prefetch", "2"]),
    "prefetch_nan": (lambda new: {"prefetch": math.nan}, ["prefetch"]),
    "shape": (lambda new: {"out_before_bias": new((16, 31), BF16)}, ["out_before_bias", (16, 31)]),
    "type": (lambda new: {"out_before_bias": new((16, 32), FP32)}, ["out_before_bias"]),
    "itself": (lambda new: {"out_before_bias": new((1, 32), BF16).expand(16, 32)}, ["out_before_bias"]),
    "out": (lambda new: dict.fromkeys(["out", "out_before_bias"], new((16, 32), BF16)), ["out_before_bias"]),
    "addend": (lambda new: dict.fromkeys(["addend", "out_before_bias"], new((16, 32), BF16)), ["out_before_bias"]),
    "gated_output": (
        lambda new: {"out": None, "activation": "swiglu", "out_before_bias": new((16, 16), BF16)},
        ["out_before_bias"],
    ),
    "gated_rounding": (
        lambda _: {"out": None, "activation": "geglu", "round_before_bias": True},
        ["round_before_bias"],
    ),
    "cublaslt": (lambda new: {"backend": "cublaslt", "round_before_bias": True}, []),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_bad_options_are_refused_before_anything_is_written(device, fault):
    changes, phrases = FAULTS[fault]
    new = partial(poisoned, device=device)
    arguments = {"out": new((16, 32), BF16)} | changes(new)
    assert_refused(partial(gemm8.scaled_mm, *ones(16, 32, 64, device), **arguments), "scaled_mm", *phrases)
    assert all((memory_of(each) == POISON).all() for each in arguments.values() if torch.is_tensor(each))


def test_the_second_output_counts_as_written(device):
    second = poisoned((16, 32), BF16, device)
    version = second._version
    gemm8.scaled_mm(*ones(16, 32, 64, device), out_before_bias=second)
    assert second._version > version
