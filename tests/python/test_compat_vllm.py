"""gemm8.compat.vllm"""

import itertools

import pytest
import torch

from gemm8.compat import vllm
from support import reference
from support.compare import assert_equals, assert_same_bits, assert_within
from support.drop_ins import assert_product, operands, refused
from support.formats import BF16, E4M3, FLOATS, FP16, FP32, INT8, name_of
from support.tensors import assert_guards_intact, normal, poisoned, uneven


@pytest.mark.parametrize("dtype", [E4M3, INT8], ids=name_of)
@pytest.mark.parametrize(
    "scalings", [("tensor", "tensor"), ("row", "tensor"), ("row", "row"), ("group", "block")], ids=name_of
)
def test_scales_of_either_sign(device, dtype, scalings):
    for m, out_dtype in itertools.product((1, 33, 222), (BF16, FP16)):
        a, b, *scales = operands(m, 256, 496, device, scalings, (dtype, dtype))
        scales = [scale * torch.randn_like(scale).sign() for scale in scales]
        bias = normal((256,), out_dtype, device) if m > 1 else None
        assert_product(vllm.cutlass_scaled_mm(a, b, *scales, out_dtype, bias), out_dtype, a, b, *scales, bias)


@pytest.mark.parametrize("token_shape", [(6, 1), (2, 3, 1)], ids=str)
def test_leading_axes_and_a_weights_own_scales(device, token_shape):
    a, b, scale_a, scale_b = operands(6, 48, 64, device, ("row", "row"))
    out = vllm.cutlass_scaled_mm(a.view(2, 3, 64), b, scale_a.view(token_shape), scale_b.mT, BF16)
    assert_product(out, BF16, a.view(2, 3, 64), b, scale_a.view(2, 3, 1), scale_b)


def test_which_gpus_take_fp8():
    assert [each for each in (-1, 75, 80, 89, 90, 100) if vllm.cutlass_scaled_mm_supports_fp8(each)] == [
        80,
        89,
        90,
        100,
    ]


@pytest.mark.parametrize("scalings", [("tensor", "tensor"), ("tensor", "row"), ("row", "row")], ids=name_of)
@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("biased", [False, True])
def test_zero_points(device, scalings, per_token, biased):
    a, b, scale_a, scale_b = operands(6, 48, 160, device, scalings, (INT8, INT8))
    zero_points = torch.randint(-128, 128, (6 if per_token else 1, 1), dtype=torch.int32, device=device)
    sums = b.sum(0, keepdim=True, dtype=torch.int32)
    azp_adj, azp = (sums, zero_points) if per_token else (sums * zero_points, None)
    bias = normal((1, 48), BF16, device) if biased else None
    out = vllm.cutlass_scaled_mm_azp(a.view(2, 3, -1), b, scale_a, scale_b, BF16, azp_adj, azp, bias)
    assert (out.shape, out.dtype) == ((2, 3, 48), BF16)
    shift = -(zero_points * scale_a.double()) * reference.real(b, scale_b).sum(0)
    expected = reference.scaled_mm(a, b, scale_a, scale_b, bias, addend=shift)
    assert_within(out.view(6, 48), expected.stored_as(BF16))


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize(("per_token", "limit"), [(False, None), (False, 1.5), (True, None), (True, 1.5)])
def test_dynamic_quantisation(device, dtype, per_token, limit):
    """As upstream, only a token's scale has a limit."""
    x = normal((7, 83), dtype, device) * uneven((7, 1), device).to(dtype)
    wanted = reference.dynamic_scale(x, "row" if per_token else "tensor", E4M3, amax_limit=limit if per_token else None)
    stored = reference.quantize(x, wanted, E4M3)
    options = {"use_per_token_if_dynamic": per_token, "scale_ub": limit and torch.tensor(limit, device=device)}
    output = poisoned((7, 83), E4M3, device)
    for extra, rows in (
        ({}, 7),
        ({"num_token_padding": 3}, 7),
        ({"num_token_padding": 17}, 17),
        ({"output": output}, 7),
    ):
        out, scale = vllm.scaled_fp8_quant(x, **options, **extra)
        assert (out.shape, scale.shape, scale.dtype) == ((rows, 83), (rows, 1) if per_token else (1,), FP32)
        assert_same_bits(out[:7], stored)
        assert_equals(out[7:], 0)
        assert_same_bits(scale[:7].view(-1, 1), wanted)
    assert out is output
    assert_guards_intact(output)


@pytest.mark.parametrize(
    "group", [(-1, -1), (1, -1), (-1, 1), (1, 128), (128, 128), (1, 64), (1, 16), (4, 256), (-1, 32), (1, 1)], ids=str
)
def test_static_quantisation(device, group):
    x = normal((256, 512), BF16, device)
    height, width = (extent if size == -1 else size for extent, size in zip(x.shape, group, strict=True))
    grid = uneven((256 // height, 512 // width), device, 0.01)
    wanted = reference.quantize(x, grid.repeat_interleave(height, 0).repeat_interleave(width, 1), E4M3)
    forms = [(grid, None), (grid, group), (grid.squeeze(), group)]
    for (scale, group_shape), output in itertools.product(forms, (None, poisoned(x.shape, E4M3, device))):
        out, returned = vllm.scaled_fp8_quant(x, scale, output=output, group_shape=group_shape)
        assert returned is scale
        assert output is None or out is output
        assert_same_bits(out, wanted)


def test_quantisers_refusals(device):
    x, output = normal((4, 200), BF16, device), poisoned((4, 200), E4M3, device)
    with refused("Pass group_shape"):
        vllm.scaled_fp8_quant(x, uneven((4,), device))
    with refused(r"scale has shape \[4, 3\]. Use one that divides"):
        vllm.scaled_fp8_quant(x, uneven((4, 3), device))
    with refused(r"group_shape is \(1, 128\)"):
        vllm.scaled_fp8_quant(x, uneven((4, 2), device), group_shape=(1, 128))
    with refused("num_token_padding 8"):
        vllm.scaled_fp8_quant(x, num_token_padding=8, output=output)
