"""8-bit matrix multiplication for PyTorch, on the CPU and CUDA devices."""

import torch as _torch  # noqa: F401 - first, so that the library shares its OpenMP runtime

from gemm8._core import version as __version__
from gemm8._error import Error
from gemm8._layers import linear, mlp
from gemm8._matmul import explain, scaled_mm
from gemm8._quantize import Quantized, dequantize, quantize, rms_norm_quantize

__all__ = [
    "Error",
    "Quantized",
    "__version__",
    "dequantize",
    "explain",
    "linear",
    "mlp",
    "quantize",
    "rms_norm_quantize",
    "scaled_mm",
]
