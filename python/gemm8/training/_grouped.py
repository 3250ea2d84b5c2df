"""The three products of a layer of experts. They are those of `_products`, with each expert's rows kept to themselves.

The casts pad each expert's rows to a multiple of 128, so that the weight's gradient can sum over whole steps of K.
"""

from typing import Any, Literal

import torch
from torch import Tensor

from gemm8._ops.experts import grouped_mm
from gemm8._ops.matmul import segment_sums
from gemm8._ops.operands import default_dtype
from gemm8._ops.quantized import Quantized
from gemm8._ops.routing import Routing, sum_rows
from gemm8.training._cast import quantize_segments
from gemm8.training._products import refuse_second_derivative
from gemm8.training._recipe import Recipe
from gemm8.training._weight import cast_columns, cast_rows, is_turned

# Which side has a row for each token, and not for each choice. Going from tokens to choices is a gather inside a cast,
# and going back is a sum. Each is the other's backward pass.
TokenSide = Literal["input", "output"] | None


def product(x: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor, recipe: Recipe) -> Tensor:
    return _apply(x, weight, bias, recipe, None, offsets, None, None)


def routed_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, routing: Routing, recipe: Recipe, token_side: TokenSide
) -> Tensor:
    return _apply(x, weight, bias, recipe, token_side, routing.offsets, routing.tokens, routing.slots)


def _apply(x: Tensor, weight: Tensor, *others: Any) -> Tensor:
    training = weight.requires_grad and torch.is_grad_enabled()  # Inside the function, grad mode is always off.
    out: Tensor = _Products.apply(x, weight, *others, training)  # type: ignore[no-untyped-call]
    return out


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        recipe: Recipe,
        token_side: TokenSide,
        offsets: Tensor,
        tokens: Tensor | None,
        slots: Any,
        training: bool,
    ) -> Tensor:
        sources = tokens if token_side == "input" else None
        x8, _ = quantize_segments(x, offsets, recipe.scaling, source_rows=sources, columns=training)
        weight8, known_scale = cast_rows(weight, recipe.weight_scaling, training and x.requires_grad)
        ctx.save_for_backward(x8.columns.data, x8.columns.scale, weight, known_scale, offsets, tokens, slots)
        ctx.recipe, ctx.token_side, ctx.x_dtype = recipe, token_side, x.dtype
        out = grouped_mm(x8.rows, weight8.mT, None, None, offsets, bias, out_dtype=default_dtype(x))
        return sum_rows(out, slots, out.dtype) if token_side == "output" else out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("grouped_mm")
        x_data, x_scale, weight, known_scale, offsets, tokens, slots = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
        recipe: Recipe = ctx.recipe
        grad8, column_offsets = quantize_segments(
            grad,
            offsets,
            recipe.scaling,
            recipe.gradient_dtype,
            source_rows=tokens if ctx.token_side == "output" else None,
            rows=for_x or not for_weight,  # The sums come only with a cast.
            columns=for_weight,
            column_sums=for_bias,
        )
        grad_x = grad_weight = None
        if for_x:
            weight8 = cast_columns(weight, recipe.weight_scaling, known_scale)
            grad_x = grouped_mm(grad8.rows, weight8.mT, None, None, offsets, out_dtype=ctx.x_dtype)
            del weight8
            if ctx.token_side == "input":
                grad_x = sum_rows(grad_x, slots, ctx.x_dtype)
        if for_weight:
            x8 = Quantized(x_data, x_scale)
            if is_turned(weight):  # The gradient is written as the parameter lies, or autograd would copy it.
                grad_weight = segment_sums(x8, grad8.columns.mT, column_offsets, weight.dtype).mT
            else:
                grad_weight = segment_sums(grad8.columns, x8.mT, column_offsets, weight.dtype)
        return grad_x, grad_weight, grad8.column_sums if for_bias else None, *[None] * 6
