"""8-bit matrix multiplication for PyTorch, on the CPU and CUDA devices."""

import importlib as _importlib
from types import ModuleType as _ModuleType

import torch as _torch  # noqa: F401 - first, so that the library shares its OpenMP runtime

from gemm8 import nn
from gemm8._core import version as __version__
from gemm8._error import Error
from gemm8._models.config import Gemm8Config
from gemm8._models.convert import convert
from gemm8._models.load import from_pretrained
from gemm8._models.samples import compare
from gemm8._ops.activations import clamped_swiglu
from gemm8._ops.experts import grouped_mm, moe
from gemm8._ops.layers import linear, mlp
from gemm8._ops.matmul import explain, scaled_mm
from gemm8._ops.norms import LayerNorm, RmsNorm
from gemm8._ops.quantize import dequantize, quantize, rms_norm_quantize
from gemm8._ops.quantized import Quantized, Quantized4
from gemm8._ops.settings import configure
from gemm8._tuning import autotune

__all__ = [
    "Error",
    "Gemm8Config",
    "LayerNorm",
    "Quantized",
    "Quantized4",
    "RmsNorm",
    "__version__",
    "autotune",
    "clamped_swiglu",
    "compare",
    "configure",
    "convert",
    "dequantize",
    "explain",
    "from_pretrained",
    "grouped_mm",
    "linear",
    "mlp",
    "moe",
    "nn",
    "quantize",
    "rms_norm_quantize",
    "scaled_mm",
]


def __getattr__(name: str) -> _ModuleType:
    if name in ("compat", "training"):
        return _importlib.import_module(f"gemm8.{name}")
    raise AttributeError(f"module 'gemm8' has no attribute {name!r}")
