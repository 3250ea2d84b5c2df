"""Formats and scales."""

import enum
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gemm8 import Error
from gemm8.compat._calls import DropInAssertionError, check_device, drop_in
from gemm8.compat.nanotron import _te

# Within this, a power of two and its reciprocal are both normal float32 numbers.
_LARGEST_EXPONENT = 126


class DTypes(enum.Enum):
    __module__ = "gemm8.compat.nanotron"

    FP8E4M3 = "FP8E4M3"
    FP8E5M2 = "FP8E5M2"
    KFLOAT16 = "KFLOAT16"


_FP8 = {DTypes.FP8E4M3: torch.float8_e4m3fn, DTypes.FP8E5M2: torch.float8_e5m2}
_TE_NAMES = {DTypes.FP8E4M3: "kFloat8E4M3", DTypes.FP8E5M2: "kFloat8E5M2", DTypes.KFLOAT16: "kFloat16"}


def fp8_dtype(dtype: DTypes) -> torch.dtype:
    if dtype not in _FP8:
        raise Error(f"dtype is {dtype}. Use DTypes.FP8E4M3 or DTypes.FP8E5M2.")
    return _FP8[dtype]


def _largest(dtype: DTypes) -> float:
    return torch.finfo(torch.float16 if dtype is DTypes.KFLOAT16 else fp8_dtype(dtype)).max


@dataclass
class FP8Meta:
    """stored value = real value * scale"""

    __module__ = "gemm8.compat.nanotron"

    amax: Tensor
    scale: Tensor
    dtype: DTypes

    @property
    def te_dtype(self) -> Any:
        """Transformer Engine's name for `dtype` if that is installed, else the same member of `DType`."""
        return getattr(_te.dtypes(), _TE_NAMES[self.dtype])

    @property
    def fp8_max(self) -> float:
        return _largest(self.dtype)

    @property
    def inverse_scale(self) -> Tensor:
        return torch.as_tensor(self.scale, dtype=torch.float32).reciprocal()


@drop_in(DropInAssertionError)
def update_scaling_factor(amax: Tensor, scaling_factor: Tensor, dtype: DTypes, margin: float = 0) -> Tensor:
    """`2 ** (floor(log2(fp8_max / amax)) - margin)`, or `scaling_factor` where `amax` is zero or not finite."""
    if amax.is_complex():
        raise Error(f"amax is {amax.dtype}. Use torch.float32.")
    if isinstance(scaling_factor, Tensor) and (scaling_factor.dim() or not scaling_factor.is_cpu):
        check_device("scaling_factor", scaling_factor, amax)
    # A rounded quotient or logarithm would be off by one next to a power of two.
    top_fraction, top_exponent = math.frexp(_largest(dtype))
    fraction, exponent = torch.frexp(amax.double())
    room = top_exponent - exponent.double() - (fraction > top_fraction).double() - margin
    scale = (2.0 ** room.clamp(-_LARGEST_EXPONENT, _LARGEST_EXPONENT)).float()
    return torch.where(amax.isfinite() & (amax > 0), scale, scaling_factor)
