"""Layers: products that quantise their own input."""

from types import SimpleNamespace
from typing import Any, Literal

import torch
from torch import Tensor

from gemm8 import _core
from gemm8._error import Error
from gemm8._ops import gradients
from gemm8._ops.activations import is_gated
from gemm8._ops.differentiable import Differentiable
from gemm8._ops.norms import NORM_PARAMETERS, Norm, unpack_norm
from gemm8._ops.operands import Activation, Operand, Scale, default_dtype, unpack
from gemm8._ops.quantize import Scaling

Weight = Operand | tuple[Operand, Operand]
Bias = Tensor | tuple[Tensor, Tensor] | None
InputScaling = Scaling | Literal["auto"] | None


def linear(
    x: Operand,
    weight: Weight,
    bias: Bias = None,
    *,
    input_scaling: InputScaling = "auto",
    input_scale: Scale = None,
    activation: Activation | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_scale: Scale = None,
    constant_weight: bool = False,
    norm: Norm | None = None,
) -> Tensor:
    """`(activation(norm(x) @ weight.mT + bias) + residual) / out_scale`.

    The weight is frozen. Gradients reach `x`, the bias, the residual and the norm's terms.

    Args:
        x: [..., K]. Unless it has 8 bits already, it is quantised to match an 8-bit weight.
        weight: [N, K]. Under a gated activation, a pair (gate, up) of [H, K], or one [2H, K] with the gate first. A
            16- or 32-bit weight makes a plain product.
        bias: [N]. For a pair of weights, a pair of [H] or one [2H].
        input_scaling: How `x` is quantised. "auto" is "group" for group or block weights and "row" otherwise. None
            leaves `x` in 16 bits. So does "auto" for a 4-bit weight, where "row" and "tensor" quantise it to e4m3.
        input_scale: A static scale to quantise `x` with, or the scale of an `x` that has 8 bits.
        activation: A name, or a `clamped_swiglu(...)`. Those with "glu" in their name are gated. "geglu" has the tanh
            form.
        residual: Broadcasts to the result.
        out_dtype: By default autocast's, else that of a 16- or 32-bit operand, else bfloat16.
        out_scale: The scale of an FP8 result: a number or one element.
        constant_weight: The promise of `scaled_mm`'s `constant_b`.
        norm: An `RmsNorm` or a `LayerNorm`, for an `x` of 16 or 32 bits. `x` is not written.
    """
    x, input_scale = unpack("linear", "x", x, "input_scale", input_scale)
    projection = _projection("linear", "weight", weight, "bias", bias)
    if out_dtype is None:
        out_dtype = default_dtype(x, projection[0])
    arguments = (
        x,
        input_scale,
        *projection,
        input_scaling,
        activation,
        residual,
        out_dtype,
        out_scale,
        constant_weight,
    )
    out: Tensor = (
        _LINEAR.call(*arguments) if norm is None else _NORMED_LINEAR.call(*arguments, *unpack_norm("linear", norm))
    )
    return out


def mlp(
    x: Operand,
    up: Weight,
    down: Operand,
    up_bias: Bias = None,
    down_bias: Tensor | None = None,
    *,
    activation: Activation | None = "swiglu",
    input_scaling: InputScaling = "auto",
    input_scale: Scale = None,
    hidden_scale: Scale = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    constant_weights: bool = False,
    norm: Norm | None = None,
) -> Tensor:
    """`linear(linear(x, up, up_bias, activation=activation, norm=norm), down, down_bias, residual=residual)`, fused.

    The hidden layer is scaled as `linear` would scale an input of `down`, or by `hidden_scale` (a number or one
    element). With that or "group" scaling and an FP8 `down`, the first product writes it in e4m3. Otherwise it is
    written in 16 bits, and a pass of its own quantises it unless `down` is not 8-bit or `input_scaling` is None.
    The other arguments are those of `linear`.
    """
    x, input_scale = unpack("mlp", "x", x, "input_scale", input_scale)
    projection = _projection("mlp", "up", up, "up_bias", up_bias)
    down, down_scale = unpack("mlp", "down", down)
    if out_dtype is None:
        out_dtype = default_dtype(x, projection[0], down)
    options = (input_scaling, activation, hidden_scale, residual, out_dtype, constant_weights)
    arguments = (x, input_scale, *projection, down, down_scale, down_bias, *options)
    out: Tensor = _MLP.call(*arguments) if norm is None else _NORMED_MLP.call(*arguments, *unpack_norm("mlp", norm))
    return out


def _projection(function: str, name: str, weight: Weight, bias_name: str, bias: Bias) -> tuple[Any, ...]:
    """The weights with their scales, and both biases."""
    return (*unpack_weight(function, name, weight), *split_pair(function, bias_name, bias))


def unpack_weight(function: str, name: str, weight: Weight) -> tuple[Any, ...]:
    """The weight and its scale, and the same for the second weight of a pair."""
    first, second = split_pair(function, name, weight)
    return (
        *unpack(function, name, first),
        *((None, None) if second is None else unpack(function, f"{name}[1]", second)),
    )


def split_pair(function: str, name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, (tuple, list)):
        return value, None
    if len(value) != 2 or value[0] is None or value[1] is None:
        types = ", ".join([type(item).__name__ for item in value])
        raise Error(f"gemm8.{function}: {name} holds ({types}). Use one tensor, or a pair (gate, up) of tensors.")
    return value[0], value[1]


def empty_linear(call: SimpleNamespace) -> Any:
    halved = is_gated(call.activation) and call.second_weight is None
    width = call.weight.shape[0] // 2 if halved else call.weight.shape[0]
    return call.x.new_empty((*call.x.shape[:-1], width), dtype=call.out_dtype)


def empty_mlp(call: SimpleNamespace) -> Any:
    return call.x.new_empty((*call.x.shape[:-1], call.down.shape[0]), dtype=call.out_dtype)


_LINEAR = Differentiable("linear", _core.linear, empty_linear, gradients.LINEAR, without=NORM_PARAMETERS)
_NORMED_LINEAR = Differentiable("normed_linear", _core.linear, empty_linear, gradients.LINEAR)
_MLP = Differentiable("mlp", _core.mlp, empty_mlp, gradients.MLP, without=NORM_PARAMETERS)
_NORMED_MLP = Differentiable("normed_mlp", _core.mlp, empty_mlp, gradients.MLP)
