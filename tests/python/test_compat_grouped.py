"""DeepGEMM's and vLLM's grouped products."""

import math
from functools import partial

import pytest
import torch

from gemm8.compat import deep_gemm, vllm
from support import reference, streams
from support.compare import assert_same_bits, assert_within
from support.formats import BF16, E4M3, bits
from support.tensors import full, operand

N, K = 136, 400


class Grouped:
    """Rows of `a` that lie in no range hold NaN."""

    def __init__(self, rows, ranges, device, scalings=("group", "block")):
        self.ranges, self.out = ranges, full((rows, N), math.nan, device, BF16)
        self.a = operand((rows, K), E4M3, scalings[0], device)
        self.b = operand((3, N, K), E4M3, scalings[1], device, K**-0.5)
        self.experts = torch.full((rows,), -1, dtype=torch.int32, device=device)
        for expert, begin, end in ranges:
            self.experts[begin:end] = expert
        bits(self.a[0])[self.experts < 0] = -1

    def check(self):
        a, b = reference.real(*self.a), reference.real(*self.b)
        for expert, begin, end in self.ranges:
            assert_within(self.out[begin:end], reference.product(a[begin:end], b[expert].mT).stored_as(BF16))


def test_contiguous_groups_come_in_any_order(device):
    product = Grouped(800, [(2, 0, 130), (0, 384, 385), (2, 512, 640), (1, 768, 800)], device)
    product.out[256:384] = 7
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(product.a, product.b, product.out, product.experts)
    product.check()
    assert (product.out[256:384] == 7).all()


def test_contiguous_groups_by_their_ends(device):
    product = Grouped(512, [(0, 0, 130), (2, 256, 300)], device)
    product.out.fill_(7)
    ends = torch.tensor([130, 256, 300], dtype=torch.int32, device=device)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(product.a, product.b, product.out, ends, use_psum_layout=True)
    product.check()
    assert (product.out[product.experts < 0] == 7).all()


def test_one_graph_serves_every_contiguous_layout(device):
    product = Grouped(256, [(1, 0, 128), (0, 128, 256)], device)
    layout = torch.full_like(product.experts, -1)
    call = partial(deep_gemm.m_grouped_fp8_gemm_nt_contiguous, product.a, product.b, product.out, layout)
    replay = streams.captured(call, device)
    layout.copy_(product.experts)
    replay()
    product.check()


@pytest.mark.parametrize("name", ["m_grouped_fp8_gemm_nt_masked", "fp8_m_grouped_gemm_nt_masked"])
def test_masked_groups(device, name):
    product = Grouped(3 * 64, [(0, 0, 64), (2, 128, 133)], device)
    product.out.fill_(7)
    a = tuple(part.unflatten(0, (3, 64)) for part in product.a)
    counts = torch.tensor([64, 0, 5], dtype=torch.int32, device=device)
    getattr(deep_gemm, name)(a, product.b, product.out.view(3, 64, N), counts, 20, recipe=(1, 128, 128))
    product.check()
    assert (product.out[product.experts < 0] == 7).all()


def test_packed_scales_of_groups(device):
    exponents = torch.randint(120, 130, (2, 8, 4), dtype=torch.uint8, device=device)
    data, counts = operand((2, 8, K), E4M3, None, device)[0], torch.tensor([8, 8], device=device)
    outs = torch.empty(2, 2, 8, 8, dtype=BF16, device=device)
    for out, scale in zip(outs, (exponents.view(torch.int32), (exponents.float() - 127).exp2()), strict=True):
        deep_gemm.m_grouped_fp8_gemm_nt_masked((data, scale), (data, scale), out, counts, 8)
    assert_same_bits(*outs)


def test_a_wrong_layout_is_refused(device):
    product = Grouped(128, [(0, 0, 128)], device)
    call = partial(deep_gemm.m_grouped_fp8_gemm_nt_contiguous, d=product.out, grouped_layout=product.experts)
    with pytest.raises(AssertionError, match=r"grouped_layout has shape \[5\]"):
        call(product.a, product.b, grouped_layout=product.experts[:5])
    with pytest.raises(AssertionError, match="Use 3 axes"):
        call(product.a, product.a)
    assert product.out.isnan().all()


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("starts", [(0, 50, 50), (3, 64, 128)], ids=["packed", "padded"])
def test_cutlass_moe_mm(device, starts, by_row, swapped):
    counts = (50, 0, 140)
    ranges = [(expert, start, start + count) for expert, (start, count) in enumerate(zip(starts, counts, strict=True))]
    product = Grouped(280, ranges, device, ("row" if by_row else "tensor",) * 2)
    product.out.fill_(7)
    (a, a_scales), (b, b_scales) = product.a, product.b
    sizes = torch.tensor([(N, m, K) if swapped else (m, N, K) for m in counts], dtype=torch.int32, device=device)
    strides = (torch.full((3,), stride, device=device) for stride in (K, K, N))
    scales = a_scales, b_scales.flatten(1).expand(3, -1)
    offsets = torch.tensor(starts, device=device)
    vllm.cutlass_moe_mm(product.out, a, b.mT if swapped else b, *scales, offsets, sizes, *strides, by_row, by_row)
    product.check()
    assert (product.out[product.experts < 0] == 7).all()
