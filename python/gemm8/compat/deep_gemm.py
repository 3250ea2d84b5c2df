"""DeepGEMM's dense FP8 product."""

import torch
from torch import Tensor

from gemm8 import Error, Quantized, scaled_mm
from gemm8.compat._calls import DropInAssertionError, DropInTypeError, check_matrices, check_shape, check_sizes, drop_in
from gemm8.compat._scales import groups_in

__all__ = ["fp8_gemm_nt"]


@drop_in(DropInAssertionError)
def fp8_gemm_nt(
    a: tuple[Tensor, Tensor],
    b: tuple[Tensor, Tensor],
    d: Tensor,
    c: Tensor | None = None,
    recipe: tuple[int, int, int] | None = None,
    recipe_a: tuple[int, int] | None = None,
    recipe_b: tuple[int, int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    alpha: float | None = None,
) -> None:
    """Writes `d = c + alpha * a @ b.T`. `a` [M, K] and `b` [N, K] are pairs (data, scale), and `c` may be `d`.

    A recipe says how many rows of `a`, rows of `b` and elements of K share a scale. Without one, the scales' shapes do.
    `compiled_dims` and `disable_ue8m0_cast` have no effect: nothing is compiled, and no scale is rounded.
    """
    if recipe is not None:
        if recipe_a is not None or recipe_b is not None or len(recipe) != 3:
            raise Error(f"recipe is {recipe}. Use three numbers, or else recipe_a and recipe_b.")
        recipe_a, recipe_b = (recipe[0], recipe[2]), (recipe[1], recipe[2])
    if not isinstance(d, Tensor):
        raise Error(f"d has type {type(d).__name__}. Use a torch.Tensor.")
    _check_operand("a", a, recipe_a)
    _check_operand("b", b, recipe_b)
    if alpha is not None or torch.int32 in (a[1].dtype, b[1].dtype):
        check_sizes(a=a[0], b=b[0])
    scale_b = _scales("b", *b) if alpha is None else _scales("b", *b).float() * alpha
    scaled_mm(Quantized(a[0], _scales("a", *a)), Quantized(b[0], scale_b).mT, out=d, addend=c)


def _check_operand(name: str, pair: tuple[Tensor, Tensor], recipe: tuple[int, int] | None) -> None:
    if not (isinstance(pair, (tuple, list)) and len(pair) == 2 and all(isinstance(part, Tensor) for part in pair)):
        raise DropInTypeError(
            f"gemm8.compat.deep_gemm.fp8_gemm_nt: {name} is not a pair of tensors. Use (data, scale)."
        )
    data, scale = pair
    if recipe is not None or data.dim() < 2 or scale.dtype == torch.int32:
        check_matrices(**{name: data})
    if recipe is None:
        return
    if tuple(recipe) not in ((1, 128), (128, 128)):
        raise Error(f"the recipe of {name} is {tuple(recipe)}. Use scales for 1 or 128 rows, and 128 of K.")
    if scale.dtype != torch.int32:
        rows, k = data.shape
        check_shape(f"the scale of {name}", scale, (rows if recipe[0] == 1 else groups_in(rows), groups_in(k)))


def _scales(name: str, data: Tensor, scale: Tensor) -> Tensor:
    """An int32 holds four UE8M0 scales of one row, each the exponent field of a float32."""
    if scale.dtype != torch.int32:
        return scale
    rows, groups = data.shape[0], groups_in(data.shape[1])
    words = (groups + 3) // 4
    check_shape(f"the packed scale of {name}", scale, (rows, words))
    exponents = scale.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).view(rows, 4 * words)
    return (exponents[:, :groups].int() << 23).view(torch.float32)
