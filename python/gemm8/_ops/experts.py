"""Mixtures of experts: the grouped product, and a whole layer."""

import math
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from gemm8 import _core
from gemm8._error import Error
from gemm8._ops import gradients
from gemm8._ops.activations import is_gated
from gemm8._ops.differentiable import Differentiable
from gemm8._ops.layers import Bias, InputScaling, Weight, split_pair, unpack_weight
from gemm8._ops.operands import SIZE_LIMIT, Accumulate, Activation, Operand, Scale, as_matrix, default_dtype, unpack
from gemm8._ops.operator import Operator
from gemm8._ops.quantized import Quantized
from gemm8._ops.questions import ask


def grouped_mm(
    a: Operand,
    b: Operand,
    scale_a: Scale,
    scale_b: Scale,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    activation: Activation | None = None,
    accumulate: Accumulate = "precise",
) -> Tensor:
    """`scaled_mm` of each group of `a`'s rows with its own matrix of `b`. Groups may have any size, zero too.

    Args:
        a: [T, K], with each group's rows together.
        b: [E, K, N]. Under a gated activation, the gate's columns come first, and the result is N / 2 wide.
        scale_a: A number, or a grid over the whole of `a`. None for a `Quantized` or an unscaled operand.
        scale_b: A number, one element, or a grid of rank 3 over `b`.
        offsets: [E] in int32 or int64, on the operands' device: the row at which each group ends. Rows past the last
            come back as zeros. Offsets that decrease or leave 0..T are an error on the CPU. On a GPU, each is clamped
            to lie between the one before it and T.
        bias: [N], or one for each group: [E, N] or [E, 1, N].

    The other arguments are those of `scaled_mm`.
    """
    a, scale_a = unpack("grouped_mm", "a", a, "scale_a", scale_a)
    b, scale_b = unpack("grouped_mm", "b", b, "scale_b", scale_b)
    if out_dtype is None and out is None:
        out_dtype = default_dtype(a, b)
    operator = _GROUPED_MM if out is None else _GROUPED_MM_OUT
    result: Tensor = operator.call(a, b, scale_a, scale_b, offsets, bias, out_dtype, activation, accumulate, out)
    return result if out is None else out


def routed_mm(a: Quantized, b: Quantized, offsets: Tensor, experts: Tensor, out: Tensor) -> None:
    """`grouped_mm` where group s meets `b[experts[s]]`. Rows that meet no matrix are not written."""
    _ROUTED_MM.call(a.data, b.data, a.scale, b.scale, offsets, None, None, None, "precise", out, experts)


ask_grouped_planner = partial(ask, grouped_mm)


def moe(
    x: Operand,
    up: Weight,
    down: Operand,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: Activation | None = "swiglu",
    input_scaling: InputScaling = "auto",
    input_scale: Scale = None,
    hidden_scale: Scale = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    up_bias: Bias = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    """For each token, the weighted sum of `mlp(token, up[e], down[e])` over its chosen experts, plus `residual`.

    The experts are frozen. Gradients reach `x`, `expert_weights`, the biases and the residual.

    Args:
        x: [..., K]. If it has 8 bits already, its scales are per tensor, row or group.
        up: [E, 2I, K] with the gate first, or a pair (gate, up) of [E, I, K]; [E, I, K] if the activation is not
            gated. E is at most 1024.
        down: [E, N, I].
        expert_ids: [..., k] in int32 or int64. An id outside 0..E-1 adds nothing, whatever its weight.
        expert_weights: [..., k] in float32, bfloat16 or float16. They are used as they are, not normalised.
        input_scaling: As in `mlp`, but for "block": a block's tokens would go to different experts.
        out_dtype: float32, bfloat16 or float16. Each expert's result is rounded to it, and the sum runs in float32.
        up_bias: [E, 2I] or [E, I], like the rows of `up`. For a pair of weights, a pair of [E, I] or one [E, 2I].
        down_bias: [E, N]. It is added to each expert's result before that is weighted.

    The other arguments are those of `mlp`.
    """
    x, input_scale = unpack("moe", "x", x, "input_scale", input_scale)
    if isinstance(input_scale, Tensor) and input_scale.dtype in (torch.bfloat16, torch.float16):
        _check_token_count(x)
        input_scale = input_scale.float()  # Scales are sorted with their tokens, before any product could widen them.
    ups = unpack_weight("moe", "up", up)
    down, down_scale = unpack("moe", "down", down)
    if out_dtype is None:
        out_dtype = default_dtype(x, ups[0], down)

    # The binding takes one axis of tokens. It refuses a scalar or a nested tensor with its own message.
    tokens = None if x.dim() in (0, 2) or x.is_nested else x.shape[:-1]
    if tokens is not None:
        _check_token_count(x)
        expert_ids = _choices("expert_ids", expert_ids, x)
        expert_weights = _choices("expert_weights", expert_weights, x)
        input_scale = _input_scale(input_scale, x)
        residual = _per_token("residual", residual, x)
        x = as_matrix(x)

    options = (input_scaling, activation, hidden_scale, residual, out_dtype)
    arguments = (x, input_scale, *ups, down, down_scale, expert_ids, expert_weights, *options)
    if up_bias is None and down_bias is None:
        out: Tensor = _MOE.call(*arguments)
    else:
        out = _MOE_WITH_BIASES.call(*arguments, *split_pair("moe", "up_bias", up_bias), down_bias)
    return out if tokens is None else out.view(*tokens, out.shape[1])


def _check_token_count(x: Tensor) -> None:
    """The binding's check would come after the copies that are made here. A traced size must not get a guard."""
    if not (torch.compiler.is_compiling() or x.is_nested) and math.prod(x.shape[:-1]) >= SIZE_LIMIT:
        raise Error(f"gemm8.moe: x has shape {list(x.shape)}, which is 2^31 tokens or more. Split the call.")


def _choices(name: str, choices: Tensor, x: Tensor) -> Tensor:
    if not isinstance(choices, Tensor):
        raise Error(f"gemm8.moe: {name} has type {type(choices).__name__}. Use a torch.Tensor.")
    if choices.dim() != x.dim() or choices.shape[:-1] != x.shape[:-1]:
        raise _misfit(name, choices, x, "Use the leading axes of x, then one for each token's choices.")
    return as_matrix(choices)


def _input_scale(scale: Scale, x: Tensor) -> Any:
    if not isinstance(scale, Tensor) or scale.numel() == 1:
        return scale
    if scale.dim() != x.dim():
        raise _misfit("input_scale", scale, x, "Use one element, or the rank of x.")
    return _per_token("input_scale", scale, x)


def _per_token(name: str, tensor: Tensor | None, x: Tensor) -> Tensor | None:
    """A tensor whose leading axes broadcast to those of `x`, with a row for each token."""
    if not isinstance(tensor, Tensor) or tensor.dim() == 0:
        return tensor
    sizes = zip(tensor.shape[-2::-1], x.shape[-2::-1], strict=False)
    if tensor.dim() > x.dim() or any(size != 1 and size != wanted for size, wanted in sizes):
        raise _misfit(name, tensor, x, "Use leading axes that broadcast to those of x.")
    return as_matrix(tensor.expand(*x.shape[:-1], -1))


def _misfit(name: str, tensor: Tensor, x: Tensor, way_out: str) -> Error:
    return Error(f"gemm8.moe: {name} has shape {list(tensor.shape)}, but x has shape {list(x.shape)}. {way_out}")


def _empty_product(call: SimpleNamespace) -> Any:
    width = call.b.shape[2] // 2 if is_gated(call.activation) else call.b.shape[2]
    return call.a.new_empty((call.a.shape[0], width), dtype=call.out_dtype)


def _empty_moe(call: SimpleNamespace) -> Any:
    return call.x.new_empty((call.x.shape[0], call.down.shape[1]), dtype=call.out_dtype)


_GROUPED_MM = Operator("grouped_mm", _core.grouped_mm, "Tensor", _empty_product, without=("out", "experts"))
_GROUPED_MM_OUT = Operator("grouped_mm_out", _core.grouped_mm, "()", lambda _: None, without=("experts",))
_ROUTED_MM = Operator("routed_mm", _core.grouped_mm, "()", lambda _: None, without=("4bit",))
_BACKWARD = gradients.of_moe(grouped_mm)
_MOE = Differentiable("moe", _core.moe, _empty_moe, _BACKWARD, without=("up_bias", "second_bias", "down_bias"))
_MOE_WITH_BIASES = Differentiable("moe_with_biases", _core.moe, _empty_moe, _BACKWARD)
