"""4-bit weights and their real values. The layout is spelt out here a second time, with no help from gemm8."""

import math
from dataclasses import dataclass

import torch

import gemm8
from support import tensors
from support.formats import BF16, E4M3, FP16, FP32, ceil_div
from support.tensors import Layout, blank, place, uneven

E2M1, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
E2M1_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
# The element of a chunk of 32 that each of its nibbles holds, from the lowest bits of its first word on.
NIBBLE_ORDER = [8 * (nibble % 4) + 2 * word + nibble // 4 for word in range(4) for nibble in range(8)]
BY_GROUPS = Layout(transposed=True)  # as `quantize` lays scales out


@dataclass(frozen=True)
class Format:
    name: str
    group_size: int | None
    scale_dtype: torch.dtype

    @property
    def dtype(self):
        return {"int4": torch.int4, "uint4": torch.uint4, "e2m1": E2M1}[self.name]

    @property
    def options(self):
        """For `quantize`."""
        return {"scaling": "group" if self.group_size else "row", "dtype": self.dtype, "group_size": self.group_size}

    def __str__(self):
        return f"{self.name}-{self.group_size or 'row'}-{str(self.scale_dtype).removeprefix('torch.')}"


INT4, UINT4 = Format("int4", 128, BF16), Format("uint4", 64, FP16)
MXFP4, NVFP4 = Format("e2m1", 32, E8M0), Format("e2m1", 16, E4M3)
USUAL = (INT4, UINT4, MXFP4, NVFP4)
FORMATS = (
    *USUAL,
    Format("int4", 32, FP16),
    Format("int4", 64, FP32),
    Format("int4", None, FP16),
    Format("uint4", 32, BF16),
    Format("uint4", 128, FP16),
    Format("uint4", None, FP32),
)
TOKEN_TYPES = (BF16, FP16, E4M3)


def packed(codes):
    """Padding is random, since no result may depend on it."""
    padding = torch.randint(16, (*codes.shape[:-1], -codes.shape[-1] % 32), dtype=torch.uint8, device=codes.device)
    whole = torch.cat([codes, padding], -1)
    nibbles = whole.unflatten(-1, (whole.shape[-1] // 32, 32))[..., NIBBLE_ORDER].flatten(-2)
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def codes_of(q):
    nibbles = torch.stack([q.data & 15, q.data >> 4], -1).flatten(-2)
    places = [NIBBLE_ORDER.index(element) for element in range(32)]
    return nibbles.unflatten(-1, (nibbles.shape[-1] // 32, 32))[..., places].flatten(-2)[..., : q.k]


def for_each_element(q, grid):
    return grid.double().repeat_interleave(q.group_size or q.k, -1)[..., : q.k]


def steps(q):
    """Each element's whole scale, in float64."""
    powers = torch.tensor([2.0 ** (byte - 127) for byte in range(256)], dtype=torch.float64, device=q.data.device)
    scale = powers[q.scale.view(torch.uint8).long()] if q.scale.dtype == E8M0 else q.scale  # A GPU's `**` is inexact.
    return for_each_element(q, scale) * (1 if q.factor is None else q.factor.double())


def real(q):
    """The float64 values of any weight, or of a (gate, up) pair of them, one above the other."""
    if isinstance(q, tuple):
        return torch.cat([real(half) for half in q], -2)
    if not isinstance(q, gemm8.Quantized4):
        return tensors.real(q)
    if q.transposed:
        return real(q.mT).mT
    codes = codes_of(q)
    if q.format == "e2m1":
        return torch.tensor(E2M1_VALUES, dtype=torch.float64, device=codes.device)[codes.long()] * steps(q)
    return (codes.double() - (8 if q.zeros is None else for_each_element(q, q.zeros))) * steps(q)


def weight(shape, format, device, scale_layout=BY_GROUPS, codes=None):
    """[..., N, K] of random codes, in poisoned memory, that keeps its input's size. Integers' scales have any sign."""
    k = shape[-1]
    codes = torch.randint(16, shape, dtype=torch.uint8, device=device) if codes is None else codes
    grid = _grid(shape, format)
    size, zeros, factor = 0.25 / math.sqrt(max(k, 1)), None, None
    if format == MXFP4:
        scale = (uneven(grid, device, size).log2().round() + 127).to(torch.uint8).view(E8M0)
    elif format == NVFP4:
        scale, factor = uneven(grid, device, 100).to(E4M3), uneven((*shape[:-1], 1), device, size / 100)
    else:
        scale = (uneven(grid, device, size) * torch.randn(grid, device=device).sign()).to(format.scale_dtype)
    if format.name != "e2m1" and grid[-1] > 2:
        scale[..., ::5, 1] = 0
    if format.name == "uint4":
        zeros = place(torch.randint(16, grid, dtype=torch.uint8, device=device), scale_layout)
    return gemm8.Quantized4(
        place(packed(codes)), place(scale, scale_layout), format.name, format.group_size, k, zeros, factor
    )


def blank_weight(shape, format, device, scale_layout=BY_GROUPS):
    """One with that layout, for the planner."""
    grid, k = _grid(shape, format), shape[-1]
    zeros = blank(grid, torch.uint8, device, scale_layout) if format.name == "uint4" else None
    factor = blank((*shape[:-1], 1), FP32, device) if format == NVFP4 else None
    data = blank((*shape[:-1], 16 * ceil_div(k, 32)), torch.uint8, device)
    scale = blank(grid, format.scale_dtype, device, scale_layout)
    return gemm8.Quantized4(data, scale, format.name, format.group_size, k, zeros, factor)


def _grid(shape, format):
    return (*shape[:-1], ceil_div(shape[-1], format.group_size) if format.group_size else 1)
