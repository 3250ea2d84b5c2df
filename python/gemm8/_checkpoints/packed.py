"""A matrix that a checkpoint holds in 4 bits. Each format spreads one over several tensors, in a way of its own."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemm8._checkpoints.files import Stored
from gemm8._checkpoints.recipe import Recipe, unsavable
from gemm8._modules import scheme
from gemm8._ops.quantized import FOUR_BIT_DTYPES, Quantized4, group_count

Tensors = Mapping[str, Stored]

FLOAT_SCALES = ("F32", "BF16", "F16")


@dataclass(frozen=True)
class Packed(Stored):
    """Stands for the weight, under the name and with the shape that it would have in 16 bits."""

    codes: Stored = field(compare=False)

    @staticmethod
    def of(codes: Stored, name: str, shape: Iterable[int]) -> "Packed":
        return Packed(codes.file, name, "4 bits", tuple(shape), None, codes)

    @property
    def is_narrow(self) -> bool:
        return True


class Codes(NamedTuple):
    """A code in each byte. All have K last."""

    codes: Tensor
    scale: Tensor
    zeros: Tensor | None = None
    factor: Tensor | None = None
    groups: Tensor | None = None  # of each column


def name_beside(weight: str, member: str) -> str:
    """The name of another tensor of the layer whose weight has this name."""
    return weight.removesuffix("weight") + member if weight.endswith("weight") else f"{weight}_{member}"


class Members:
    """Finds the tensors of one matrix, and checks their headers."""

    def __init__(self, weight: Stored, tensors: Tensors, parts: Sequence[int]) -> None:
        """`parts` are the heights of the projections that it was joined from."""
        self.weight, self.parts, self._tensors = weight, parts, tensors
        self.codes = weight.codes if isinstance(weight, Packed) else weight
        self.found = [self.codes]

    def optional(self, member: str, dtypes: Sequence[str] = (), shape: Sequence[int] | None = None) -> Stored | None:
        stored = self._tensors.get(name_beside(self.weight.name, member))
        if stored is not None:
            self.found.append(self.checked(stored, dtypes, shape))
        return stored

    def need(self, member: str, dtypes: Sequence[str], shape: Sequence[int] | None = None) -> Stored:
        stored = self.optional(member, dtypes, shape)
        if stored is None:
            raise self.codes.refusal(f"has 4 bits, but there is no {name_beside(self.weight.name, member)}.")
        return stored

    def checked(self, stored: Stored, dtypes: Sequence[str], shape: Sequence[int] | None) -> Stored:
        if dtypes and stored.dtype not in dtypes:
            raise stored.refusal(f"has type {stored.dtype}, but its format has {' or '.join(dtypes)}.")
        if shape is not None:
            stored.check_shape(shape)
        return stored


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    """Its headers are checked. Its values are checked as they are read, since its scales are too large to keep."""

    weight: Stored
    shape: tuple[int, ...]  # with K last
    recipe: Recipe
    inputs: scheme.Inputs
    beside: tuple[Stored, ...]
    unpack: Callable[[Any], Codes]

    def read(self, device: Any) -> tuple[Quantized4, Tensor | None]:
        """With the order of its columns, if they had to be sorted."""
        assert self.recipe.four_bits
        (codes, scale, zeros, factor, groups), (name, size, _) = self.unpack(device), self.recipe.four_bits
        for values in (scale, factor):  # Negative scales and zeros do occur.
            if values is not None and not values.float().isfinite().all():
                raise self.weight.refusal("has a scale that is not finite.")
        order = None if groups is None else self._sorting(groups, size)
        if order is not None:
            codes = codes[..., order]
        loaded = self.recipe.four_bits.loaded_group_size
        if size and loaded and size > loaded:
            longer = torch.arange(group_count(codes.shape[-1], loaded), device=scale.device) // (size // loaded)
            scale, zeros = scale[..., longer], None if zeros is None else zeros[..., longer]
        return Quantized4.from_codes(codes, scale, FOUR_BIT_DTYPES[name], loaded, zeros=zeros, factor=factor), order

    def _sorting(self, groups: Tensor, size: int | None) -> Tensor | None:
        k = self.shape[-1]
        ordered, order = groups.long().sort(stable=True)
        if not torch.equal(ordered, torch.arange(k, device=groups.device) // (size or k)):
            raise self.weight.refusal(f"has a g_idx that does not put {size or k} columns in each group.")
        return None if torch.equal(ordered, groups.long()) else order.int()


def nibbles(packed: Tensor, axis: int = -1) -> Tensor:
    """One in each byte, along that axis and from the lowest bits on."""
    as_bytes = packed.movedim(axis, -1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return torch.stack([as_bytes & 15, as_bytes >> 4], -1).flatten(-2).movedim(-1, axis)


def from_nibbles(codes: Tensor, dtype: torch.dtype, axis: int = -1) -> Tensor:
    """Undoes `nibbles`, with zeros to fill the last element."""
    codes = codes.movedim(axis, -1)
    padded = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % (2 * dtype.itemsize))).contiguous()
    return (padded[..., ::2] | padded[..., 1::2] << 4).view(dtype).movedim(-1, axis).contiguous()


def named(tensors: Tensors, suffix: str) -> Iterable[tuple[str, Stored]]:
    """The matrices whose names end so, with the rest of each name."""
    found = ((name.removesuffix(suffix), each) for name, each in tensors.items() if name.endswith(suffix))
    return ((stem, each) for stem, each in found if len(each.shape) >= 2)


def nvfp4_factor(members: Members, member: str) -> Callable[[Any], Tensor]:
    """NVFP4's number for a matrix, for each row. Projections that were joined may each have kept their own."""
    stored, rows = members.need(member, ("F32",)), members.weight.shape[-2]
    count = torch.Size(stored.shape).numel()
    if count not in (1, len(members.parts) or 1):
        raise stored.refusal(f"has shape {list(stored.shape)}. It is one number for a matrix.")
    heights = torch.tensor(members.parts if count > 1 else [rows])
    return lambda device: stored.read().flatten().repeat_interleave(heights)[:, None].to(device)


def check_mxfp4(name: str, weight: Quantized4) -> None:
    """Its formats have no place for a factor, and their scales are powers of two, which cannot take one in."""
    if weight.factor is not None:
        raise unsavable(name, "a factor beside MXFP4 scales")
