"""`linear` and `mlp` for modules: they promise that the weights are constant, and make it true first.

The check is inside the operators, so that compiled code makes it on every call too.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemm8 import _core
from gemm8._ops.layers import LINEAR_PARAMETERS, MLP_PARAMETERS, empty_linear, empty_mlp
from gemm8._ops.operator import Operator

_Function = Callable[[_core.Route, tuple[Any, ...]], Any]


def settle(tensor: Any) -> bool:
    """Waits for the device if `tensor` was written since it was last here. False if it cannot be vouched for."""
    if type(tensor) is not Tensor or tensor.is_inference():  # An inference tensor does not count its writes.
        return tensor is None
    state = tensor._version, tensor.data_ptr()
    if getattr(tensor, "_gemm8_settled", None) != state:
        if not _synchronize(tensor.device):
            return False
        tensor._gemm8_settled = state  # type: ignore[attr-defined]
    return True


def _synchronize(device: torch.device) -> bool:
    if device.type == "cuda":
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                return False
            torch.cuda.synchronize()
    return True


def _promising(function: _Function, *weight_positions: int) -> _Function:
    def call(route: _core.Route, arguments: tuple[Any, ...]) -> Any:
        constant = all([settle(arguments[position]) for position in weight_positions])  # noqa: C419 - faster
        return function(route, (*arguments, constant))

    call.__name__ = function.__name__
    return call


LINEAR = Operator("module_linear", _promising(_core.linear, 2, 3, 4, 5), LINEAR_PARAMETERS, "Tensor", empty_linear)
MLP = Operator("module_mlp", _promising(_core.mlp, 2, 3, 4, 5, 8, 9), MLP_PARAMETERS, "Tensor", empty_mlp)
