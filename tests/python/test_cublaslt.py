"""backend="cublaslt": a second opinion on what it can do, and a clear error for the rest."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import gemm8
from support.activity import check_each
from support.faults import assert_refused
from support.formats import BF16, E4M3, E5M2, FLOATS, FP32, INT8, name_of
from support.products import Case, Product
from support.tensors import ALIGNED, LAYOUTS, Layout, assert_guards_intact
from support.walk import is_hopper

DENSE = LAYOUTS["dense"]
BASE = Case(64, 256, 512, out_type=BF16, backend="cublaslt", scale_layouts=(DENSE, DENSE))
# Group scales have K as their slow axis, and each row of block scales is padded to a multiple of 4.
BLOCKS = replace(BASE, scalings=("group", "block"), scale_layouts=(LAYOUTS["dense_transposed"], ALIGNED))
SUPPORTED = {"tensor": replace(BASE, scalings=("tensor", "tensor")), "row": BASE, "block": BLOCKS}
UNSUPPORTED = {
    "activation": replace(BASE, activation="swiglu"),
    "addend": replace(BASE, addend=BF16),
    "amax": replace(BASE, amax=True),
    "exact": replace(BASE, accumulate="exact"),
    "int8": replace(BASE, types=(INT8, INT8)),
    "weight_only": replace(BASE, types=(BF16, E4M3)),
    "both_e5m2": replace(BASE, types=(E5M2, E5M2)),
    "ragged_k": replace(BASE, k=500),
    "ragged_n": replace(BASE, n=250),
    "row_by_block": replace(BASE, scalings=("row", "block")),
}
# cuBLASLt would read these as if they had its own layout, and give a wrong result with no error.
TRAPS = {
    "row_major_weight": replace(BASE, layouts=(ALIGNED, LAYOUTS["transposed"])),
    "strided_row_scales": replace(BASE, scale_layouts=(ALIGNED, ALIGNED)),
    "row_major_group_scales": replace(BLOCKS, scale_layouts=(DENSE, ALIGNED)),
    "unpadded_block_scales": replace(BLOCKS, k=640, scale_layouts=(LAYOUTS["dense_transposed"], DENSE)),
    "block_scales_with_odd_m": replace(BLOCKS, m=63),
    "strided_bias": replace(BASE, bias=BF16, term_layout=Layout(step=2)),
    "fp32_bias": replace(BASE, bias=FP32),
    "transposed_out": replace(BASE, out_layout=LAYOUTS["transposed"]),
    "out_scale": replace(SUPPORTED["tensor"], out_scale=0.5),
    "batched_row_scales": replace(BASE, batches=((2,), (2,))),
    "numbers": replace(BASE, scalings=("number", "number")),
}


@pytest.fixture
def hopper(gpu):
    if not is_hopper(gpu):
        pytest.skip("off Hopper, cuBLASLt serves tensor scales only")
    return gpu


@pytest.mark.parametrize("scaling", SUPPORTED)
def test_it_matches_float64(hopper, scaling):
    changes = [
        *({"out_type": out_type} for out_type in FLOATS),
        {"m": 4},
        {"m": 260, "n": 400, "k": 1168},
        {"types": (E5M2, E4M3)},
        *([] if scaling == "block" else [{"m": 1}, {"m": 77, "bias": BF16}, {"accumulate": "fast"}]),
    ]
    check_each(
        [replace(SUPPORTED[scaling], **change) for change in changes], lambda case: Product(case, hopper).check()
    )


@pytest.mark.parametrize("scaling", SUPPORTED)
def test_each_of_its_algorithms_matches_float64(hopper, scaling):
    product = Product(SUPPORTED[scaling], hopper)
    configs = product.case.configs(hopper)
    assert {config.kernel for config in configs} == {"cublaslt"}
    assert "cublaslt" in str(gemm8.explain(**product.arguments()))
    check_each(configs, product.check)


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_it_refuses_what_it_cannot_do(device, name):
    arguments = Product(UNSUPPORTED[name], device).arguments()
    assert_refused(partial(gemm8.scaled_mm, **arguments), "scaled_mm", "backend")
    assert arguments["out"].isnan().all()
    assert_guards_intact(arguments["out"])


@pytest.mark.parametrize("name", TRAPS, ids=name_of)
def test_it_is_right_or_refuses(gpu, name):
    product = Product(TRAPS[name], gpu)
    try:
        product.check()
    except gemm8.Error:
        assert_refused(partial(gemm8.scaled_mm, **product.arguments()), "scaled_mm", "backend")


def test_it_needs_a_gpu():
    assert_refused(partial(gemm8.scaled_mm, **BASE.inputs(torch.device("cpu"))), "scaled_mm", "backend")
