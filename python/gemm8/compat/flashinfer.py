"""FlashInfer's batched FP8 product."""

import torch
from torch import Tensor

from gemm8 import Error, scaled_mm
from gemm8.compat._calls import drop_in

__all__ = ["bmm_fp8"]

_BACKENDS = ("cublas", "cudnn", "cutlass", "cute-dsl", "auto")


@drop_in()
def bmm_fp8(
    A: Tensor,  # noqa: N803 - FlashInfer's names
    B: Tensor,  # noqa: N803
    A_scale: Tensor,  # noqa: N803
    B_scale: Tensor,  # noqa: N803
    dtype: torch.dtype,
    out: Tensor | None = None,
    backend: str = "cublas",
) -> Tensor:
    """`(A * A_scale) @ (B * B_scale)` for A [b, m, k] and B [b, k, n], with fast accumulation.

    Every `backend` runs gemm8's own plan.
    """
    if backend not in _BACKENDS:
        raise Error(f"backend is {backend!r}. Use one of {_BACKENDS}.")
    return scaled_mm(A, B, A_scale, B_scale, out_dtype=dtype, out=out, accumulate="fast")
