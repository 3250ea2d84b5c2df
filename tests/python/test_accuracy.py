"""The bounds that each accumulation mode promises, on a long K."""

import pytest
import torch

import gemm8
from support import reference
from support.activity import check_each
from support.formats import BF16, E4M3, E5M2, FP16, FP32, INT8, name_of
from support.products import Case, forcing
from support.walk import SCALING_PAIRS

K = 28_672
# What cuBLASLt's fast mode gives on an H100 at this K.
FAST_BOUNDS = {False: 2.2e-3, True: 0.14}

both_kinds_of_data = pytest.mark.parametrize("same_sign", [False, True], ids=["normal", "same_sign"])


def inputs_of(case, device, same_sign):
    inputs = case.inputs(device)
    if same_sign:
        for name in "ab":
            inputs[name].copy_(inputs[name].float().abs())
    return inputs, reference.real(inputs["a"], inputs["scale_a"]) @ reference.real(inputs["b"], inputs["scale_b"])


def relative_error(out, wanted):
    return ((out.double() - wanted).norm() / wanted.norm()).item()


@both_kinds_of_data
@pytest.mark.parametrize("accumulate", ["precise", "exact"])
@pytest.mark.parametrize("scalings", SCALING_PAIRS[:2], ids=name_of)
@pytest.mark.parametrize(
    "types",
    [(E4M3, E4M3), (E5M2, E4M3), (INT8, INT8), (BF16, INT8), (FP16, E4M3), (BF16, BF16), (FP32, FP32)],
    ids=name_of,
)
def test_bounds(device, kernel_prefix, types, scalings, accumulate, same_sign):
    """Each kernel runs with the fewest splits, which makes its sums the longest."""
    mode = "exact" if types[0] in (INT8, FP32) else accumulate
    bound = (reference.SAME_SIGN_BOUND if same_sign else reference.NORMAL_BOUND)[mode]
    for m in (8, 130) if device.type == "cuda" else (8,):
        case = Case(m, 64, K, types, scalings, accumulate=accumulate)
        inputs, wanted = inputs_of(case, device, same_sign)

        def check(config, inputs=inputs, wanted=wanted):
            with forcing(config):
                error = relative_error(gemm8.scaled_mm(**inputs, out_dtype=FP32), wanted)
            assert error <= bound, f"the relative error on {list(wanted.shape)} is {error:.3g}, above {bound}"

        configs = sorted(case.configs(device, kernel_prefix), key=lambda config: -config.splits)
        check_each([None, *{config.kernel: config for config in configs}.values()], check)


@both_kinds_of_data
def test_fast_is_no_worse_than_the_vendors(device, same_sign):
    """On a GPU both run on the same data, in a product large enough that neither splits K."""
    has_fp8_cores = device.type == "cuda" and torch.cuda.get_device_capability() >= (8, 9)
    size = 2048 if has_fp8_cores else 32
    inputs, wanted = inputs_of(Case(size, size, K, scalings=(None, None), accumulate="fast"), device, same_sign)
    bound = FAST_BOUNDS[same_sign]
    if has_fp8_cores:
        one = torch.ones((), device=device)
        theirs = torch._scaled_mm(inputs["a"], inputs["b"], one, one, out_dtype=FP32, use_fast_accum=True)
        bound = 1.01 * relative_error(theirs, wanted)  # the order of the sum moves the last digits
    assert relative_error(gemm8.scaled_mm(**inputs, out_dtype=FP32), wanted) <= bound


def test_fp32_keeps_every_bit_of_its_operands(device):
    """tf32, or a split into two bf16 halves, would drop the last."""
    a = torch.full((40, 1), 1 + 2.0**-23, device=device)
    assert torch.equal(gemm8.scaled_mm(a, torch.ones(1, 40, device=device)), a.expand(40, 40))
