"""The recipes: which elements share a scale, and the gradient's format."""

from typing import Literal, NamedTuple

import torch

from gemm8._error import Error
from gemm8._ops.quantize import Scaling

RecipeName = Literal["row", "tensor", "block", "delayed"]

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


class Recipe(NamedTuple):
    scaling: Scaling  # of activations and gradients
    weight_scaling: Scaling
    gradient_dtype: torch.dtype


# Under one scale for a whole tensor, gradients need e5m2's range. Finer scales leave room for e4m3's extra bit.
_RECIPES = {
    "row": Recipe("row", "row", E4M3),
    "tensor": Recipe("tensor", "tensor", E5M2),
    "block": Recipe("group", "block", E4M3),
    "delayed": Recipe("tensor", "tensor", E5M2),
}
GROUPED_RECIPES = ("row", "block")  # those in which no scale spans two experts' tokens


def find_recipe(function: str, name: RecipeName, gradient_dtype: torch.dtype | None) -> Recipe:
    if not isinstance(name, str) or name not in _RECIPES:
        known = ", ".join(map(repr, _RECIPES))
        raise Error(f"gemm8.training.{function}: recipe is {name!r}. Use one of {known}.")
    if gradient_dtype not in (None, E4M3, E5M2):
        raise Error(f"gemm8.training.{function}: gradient_dtype is {gradient_dtype!r}. Use {E4M3}, {E5M2} or None.")
    return _RECIPES[name] if gradient_dtype is None else _RECIPES[name]._replace(gradient_dtype=gradient_dtype)
