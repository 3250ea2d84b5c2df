"""The fused cast. FP8 products sum along the contiguous axis, and training sums each matrix along both of its axes."""

from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from gemm8 import _core
from gemm8._ops.operator import Operator
from gemm8._ops.quantize import Quantized, Scaling, _empty_quantized

_ROW_ALIGNMENT = 128


class BothWays(NamedTuple):
    """What was not asked for holds tensors of shape [0]."""

    rows: Quantized  # quantize(x)
    columns: Quantized  # quantize(x.mT)
    column_sums: Tensor  # float32


def quantize_both_ways(
    x: Tensor,
    scaling: Scaling = "tensor",
    dtype: torch.dtype = torch.float8_e4m3fn,
    *,
    power_of_two: bool = False,
    rows: bool = True,
    columns: bool = True,
    column_sums: bool = False,
    scale: Tensor | None = None,
    amax: Tensor | None = None,
) -> BothWays:
    """Quantises a matrix and its transpose, with rows padded so that no product repacks them.

    A static `scale` of [1, 1] replaces `scaling`. With one, `amax` is raised to the largest finite magnitude in `x`.
    """
    shared = (x, scaling, dtype, power_of_two, rows, columns, column_sums, scale)
    results = _CAST.call(*shared) if amax is None else _CAST_AMAX.call(*shared, amax)
    rows_data, rows_scale, columns_data, columns_scale, sums = results
    if scale is not None:
        rows_scale = columns_scale = scale
    return BothWays(Quantized(rows_data, rows_scale), Quantized(columns_data, columns_scale), sums)


def _empty_one_way(call: SimpleNamespace, x: Tensor, wanted: bool) -> tuple[Tensor, Tensor]:
    data, scale = x.new_empty(0, dtype=call.dtype), x.new_empty(0, dtype=torch.float32)
    if wanted:
        pitch = (torch.sym_max(x.shape[1], 1) + _ROW_ALIGNMENT - 1) // _ROW_ALIGNMENT * _ROW_ALIGNMENT
        data = x.new_empty_strided(x.shape, (pitch, 1), dtype=call.dtype)
        if call.scale is None:
            _, scale = _empty_quantized(x, call.scaling, call.dtype)
    return data, scale


def _empty_both_ways(call: SimpleNamespace) -> tuple[Tensor, ...]:
    x: Tensor = call.x
    sums = x.new_empty(x.shape[1] if call.column_sums else 0, dtype=torch.float32)
    return *_empty_one_way(call, x, call.by_rows), *_empty_one_way(call, x.mT, call.by_columns), sums


_RETURNS = "(Tensor, Tensor, Tensor, Tensor, Tensor)"
_CAST = Operator("quantize_both_ways", _core.quantize_both_ways, _RETURNS, _empty_both_ways, without=("amax",))
_CAST_AMAX = Operator("quantize_both_ways_amax", _core.quantize_both_ways, _RETURNS, _empty_both_ways)
