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
from gemm8._ops.operands import as_matrix, default_dtype
from gemm8._ops.quantized import Quantized
from gemm8.training import _delayed, _shared
from gemm8.training._cast import BothWays, quantize_both_ways
from gemm8.training._recipe import Recipe
from gemm8.training._weight import cast_columns, cast_rows


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, recipe: Recipe, scales: Tensor | None, history: Tensor | None
) -> Tensor:
    """`scales` and `history` are the delayed state, if there is any."""
    if hasattr(weight, "placements") or hasattr(x, "placements"):
        from gemm8.training import _sharded  # DTensor is slow to import, and some builds of PyTorch lack it

        state = _sharded.local(scales), _sharded.local(history)
        return _sharded.linear(x, weight, bias, lambda x, weight: linear(x, weight, None, recipe, *state))
    # Inside the function, grad mode is always off.
    keep_input = weight.requires_grad and torch.is_grad_enabled()
    tokens = as_matrix(x)
    x8 = _shared.cast_once(x, tokens, weight, recipe.scaling, keep_input) if scales is None else None
    out: Tensor = _Products.apply(tokens, weight, bias, recipe, keep_input, scales, history, x8)  # type: ignore[no-untyped-call]
    return out.view(*x.shape[:-1], weight.shape[0])


def refuse_second_derivative(function: str) -> None:
    if torch.is_grad_enabled():
        raise Error(
            f"gemm8.training.{function}: backward was called with create_graph=True, but the layer has no second "
            "derivative. Leave the layers that need one unconverted, with skip=."
        )


def _delayed_options(scales: Tensor | None, history: Tensor | None, row: int) -> dict[str, Any]:
    """For a cast: the state that it chooses its scale from, and a place for the amax that it finds."""
    if scales is None or history is None:
        return {}
    return {"scale": scales[row], "history": history[row], "amax": scales.new_zeros(1)}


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
        x8: BothWays | None,
    ) -> Tensor:
        of_x, of_weight = (_delayed_options(scales, history, row) for row in (_delayed.INPUT, _delayed.WEIGHT))
        if x8 is None:
            x8 = quantize_both_ways(x, recipe.scaling, columns=keep_input, **of_x)
        if scales is None:
            weight8, known_scale = cast_rows(weight, recipe.weight_scaling, keep_input and x.requires_grad)
        else:
            weight8 = quantize_both_ways(weight, columns=False, **of_weight).rows
            known_scale = weight8.scale

        amaxes = of_x.get("amax"), of_weight.get("amax")
        ctx.save_for_backward(x8.columns.data, x8.columns.scale, weight, known_scale, *amaxes)
        ctx.recipe, ctx.x_dtype, ctx.scales, ctx.history = recipe, x.dtype, scales, history
        return scaled_mm(x8.rows, weight8.mT, bias=bias, out_dtype=default_dtype(x))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("Linear")
        if not torch.compiler.is_compiling():
            _shared.forget()
        x_data, x_scale, weight, known_scale, x_amax, weight_amax = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
        recipe: Recipe = ctx.recipe
        grad_x = grad_weight = None
        if not (for_x or for_weight):
            return None, None, grad.sum(0, dtype=torch.float32), *[None] * 5

        of_grad = _delayed_options(ctx.scales, ctx.history, _delayed.GRADIENT)
        grad8 = quantize_both_ways(
            grad,
            recipe.scaling,
            recipe.gradient_dtype,
            rows=for_x,
            columns=for_weight,
            column_sums=for_bias,
            **of_grad,
        )
        if for_x:
            weight8 = cast_columns(weight, recipe.weight_scaling, known_scale)
            grad_x = scaled_mm(grad8.rows, weight8.mT, out_dtype=ctx.x_dtype)
        if for_weight:
            grad_weight = scaled_mm(grad8.columns, Quantized(x_data, x_scale).mT, out_dtype=weight.dtype)
        if ctx.scales is not None:
            amaxes = torch.cat([x_amax, weight_amax, of_grad["amax"]])
            _delayed.advance(ctx.scales, ctx.history, amaxes, recipe.gradient_dtype)
        return grad_x, grad_weight, grad8.column_sums if for_bias else None, *[None] * 5
