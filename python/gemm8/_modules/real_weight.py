"""What code written for `torch.nn.Linear` finds when it reads a quantised layer's `weight`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from gemm8._error import Error

READ_ONLY = (
    "gemm8.nn.Linear: weight is quantised and cannot be written. "
    "Change the model before gemm8.convert, or use load_state_dict."
)
_WRITERS = (Tensor.__setitem__, Tensor.data.__set__)  # type: ignore[attr-defined]
# These go around the dispatcher.
_READERS = (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__deepcopy__, Tensor.__reduce_ex__)
_SCALERS = (torch.ops.aten.mul_.Tensor, torch.ops.aten.div_.Tensor)


def _is_factor(value: object) -> bool:
    return isinstance(value, (int, float)) and 0 < value < math.inf


class _ReadOnly(Tensor):
    """Values that a write could not reach. It refuses writes, and so does every view of it."""

    def _values_now(self) -> Tensor:
        raise NotImplementedError

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._values_now())

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _WRITERS and isinstance(args[0], _ReadOnly):
            raise Error(READ_ONLY)
        if func in _READERS:
            result = func(args[0]._values_now(), *args[1:], **(kwargs or {}))
            if func in (Tensor.numpy, Tensor.__array__):
                result.flags.writeable = False
            return result
        if func is torch.nn.functional.linear and not kwargs and isinstance(args[1], RealWeight):
            return args[1]._layer._multiply(args[0], args[2] if len(args) > 2 else None)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default and isinstance(args[0], RealWeight):
            with torch.inference_mode(args[0].is_inference()):
                return RealWeight(args[0]._layer)
        if func in _SCALERS and isinstance(args[0], RealWeight) and _is_factor(args[1]) and not args[0].is_meta:
            if args[0]._layer.weight_scale.itemsize == 1:  # It has too few bits to take a factor.
                raise Error(READ_ONLY)
            func(args[0]._layer.weight_scale, args[1])  # RWKV does this to itself before it generates.
            return args[0]
        parameters = func._schema.arguments
        given = {parameter.name: value for parameter, value in zip(parameters, args, strict=False)} | (kwargs or {})
        written = [given.get(parameter.name) for parameter in parameters if parameter.is_write]
        if any(isinstance(tensor, _ReadOnly) for tensor in tree_leaves(written)):
            raise Error(READ_ONLY)
        plain, options = tree_map_only(_ReadOnly, lambda tensor: tensor._values_now(), (args, kwargs or {}))
        result = func(*plain, **options)
        if not (func.is_view and isinstance(args[0], _ReadOnly)):
            return result
        memory = plain[0].untyped_storage()
        with torch.inference_mode(args[0].is_inference()):  # A view shares the version counter of its base.
            # `to` and `reshape` count as views, but may copy.
            return tree_map_only(Tensor, lambda x: _View(x) if x.untyped_storage() is memory else x, result)


class _View(_ReadOnly):
    _viewed: Tensor

    def __new__(cls, viewed: Tensor) -> "_View":
        self = Tensor._make_wrapper_subclass(
            cls, viewed.shape, viewed.stride(), viewed.storage_offset(), dtype=viewed.dtype, device=viewed.device
        )
        self._viewed = viewed
        return self

    def _values_now(self) -> Tensor:
        return self._viewed

    def data_ptr(self) -> int:
        return self._viewed.data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._viewed.untyped_storage()


class RealWeight(_ReadOnly):
    """A layer's real values in the model's type, which are computed only if something asks for them.

    Parents cast their input to `weight.dtype`, or multiply by `weight` themselves. The stored bytes would give them a
    wrong result. PyTorch's own fused paths step aside for a subclass, and call the layer.
    """

    _layer: Any  # a Linear

    def __new__(cls, layer: Any) -> "RealWeight":
        self = Tensor._make_wrapper_subclass(cls, layer._shape, dtype=layer.dtype, device=layer.weight_data.device)
        self._layer = layer
        return self

    def _values_now(self) -> Tensor:
        if self.is_meta:
            return torch.empty(self.shape, dtype=self.dtype, device="meta")
        values: Tensor = self._layer._real_weight(self.dtype)
        return values
