"""The norms that a layer can apply to its input."""

from typing import Any, NamedTuple

from torch import Tensor

from gemm8._error import Error


class RmsNorm(NamedTuple):
    """`x / sqrt(mean(x ** 2) + eps) * weight` along the last axis, in float32. `weight` is [K], or None."""

    weight: Tensor | None
    eps: float = 1e-6


class LayerNorm(NamedTuple):
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` along the last axis, in float32. Both are [K], or None."""

    weight: Tensor | None
    bias: Tensor | None = None
    eps: float = 1e-5


RmsNorm.__module__ = LayerNorm.__module__ = "gemm8"  # Some stored pickles name this module instead.

Norm = RmsNorm | LayerNorm
NORM_PARAMETERS = ("norm", "norm_weight", "norm_bias", "norm_eps")


def unpack_norm(function: str, norm: Norm) -> tuple[Any, ...]:
    """The arguments for `NORM_PARAMETERS`."""
    if isinstance(norm, RmsNorm):
        return "rms", norm.weight, None, norm.eps
    if isinstance(norm, LayerNorm):
        return "layer", norm.weight, norm.bias, norm.eps
    raise Error(
        f"gemm8.{function}: norm has type {type(norm).__name__}. "
        "Use gemm8.RmsNorm(weight, eps) or gemm8.LayerNorm(weight, bias, eps)."
    )
