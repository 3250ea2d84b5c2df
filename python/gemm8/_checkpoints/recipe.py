"""What a format's settings say about a matrix that is stored in 8 bits, or is to be saved so."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from gemm8._ops.quantize import Scaling

Settings = dict[str, Any]


@dataclass(frozen=True)
class Recipe:
    scaling: Scaling
    inputs: Scaling | Literal["static"] | None
    static_if_stored: bool = False
    power_of_two: bool = False
    amax_limit: float | None = None


# From a layer's names, in the model and in the files.
Reader = Callable[[Sequence[str]], Recipe]
# The names of the layers that have each type of weight and recipe.
Kinds = Mapping[tuple[torch.dtype, Recipe], Sequence[str]]


class UnsupportedError(Exception):
    pass


def expect(settings: Settings, key: str, *choices: Any) -> Any:
    value = settings.get(key)
    if value not in choices:
        known = ", ".join(repr(choice) for choice in choices if choice is not None) or "only checkpoints without it"
        raise UnsupportedError(f"{key} is {value!r}, but gemm8 reads {known}.")
    return value
