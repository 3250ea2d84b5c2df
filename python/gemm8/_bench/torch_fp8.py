"""Compiled PyTorch FP8, the peer of the fused layers.

Inductor leaves `torch._scaled_mm` as a call of its own and fuses all that lies between two of them. Compiling each
such stretch alone therefore gives the kernels of a whole compiled layer, and layers of one width can share them.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

import gemm8
from gemm8._bench.reference import activate

COMPILER = "inductor"
NAME = "compiled PyTorch FP8"
_FP8 = torch.float8_e4m3fn
_FP8_MAX = torch.finfo(_FP8).max

Scaled = tuple[Tensor, Tensor]  # data and scale
_Function = TypeVar("_Function", bound=Callable[..., Any])


def compiled(function: _Function) -> _Function:
    """Waits for the first call, since importing the compiler takes seconds."""

    @functools.cache
    def compile_once(backend: str) -> Any:
        optimized = torch.compile(function, backend=backend, fullgraph=True, dynamic=False)
        # Every shape is a compilation of its own, and there are more than the default limit of 8.
        return torch._dynamo.config.patch(recompile_limit=64)(optimized)

    return cast(_Function, lambda *args: compile_once(COMPILER)(*args))


def _cast(x: Tensor, scale: Tensor) -> Tensor:
    return (x / scale).clamp(-_FP8_MAX, _FP8_MAX).to(_FP8)


def _quantize_rows(x: Tensor) -> Scaled:
    x = x.float()
    scale = x.abs().amax(dim=-1, keepdim=True).clamp(min=1e-12) / _FP8_MAX
    return _cast(x, scale), scale


@compiled
def _gelu_quantize(x: Tensor, scale: Tensor) -> Tensor:
    return _cast(activate(x.float(), "gelu_tanh"), scale)


@compiled
def _swiglu_quantize(x: Tensor) -> Scaled:
    return _quantize_rows(activate(x, "swiglu"))


@compiled
def add_norm_quantize(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Scaled, Tensor]:
    """The quantised norm of the sum, and the sum."""
    residual = residual + x
    wide = residual.float()
    return _quantize_rows(wide * torch.rsqrt(wide.square().mean(dim=-1, keepdim=True) + eps) * weight), residual


quantize_rows = compiled(_quantize_rows)


def linear(x: Scaled, weight: gemm8.Quantized, bias: Tensor | None = None) -> Tensor:
    data, scale = x
    return torch._scaled_mm(data, weight.data.mT, scale, weight.scale.mT, bias=bias, out_dtype=torch.bfloat16)


def gelu_mlp(
    x: Scaled, up: gemm8.Quantized, down: gemm8.Quantized, up_bias: Tensor, down_bias: Tensor, hidden_scale: Tensor
) -> Tensor:
    hidden = _gelu_quantize(linear(x, up, up_bias), hidden_scale)
    return linear((hidden, hidden_scale), down, down_bias)


def swiglu_mlp(x: Scaled, up: gemm8.Quantized, down: gemm8.Quantized) -> Tensor:
    return linear(_swiglu_quantize(linear(x, up)), down)
