"""Lets a parent's own `forward` run unchanged after its layers' results were computed together."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Projections:
    """Passed in place of the layers' shared input. Each layer takes its result out of it."""

    def __init__(self, shape: torch.Size, layers: Sequence[torch.nn.Module], results: Sequence[Tensor]) -> None:
        self.shape = shape
        self._layers = layers
        self._results = results

    def of(self, layer: torch.nn.Module) -> Tensor:
        for known, result in zip(self._layers, self._results, strict=True):
            if known is layer:
                return result
        raise AssertionError("A fused module gave its input to a layer that it has not planned for.")
