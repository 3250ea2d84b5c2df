"""`linear` and `mlp` for modules: they promise that the weights are constant, and make it true first.

The check is inside the operators, so that compiled code makes it on every call too.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from gemm8 import _core
from gemm8._ops.layers import empty_linear, empty_mlp
from gemm8._ops.operator import Function, Operator, parameters_of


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


def _promising(function: Function, fake: Callable[[SimpleNamespace], Any], *weights: str) -> Operator:
    """An operator that fills in the function's last argument, which is the promise, from the state of `weights`."""
    *names, promise = parameters_of(function)
    weight_positions = [names.index(name) for name in weights]

    def call(route: _core.Route, arguments: tuple[Any, ...]) -> Any:
        constant = all([settle(arguments[position]) for position in weight_positions])  # noqa: C419 - faster
        return function(route, (*arguments, constant))

    call.__name__ = function.__name__
    return Operator(f"module_{function.__name__}", call, "Tensor", fake, without=(promise,))


LINEAR = _promising(_core.linear, empty_linear, "weight", "weight_scale", "second_weight", "second_scale")
MLP = _promising(_core.mlp, empty_mlp, "up", "up_scale", "second_up", "second_scale", "down", "down_scale")
