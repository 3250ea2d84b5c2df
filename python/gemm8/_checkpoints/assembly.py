"""Puts a layer's frozen weights together from the rows of stored matrices."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from gemm8._checkpoints import rows
from gemm8._checkpoints.matrix import DTYPES, StoredMatrix
from gemm8._modules import scheme
from gemm8._ops.quantize import Quantized

# A file may hold all experts in a tensor or two, which are then read once.
_MATRICES_KEPT = 2


class Assembly:
    """A linear layer's one weight, or each part of a module of experts. It is checked when it is made."""

    def __init__(self, parts: Mapping[str, Sequence[rows.Piece]], shapes: Mapping[str, Sequence[int]]) -> None:
        """`parts` has each weight's rows in order, through all its experts."""
        self._parts, self._shapes = parts, shapes
        self.matrices: list[StoredMatrix] = list({piece.source: None for each in parts.values() for piece in each})
        first = self.matrices[0]
        for matrix in self.matrices:
            if _scheme(matrix) != _scheme(first):
                raise matrix.weight.refusal(f"is not quantised as {first.weight.name} is. They must agree.")

        by_row = {
            part: torch.cat([_scales(piece) for piece in pieces]).unflatten(0, tuple(shapes[part][:-1]))
            for part, pieces in parts.items()
        }
        grids = {part: rows.shared(scales, first.recipe.scaling) for part, scales in by_row.items()}
        self._scales = {part: grid.clone() for part, grid in grids.items() if grid is not None}
        self._scaling = first.recipe.scaling
        if len(self._scales) < len(grids):
            self._scales, self._scaling = by_row, rows.BY_ROW[self._scaling]
        self._inputs = {part: self._inputs_of(part) for part in parts}

    def _inputs_of(self, part: str) -> scheme.Inputs:
        """Tokens are quantised once for every expert's gate and up projection, so the largest scale serves."""
        inputs = self.matrices[0].inputs
        if inputs.scale is None:
            return inputs
        sharing = [name for name in self._parts if (name == "down_proj") == (part == "down_proj")]
        matrices = [piece.source for name in sharing for piece in self._parts[name]]
        scale = torch.stack([matrix.inputs.scale for matrix in matrices]).max()
        if not scale > 0:
            problem = "is 0, as when calibration never reached the layer. Export the model again."
            raise matrices[0].beside[-1].refusal(problem)
        return inputs._replace(scale=scale)

    def read(self, device: Any) -> dict[str, scheme.FrozenWeight]:
        read = lru_cache(_MATRICES_KEPT)(StoredMatrix.read)
        weights = {}
        for part, scale in self._scales.items():
            weight = Quantized(self._bytes(part, read, device), scheme.kernel_layout(scale.to(device), self._scaling))
            weights[part] = scheme.FrozenWeight(weight, self._scaling, self._inputs[part])
        return weights

    def _bytes(self, part: str, read: Callable[[StoredMatrix], Tensor], device: Any) -> Tensor:
        data = torch.empty(self._shapes[part], dtype=DTYPES[self.matrices[0].weight.dtype], device=device)
        pieces = self._parts[part]
        for piece, place in zip(pieces, data.flatten(0, -2).split([len(each.rows) for each in pieces]), strict=True):
            place.copy_(piece.of(read(piece.source)))
        return data


def _scales(piece: rows.Piece) -> Tensor:
    return piece.scales(piece.source.scale, piece.source.scaling, piece.source.shape[-2])


def _scheme(matrix: StoredMatrix) -> tuple[Any, ...]:
    return matrix.weight.dtype, matrix.recipe.scaling, matrix.inputs._replace(scale=None), matrix.inputs.scale is None
