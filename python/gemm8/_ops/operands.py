"""What products and layers have in common: their operands, activations and output type."""

from typing import Any, Literal

import torch
from torch import Tensor

from gemm8._error import Error
from gemm8._ops.activations import ActivationName, ClampedSwiglu
from gemm8._ops.quantized import Quantized, Quantized4

Operand = Tensor | Quantized
Scale = Tensor | float | None
Accumulate = Literal["precise", "exact", "fast"]
Activation = ActivationName | ClampedSwiglu

SIZE_LIMIT = 2**31  # Every dimension is below it.

_WIDE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def unpack(function: str, name: str, operand: Operand, scale_name: str = "", scale: Any = None) -> tuple[Tensor, Any]:
    """An operand's data, and the scale that it holds or that was passed beside it: `GroupScales` for 4 bits."""
    if isinstance(operand, Quantized):
        if scale is not None:
            raise Error(f"gemm8.{function}: {name} is a Quantized, which has its own scale. Leave {scale_name} unset.")
        if isinstance(operand, Quantized4):
            if name in ("a", "x"):
                raise Error(
                    f"gemm8.{function}: {name} is {operand.format}, but only a weight can have 4 bits. Use 8 or 16."
                )
            return operand.data, operand._groups()
        scale, operand = operand.scale, operand.data
    if not isinstance(operand, Tensor):
        raise Error(
            f"gemm8.{function}: {name} has type {type(operand).__name__}. Use a torch.Tensor or a gemm8.Quantized."
        )
    return operand, scale


def as_matrix(tensor: Tensor) -> Tensor:
    """With all axes but the last as its rows. A vector becomes one row."""
    return tensor.unsqueeze(0).flatten(0, -2)


def default_dtype(*operands: Tensor) -> torch.dtype:
    """Autocast's type, else that of the first 16- or 32-bit operand, else bfloat16."""
    device_type = "cuda" if operands[0].is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    for operand in operands:
        if operand.dtype in _WIDE_DTYPES:
            return operand.dtype
    return torch.bfloat16
