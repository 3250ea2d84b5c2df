"""Tensors and parameters that carry their scale."""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from gemm8 import Error, Quantized, dequantize, quantize
from gemm8._ops.operands import SIZE_LIMIT
from gemm8.compat._calls import DropInAssertionError, drop_in
from gemm8.compat.nanotron._meta import DTypes, FP8Meta, fp8_dtype, update_scaling_factor

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class FP8Tensor(Tensor):
    """The FP8 bytes of `tensor` as uint8, under the largest power-of-two scale that fits."""

    __module__ = "gemm8.compat.nanotron"
    # What is computed from the bytes has no scale, so it is a plain tensor.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    fp8_meta: FP8Meta

    @drop_in(DropInAssertionError)
    def __new__(cls, tensor: Tensor, dtype: DTypes) -> "FP8Tensor":
        _check_floats(tensor)
        fp8_dtype(dtype)
        values = _flat(tensor.detach())
        amax = _amax(values)
        meta = FP8Meta(amax, update_scaling_factor(amax, torch.ones_like(amax), dtype), dtype)
        return _stored(values, tensor.shape, meta)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FP8Tensor":
        return _with_meta(self.clone(), copy.deepcopy(self.fp8_meta, memo))


@drop_in(DropInAssertionError)
def convert_tensor_to_fp8(tensor: Tensor, meta: FP8Meta) -> FP8Tensor:
    """Quantises with `meta`'s scale, and raises `meta.amax` to the tensor's. Values that do not fit saturate."""
    _check_meta(meta)
    values = _flat(tensor.detach())
    stored = _stored(values, tensor.shape, meta)
    if not values.is_meta:
        meta.amax = torch.as_tensor(meta.amax, device=values.device).maximum(_amax(values))
    return stored


@drop_in(DropInAssertionError)
def convert_tensor_from_fp8(tensor: Tensor, meta: FP8Meta, dtype: torch.dtype) -> Tensor:
    """The real values, as a plain tensor."""
    _check_meta(meta)
    return dequantize(as_quantized(_flat(tensor), meta), dtype).view(tensor.shape)


def _flat(tensor: Tensor) -> Tensor:
    """It may be a copy, so the limit is checked first."""
    if not torch.compiler.is_compiling() and tensor.numel() >= SIZE_LIMIT:
        raise Error(f"the tensor has shape {list(tensor.shape)}, which is 2^31 elements or more. Split it.")
    return tensor.reshape(-1)


def _amax(values: Tensor) -> Tensor:
    amax: Tensor = torch.linalg.vector_norm(values if values.numel() else values.new_zeros(1), math.inf)
    return amax.float()


def _stored(values: Tensor, shape: torch.Size, meta: FP8Meta) -> FP8Tensor:
    stored = quantize(values, dtype=fp8_dtype(meta.dtype), scale=_scale(meta, values)).data
    return _with_meta(stored.view(torch.uint8).view(shape), meta)


def _check_meta(meta: object) -> None:
    if not isinstance(meta, FP8Meta):
        raise Error(f"meta has type {type(meta).__name__}. Use an FP8Meta.")


def as_quantized(stored: Tensor, meta: FP8Meta) -> Quantized:
    if stored.element_size() != 1:
        raise Error(f"the tensor is {stored.dtype}. Use an FP8Tensor, or its uint8 bytes.")
    return Quantized(stored.view(fp8_dtype(meta.dtype)), _scale(meta, stored))


def _scale(meta: FP8Meta, tensor: Tensor) -> Tensor:
    return meta.inverse_scale.to(tensor.device)


def _with_meta(stored: Tensor, meta: FP8Meta) -> FP8Tensor:
    tensor = stored.as_subclass(FP8Tensor)
    tensor.fp8_meta = meta
    return tensor


def _check_floats(tensor: Tensor) -> None:
    kind = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
    if kind not in _FLOATS:
        raise Error(f"the input is {kind}. Use a float32, bfloat16 or float16 tensor.")


class FP8Parameter(torch.nn.Parameter):
    """A parameter that gradients and optimisers see in full precision, and whose `.data` is its value in FP8."""

    __module__ = "gemm8.compat.nanotron"

    _fp8_dtype: DTypes

    @drop_in(DropInAssertionError)
    def __new__(cls, data: Tensor, dtype: DTypes, requires_grad: bool = True) -> "FP8Parameter":
        _check_floats(data)
        fp8_dtype(dtype)
        parameter = Tensor._make_subclass(cls, data.detach(), requires_grad)
        parameter._fp8_dtype = dtype
        return parameter

    @property
    def data(self) -> FP8Tensor:
        # It is made anew each time, so a write to it would be lost. PyTorch refuses one to an inference tensor.
        with torch.inference_mode():
            return FP8Tensor(self, self._fp8_dtype)

    @data.setter
    @drop_in(DropInAssertionError)
    def data(self, values: Tensor) -> None:
        if isinstance(values, FP8Tensor):
            self._fp8_dtype = values.fp8_meta.dtype
            values = convert_tensor_from_fp8(values, values.fp8_meta, self.dtype)
        _check_floats(values)
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]

    @property
    def fp8_meta(self) -> FP8Meta:
        return self.data.fp8_meta

    def __deepcopy__(self, memo: dict[int, Any]) -> "FP8Parameter":
        return FP8Parameter(self.detach().clone(), self._fp8_dtype, self.requires_grad)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return FP8Parameter, (self.detach(), self._fp8_dtype, self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FP8Parameter({self.detach()}, {self._fp8_dtype}, requires_grad={self.requires_grad})"
