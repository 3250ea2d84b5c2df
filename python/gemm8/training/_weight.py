"""A weight's two casts: its rows for the output, and in backward its columns for the input's gradient."""

from types import SimpleNamespace

import torch
from torch import Tensor

from gemm8 import _core
from gemm8._ops.operator import Operator
from gemm8._ops.quantize import Scaling
from gemm8._ops.quantized import Quantized
from gemm8.training._cast import empty_way
from gemm8.training._recipe import E4M3


def cast_rows(weight: Tensor, scaling: Scaling, for_backward: bool) -> tuple[Quantized, Tensor | None]:
    """`quantize(weight)` of [N, K] or [E, N, K], and any scales that spare `cast_columns` a read."""
    turned = is_turned(weight)
    surveys = scaling == "row" and for_backward and not turned
    data, scale, column_scales = _CAST.call(weight.mT if turned else weight, scaling, turned, surveys, None)
    return Quantized(data, scale), scale if scaling == "tensor" else column_scales if surveys else None


def cast_columns(weight: Tensor, scaling: Scaling, known_scale: Tensor | None) -> Quantized:
    """`quantize(weight.mT)`."""
    turned = is_turned(weight)
    data, scale, _ = _CAST.call(weight.mT if turned else weight, scaling, not turned, False, known_scale)
    return Quantized(data, scale if known_scale is None else known_scale)


def is_turned(weight: Tensor) -> bool:
    """Whether it is a view of a parameter that has K before N. A cast reads along the contiguous axis."""
    return weight.stride(-1) != 1 and weight.stride(-2) == 1


def _empty(call: SimpleNamespace) -> tuple[Tensor, ...]:
    x: Tensor = call.x
    column_scales = x.new_empty((*x.mT.shape[:-1], 1) if call.column_scales else 0, dtype=torch.float32)
    return *empty_way(x.mT if call.by_columns else x, call.scaling, E4M3, scaled=call.scale is None), column_scales


_CAST = Operator("quantize_weight", _core.quantize_weight, "(Tensor, Tensor, Tensor)", _empty)
