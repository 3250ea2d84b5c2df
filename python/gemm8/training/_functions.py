"""The products as functions, for models that hold their weights in their own way."""

import torch
from torch import Tensor

from gemm8._error import Error
from gemm8.training import _grouped, _products
from gemm8.training._checks import check_grouped, check_linear, check_offsets
from gemm8.training._recipe import GROUPED_RECIPES, RecipeName, find_recipe


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    recipe: RecipeName = "row",
    gradient_dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.nn.functional.linear`, whose output and two gradients are FP8 products.

    Args:
        x: [..., K], in float32, bfloat16 or float16.
        weight: [N, K], in any of those types.
        bias: [N].
        recipe: "row", "tensor" or "block", as for `Linear`. "delayed" needs the layer, which holds its history.
        gradient_dtype: As for `Linear`.
    """
    found = find_recipe("linear", recipe, gradient_dtype)
    if recipe == "delayed":
        raise Error(
            "gemm8.training.linear: recipe is 'delayed', but a function keeps no history. "
            "Use 'tensor', or gemm8.training.Linear."
        )
    check_linear("linear", x, weight, bias)
    return _products.linear(x, weight, bias, found, None, None)


def grouped_mm(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    *,
    bias: Tensor | None = None,
    recipe: RecipeName = "row",
    gradient_dtype: torch.dtype | None = None,
) -> Tensor:
    """`linear` of each group of rows with its own weight. No scale is shared between groups.

    Args:
        x: [T, K], with each group's rows together.
        weight: [E, N, K]. An empty group's gradient is zeros.
        offsets: [E], as for `gemm8.grouped_mm`. Rows past the last are not read, and come back as zeros.
        bias: [E, N].
        recipe: "row" or "block".
        gradient_dtype: As for `Linear`.
    """
    found = find_recipe("grouped_mm", recipe, gradient_dtype)
    if recipe not in GROUPED_RECIPES:
        raise Error(
            f"gemm8.training.grouped_mm: recipe is {recipe!r}, under which groups would share a scale. "
            "Use 'row' or 'block'."
        )
    check_grouped("grouped_mm", x, weight, bias)
    check_offsets("grouped_mm", offsets, weight)
    return _grouped.product(x, weight, bias, offsets, found)
