"""The fused cast. FP8 products sum along the contiguous axis, and training sums each matrix along both of its axes."""

from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from gemm8 import _core
from gemm8._ops.operator import Operator
from gemm8._ops.quantize import Scaling, empty_quantized
from gemm8._ops.quantized import Quantized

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
    history: Tensor | None = None,
) -> BothWays:
    """Quantises a matrix and its transpose, with rows padded so that no product repacks them.

    A static `scale` of [1, 1] replaces `scaling`. With one, `amax` is raised to the largest finite magnitude in `x`.
    With a `history` too, which needs `amax`, the scale is measured for as long as that holds only zeros.
    """
    shared = (x, scaling, dtype, power_of_two, rows, columns, column_sums, scale)
    if history is not None:
        return _both_ways(*_CAST_DELAYED.call(*shared, amax, history))
    cast = _both_ways(*(_CAST.call(*shared) if amax is None else _CAST_AMAX.call(*shared, amax)))
    if scale is None:
        return cast
    return BothWays(Quantized(cast.rows.data, scale), Quantized(cast.columns.data, scale), cast.column_sums)


def quantize_segments(
    x: Tensor,
    offsets: Tensor,
    scaling: Scaling,
    dtype: torch.dtype = torch.float8_e4m3fn,
    *,
    source_rows: Tensor | None = None,
    rows: bool = True,
    columns: bool = True,
    column_sums: bool = False,
) -> tuple[BothWays, Tensor]:
    """`quantize_both_ways` of `x[source_rows]`, in which each segment of the rows has its own column scales and sums.

    In `columns`, zeros pad each segment to a multiple of 128, and the second result says where each then ends. What
    lies past the last segment is undefined.
    """
    results = _CAST_SEGMENTS.call(x, scaling, dtype, rows, columns, column_sums, offsets, source_rows)
    return _both_ways(*results[:-1]), results[-1]


def _both_ways(rows: Tensor, row_scale: Tensor, columns: Tensor, column_scale: Tensor, sums: Tensor) -> BothWays:
    return BothWays(Quantized(rows, row_scale), Quantized(columns, column_scale), sums)


def _whole_lines(size: int) -> int:
    return (size + _ROW_ALIGNMENT - 1) // _ROW_ALIGNMENT * _ROW_ALIGNMENT


def empty_way(
    x: Tensor, scaling: Scaling, dtype: torch.dtype, wanted: bool = True, scaled: bool = True
) -> tuple[Tensor, Tensor]:
    """The data and the scales of a matrix or a stack, as the binding allocates them."""
    data, scale = x.new_empty(0, dtype=dtype), x.new_empty(0, dtype=torch.float32)
    if wanted:
        pitch = _whole_lines(torch.sym_max(x.shape[-1], 1))
        strides = (pitch, 1) if x.dim() == 2 else (pitch * torch.sym_max(x.shape[1], 1), pitch, 1)
        data = x.new_empty_strided(x.shape, strides, dtype=dtype)
        if scaled:
            _, scale = empty_quantized(x, scaling, dtype)
    return data, scale


def _empty_both_ways(call: SimpleNamespace) -> tuple[Tensor, ...]:
    x: Tensor = call.x
    scaled = call.scale is None or hasattr(call, "history")
    return (
        *empty_way(x, call.scaling, call.dtype, call.by_rows, scaled),
        *empty_way(x.mT, call.scaling, call.dtype, call.by_columns, scaled),
        x.new_empty(x.shape[1] if call.column_sums else 0, dtype=torch.float32),
    )


def _empty_segments(call: SimpleNamespace) -> tuple[Tensor, ...]:
    x: Tensor = call.x
    count, m, k = call.offsets.shape[0], (x if call.source_rows is None else call.source_rows).shape[0], x.shape[1]
    padded = x.new_empty(k, _whole_lines(m + (_ROW_ALIGNMENT - 1) * count))
    columns, column_scale = empty_way(padded, call.scaling, call.dtype, call.by_columns)
    if call.by_columns and call.scaling == "row":
        column_scale = x.new_empty(count, k, 1, dtype=torch.float32)
    return (
        *empty_way(x.new_empty(m, k), call.scaling, call.dtype, call.by_rows),
        columns,
        column_scale,
        x.new_empty((count, k) if call.column_sums else 0, dtype=torch.float32),
        x.new_empty(count, dtype=torch.int32),
    )


_RETURNS = "(Tensor, Tensor, Tensor, Tensor, Tensor)"
_CAST = Operator("quantize_both_ways", _core.quantize_both_ways, _RETURNS, _empty_both_ways, ("amax", "history"))
_CAST_AMAX = Operator("quantize_both_ways_amax", _core.quantize_both_ways, _RETURNS, _empty_both_ways, ("history",))
_CAST_DELAYED = Operator("quantize_both_ways_delayed", _core.quantize_both_ways, _RETURNS, _empty_both_ways)
_CAST_SEGMENTS = Operator(
    "quantize_segments", _core.quantize_segments, "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)", _empty_segments
)
