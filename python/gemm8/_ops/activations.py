"""The values of `activation=`."""

import math
from numbers import Real
from typing import Literal, NewType, cast

import torch

from gemm8 import _core
from gemm8._error import Error

ActivationName = Literal[
    "relu", "gelu", "gelu_tanh", "silu", "swiglu", "geglu", "quick_gelu", "relu2", "geglu_erf", "clamped_swiglu"
]
ClampedSwiglu = NewType("ClampedSwiglu", str)

_FLOAT32 = torch.finfo(torch.float32)
_SMALLEST, _LARGEST = _FLOAT32.smallest_normal, _FLOAT32.max


def clamped_swiglu(limit: float = 7.0, alpha: float = 1.0, up_offset: float = 0.0) -> ClampedSwiglu:
    """`g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + up_offset)`, with `g = min(gate, limit)`.

    Pass the result as `activation`. gpt-oss has `clamped_swiglu(7.0, 1.702, 1.0)`.

    Args:
        limit: Above 0. Infinity clamps nothing.
        alpha: Above 0, and finite.
        up_offset: Finite.
    """
    limit = _checked("limit", limit, _SMALLEST, math.inf, "a number above 0 in float32")
    alpha = _checked("alpha", alpha, _SMALLEST, _LARGEST, "a number that is finite and above 0 in float32")
    up_offset = _checked("up_offset", up_offset, -_LARGEST, _LARGEST, "a number that is finite in float32")
    # A string passes through schemas, pickles and compiled graphs as any activation's name does. Exported programs and
    # pickles hold this form, so it never changes.
    return cast(ClampedSwiglu, f"clamped_swiglu({limit!r},{alpha!r},{up_offset!r})")


def is_gated(activation: str | None) -> bool:
    return activation is not None and _core.is_gated.get(activation.partition("(")[0], False)


def _checked(name: str, value: object, least: float, most: float, wanted: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= most:
        raise Error(f"gemm8.clamped_swiglu: {name} is {value!r}. Use {wanted}.")
    return float(value)
