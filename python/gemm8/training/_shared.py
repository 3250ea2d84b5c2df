"""Layers that are given the same tensor, as attention's three and a gated MLP's two are, cast it once.

The last cast is remembered until its tensor dies, another is cast, or a backward pass starts. The compiler merges equal
casts by itself.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemm8._ops.quantize import Scaling
from gemm8.training._cast import BothWays, quantize_both_ways


class _Remembered(NamedTuple):
    source: "weakref.ref[Tensor]"
    conditions: tuple[Any, ...]
    users: set[int]  # the weights that it has met
    cast: BothWays


_last: _Remembered | None = None


def cast_once(x: Tensor, rows: Tensor, weight: Tensor, scaling: Scaling, columns: bool) -> BothWays | None:
    """The cast of `rows`, which is `x` as a matrix. None where it cannot be shared."""
    global _last
    if torch.compiler.is_compiling() or not torch.is_grad_enabled() or type(x) is not Tensor or x.is_inference():
        return None
    capturing = x.is_cuda and torch.cuda.is_current_stream_capturing()
    if capturing and x.is_leaf:  # Another graph may hold the first cast, and be replayed at other times.
        return None
    stream = torch._C._cuda_getCurrentRawStream(x.get_device()) if x.is_cuda else None
    conditions, last = (x._version, scaling, columns, stream, capturing), _last
    # A layer that comes again has begun another step, and its input may have been refilled behind PyTorch's back.
    if last is None or last.source() is not x or last.conditions != conditions or id(weight) in last.users:
        _last = last = None  # frees its memory for the new one
        cast = quantize_both_ways(rows.detach(), scaling, columns=columns)
        _last = last = _Remembered(weakref.ref(x, forget), conditions, set(), cast)
    last.users.add(id(weight))
    return last.cast


def forget(_: object = None) -> None:
    global _last
    _last = None
