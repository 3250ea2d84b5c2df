"""The names of `nanotron.fp8` and its modules.

A scale here multiplies on the way into FP8, so it is the reciprocal of gemm8's.
"""

from gemm8.compat.nanotron._linear import FP8Linear, fp8_matmul_kernel
from gemm8.compat.nanotron._meta import DTypes, FP8Meta, update_scaling_factor
from gemm8.compat.nanotron._te import DType
from gemm8.compat.nanotron._tensor import FP8Parameter, FP8Tensor, convert_tensor_from_fp8, convert_tensor_to_fp8

__all__ = [
    "DType",
    "DTypes",
    "FP8Linear",
    "FP8Meta",
    "FP8Parameter",
    "FP8Tensor",
    "convert_tensor_from_fp8",
    "convert_tensor_to_fp8",
    "fp8_matmul_kernel",
    "update_scaling_factor",
]
