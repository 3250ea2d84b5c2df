"""How a layer is quantised, and the checks of it."""

import math
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from gemm8._error import Error
from gemm8._ops.layers import InputScaling
from gemm8._ops.quantize import Scaling, checked_group_size
from gemm8._ops.quantized import FOUR_BIT_FORMATS, GROUP, Quantized

SCALINGS: tuple[Scaling, ...] = get_args(Scaling)
NARROW_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8)
WIDE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Inputs(NamedTuple):
    """How a layer quantises its input."""

    scaling: InputScaling = "auto"
    scale: Tensor | None = None  # static
    power_of_two: bool = False
    amax_limit: float | None = None
    order: Tensor | None = None  # the input's column for each of the weight's, where a checkpoint had them sorted


class FrozenWeight(NamedTuple):
    """All that a quantised layer holds, but for its bias."""

    weight: Quantized  # [N, K], or [E, N, K] for experts
    scaling: Scaling
    inputs: Inputs


def kernel_layout(scale: Tensor, scaling: Scaling) -> Tensor:
    """Group scales keep K as their slow axis, as the kernels like it."""
    return scale.mT.contiguous().mT if scaling == "group" else scale.contiguous()


def scale_shape(shape: tuple[int, ...], scaling: Scaling) -> tuple[int, int]:
    """The grid over a weight of [N, K]."""
    rows, groups = shape[0], math.ceil(shape[1] / GROUP)
    grids = {"tensor": (1, 1), "row": (rows, 1), "group": (rows, groups), "block": (math.ceil(rows / GROUP), groups)}
    return grids[scaling]


def check_choice(function: str, name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise Error(f"gemm8.{function}: {name} is {value!r}. Use one of {', '.join(map(repr, choices))}.")


def has_four_bits(weight_dtype: object) -> bool:
    return isinstance(weight_dtype, torch.dtype) and weight_dtype in FOUR_BIT_FORMATS


def check_options(
    function: str, scaling: Scaling, weight_dtype: torch.dtype, input_scaling: InputScaling, group_size: int | None
) -> None:
    check_choice(function, "scaling", scaling, SCALINGS)
    check_choice(function, "weight_dtype", weight_dtype, (*NARROW_DTYPES, *FOUR_BIT_FORMATS))
    check_input_scaling(function, input_scaling, has_four_bits(weight_dtype))
    if has_four_bits(weight_dtype):
        checked_group_size(function, scaling, weight_dtype, group_size)
    elif group_size not in (None, GROUP):
        raise Error(f"gemm8.{function}: group_size is {group_size!r}, but 8 bits have groups of 128. Leave it unset.")


def check_input_scaling(function: str, input_scaling: InputScaling, for_four_bits: bool = False) -> None:
    groups = () if for_four_bits else ("group",)
    check_choice(function, "input_scaling", input_scaling, ("auto", "tensor", "row", *groups, None))
