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
from gemm8._ops.norms import NORM_PARAMETERS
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


def _promising(
    function: Function, fake: Callable[[SimpleNamespace], Any], promise: str, *weights: str
) -> tuple[Operator, Operator]:
    """Operators without and with a norm, which fill in the function's `promise` from the state of `weights`.

    Their callers leave the promise off the end, or pass None for it before a norm's arguments.
    """
    names = list(parameters_of(function))
    place, weight_positions = names.index(promise), [names.index(name) for name in weights]

    def call(route: _core.Route, arguments: tuple[Any, ...]) -> Any:
        constant = all([settle(arguments[position]) for position in weight_positions])  # noqa: C419 - faster
        return function(route, (*arguments[:place], constant, *arguments[place + 1 :]))

    name = call.__name__ = function.__name__
    return (
        Operator(f"module_{name}", call, "Tensor", fake, without=(promise, *NORM_PARAMETERS)),
        Operator(f"module_normed_{name}", call, "Tensor", fake, without=(promise,)),
    )


LINEAR, NORMED_LINEAR = _promising(
    _core.linear, empty_linear, "constant_weight", "weight", "weight_scale", "second_weight", "second_scale"
)
MLP, NORMED_MLP = _promising(
    _core.mlp, empty_mlp, "constant_weights", "up", "up_scale", "second_up", "second_scale", "down", "down_scale"
)
