"""An activation as a pass of its own, forward and backward. A gated one takes [M, 2N] with the gate first."""

from types import SimpleNamespace

import torch
from torch import Tensor

from gemm8 import _core
from gemm8._ops.activations import is_gated
from gemm8._ops.operands import Activation
from gemm8._ops.operator import Operator


def activate(
    x: Tensor, activation: Activation | None, row_factors: Tensor | None = None, *, interleaved: bool = False
) -> Tensor:
    """`activation(x) * row_factors[:, None]`, rounded once."""
    out: Tensor = _ACTIVATE.call(x, None, activation, interleaved, row_factors, None)[0]
    return out


def activate_backward(
    grad: Tensor,
    x: Tensor,
    activation: Activation | None,
    row_factors: Tensor | None = None,
    *,
    up: Tensor | None = None,
    interleaved: bool = False,
) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and of any factors. With `up`, `x` is the gate alone, and the first result holds both's."""
    grad_x, grad_factors = _ACTIVATE.call(x, up, activation, interleaved, row_factors, grad)
    return grad_x, grad_factors


def _empty(call: SimpleNamespace) -> tuple[Tensor, Tensor]:
    (rows, width), backward = call.x.shape, call.gradient is not None
    if backward and call.up is not None:
        width = width * 2
    elif not backward and call.up is None and is_gated(call.activation):
        width = width // 2
    factors = rows if backward and call.row_factors is not None else 0
    return call.x.new_empty(rows, width), call.x.new_empty(factors, dtype=torch.float32)


_ACTIVATE = Operator("activate", _core.activate, "(Tensor, Tensor)", _empty)
