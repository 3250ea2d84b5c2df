"""vLLM's CUTLASS product."""

import torch
from torch import Tensor

from gemm8 import scaled_mm
from gemm8.compat._scales import as_vector

__all__ = ["cutlass_scaled_mm"]


def cutlass_scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """`(a * scale_a) @ (b * scale_b) + bias` for e4m3 or int8 operands. All but the last axis of `a` count as rows."""
    if a.dim() > 2:
        row_scales = scale_a.flatten(0, -2) if scale_a.dim() > 2 else scale_a
        out = cutlass_scaled_mm(a.flatten(0, -2), b, row_scales, scale_b, out_dtype, bias)
        return out.view(*a.shape[:-1], out.shape[-1])
    return scaled_mm(a, b, scale_a, as_vector(scale_b, b.shape[-1]), bias, out_dtype=out_dtype)
