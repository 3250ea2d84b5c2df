"""What code written for `torch.nn.Linear` finds when it reads a quantised layer's `weight`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from gemm8._error import Error
from gemm8._ops.quantize import dequantize

if TYPE_CHECKING:
    from gemm8.nn import Linear

READ_ONLY = (
    "gemm8.nn.Linear: weight is quantised and cannot be written. "
    "Change the model before gemm8.convert, or use load_state_dict."
)
_WRITERS = (Tensor.__setitem__, Tensor.data.__set__)  # type: ignore[attr-defined]
_READERS = (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__deepcopy__)  # They go around the dispatcher.


class RealWeight(Tensor):
    """A layer's real values in the model's type, which are computed only if something asks for them.

    Parents cast their input to `weight.dtype`, or multiply by `weight` themselves. The stored bytes would give them a
    wrong result. PyTorch's own fused paths step aside for a subclass, and call the layer.
    """

    _layer: "Linear"

    def __new__(cls, layer: "Linear") -> "RealWeight":
        stored = layer.weight_data
        self = Tensor._make_wrapper_subclass(cls, stored.shape, dtype=layer.dtype, device=stored.device)
        self._layer = layer
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._real_values())

    def _real_values(self) -> Tensor:
        return dequantize(self._layer.quantized_weight, self.dtype)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _WRITERS and isinstance(args[0], cls):
            raise Error(READ_ONLY)
        if func in _READERS:
            return func(args[0]._real_values(), *args[1:], **(kwargs or {}))
        if func is torch.nn.functional.linear and not kwargs and isinstance(args[1], cls):
            return args[1]._layer._multiply(args[0], args[2] if len(args) > 2 else None)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return cls(args[0]._layer)
        parameters = func._schema.arguments
        given = {parameter.name: value for parameter, value in zip(parameters, args, strict=False)} | (kwargs or {})
        written = [given.get(parameter.name) for parameter in parameters if parameter.is_write]
        if any(isinstance(tensor, cls) for tensor in tree_leaves(written)):
            raise Error(READ_ONLY)
        args, kwargs = tree_map_only(cls, cls._real_values, (args, kwargs or {}))
        return func(*args, **kwargs)
