"""What `explain` says: whose kernel runs, what is copied first, and how much workspace that takes."""

import math
import re

import pytest

import gemm8
from gemm8._ops import planner
from support.formats import BF16, E4M3, FP16, INT8, ceil_div, name_of
from support.products import Case
from support.tensors import ALIGNED, LAYOUTS
from support.walk import SCALING_PAIRS, is_hopper

fast_types = pytest.mark.parametrize("types", [(E4M3, E4M3), (INT8, INT8), (BF16, INT8), (FP16, FP16)], ids=name_of)


@pytest.fixture
def hopper(gpu, request):
    if not is_hopper(gpu) or request.config.getoption("--kernels"):
        pytest.skip("needs Hopper's kernels")
    return gpu


def explain(case, device):
    return gemm8.explain(**case.blank_arguments(device))


def copies(plan):
    return re.findall(r"^\s*(repack [ab]|widen)", str(plan), re.MULTILINE)


def kernel_of(plan, device):
    return max((name for name in planner.kernel_names(device) if name in str(plan)), key=len, default=f"none: {plan}")


@pytest.mark.parametrize("m", [1, 4096])
def test_explain_names_a_kernel_of_the_table(device, kernel_prefix, m):
    kernel = kernel_of(explain(Case(m, 4096, 4096), device), device)
    assert kernel.startswith(
        kernel_prefix
        or (("wide", "turned", "skinny", "direct", "pipelined", "via") if device.type == "cuda" else "cpu_")
    )


def test_explain_names_a_forced_kernel(device):
    case = Case(16, 512, 512)
    for config in case.configs(device):
        with planner.force(config):
            assert kernel_of(explain(case, device), device) == config.kernel


@fast_types
@pytest.mark.parametrize("scalings", SCALING_PAIRS, ids=name_of)
@pytest.mark.parametrize("m", [1, 16, 4099])
def test_ragged_but_aligned_operands_run_on_hopper_kernels_with_no_copy(hopper, m, scalings, types):
    plan = explain(Case(m, 4099, 4100, types, scalings, out_type=BF16), hopper)
    assert kernel_of(plan, hopper).startswith(("wide", "turned", "skinny", "stream", "direct")), plan
    assert (copies(plan), plan.workspace_bytes) == ([], 0), plan


def test_few_tokens_are_skinny_and_many_are_wide(hopper):
    assert kernel_of(explain(Case(1, 4096, 4096), hopper), hopper).startswith("skinny")
    assert kernel_of(explain(Case(4096, 4096, 4096), hopper), hopper).startswith("wide")


def test_a_residual_marks_a_chain_and_one_token_then_streams(hopper):
    assert kernel_of(explain(Case(1, 4096, 4096, addend=BF16), hopper), hopper) == "stream"


def test_tokens_just_past_a_multiple_of_128_are_turned(hopper):
    assert kernel_of(explain(Case(520, 4096, 8192, out_type=BF16), hopper), hopper).startswith("turned")


@pytest.mark.parametrize("layout", ["dense", "transposed", "offset", "stepped"])
@pytest.mark.parametrize("name", "ab")
def test_only_the_unreadable_operand_is_repacked(hopper, name, layout):
    layouts = tuple(LAYOUTS[layout] if side == name else ALIGNED for side in "ab")
    plan = explain(Case(4096, 4096, 4100, layouts=layouts), hopper)
    assert kernel_of(plan, hopper).startswith("wide"), plan
    assert copies(plan) == [f"repack {name}"], plan


@fast_types
@pytest.mark.parametrize("batches", [((), ()), ((5,), ()), ((3, 1), (2,))], ids=str)
@pytest.mark.parametrize("m", [3, 1000])
def test_workspace_holds_only_the_copies(device, m, batches, types):
    """An operand that is broadcast is copied once. Rows may be padded to 128 bytes, and each copy to 256."""
    case = Case(m, 2000, 4100, types, ("group", "block"), batches, layouts=(LAYOUTS["offset"], LAYOUTS["transposed"]))
    arguments = case.blank_arguments(device)
    arguments["scale_b"] = arguments["scale_b"].to(BF16)
    sizes = {"widen": 4 * math.prod(ceil_div(extent, 4) * 4 for extent in arguments["scale_b"].shape)}
    for name in "ab":
        rows = arguments[name].numel() // case.k
        sizes[f"repack {name}"] = rows * ceil_div(case.k * arguments[name].itemsize, 128) * 128
    plan = gemm8.explain(**arguments)
    assert "widen" in copies(plan), plan
    widened = 2 * sizes["repack a"] + 256 if "pipelined" in plan else 0  # room for FP8 tokens in 16 bits
    assert plan.workspace_bytes <= widened + sum(sizes[copy] + 256 for copy in copies(plan)), plan


@pytest.mark.parametrize("m", [2, 128, 4096])
@pytest.mark.parametrize(("n", "expected"), [(4096, []), (4104, ["repack b"])])
def test_a_row_major_16_bit_weight_of_whole_strips_is_read_in_place(hopper, m, n, expected):
    plan = explain(Case(m, n, 4100, (BF16, BF16), layouts=(ALIGNED, LAYOUTS["transposed"])), hopper)
    assert kernel_of(plan, hopper).startswith(("wide", "skinny")), plan
    assert copies(plan) == expected, plan


@pytest.mark.parametrize("shape", [(16, 256, 128), (64, 128, 14336), (48, 64, 32768), (1000, 990, 128)], ids=str)
def test_an_exact_sum_never_falls_to_the_portable_kernel(hopper, shape):
    plan = explain(Case(*shape, accumulate="exact"), hopper)
    assert kernel_of(plan, hopper) != "portable", plan
