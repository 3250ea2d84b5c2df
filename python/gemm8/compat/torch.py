"""PyTorch's FP8 product."""

import torch
from torch import Tensor

from gemm8 import scaled_mm

__all__ = ["_scaled_mm"]


def _scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """`(a * scale_a) @ (b * scale_b) + bias`, in `a`'s type by default. `scale_result` multiplies an FP8 result."""
    out_dtype = a.dtype if out_dtype is None else out_dtype
    is_fp8 = out_dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
    return scaled_mm(
        a,
        b,
        scale_a,
        scale_b,
        bias,
        out_dtype=out_dtype,
        out_scale=scale_result.float().reciprocal() if is_fp8 and scale_result is not None else None,
        accumulate="fast" if use_fast_accum else "precise",
    )
