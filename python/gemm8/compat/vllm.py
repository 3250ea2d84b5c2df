"""vLLM's CUTLASS products, and the FP8 quantiser that feeds them."""

import torch
from torch import Tensor

from gemm8 import Error, Quantized, quantize, scaled_mm
from gemm8._ops.experts import routed_mm
from gemm8._ops.operands import SIZE_LIMIT, as_matrix
from gemm8.compat._calls import (
    DropInAssertionError,
    check_device,
    check_matrices,
    check_rows,
    check_shape,
    check_sizes,
    drop_in,
)
from gemm8.compat._groups import live_then_skipped
from gemm8.compat._scales import as_vector, laid_out

__all__ = [
    "cutlass_moe_mm",
    "cutlass_scaled_mm",
    "cutlass_scaled_mm_azp",
    "cutlass_scaled_mm_supports_fp8",
    "scaled_fp8_quant",
]

_E4M3 = torch.float8_e4m3fn
_LARGEST = torch.finfo(_E4M3).max


def cutlass_scaled_mm_supports_fp8(cuda_device_capability: int) -> bool:
    """Whether `cutlass_scaled_mm` takes FP8 on a GPU of this capability, such as 90."""
    return cuda_device_capability >= 80


@drop_in(DropInAssertionError)
def cutlass_scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """`(a * scale_a) @ (b * scale_b) + bias` for e4m3 or int8 operands. All but the last axis of `a` count as rows."""
    if b.dim() == 0:
        check_matrices(b=b)
    scale_b = as_vector(scale_b, b.shape[-1])
    if a.dim() <= 2:
        return scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=out_dtype)
    rows = _rows(a, b)
    row_scales = scale_a.flatten(0, -2) if scale_a.dim() > 2 else scale_a
    out = scaled_mm(rows, b, row_scales, scale_b, bias, out_dtype=out_dtype)
    return out.view(*a.shape[:-1], out.shape[-1])


@drop_in(DropInAssertionError)
def cutlass_scaled_mm_azp(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    out_dtype: torch.dtype,
    azp_adj: Tensor,
    azp: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """`scale_a * scale_b * (a @ b - azp * azp_adj) + bias`, for int8 tokens with zero points.

    `azp_adj` holds the sums of `b`'s columns, and `azp` each token's zero point. Without `azp`, `azp_adj` holds those
    sums times the one zero point.
    """
    rows = _rows(a, b)
    check_matrices(b=b)
    m, n = rows.shape[0], b.shape[1]
    if rows.shape[1] != b.shape[0]:
        raise Error(f"a is {list(a.shape)} and b is {list(b.shape)}. Use the same K for both.")
    others = {"scale_a": scale_a, "scale_b": scale_b, "azp_adj": azp_adj, "azp": azp, "bias": bias}
    for name, tensor in others.items():
        check_device(name, tensor, a)
    scale_a, scale_b = laid_out("scale_a", scale_a, (1, 1), (m, 1)), laid_out("scale_b", scale_b, (1, 1), (1, n))
    bias = None if bias is None else laid_out("bias", bias, (n,))
    of_columns = laid_out("azp_adj", azp_adj, (1, n)) * -scale_b.float()
    of_rows = scale_a.float() if azp is None else scale_a.float() * laid_out("azp", azp, (m, 1))
    if azp is None and scale_a.numel() == 1:  # A bias costs the kernel less than an addend does.
        shift = (of_rows * of_columns).view(n)
        out = scaled_mm(rows, b, scale_a, scale_b, shift if bias is None else shift + bias, out_dtype=out_dtype)
    else:
        out = scaled_mm(rows, b, scale_a, scale_b, bias, out_dtype=out_dtype, addend=of_rows * of_columns)
    return out.view(*a.shape[:-1], n)


@drop_in(DropInAssertionError)
def cutlass_moe_mm(
    out_tensors: Tensor,
    a_tensors: Tensor,
    b_tensors: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    expert_offsets: Tensor,
    problem_sizes: Tensor,
    a_strides: Tensor,
    b_strides: Tensor,
    c_strides: Tensor,
    per_act_token: bool,
    per_out_ch: bool,
) -> None:
    """Multiplies each expert's rows of `a_tensors` [M, K] with its weight. Other rows of the output are not written.

    Args:
        b_tensors: [E, N, K], or its transposed view [E, K, N].
        expert_offsets: [E], the row where each expert starts. They never decrease.
        problem_sizes: [E, 3], each expert's rows, N and K. The first two may be swapped.

    The three strides are not read: the tensors' own count.
    """
    check_matrices(out_tensors=out_tensors, a_tensors=a_tensors)
    check_sizes(a_tensors=a_tensors, b_tensors=b_tensors)
    if b_tensors.dim() != 3:
        raise Error(f"b_tensors has shape {list(b_tensors.shape)}. Use [E, N, K].")
    (m, n), experts = out_tensors.shape, b_tensors.shape[0]
    check_shape("expert_offsets", expert_offsets, (experts,))
    check_shape("problem_sizes", problem_sizes, (experts, 3))
    check_device("problem_sizes", problem_sizes, expert_offsets)
    a = Quantized(a_tensors, laid_out("a_scales", a_scales, (m if per_act_token else 1, 1)))
    b_scales = laid_out("b_scales", b_scales, (experts, 1, n if per_out_ch else 1))
    b = Quantized(b_tensors.mT if b_tensors.stride(2) == 1 else b_tensors, b_scales)
    ends = expert_offsets + (problem_sizes[:, :2].sum(1) - n)
    # Each expert's padding comes before it here, so the list of experts is turned by one.
    offsets = torch.stack([expert_offsets, ends], 1).flatten()
    routed_mm(a, b, offsets, live_then_skipped(experts, offsets).roll(1), out_tensors)


def _rows(a: Tensor, b: Tensor) -> Tensor:
    """`a` as a matrix, which may be a copy."""
    check_rows("a", a)
    check_sizes(b=b)
    if a.dim() == 0:
        check_matrices(a=a)
    return as_matrix(a)


@drop_in(DropInAssertionError)
def scaled_fp8_quant(
    input: Tensor,
    scale: Tensor | None = None,
    num_token_padding: int | None = None,
    scale_ub: Tensor | None = None,
    use_per_token_if_dynamic: bool = False,
    output: Tensor | None = None,
    group_shape: tuple[int, int] | None = None,
) -> tuple[Tensor, Tensor]:
    """`input` [M, K] in e4m3, and its scale.

    Args:
        scale: A static scale: one element, a grid of equal groups, or a vector whose `group_shape` says which way it
            lies. Without it the scale is computed, as [1] or with `use_per_token_if_dynamic` as [M, 1].
        num_token_padding: The result has at least this many rows. Those past M are zeros.
        scale_ub: One element, which caps the magnitude that a token's scale is computed from.
        output: Receives the result. Not with `num_token_padding`.
        group_shape: The rows and columns that share a static scale. -1 is all of them.
    """
    check_matrices(input=input)
    rows, k = input.shape
    padding = max((num_token_padding or 0) - rows, 0)
    if output is not None:
        if num_token_padding is not None or output.dtype != _E4M3:
            raise Error(f"output is {output.dtype}, and num_token_padding {num_token_padding}. Use {_E4M3}, and None.")
        check_shape("output", output, (rows, k))
        check_device("output", output, input)
    if padding and rows + padding >= SIZE_LIMIT:
        raise Error(f"num_token_padding is {num_token_padding}, but each dimension must be below 2^31.")

    if scale is not None:
        stored = _quantize_static(input, scale, group_shape, output)
    elif use_per_token_if_dynamic and scale_ub is not None:
        check_device("scale_ub", scale_ub, input)
        # A second pass, since `amax_limit` is a number, and reading one from the device would wait for it.
        limit = laid_out("scale_ub", scale_ub, (1, 1)).float()
        scale = quantize(input).scale.minimum(limit / torch.full_like(limit, _LARGEST))
        stored = quantize(input, scale=scale.clamp_(min=torch.finfo(scale.dtype).smallest_normal), out=output).data
        scale = _padded(scale, padding, 1)
    else:
        quantized = quantize(input, "row" if use_per_token_if_dynamic else "tensor")
        stored = quantized.data if output is None else output.copy_(quantized.data)
        scale = _padded(quantized.scale, padding, 1) if use_per_token_if_dynamic else quantized.scale.view(1)
    return _padded(stored.view(torch.uint8), padding, 0).view(_E4M3) if padding else stored, scale


def _padded(matrix: Tensor, rows: int, value: int) -> Tensor:
    return torch.nn.functional.pad(matrix, (0, 0, 0, rows), value=value) if rows else matrix


def _quantize_static(x: Tensor, scale: Tensor, group_shape: tuple[int, int] | None, out: Tensor | None) -> Tensor:
    if scale.numel() == 1 and group_shape is None:
        return quantize(x, scale=scale, out=out).data
    (rows, k), grid = x.shape, _as_grid(scale, x, group_shape)
    if x.numel() == 0:
        return quantize(x, scale=1.0, out=out).data
    height, width = rows // grid.shape[0], k // grid.shape[1]
    if height in (1, 128, rows) and width in (128, k):
        return quantize(x, scale=grid, out=out).data
    # gemm8 has no such grid, but any group is part of a row, or of a column, of some view.
    check_sizes(input=x)
    out = x.new_empty(x.shape, dtype=_E4M3) if out is None else out
    if height == rows and width == 1:
        quantize(x.mT, scale=grid.mT, out=out.mT)
    else:
        for_each_row = grid[:, None].expand(-1, height, -1).reshape(rows, -1, 1)
        quantize(x.unflatten(1, (-1, width)), scale=for_each_row, out=out.unflatten(1, (-1, width)))
    return out


def _as_grid(scale: Tensor, x: Tensor, group_shape: tuple[int, int] | None) -> Tensor:
    """A scale for each of the equal groups that tile `x`."""
    if group_shape is not None:
        sizes = [max(extent, 1) if size == -1 else size for extent, size in zip(x.shape, group_shape, strict=False)]
        if len(group_shape) != 2 or any(size < 1 or extent % size for extent, size in zip(x.shape, sizes, strict=True)):
            raise Error(f"group_shape is {group_shape}. Use two sizes that divide {list(x.shape)}, or -1.")
        shape = (x.shape[0] // sizes[0], x.shape[1] // sizes[1])
        if scale.dim() == 2 or min(shape) > 1:
            check_shape("scale", scale, shape)
        return laid_out("scale", scale, shape)
    if scale.dim() != 2:
        raise Error(f"scale has shape {list(scale.shape)}. Pass group_shape: (1, -1) for rows, or (-1, 1) for columns.")
    if any(extent % count if count else extent for extent, count in zip(x.shape, scale.shape, strict=True)):
        raise Error(f"scale has shape {list(scale.shape)}. Use one that divides the input's, {list(x.shape)}.")
    return scale
