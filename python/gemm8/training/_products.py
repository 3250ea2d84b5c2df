"""A linear layer's three products, and the casts that feed them.

    out         = x @ weight.T        sums along the rows of both
    grad_x      = grad @ weight       along the gradient's rows and the weight's columns
    grad_weight = grad.T @ x          along the columns of both

Backward keeps the input's columns in FP8. It casts the weight's columns anew: keeping them would hold a second copy of
the model through the step, and an unsharded one under FSDP.
"""

from typing import Any

import torch
from torch import Tensor

from gemm8._error import Error
from gemm8._ops.matmul import scaled_mm
from gemm8._ops.operands import default_dtype
from gemm8._ops.quantize import Quantized
from gemm8.training import _delayed
from gemm8.training._cast import quantize_both_ways
from gemm8.training._recipe import Recipe


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, recipe: Recipe, scales: Tensor | None, history: Tensor | None
) -> Tensor:
    """`scales` and `history` are the delayed state, if there is any."""
    # Inside the function, grad mode is always off.
    keep_input = weight.requires_grad and torch.is_grad_enabled()
    tokens = x.unsqueeze(0).flatten(0, -2)
    out: Tensor = _Products.apply(tokens, weight, bias, recipe, keep_input, scales, history)  # type: ignore[no-untyped-call]
    return out.view(*x.shape[:-1], weight.shape[0])


def _delayed_scale(scales: Tensor | None, row: int) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """A cast's static scale, copied since the state moves on, and a place for the amax that it finds."""
    if scales is None:
        return None, None
    return scales[row].reshape(1, 1).clone(), scales.new_zeros(1)


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        recipe: Recipe,
        keep_input: bool,
        scales: Tensor | None,
        history: Tensor | None,
    ) -> Tensor:
        x_scale, x_amax = _delayed_scale(scales, _delayed.INPUT)
        weight_scale, weight_amax = _delayed_scale(scales, _delayed.WEIGHT)
        x8 = quantize_both_ways(x, recipe.scaling, columns=keep_input, scale=x_scale, amax=x_amax)
        weight8 = quantize_both_ways(weight, recipe.weight_scaling, columns=False, scale=weight_scale, amax=weight_amax)

        # One scale for the whole weight serves its columns too, which saves backward a read.
        weight_scale = weight8.rows.scale if recipe.weight_scaling == "tensor" else None
        ctx.save_for_backward(x8.columns.data, x8.columns.scale, weight, weight_scale, x_amax, weight_amax)
        ctx.recipe, ctx.x_dtype, ctx.scales, ctx.history = recipe, x.dtype, scales, history
        return scaled_mm(x8.rows, weight8.rows.mT, bias=bias, out_dtype=default_dtype(x))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise Error(
                "gemm8.training.Linear: backward was called with create_graph=True, but the layer has no second "
                "derivative. Leave the layers that need one unconverted, with skip=."
            )
        x_data, x_scale, weight, weight_scale, x_amax, weight_amax = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
        recipe: Recipe = ctx.recipe
        grad_x = grad_weight = None
        if not (for_x or for_weight):
            return None, None, grad.sum(0, dtype=torch.float32), None, None, None, None

        grad_scale, grad_amax = _delayed_scale(ctx.scales, _delayed.GRADIENT)
        grad8 = quantize_both_ways(
            grad,
            recipe.scaling,
            recipe.gradient_dtype,
            rows=for_x,
            columns=for_weight,
            column_sums=for_bias,
            scale=grad_scale,
            amax=grad_amax,
        )
        if for_x:
            weight8 = quantize_both_ways(weight, recipe.weight_scaling, rows=False, scale=weight_scale)
            grad_x = scaled_mm(grad8.rows, weight8.columns.mT, out_dtype=ctx.x_dtype)
        if for_weight:
            grad_weight = scaled_mm(grad8.columns, Quantized(x_data, x_scale).mT, out_dtype=weight.dtype)
        if grad_amax is not None:
            amaxes = torch.cat([x_amax, weight_amax, grad_amax])
            _delayed.advance(ctx.scales, ctx.history, amaxes, recipe.gradient_dtype)
        return grad_x, grad_weight, grad8.column_sums if for_bias else None, None, None, None, None
