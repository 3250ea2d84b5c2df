"""PyTorch's FP8 products: `torch._scaled_mm`, `torch._scaled_grouped_mm`, and their forms in `torch.nn.functional`."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

import gemm8
from gemm8 import Error
from gemm8._ops.operands import Accumulate
from gemm8.compat._calls import DropInTypeError, check_device, check_matrices, check_shape, check_sizes, drop_in
from gemm8.compat._scales import groups_in, laid_out

__all__ = ["_scaled_grouped_mm", "_scaled_mm", "scaled_grouped_mm", "scaled_mm"]

_Scales = Tensor | list[Tensor]
_Recipes = ScalingType | list[ScalingType]
_Swizzles = SwizzleType | list[SwizzleType] | None


@drop_in(backward="raises")
def _scaled_mm(
    a: Tensor | None = None,
    b: Tensor | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
    input: Tensor | None = None,
    mat2: Tensor | None = None,
) -> Tensor:
    """`(a * scale_a) @ (b * scale_b) + bias`, in `a`'s type by default. `scale_result` multiplies an FP8 result.

    `input` and `mat2` are PyTorch's keywords for `a` and `b`. An empty `out` is resized.
    """
    a, b = _either("input", a, input), _either("mat2", b, mat2)
    if out_dtype is None:
        out_dtype = a.dtype if out is None else out.dtype
    is_fp8 = out_dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
    resizes = out is not None and out.numel() == 0 and out.dtype == out_dtype and out.device == a.device
    result = gemm8.scaled_mm(
        a,
        b,
        scale_a,
        scale_b,
        bias,
        out_dtype=out_dtype,
        out=None if resizes else out,
        out_scale=scale_result.float().reciprocal() if is_fp8 and scale_result is not None else None,
        accumulate=_accumulate(use_fast_accum),
    )
    return out.resize_(result.shape).copy_(result) if out is not None and resizes else result


def _either(name: str, first: Tensor | None, second: Tensor | None) -> Tensor:
    given = second if first is None else first
    if given is None or not (first is None or second is None):
        raise DropInTypeError(f"gemm8.compat.torch._scaled_mm: {name} is missing, or given twice. Pass it once.")
    return given


def _accumulate(fast: bool) -> Accumulate:
    return "fast" if fast else "precise"


@drop_in(backward="raises")
def scaled_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    scale_a: _Scales,
    scale_recipe_a: _Recipes,
    scale_b: _Scales,
    scale_recipe_b: _Recipes,
    swizzle_a: _Swizzles = None,
    swizzle_b: _Swizzles = None,
    bias: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.bfloat16,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    """`_scaled_mm`, with a `ScalingType` that says how each scale lies.

    For an operand with R rows or columns, `BlockWise1x128` is [R, K / 128]. `BlockWise128x128` is
    [K / 128, R / 128], whose first axis may be padded to a multiple of 4.
    """
    check_matrices(mat_a=mat_a, mat_b=mat_b)
    _check_contraction(contraction_dim, mat_a, mat_b)
    grid_a = _grid("scale_a", *_one_level("a", scale_a, scale_recipe_a, swizzle_a), *mat_a.shape)
    grid_b = _grid("scale_b", *_one_level("b", scale_b, scale_recipe_b, swizzle_b), *mat_b.mT.shape).mT
    out_dtype = mat_a.dtype if output_dtype is None else output_dtype
    return gemm8.scaled_mm(
        mat_a, mat_b, grid_a, grid_b, bias, out_dtype=out_dtype, accumulate=_accumulate(use_fast_accum)
    )


def _check_contraction(axes: Sequence[int], a: Tensor, b: Tensor) -> None:
    if axes and (len(axes) != 2 or axes[0] not in (-1, a.dim() - 1) or axes[1] not in (-2, b.dim() - 2)):
        raise Error(f"contraction_dim is {axes}. Use (-1, -2), and transpose the operands to suit it.")


def _one_level(side: str, scales: _Scales, recipes: _Recipes, swizzles: _Swizzles) -> tuple[Tensor, ScalingType]:
    """Several levels of scales, and swizzled ones, belong to the MX and NVFP4 formats."""
    scale, recipe, swizzle = (
        each[0] if isinstance(each, list) and len(each) == 1 else each for each in (scales, recipes, swizzles or None)
    )
    if not isinstance(scale, Tensor) or not isinstance(recipe, ScalingType):
        raise Error(f"scale_{side} and scale_recipe_{side} are not one tensor and one ScalingType. Use one of each.")
    if swizzle is not None and getattr(swizzle, "value", None) != SwizzleType.NO_SWIZZLE.value:
        raise Error(f"swizzle_{side} is {swizzle}. Use scales that are not swizzled.")
    return scale, recipe


def _grid(name: str, scale: Tensor, recipe: ScalingType, rows: int, k: int) -> Tensor:
    """As gemm8 has it for a [rows, K] operand."""
    groups = groups_in(k)
    # torch.compile cannot compare these enums, but it can compare their values.
    if recipe.value == ScalingType.TensorWise.value:
        return laid_out(name, scale, (1, 1))
    if recipe.value == ScalingType.RowWise.value:
        return laid_out(name, scale, (rows, 1))
    if recipe.value == ScalingType.BlockWise1x128.value:
        check_shape(name, scale, (rows, groups))
        return scale
    if recipe.value == ScalingType.BlockWise128x128.value:
        check_shape(name, scale, (groups + -groups % 4, groups_in(rows)), (groups, groups_in(rows)))
        return scale[:groups].mT
    raise Error(f"the recipe of {name} is {recipe}. Use TensorWise, RowWise, BlockWise1x128 or BlockWise128x128.")


@drop_in(backward="raises")
def scaled_grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    scale_a: _Scales,
    scale_recipe_a: _Recipes,
    scale_b: _Scales,
    scale_recipe_b: _Recipes,
    swizzle_a: _Swizzles = None,
    swizzle_b: _Swizzles = None,
    bias: Tensor | None = None,
    offs: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.bfloat16,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    """`_scaled_grouped_mm`. Both recipes are `RowWise`."""
    _check_contraction(contraction_dim, mat_a, mat_b)
    of_a, recipe_a = _one_level("a", scale_a, scale_recipe_a, swizzle_a)
    of_b, recipe_b = _one_level("b", scale_b, scale_recipe_b, swizzle_b)
    if recipe_a.value != ScalingType.RowWise.value or recipe_b.value != ScalingType.RowWise.value:
        raise Error(f"the recipes are {recipe_a} and {recipe_b}. Use RowWise for both.")
    return _grouped(mat_a, mat_b, of_a, of_b, offs, bias, output_dtype, use_fast_accum)


@drop_in(backward="raises")
def _scaled_grouped_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """G products with a scale for each row of `input` and each column of `mat2`, in bfloat16 by default.

    `offs` [G] says where each group ends, along the axis that a matrix has in place of the groups':

        [M, K] @ [G, K, N] -> [M, N], with groups of rows
        [G, M, K] @ [K, N] -> [M, N], with groups of columns
        [M, K] @ [K, N] -> [G, M, N], with groups of K. The scales have G * M and G * N elements.
        [G, M, K] @ [G, K, N] -> [G, M, N], with no `offs`
    """
    if scale_result is not None:
        raise Error("scale_result is given, but a grouped product has none. Leave it unset.")
    return _grouped(input, mat2, scale_a, scale_b, offs, bias, out_dtype, use_fast_accum)


def _grouped(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor | None,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    fast: bool,
) -> Tensor:
    dtype, accumulate = torch.bfloat16 if out_dtype is None else out_dtype, _accumulate(fast)
    if a.dim() not in (2, 3) or b.dim() not in (2, 3):
        raise Error(f"the operands are {list(a.shape)} and {list(b.shape)}. Give each two or three axes.")
    if (offs is None) != (a.dim() == b.dim() == 3):
        raise Error(
            f"the operands are {list(a.shape)} and {list(b.shape)}. Pass offs if, and only if, one is a matrix."
        )
    if bias is not None and b.dim() == 2:
        raise Error("bias is given, but the right operand is a matrix. Add it to the result instead.")
    if offs is not None and a.dim() == b.dim():
        return _grouped_along_k(a, b, scale_a, scale_b, offs, dtype, accumulate)

    scale_a = laid_out("scale_a", scale_a, (*a.shape[:-1], 1))
    scale_b = laid_out("scale_b", scale_b, (*b.shape[:-2], 1, b.shape[-1]))
    if offs is None:
        bias = bias[:, None] if bias is not None and bias.dim() == 2 else bias
        return gemm8.scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=dtype, accumulate=accumulate)
    if a.dim() == 2:
        return gemm8.grouped_mm(a, b, scale_a, scale_b, offs, bias, out_dtype=dtype, accumulate=accumulate)
    transposed = gemm8.grouped_mm(b.mT, a.mT, scale_b.mT, scale_a.mT, offs, out_dtype=dtype, accumulate=accumulate)
    return transposed.mT.contiguous()


def _grouped_along_k(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, offs: Tensor, dtype: torch.dtype, accumulate: Accumulate
) -> Tensor:
    """The host reads the offsets and launches a product for each group.

    They may be any numbers, while kernels split K on the device (`k_offsets`) only at multiples of 128.
    """
    check_sizes(a=a, b=b, offs=offs)
    (m, k), n = a.shape, b.shape[1]
    if offs.dim() != 1 or offs.dtype not in (torch.int32, torch.int64):
        raise Error(f"offs is {offs.dtype} {list(offs.shape)}. Use a vector of torch.int32.")
    check_shape("the right operand", b, (k, n))
    check_device("offs", offs, a)
    groups = offs.shape[0]
    scale_a, scale_b = laid_out("scale_a", scale_a, (groups, m, 1)), laid_out("scale_b", scale_b, (groups, 1, n))
    if offs.is_cuda and torch.cuda.is_current_stream_capturing():
        raise Error("groups along K are read on the host, which a CUDA graph cannot hold. Call it outside the graph.")
    spans = list(itertools.pairwise([0, *offs.tolist()]))
    if not all(start <= end <= k for start, end in spans):
        raise Error(f"offs is {offs.tolist()}. Use offsets that never decrease, from 0 to K, which is {k}.")
    if not isinstance(dtype, torch.dtype):
        raise Error(f"the output's type is {dtype!r}. Use a torch.dtype.")
    out = a.new_empty((groups, m, n), dtype=dtype)
    for group, (start, end) in enumerate(spans):
        parts = a[:, start:end], b[start:end], scale_a[group], scale_b[group]
        gemm8.scaled_mm(*parts, out=out[group], accumulate=accumulate)
    return out
