"""The ways into and out of 8 and 4 bits."""

from types import SimpleNamespace
from typing import Literal

import torch
from torch import Tensor

from gemm8 import _core
from gemm8._error import Error
from gemm8._ops.operator import Operator
from gemm8._ops.quantized import (
    FOUR_BIT_FORMATS,
    GROUP,
    Quantized,
    Quantized4,
    as_quantized,
    empty_groups,
    group_count,
    row_bytes,
)

Scaling = Literal["tensor", "row", "group", "block"]


def quantize(
    x: Tensor,
    scaling: Scaling = "row",
    dtype: torch.dtype = torch.float8_e4m3fn,
    *,
    scale: Tensor | float | None = None,
    power_of_two: bool = False,
    amax_limit: float | None = None,
    out: Tensor | None = None,
    group_size: int | None = None,
    search_clipping: bool = False,
) -> Quantized:
    """Rounds `x / scale` to nearest even in 8 or 4 bits. Finite values saturate. K is the last axis.

    4 bits are for weights [..., N, K], and give a `Quantized4`. They take "group" or, for integers, "row".

    Args:
        x: float32, bfloat16 or float16.
        scaling: What shares a scale: the whole tensor, a row, a group of 128 along a row, or a block of 128 x 128.
        dtype: float8_e4m3fn, float8_e5m2 or int8; or int4, uint4 (with zero points) or float4_e2m1fn_x2.
        scale: A static scale, in place of the one computed from the largest finite magnitude. Its shape, not
            `scaling`, says what shares it.
        power_of_two: Rounds a computed scale up to a power of two.
        amax_limit: Caps the magnitude that a scale is computed from.
        out: Receives the stored values. It needs a static scale, and has the shape of `x` and the type `dtype`.
        group_size: For 4 bits. Integers take 32, 64 or, by default, 128. Floats take 16 (NVFP4) or, by default, 32
            (MXFP4).
        search_clipping: For 4 bits: tries narrower ranges for each group, and keeps the one with the least error.
    """
    if isinstance(dtype, torch.dtype) and dtype in FOUR_BIT_FORMATS:
        if scale is not None or power_of_two or amax_limit is not None or out is not None:
            raise Error(
                f"gemm8.quantize: dtype is {dtype}, which takes no scale, power_of_two, amax_limit or out. "
                "Leave them unset, or pack codes of your own with gemm8.Quantized4.from_codes."
            )
        size, name = checked_group_size("quantize", scaling, dtype, group_size), FOUR_BIT_FORMATS[dtype]
        return four_bit_weight(_QUANTIZE_4BIT.call(x, name, size or 0, search_clipping), name, size, x.shape[-1])
    if search_clipping or group_size not in (None, GROUP):
        raise Error(
            f"gemm8.quantize: dtype is {dtype}, whose groups are of 128 and never clipped. "
            "Leave group_size and search_clipping unset, or use 4 bits."
        )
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


def four_bit_weight(results: list[Tensor], name: str, group_size: int | None, k: int) -> Quantized4:
    """From the operator's results."""
    data, scales, *third = results
    zeros, factor = third[0] if name == "uint4" else None, third[0] if group_size == 16 else None
    return Quantized4(data, scales, name, group_size, k, zeros, factor)


def group_sizes(dtype: torch.dtype) -> tuple[int, ...]:
    """Of a 4-bit type, with the default first."""
    return (32, 16) if dtype == torch.float4_e2m1fn_x2 else (128, 64, 32)


def checked_group_size(function: str, scaling: Scaling, dtype: torch.dtype, group_size: int | None) -> int | None:
    """For a 4-bit type. None stands for a whole row."""
    is_float = dtype == torch.float4_e2m1fn_x2
    if scaling == "row" and group_size is None and not is_float:
        return None
    if scaling != "group":
        way_out = "Use 'group'." if is_float else "Use 'group', or 'row' without a group_size."
        raise Error(f"gemm8.{function}: scaling is {scaling!r}, but the weight is to be {dtype}. {way_out}")
    sizes = group_sizes(dtype)
    if group_size is not None and (not isinstance(group_size, int) or group_size not in sizes):
        raise Error(f"gemm8.{function}: group_size is {group_size!r}, but {dtype} takes one of {sorted(sizes)}.")
    return sizes[0] if group_size is None else group_size


def dequantize(q: Quantized, dtype: torch.dtype = torch.float32) -> Tensor:
    """The real values, such as `q.data * q.scale`, in float32, bfloat16 or float16."""
    if not isinstance(q, Quantized):
        raise Error(f"gemm8.dequantize: q has type {type(q).__name__}. Use a gemm8.Quantized.")
    out: Tensor = _DEQUANTIZE.call(q.data, q._groups() if isinstance(q, Quantized4) else q.scale, dtype)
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


def empty_quantized(x: Tensor, scaling: Scaling, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Results with the shapes and strides that the binding allocates, for sizes that may be symbolic."""
    shape = [1] * x.dim() if scaling == "tensor" else [*x.shape[:-1], 1]
    order = list(range(x.dim()))
    if scaling in ("group", "block"):
        shape[-1] = group_count(x.shape[-1], GROUP)
    if scaling == "block" and x.dim() >= 2:
        shape[-2] = group_count(x.shape[-2], GROUP)
    if scaling == "group":
        order = order[-1:] + order[:-1]
    return x.new_empty(x.shape, dtype=dtype), torch.empty_permuted(shape, order, dtype=torch.float32, device=x.device)


def empty_4bit(x: Tensor, name: str, group_size: int | None) -> list[Tensor]:
    """The same for a 4-bit weight."""
    grid = [*x.shape[:-1], group_count(x.shape[-1], group_size)]
    if name == "e2m1":
        scale_dtype = torch.float8_e4m3fn if group_size == 16 else torch.float8_e8m0fnu
    else:
        scale_dtype = torch.float16 if x.dtype == torch.float16 else torch.bfloat16
    results = [
        x.new_empty((*x.shape[:-1], row_bytes(x.shape[-1])), dtype=torch.uint8),
        empty_groups(x, grid, scale_dtype),
    ]
    if name == "uint4":
        results.append(empty_groups(x, grid, torch.uint8))
    if group_size == 16:
        results.append(x.new_empty((*x.shape[:-2], 1, 1), dtype=torch.float32))
    return results


def _empty_real(call: SimpleNamespace) -> Tensor:
    empty: Tensor = call.data.new_empty(as_quantized(call.data, call.scale).shape, dtype=call.dtype)
    return empty


def _empty_norm(call: SimpleNamespace) -> tuple[Tensor, Tensor]:
    return empty_quantized(call.x, call.scaling, torch.float8_e4m3fn)


_QUANTIZE = Operator(
    "quantize",
    _core.quantize,
    "(Tensor, Tensor)",
    lambda call: empty_quantized(call.x, call.scaling, call.dtype),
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
_DEQUANTIZE = Operator("dequantize", _core.dequantize, "Tensor", _empty_real)
_QUANTIZE_4BIT = Operator(
    "quantize_4bit", _core.quantize_4bit, "Tensor[]", lambda call: empty_4bit(call.x, call.format, call.group_size)
)
_RMS_NORM_QUANTIZE = Operator(
    "rms_norm_quantize", _core.rms_norm_quantize, "(Tensor, Tensor)", _empty_norm, without=("residual",)
)
_ADD_RMS_NORM_QUANTIZE = Operator("add_rms_norm_quantize", _core.rms_norm_quantize, "(Tensor, Tensor)", _empty_norm)
