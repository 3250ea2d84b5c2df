"""8-bit tensors with their scales, and the ways into and out of them."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Literal

import torch
from torch import Tensor

from gemm8 import _core
from gemm8._error import Error
from gemm8._ops.operator import Operator

Scaling = Literal["tensor", "row", "group", "block"]

_GROUP = 128


@dataclass(frozen=True)
class Quantized:
    """An e4m3, e5m2 or int8 tensor that stands for `data * scale`. The scale is float32, with the rank of `data`."""

    __module__ = "gemm8"

    data: Tensor
    scale: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @property
    def mT(self) -> "Quantized":  # noqa: N802 - PyTorch's name
        """The same memory with the last two axes swapped."""
        if self.scale.dim() >= 2:
            return Quantized(self.data.mT, self.scale.mT)
        return Quantized(self.data.mT, self.scale.reshape(1, -1))  # A flat scale has one element, or one for each row.

    def to(self, device: torch.device | str | int) -> "Quantized":
        return Quantized(self.data.to(device=device), self.scale.to(device=device))


torch.export.register_dataclass(Quantized, serialized_type_name="gemm8.Quantized")
torch.serialization.add_safe_globals([Quantized])


def quantize(
    x: Tensor,
    scaling: Scaling = "row",
    dtype: torch.dtype = torch.float8_e4m3fn,
    *,
    scale: Tensor | float | None = None,
    power_of_two: bool = False,
    amax_limit: float | None = None,
    out: Tensor | None = None,
) -> Quantized:
    """Rounds `x / scale` to nearest even in 8 bits. Finite values saturate. K is the last axis.

    Args:
        x: float32, bfloat16 or float16.
        scaling: What shares a scale: the whole tensor, a row, a group of 128 along a row, or a block of 128 x 128.
        dtype: float8_e4m3fn, float8_e5m2 or int8.
        scale: A static scale, in place of the one computed from the largest finite magnitude. Its shape, not
            `scaling`, says what shares it.
        power_of_two: Rounds a computed scale up to a power of two.
        amax_limit: Caps the magnitude that a scale is computed from.
        out: Receives the stored values. It needs a static scale, and has the shape of `x` and the type `dtype`.
    """
    if scale is None and out is None:
        return Quantized(*_QUANTIZE.call(x, scaling, dtype, power_of_two, amax_limit))
    if scale is None:
        raise Error("gemm8.quantize: out is given, but there is no static scale. Pass scale, or leave out unset.")
    if out is None:
        out = _QUANTIZE_STATIC.call(x, scaling, dtype, power_of_two, amax_limit, scale)
    else:
        _QUANTIZE_OUT.call(x, scaling, dtype, power_of_two, amax_limit, scale, out)
    if not isinstance(scale, Tensor):
        scale = x.new_full((1,) * x.dim(), scale, dtype=torch.float32)
    elif scale.dim() != x.dim():  # one element, or one for each row
        scale = scale.reshape(scale.numel(), *(1,) * (x.dim() - 1))
    return Quantized(out, scale.float())


def dequantize(q: Quantized, dtype: torch.dtype = torch.float32) -> Tensor:
    """`q.data * q.scale` in float32, bfloat16 or float16."""
    if not isinstance(q, Quantized):
        raise Error(f"gemm8.dequantize: q has type {type(q).__name__}. Use a gemm8.Quantized.")
    out: Tensor = _DEQUANTIZE.call(q.data, q.scale, dtype)
    return out


def rms_norm_quantize(
    x: Tensor, weight: Tensor, eps: float = 1e-6, scaling: Scaling = "row", *, residual: Tensor | None = None
) -> Quantized:
    """Quantises `x / sqrt(mean(x**2) + eps) * weight` to e4m3. The norm runs along the last axis, in float32.

    With `residual`, it first does `residual += x` in place, and the norm is that of the stored sum.
    """
    if residual is None:
        return Quantized(*_RMS_NORM_QUANTIZE.call(x, weight, eps, scaling))
    return Quantized(*_ADD_RMS_NORM_QUANTIZE.call(x, weight, eps, scaling, residual))


def _empty_quantized(x: Tensor, scaling: Scaling, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Results with the shapes and strides that the binding allocates, for sizes that may be symbolic."""
    shape = [1] * x.dim() if scaling == "tensor" else [*x.shape[:-1], 1]
    order = list(range(x.dim()))
    if scaling in ("group", "block"):
        shape[-1] = (x.shape[-1] + _GROUP - 1) // _GROUP
    if scaling == "block" and x.dim() >= 2:
        shape[-2] = (x.shape[-2] + _GROUP - 1) // _GROUP
    if scaling == "group":
        order = order[-1:] + order[:-1]
    return x.new_empty(x.shape, dtype=dtype), torch.empty_permuted(shape, order, dtype=torch.float32, device=x.device)


def _empty_norm(call: SimpleNamespace) -> tuple[Tensor, Tensor]:
    return _empty_quantized(call.x, call.scaling, torch.float8_e4m3fn)


_QUANTIZE = Operator(
    "quantize",
    _core.quantize,
    "(Tensor, Tensor)",
    lambda call: _empty_quantized(call.x, call.scaling, call.dtype),
    without=("scale", "out"),
)
_QUANTIZE_STATIC = Operator(
    "quantize_static",
    _core.quantize,
    "Tensor",
    lambda call: call.x.new_empty(call.x.shape, dtype=call.dtype),
    without=("out",),
)
_QUANTIZE_OUT = Operator("quantize_out", _core.quantize, "()", lambda _: None)
_DEQUANTIZE = Operator(
    "dequantize", _core.dequantize, "Tensor", lambda call: call.data.new_empty(call.data.shape, dtype=call.dtype)
)
_RMS_NORM_QUANTIZE = Operator(
    "rms_norm_quantize", _core.rms_norm_quantize, "(Tensor, Tensor)", _empty_norm, without=("residual",)
)
_ADD_RMS_NORM_QUANTIZE = Operator("add_rms_norm_quantize", _core.rms_norm_quantize, "(Tensor, Tensor)", _empty_norm)
