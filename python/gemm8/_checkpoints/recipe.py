"""What a format's settings say about a matrix that is stored in 8 or 4 bits, or is to be saved so."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from gemm8._error import Error
from gemm8._ops.quantize import Scaling

Settings = dict[str, Any]

_LONGEST_GROUP = 128  # that kernels have, short of a whole row


class FourBits(NamedTuple):
    format: str  # as in `Quantized4`
    group_size: int | None
    # For loading: given a matrix's `packed.Members` and this, it checks them and returns what reads them onto a device.
    unpacker: Any = None

    @property
    def loaded_group_size(self) -> int | None:
        """A group that is too long for the kernels becomes several with the same scale."""
        return self.group_size and min(self.group_size, _LONGEST_GROUP)


@dataclass(frozen=True)
class Recipe:
    scaling: Scaling
    inputs: Scaling | Literal["static"] | None
    static_if_stored: bool = False
    power_of_two: bool = False
    amax_limit: float | None = None
    four_bits: FourBits | None = None
    reordered: bool = False  # whether a 4-bit weight that is being saved has its columns sorted
    int8: bool = False  # whether the settings announce integers of 8 bits. Loading goes by the tensor's own type.


# From a layer's names, in the model and in the files.
Reader = Callable[[Sequence[str]], Recipe]
# The names of the layers that have each type of weight and recipe.
Kinds = Mapping[tuple[torch.dtype, Recipe], Sequence[str]]


class UnsupportedError(Exception):
    pass


def integer_recipe(symmetric: bool, group_size: Any, unpacker: Any) -> Recipe:
    """For 4 bits and 16-bit inputs. A size of -1 is a whole row."""
    if not (type(group_size) is int and (group_size in (-1, 32, 64) or (group_size > 0 and group_size % 128 == 0))):
        raise UnsupportedError(f"group_size is {group_size!r}, but gemm8 reads 32, 64, multiples of 128 and -1.")
    kind = FourBits("int4" if symmetric else "uint4", None if group_size == -1 else group_size, unpacker)
    return Recipe("row" if group_size == -1 else "group", None, four_bits=kind)


def expect(settings: Settings, key: str, *choices: Any) -> Any:
    value = settings.get(key)
    if value not in choices:
        known = ", ".join(repr(choice) for choice in choices if choice is not None) or "only checkpoints without it"
        raise UnsupportedError(f"{key} is {value!r}, but gemm8 reads {known}.")
    return value


def unsavable(layer: str, trait: str) -> Error:
    return Error(f"gemm8: no published format holds {layer}, with {trait}. Save the model's state_dict() instead.")
