"""Scales that follow their rows, when a file joins, splits or reorders the matrices of a model."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemm8._modules.four_bits import joined, with_row_factors
from gemm8._ops.quantize import Scaling
from gemm8._ops.quantized import GROUP, Quantized4

# The scaling with a scale for each row, which holds any selection of the rows without loss.
BY_ROW: dict[Scaling, Scaling] = {"tensor": "row", "row": "row", "block": "group", "group": "group"}


class Piece(NamedTuple):
    """Some rows of a matrix. Those of a stack of matrices are counted through all of them."""

    source: Any
    rows: range | Tensor

    def of(self, matrices: Tensor) -> Tensor:
        """These rows of [N, K] or [E, N, K]; a view where they are neighbours."""
        flat = matrices.flatten(0, -2)
        if isinstance(self.rows, range):
            return flat[self.rows.start : self.rows.stop]
        bits = flat.view(torch.uint8) if flat.itemsize == 1 else flat
        return bits[self.rows.to(flat.device)].view(flat.dtype)

    def scales(self, scale: Tensor, scaling: Scaling, height: int) -> Tensor:
        """A row of scales for each of these rows, from the grid over matrices of that height."""
        rows = torch.arange(self.rows.start, self.rows.stop) if isinstance(self.rows, range) else self.rows
        grids = scale.reshape(-1, *scale.shape[-2:])
        return grids[rows // height, rows % height // _rows_to_a_scale(scaling, height)]


class Numbering:
    """Gives each row of some matrices a number.

    Whatever moves rows about does the same to a tensor of their numbers, which then says where each row came from.
    """

    def __init__(self, sources: Sequence[Any], shapes: Sequence[Sequence[int]]) -> None:
        self._sources = sources
        self._shapes = [torch.Size(shape[:-1]) for shape in shapes]
        self._starts = [0, *accumulate(shape.numel() for shape in self._shapes)]
        self._ends = torch.tensor(self._starts[1:], dtype=torch.int32)

    def stand_in(self, index: int) -> Tensor:
        """In place of a source. It has two columns, since code that stacks experts drops axes of size 1."""
        numbers = torch.arange(self._starts[index], self._starts[index + 1], dtype=torch.int32)
        return numbers.view(*self._shapes[index], 1).expand(*self._shapes[index], 2)

    @staticmethod
    def has_whole_rows(moved: Tensor) -> bool:
        return moved.dtype == torch.int32 and moved.shape[-1] == 2 and torch.equal(moved[..., 0], moved[..., 1])

    def pieces(self, moved: Tensor) -> list[Piece]:
        """What a matrix is made of, from what became of the stand-ins."""
        numbers = moved[..., 0].flatten().contiguous()
        indices, counts = torch.bucketize(numbers, self._ends, right=True).unique_consecutive(return_counts=True)
        pieces = []
        for index, run in zip(indices.tolist(), numbers.split(counts.tolist()), strict=True):
            rows = (run - self._starts[index]).long()
            in_order, first = bool((rows.diff() == 1).all()), int(rows[0])
            pieces.append(Piece(self._sources[index], range(first, first + len(rows)) if in_order else rows))
        return pieces


def four_bit_rows(pieces: Sequence[Piece], weight_of: Callable[[Any], Quantized4]) -> Quantized4:
    """The matrix that these rows of 4-bit weights make."""
    parts = [with_row_factors(weight_of(piece.source))._map(piece.of) for piece in pieces]
    return parts[0] if len(parts) == 1 else joined(parts)


def shared(scales: Tensor, scaling: Scaling) -> Tensor | None:
    """The grid of this scaling, from a row of scales for each row. None if rows that would share a scale differ."""
    height = scales.shape[-2]
    step = _rows_to_a_scale(scaling, height)
    grid = scales[..., ::step, :]
    return grid if step == 1 or torch.equal(grid[..., torch.arange(height) // step, :], scales) else None


def _rows_to_a_scale(scaling: Scaling, height: int) -> int:
    return {"tensor": height, "block": GROUP}.get(scaling, 1)
