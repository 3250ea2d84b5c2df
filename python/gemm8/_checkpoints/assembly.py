"""Puts a layer's frozen weights together from the rows of stored matrices."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from gemm8._checkpoints import rows
from gemm8._checkpoints.matrix import DTYPES, StoredMatrix
from gemm8._modules import scheme
from gemm8._ops.quantized import Quantized, Quantized4

# A file may hold all experts in a tensor or two, which are then read once.
_MATRICES_KEPT = 2


class Assembly:
    """A linear layer's one weight, or each part of a module of experts. It is checked when it is made."""

    def __init__(self, parts: Mapping[str, Sequence[rows.Piece]], shapes: Mapping[str, Sequence[int]]) -> None:
        """`parts` has each weight's rows in order, through all its experts."""
        self._parts, self._shapes = parts, shapes
        self.matrices: list[Any] = list({piece.source: None for each in parts.values() for piece in each})
        first = self.matrices[0]
        for matrix in self.matrices:
            if _scheme(matrix) != _scheme(first):
                raise matrix.weight.refusal(f"is not quantised as {first.weight.name} is. They must agree.")
        self._inputs = {part: self._inputs_of(part) for part in parts}
        if first.recipe.four_bits:
            return

        by_row = {
            part: torch.cat([_scales(piece) for piece in pieces]).unflatten(0, tuple(shapes[part][:-1]))
            for part, pieces in parts.items()
        }
        grids = {part: rows.shared(scales, first.recipe.scaling) for part, scales in by_row.items()}
        self._scales = {part: grid.clone() for part, grid in grids.items() if grid is not None}
        self._scaling = first.recipe.scaling
        if len(self._scales) < len(grids):
            self._scales, self._scaling = by_row, rows.BY_ROW[self._scaling]

    def _inputs_of(self, part: str) -> scheme.Inputs:
        """Tokens are quantised once for every expert's gate and up projection, so the largest scale serves."""
        inputs: scheme.Inputs = self.matrices[0].inputs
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
        if self.matrices[0].recipe.four_bits:
            unpack = lru_cache(_MATRICES_KEPT)(lambda matrix: matrix.read(device))
            return {part: self._four_bits(part, unpack) for part in self._parts}
        read = lru_cache(_MATRICES_KEPT)(StoredMatrix.read)
        weights = {}
        for part, scale in self._scales.items():
            weight = Quantized(self._bytes(part, read, device), scheme.kernel_layout(scale.to(device), self._scaling))
            weights[part] = scheme.FrozenWeight(weight, self._scaling, self._inputs[part])
        return weights

    def _four_bits(self, part: str, unpack: Callable[[Any], tuple[Quantized4, Any]]) -> scheme.FrozenWeight:
        """Only experts that are stored one by one can have orders of their own, and each is then one piece."""
        pieces, (*stack, _, k), orders = self._parts[part], self._shapes[part], []

        def weight_of(matrix: Any) -> Quantized4:
            weight, order = unpack(matrix)
            orders.append(order)
            return weight

        shape = self._shapes[part][:-1]
        weight = rows.four_bit_rows(pieces, weight_of)._map(lambda each: each.unflatten(0, tuple(shape)))
        order = None
        if any(each is not None for each in orders):
            plain = torch.arange(k, dtype=torch.int32, device=weight.data.device)
            order = torch.stack([plain if each is None else each for each in orders])
            order = order.unflatten(0, (*(stack or [1]), -1))
            if not (order == order[:, :1]).all():
                problem = "is joined with a matrix that has another g_idx, and they cannot share a product."
                raise self.matrices[0].weight.refusal(problem)
            order = order[:, 0].reshape(*stack, k)
        return scheme.FrozenWeight(weight, self.matrices[0].recipe.scaling, self._inputs[part]._replace(order=order))

    def _bytes(self, part: str, read: Callable[[StoredMatrix], Tensor], device: Any) -> Tensor:
        data = torch.empty(self._shapes[part], dtype=DTYPES[self.matrices[0].weight.dtype], device=device)
        pieces = self._parts[part]
        for piece, place in zip(pieces, data.flatten(0, -2).split([len(each.rows) for each in pieces]), strict=True):
            place.copy_(piece.of(read(piece.source)))
        return data


def _scales(piece: rows.Piece) -> Tensor:
    return piece.scales(piece.source.scale, piece.source.scaling, piece.source.shape[-2])


def _scheme(matrix: Any) -> tuple[Any, ...]:
    inputs = matrix.inputs._replace(scale=None), matrix.inputs.scale is None
    return matrix.weight.dtype, matrix.recipe.scaling, matrix.recipe.four_bits, *inputs
