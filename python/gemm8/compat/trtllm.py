"""TensorRT-LLM's low-latency FP8 product.

Each call reads two environment variables, both numbers up to 1:

- `TRTLLM_PDL_OVERLAP_RATIO` is `scaled_mm`'s `overlap`.
- `TRTLLM_PREFETCH_RATIO` is its `prefetch`. Setting it to anything but 0 also makes the promise of `constant_b`.
"""

import math
import os

import torch
from torch import Tensor

from gemm8 import Error, scaled_mm
from gemm8.compat._calls import check_matrices, drop_in
from gemm8.compat._scales import as_vector

__all__ = ["cutlass_scaled_mm", "cutlass_scaled_mm_out", "register_operator"]

_SCHEMA = "(Tensor mat_a, Tensor mat_b, Tensor scale_a, Tensor scale_b, Tensor? bias, ScalarType? out_dtype) -> Tensor"


@drop_in()
def cutlass_scaled_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`(mat_a * scale_a) @ (mat_b * scale_b) + bias`, in `mat_a`'s type by default."""
    return _multiply(mat_a, mat_b, scale_a, scale_b, bias, mat_a.dtype if out_dtype is None else out_dtype, None)


@drop_in()
def cutlass_scaled_mm_out(
    mat_a: Tensor,
    mat_b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    out: Tensor,
) -> Tensor:
    """The same, written to `out`."""
    return _multiply(mat_a, mat_b, scale_a, scale_b, bias, out_dtype, out)


def register_operator() -> None:
    """Defines `torch.ops.trtllm.cutlass_scaled_mm`, unless it exists. Import TensorRT-LLM first, if at all."""
    if not hasattr(torch.ops.trtllm, "cutlass_scaled_mm"):
        torch.library.define("trtllm::cutlass_scaled_mm", _SCHEMA)
        torch.library.impl("trtllm::cutlass_scaled_mm", "CompositeImplicitAutograd", cutlass_scaled_mm)


def _multiply(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    out: Tensor | None,
) -> Tensor:
    if a.dim() == 0 or b.dim() == 0:
        check_matrices(mat_a=a, mat_b=b)
    prefetch = _ratio("TRTLLM_PREFETCH_RATIO")
    return scaled_mm(
        a,
        b,
        as_vector(scale_a, a.shape[0]),
        as_vector(scale_b, b.shape[-1]),
        bias,
        out_dtype=out_dtype,
        out=out,
        constant_b=bool(prefetch),
        overlap=_ratio("TRTLLM_PDL_OVERLAP_RATIO"),
        prefetch=prefetch,
    )


def _ratio(variable: str) -> float | None:
    text = os.environ.get(variable)
    if not text:
        return None
    try:
        ratio = float(text)
    except ValueError:
        ratio = math.nan
    if not ratio <= 1:
        raise Error(f"{variable} is {text!r}. Use a number up to 1, or unset it.")
    return ratio
