"""DeepGEMM's FP8 products: dense, and grouped along M."""

import torch
from torch import Tensor

from gemm8 import Error, Quantized, scaled_mm
from gemm8._ops.experts import routed_mm
from gemm8.compat._calls import DropInAssertionError, DropInTypeError, check_matrices, check_shape, check_sizes, drop_in
from gemm8.compat._groups import live_then_skipped
from gemm8.compat._scales import groups_in

__all__ = [
    "fp8_gemm_nt",
    "fp8_m_grouped_gemm_nt_masked",
    "get_mk_alignment_for_contiguous_layout",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
]

_ALIGNMENT = 128
_Pair = tuple[Tensor, Tensor]
_Recipes = tuple[tuple[int, int, int] | None, tuple[int, int] | None, tuple[int, int] | None]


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
    _check_operands("fp8_gemm_nt", a, b, d, (recipe, recipe_a, recipe_b))
    if alpha is not None or torch.int32 in (a[1].dtype, b[1].dtype):
        check_sizes(a=a[0], b=b[0])
    scale_b = _scales("b", *b) if alpha is None else _scales("b", *b).float() * alpha
    scaled_mm(Quantized(a[0], _scales("a", *a)), Quantized(b[0], scale_b).mT, out=d, addend=c)


def get_mk_alignment_for_contiguous_layout() -> int:
    """The multiple of rows on which each group starts in the contiguous layout."""
    return _ALIGNMENT


@drop_in(DropInAssertionError)
def m_grouped_fp8_gemm_nt_contiguous(
    a: tuple[Tensor, Tensor],
    b: tuple[Tensor, Tensor],
    d: Tensor,
    grouped_layout: Tensor,
    recipe: tuple[int, int, int] | None = None,
    recipe_a: tuple[int, int] | None = None,
    recipe_b: tuple[int, int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    expected_m_for_psum_layout: int | None = None,
) -> None:
    """Writes `d` [M, N] from `a` [M, K] and `b` [G, N, K]. Each group's rows start on a multiple of 128.

    `grouped_layout` [M] holds each row's group, or -1 for padding. The first of every 128 rows speaks for them all,
    and under a -1 they are not written. With `use_psum_layout` it is [G], and holds the row where each group ends.
    """
    _check_operands("m_grouped_fp8_gemm_nt_contiguous", a, b, d, (recipe, recipe_a, recipe_b), ranks=(2, 3))
    check_sizes(a=a[0], b=b[0])
    rows, groups = a[0].shape[0], b[0].shape[0]
    check_shape("grouped_layout", grouped_layout, (groups if use_psum_layout else rows,))
    if grouped_layout.dtype not in (torch.int32, torch.int64):
        raise Error(f"grouped_layout has dtype {grouped_layout.dtype}. Use torch.int32.")
    if use_psum_layout:
        padded_ends = (grouped_layout + (_ALIGNMENT - 1)).bitwise_and(-_ALIGNMENT).clamp(max=rows)
        offsets = torch.stack([grouped_layout, padded_ends], 1).flatten()
        experts = live_then_skipped(groups, grouped_layout)
    else:
        experts = grouped_layout[::_ALIGNMENT]
        offsets = (torch.arange(1, experts.shape[0] + 1, device=experts.device) * _ALIGNMENT).clamp(max=rows)
    routed_mm(Quantized(a[0], _scales("a", *a)), Quantized(b[0], _scales("b", *b)).mT, offsets, experts, d)


@drop_in(DropInAssertionError)
def m_grouped_fp8_gemm_nt_masked(
    a: tuple[Tensor, Tensor],
    b: tuple[Tensor, Tensor],
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: tuple[int, int, int] | None = None,
    recipe_a: tuple[int, int] | None = None,
    recipe_b: tuple[int, int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """Writes the first `masked_m[g]` rows of each `d[g]`, from `a` [G, M, K] and `b` [G, N, K]."""
    _check_operands("m_grouped_fp8_gemm_nt_masked", a, b, d, (recipe, recipe_a, recipe_b), ranks=(3, 3))
    check_sizes(a=a[0], b=b[0])
    tokens, weights = Quantized(a[0], _scales("a", *a)), Quantized(b[0], _scales("b", *b))
    scaled_mm(tokens, weights.mT, out=d, counts=masked_m, expected_count=expected_m)


fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked


def _check_operands(
    function: str, a: _Pair, b: _Pair, d: Tensor, recipes: _Recipes, ranks: tuple[int, int] | None = None
) -> None:
    recipe, recipe_a, recipe_b = recipes
    if recipe is not None:
        if recipe_a is not None or recipe_b is not None or len(recipe) != 3:
            raise Error(f"recipe is {recipe}. Use three numbers, or else recipe_a and recipe_b.")
        recipe_a, recipe_b = (recipe[0], recipe[2]), (recipe[1], recipe[2])
    if not isinstance(d, Tensor):
        raise Error(f"d has type {type(d).__name__}. Use a torch.Tensor.")
    for name, pair, own, rank in zip("ab", (a, b), (recipe_a, recipe_b), ranks or (None, None), strict=True):
        if not (isinstance(pair, (tuple, list)) and len(pair) == 2 and all(isinstance(part, Tensor) for part in pair)):
            subject = f"gemm8.compat.deep_gemm.{function}: {name}"
            raise DropInTypeError(f"{subject} is not a pair of tensors. Use (data, scale).")
        _check_operand(name, *pair, own, rank)


def _check_operand(name: str, data: Tensor, scale: Tensor, recipe: tuple[int, int] | None, rank: int | None) -> None:
    if rank is not None and data.dim() != rank:
        raise Error(f"{name} has shape {list(data.shape)}. Use {rank} axes.")
    if rank is None and (recipe is not None or data.dim() < 2 or scale.dtype == torch.int32):
        check_matrices(**{name: data})
    if recipe is None:
        return
    if tuple(recipe) not in ((1, 128), (128, 128)):
        raise Error(f"the recipe of {name} is {tuple(recipe)}. Use scales for 1 or 128 rows, and 128 of K.")
    if scale.dtype != torch.int32:
        *groups, rows, k = data.shape
        shape = (*groups, rows if recipe[0] == 1 else groups_in(rows), groups_in(k))
        check_shape(f"the scale of {name}", scale, shape)


def _scales(name: str, data: Tensor, scale: Tensor) -> Tensor:
    """An int32 holds four UE8M0 scales of one row, each the exponent field of a float32."""
    if scale.dtype != torch.int32:
        return scale
    rows, groups = data.shape[:-1], groups_in(data.shape[-1])
    words = (groups + 3) // 4
    check_shape(f"the packed scale of {name}", scale, (*rows, words))
    exponents = scale.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).view(*rows, 4 * words)
    return (exponents[..., :groups].int() << 23).view(torch.float32)
