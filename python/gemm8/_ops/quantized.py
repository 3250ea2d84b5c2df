"""Tensors of 8 and 4 bits, with their scales."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree

from gemm8._error import Error

FOUR_BIT_FORMATS: dict[torch.dtype, str] = {torch.int4: "int4", torch.uint4: "uint4", torch.float4_e2m1fn_x2: "e2m1"}  # type: ignore[attr-defined]
FOUR_BIT_DTYPES = {name: dtype for dtype, name in FOUR_BIT_FORMATS.items()}
# Of the order of the codes in their bytes. Whatever stores those bytes stores this too.
LAYOUT_VERSION = 1

GROUP = 128  # elements that share a scale, along each axis of an 8-bit group or block
CHUNK = 32  # 4-bit codes in 16 bytes
_RUN_ALIGNMENT = 16


@dataclass(frozen=True)
class Quantized:
    """An e4m3, e5m2 or int8 tensor that stands for `data * scale`. The scale is float32, with the rank of `data`."""

    __module__ = "gemm8"

    data: Tensor
    scale: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @property
    def mT(self) -> "Quantized":  # noqa: N802 - PyTorch's name
        """The same memory with the last two axes swapped."""
        if self.scale.dim() >= 2:
            return Quantized(self.data.mT, self.scale.mT)
        return Quantized(self.data.mT, self.scale.reshape(1, -1))  # A flat scale has one element, or one for each row.

    def to(self, device: torch.device | str | int) -> "Quantized":
        return Quantized(self.data.to(device=device), self.scale.to(device=device))


torch.export.register_dataclass(Quantized, serialized_type_name="gemm8.Quantized")
torch.serialization.add_safe_globals([Quantized])


class GroupScales(NamedTuple):
    """All of a 4-bit weight but its bytes. Operators and the binding take it where another weight has its scale."""

    scales: Tensor
    zeros: Tensor | None
    factor: Tensor | None
    format: str
    group_size: int  # 0 for a whole row
    k: int
    transposed: bool


@dataclass(frozen=True)
class Quantized4(Quantized):
    """A 4-bit weight [..., N, K] that stands for `(code - zero) * scale * factor`, with a scale for each group along K.

    `gemm8.quantize` and `from_codes` make one. `data` is uint8 [..., N, ceil(K / 32) * 16], in gemm8's own order.
    """

    __module__ = "gemm8"

    format: str  # "int4", whose zero is 8; "uint4"; or "e2m1"
    group_size: int | None  # None for a whole row
    k: int
    zeros: Tensor | None = None
    factor: Tensor | None = None
    transposed: bool = False

    @staticmethod
    def from_codes(
        codes: Tensor,
        scale: Tensor,
        dtype: torch.dtype,
        group_size: int | None,
        *,
        zeros: Tensor | None = None,
        factor: Tensor | None = None,
    ) -> "Quantized4":
        """Packs a weight that was quantised elsewhere.

        Args:
            codes: uint8 [..., N, K], of which the low 4 bits count. In int4, 8 stands for zero.
            scale: [..., N, ceil(K / group_size)]. float32, bfloat16 or float16 for integers, float8_e8m0fnu for MXFP4,
                and float8_e4m3fn for NVFP4.
            dtype: torch.int4, uint4 or float4_e2m1fn_x2.
            group_size: 32, 64, 128, or None for a whole row; 32 for MXFP4, and 16 for NVFP4.
            zeros: For uint4: uint8 from 0 to 15, with the shape of `scale`.
            factor: A further float32 scale, such as NVFP4's: [..., 1, 1] or [..., N, 1].
        """
        subject = "gemm8.Quantized4.from_codes:"
        if dtype not in FOUR_BIT_FORMATS:
            raise Error(f"{subject} dtype is {dtype!r}. Use torch.int4, uint4 or float4_e2m1fn_x2.")
        if not (isinstance(codes, Tensor) and codes.dtype == torch.uint8 and codes.dim() >= 2):
            found = f"{codes.dtype} {list(codes.shape)}" if isinstance(codes, Tensor) else type(codes).__name__
            raise Error(f"{subject} codes is a {found}. Use a uint8 tensor [..., N, K], with one code in each byte.")
        grid = [*codes.shape[:-1], group_count(codes.shape[-1], group_size)]
        for name, given in (("scale", scale), ("zeros", scale if zeros is None else zeros)):
            if not isinstance(given, Tensor) or list(given.shape) != grid:
                found = f"shape {list(given.shape)}" if isinstance(given, Tensor) else f"type {type(given).__name__}"
                raise Error(f"{subject} {name} has {found}, but codes is {list(codes.shape)}. Use a tensor of {grid}.")
        if factor is not None:
            _check_factor(subject, factor, codes)
        scale, zeros = group_layout(scale), None if zeros is None else group_layout(zeros)
        return Quantized4(pack(codes), scale, FOUR_BIT_FORMATS[dtype], group_size, codes.shape[-1], zeros, factor)

    def codes(self) -> Tensor:
        """uint8 with this weight's shape, as `from_codes` takes them."""
        if self.transposed:
            return self.mT.codes().mT
        pairs = self.data.unflatten(-1, (-1, 8, 2)).mT
        return torch.stack([pairs & 15, pairs >> 4], -2).flatten(-4)[..., : self.k]

    @property
    def dtype(self) -> torch.dtype:
        return FOUR_BIT_DTYPES[self.format]

    @property
    def shape(self) -> torch.Size:
        *batch, rows, columns = self.data.shape
        return torch.Size([*batch, self.k, columns] if self.transposed else [*batch, rows, self.k])

    @property
    def mT(self) -> "Quantized4":  # noqa: N802
        """The same memory with the last two axes swapped."""
        data, scale, zeros, factor = (each if each is None or each.dim() < 2 else each.mT for each in self._tensors())
        return Quantized4(data, scale, self.format, self.group_size, self.k, zeros, factor, not self.transposed)

    def to(self, device: torch.device | str | int) -> "Quantized4":
        if self.transposed:
            return self.mT.to(device).mT
        return self._map(lambda tensor: tensor.to(device=device))._laid_out()

    def _tensors(self) -> list[Any]:
        return [self.data, self.scale, self.zeros, self.factor]

    def _holding(self, tensors: list[Any]) -> "Quantized4":
        data, scale, zeros, factor = tensors
        return Quantized4(data, scale, self.format, self.group_size, self.k, zeros, factor, self.transposed)

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Quantized4":
        return self._holding([None if each is None else function(each) for each in self._tensors()])

    def _laid_out(self) -> "Quantized4":
        zeros = None if self.zeros is None else group_layout(self.zeros)
        return self._holding([self.data, group_layout(self.scale), zeros, self.factor])

    def _groups(self) -> GroupScales:
        size = self.group_size or 0
        return GroupScales(self.scale, self.zeros, self.factor, self.format, size, self.k, self.transposed)


def _check_factor(subject: str, factor: object, codes: Tensor) -> None:
    by_row = [*codes.shape[:-1], 1]
    if not isinstance(factor, Tensor):
        found = f"type {type(factor).__name__}"
    elif factor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        found = f"type {factor.dtype}"
    elif (factor.numel() == 1 and factor.dim() <= len(by_row)) or (
        factor.dim() == len(by_row) and all(size in (1, most) for size, most in zip(factor.shape, by_row, strict=True))
    ):
        return
    else:
        found = f"shape {list(factor.shape)}, but codes is {list(codes.shape)}"
    raise Error(f"{subject} factor has {found}. Use a float32 tensor of {[*codes.shape[:-2], 1, 1]} or {by_row}.")


def as_quantized(data: Tensor, scale: Tensor | GroupScales) -> Quantized:
    """From what an operator takes."""
    if not isinstance(scale, GroupScales):
        return Quantized(data, scale)
    scales, zeros, factor, name, group_size, k, transposed = scale
    return Quantized4(data, scales, name, group_size or None, k, zeros, factor, transposed)


def group_count(k: int, group_size: int | None) -> int:
    return (k + group_size - 1) // group_size if group_size else 1


def row_bytes(k: int) -> int:
    return (k + CHUNK - 1) // CHUNK * (CHUNK // 2)


def pack(codes: Tensor) -> Tensor:
    """Byte 2i + h of a chunk holds its codes 16h + i and 16h + i + 8."""
    padded = torch.nn.functional.pad(codes & 15, (0, -codes.shape[-1] % CHUNK))
    low, high = padded.unflatten(-1, (padded.shape[-1] // CHUNK, 2, 2, 8)).unbind(-2)
    pairs: Tensor = low | high << 4
    return pairs.mT.contiguous().flatten(-3)


def empty_groups(like: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    """A grid [..., N, G] as kernels read it best: N is contiguous, and each group's run starts on 16 bytes."""
    return like.new_empty_strided(shape, _group_strides(shape), dtype=dtype)


def group_layout(grid: Tensor) -> Tensor:
    """`grid`, or a copy of it, laid out as `empty_groups` would."""
    *others, along_n, along_k = grid.stride()
    aligned = grid.storage_offset() % _RUN_ALIGNMENT == 0 and not any(
        each % _RUN_ALIGNMENT for each in (*others, along_k)
    )
    return grid if aligned and along_n == 1 else empty_groups(grid, list(grid.shape), grid.dtype).copy_(grid)


def _group_strides(shape: list[int]) -> list[int]:
    pitch = torch.sym_max((shape[-2] + _RUN_ALIGNMENT - 1) // _RUN_ALIGNMENT * _RUN_ALIGNMENT, 1)
    strides, stride = [1, pitch], pitch * torch.sym_max(shape[-1], 1)
    for size in reversed(shape[:-2]):
        strides, stride = [stride, *strides], stride * torch.sym_max(size, 1)
    return strides


def _flatten(weight: Quantized4) -> tuple[list[Any], list[Any]]:
    return weight._tensors(), [weight.format, weight.group_size, weight.k, weight.transposed]


def _unflatten(tensors: Any, context: list[Any]) -> Quantized4:
    (data, scale, zeros, factor), (name, group_size, k, transposed) = tensors, context
    return Quantized4(data, scale, name, group_size, k, zeros, factor, transposed)


def _flatten_with_keys(weight: Quantized4) -> tuple[list[Any], list[Any]]:
    keys = map(_pytree.GetAttrKey, ("data", "scale", "zeros", "factor"))
    return list(zip(keys, weight._tensors(), strict=True)), _flatten(weight)[1]


_pytree.register_pytree_node(
    Quantized4, _flatten, _unflatten, serialized_type_name="gemm8.Quantized4", flatten_with_keys_fn=_flatten_with_keys
)
torch.serialization.add_safe_globals([Quantized4])
