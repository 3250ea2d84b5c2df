"""What a module needs to hold, join and store 4-bit weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemm8._ops.quantized import LAYOUT_VERSION, Quantized4

# A module's buffers, in the order of `Quantized4._tensors`.
BUFFERS = ("weight_data", "weight_scale", "weight_zeros", "weight_factor")
GRIDS = BUFFERS[1:3]
EXTRAS = BUFFERS[2:]  # which a weight may lack
_FORMATS = ("int4", "uint4", "e2m1")


class Layout(NamedTuple):
    """How to read the bytes. Pickles name it, and a `state_dict` holds it as the tensor `weight_layout`."""

    version: int
    format: str
    group_size: int  # 0 for a whole row
    k: int

    @staticmethod
    def of(weight: Quantized4) -> "Layout":
        return Layout(LAYOUT_VERSION, weight.format, weight.group_size or 0, weight.k)

    def numbers(self) -> list[int]:
        return [self.version, _FORMATS.index(self.format), self.group_size, self.k]

    def weight(self, tensors: Sequence[Any]) -> Quantized4:
        data, scale, zeros, factor = tensors
        return Quantized4(data, scale, self.format, self.group_size or None, self.k, zeros, factor)

    def description(self) -> str:
        name = {16: "NVFP4", 32: "MXFP4"}[self.group_size] if self.format == "e2m1" else self.format
        return f"{name}, " + (f"groups of {self.group_size}" if self.group_size else "row scales")


def with_row_factors(weight: Quantized4) -> Quantized4:
    """So that its rows can be joined with those of a weight that has another factor."""
    data, scale, zeros, factor = weight._tensors()
    factor = None if factor is None else factor.float().expand(*data.shape[:-1], 1).contiguous()
    return weight._holding([data, scale, zeros, factor])


def joined(weights: Sequence[Quantized4], join: Callable[[list[Tensor]], Tensor] = torch.cat) -> Quantized4:
    """Weights of one layout and one type of scale, as one. If only some have a factor, that of the others is 1."""
    if any(weight.factor is not None for weight in weights):
        one = weights[0].data.new_ones((), dtype=torch.float32)
        weights = [replace(weight, factor=one) if weight.factor is None else weight for weight in weights]
    members = zip(*(with_row_factors(weight)._tensors() for weight in weights), strict=True)
    return weights[0]._holding([None if each[0] is None else _join_bits(each, join) for each in members])._laid_out()


def _join_bits(tensors: Sequence[Tensor], join: Callable[[list[Tensor]], Tensor]) -> Tensor:
    """PyTorch cannot join every 8-bit type."""
    dtype = tensors[0].dtype
    return join([each.view(torch.uint8) if dtype.itemsize == 1 else each for each in tensors]).view(dtype)
