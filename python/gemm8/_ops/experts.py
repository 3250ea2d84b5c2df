"""Mixtures of experts: the grouped product, and a whole layer."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor

from gemm8 import _core
from gemm8._error import Error
from gemm8._ops.layers import InputScaling, Weight, unpack_weight
from gemm8._ops.operands import GATED_ACTIVATIONS, Accumulate, Activation, Operand, Scale, default_dtype, unpack
from gemm8._ops.operator import Operator

_Answer = TypeVar("_Answer")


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
    arguments = _arguments("grouped_mm", a, b, scale_a, scale_b, offsets, bias, out_dtype, activation, accumulate, out)
    if out is None:
        result: Tensor = _GROUPED_MM.call(*arguments)
        return result
    _GROUPED_MM_OUT.call(*arguments)
    return out


def ask_grouped_planner(
    question: Callable[[_core.Route, tuple[Any, ...]], _Answer],
    /,
    a: Operand,
    b: Operand,
    scale_a: Scale = None,
    scale_b: Scale = None,
    *,
    offsets: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    activation: Activation | None = None,
    accumulate: Accumulate = "precise",
) -> _Answer:
    arguments = _arguments("explain", a, b, scale_a, scale_b, offsets, bias, out_dtype, activation, accumulate, out)
    return question(_core.Route.inspected, arguments)


def _arguments(
    function: str,
    a: Operand,
    b: Operand,
    scale_a: Scale,
    scale_b: Scale,
    offsets: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    activation: Activation | None,
    accumulate: Accumulate,
    out: Tensor | None,
) -> tuple[Any, ...]:
    a, scale_a = unpack(function, "a", a, "scale_a", scale_a)
    b, scale_b = unpack(function, "b", b, "scale_b", scale_b)
    if out_dtype is None and out is None:
        out_dtype = default_dtype(a, b)
    return a, b, scale_a, scale_b, offsets, bias, out_dtype, activation, accumulate, out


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
) -> Tensor:
    """For each token, the weighted sum of `mlp(token, up[e], down[e])` over its chosen experts, plus `residual`.

    Args:
        x: [..., K]. If it has 8 bits already, its scales are per tensor, row or group.
        up: [E, 2I, K] with the gate first, or a pair (gate, up) of [E, I, K]; [E, I, K] if the activation is not
            gated. E is at most 1024.
        down: [E, N, I].
        expert_ids: [..., k] in int32 or int64. An id outside 0..E-1 adds nothing, whatever its weight.
        expert_weights: [..., k] in float32, bfloat16 or float16. They are used as they are, not normalised.
        input_scaling: As in `mlp`, but for "block": a block's tokens would go to different experts.
        out_dtype: float32, bfloat16 or float16. Each expert's result is rounded to it, and the sum runs in float32.

    The other arguments are those of `mlp`.
    """
    x, input_scale = unpack("moe", "x", x, "input_scale", input_scale)
    if isinstance(input_scale, Tensor) and input_scale.dtype in (torch.bfloat16, torch.float16):
        input_scale = input_scale.float()  # Scales are sorted with their tokens, before any product could widen them.
    ups = unpack_weight("moe", "up", up)
    down, down_scale = unpack("moe", "down", down)
    if out_dtype is None:
        out_dtype = default_dtype(x, ups[0], down)

    # The binding takes one axis of tokens. It refuses a scalar or a nested tensor with its own message.
    tokens = None if x.dim() in (0, 2) or x.is_nested else x.shape[:-1]
    if tokens is not None:
        expert_ids = _choices("expert_ids", expert_ids, x)
        expert_weights = _choices("expert_weights", expert_weights, x)
        input_scale = _input_scale(input_scale, x)
        residual = _per_token("residual", residual, x)
        x = _as_matrix(x)

    options = (input_scaling, activation, hidden_scale, residual, out_dtype)
    out: Tensor = _MOE.call(x, input_scale, *ups, down, down_scale, expert_ids, expert_weights, *options)
    return out if tokens is None else out.view(*tokens, out.shape[1])


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(0).flatten(0, -2)


def _choices(name: str, choices: Tensor, x: Tensor) -> Tensor:
    if not isinstance(choices, Tensor):
        raise Error(f"gemm8.moe: {name} has type {type(choices).__name__}. Use a torch.Tensor.")
    if choices.dim() != x.dim() or choices.shape[:-1] != x.shape[:-1]:
        raise _misfit(name, choices, x, "Use the leading axes of x, then one for each token's choices.")
    return _as_matrix(choices)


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
    return _as_matrix(tensor.expand(*x.shape[:-1], -1))


def _misfit(name: str, tensor: Tensor, x: Tensor, way_out: str) -> Error:
    return Error(f"gemm8.moe: {name} has shape {list(tensor.shape)}, but x has shape {list(x.shape)}. {way_out}")


def _empty_product(call: SimpleNamespace) -> Any:
    width = call.b.shape[2] // 2 if call.activation in GATED_ACTIVATIONS else call.b.shape[2]
    return call.a.new_empty((call.a.shape[0], width), dtype=call.out_dtype)


_PARAMETERS = """Tensor a, Tensor b, Scale scale_a, Scale scale_b, Tensor offsets, Tensor? bias, ScalarType? out_dtype,
    str? activation, str accumulate"""
_GROUPED_MM = Operator("grouped_mm", _core.grouped_mm, f"{_PARAMETERS}, Unset out", "Tensor", _empty_product)
_GROUPED_MM_OUT = Operator("grouped_mm_out", _core.grouped_mm, f"{_PARAMETERS}, Tensor(a!) out", "()", lambda _: None)
_MOE = Operator(
    "moe",
    _core.moe,
    """Tensor x, Scale input_scale, Tensor up, Tensor? up_scale, Tensor? second_up, Tensor? second_scale, Tensor down,
    Tensor? down_scale, Tensor expert_ids, Tensor expert_weights, str? input_scaling, str? activation,
    Scale hidden_scale, Tensor? residual, ScalarType out_dtype""",
    "Tensor",
    lambda call: call.x.new_empty((call.x.shape[0], call.down.shape[1]), dtype=call.out_dtype),
)
