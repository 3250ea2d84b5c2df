"""A matrix, or a stack of them, that a checkpoint holds in 8 bits. All formats name its scales alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gemm8._checkpoints import compressed_packing
from gemm8._checkpoints.files import WIDE_DTYPES, Stored
from gemm8._checkpoints.packed import Members, Packed, PackedMatrix, name_beside
from gemm8._checkpoints.recipe import Recipe, Settings
from gemm8._modules import scheme
from gemm8._ops.quantize import Scaling
from gemm8._ops.quantized import Quantized, Quantized4

DTYPES = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "I8": torch.int8}
_SCALE_DTYPES = (*WIDE_DTYPES, "F8_E8M0")


@dataclass(frozen=True, eq=False)
class StoredMatrix:
    """All but its bytes is read and checked, so that a bad checkpoint is refused before the long part of loading."""

    weight: Stored
    transposed: bool  # The file has K before N. `shape`, `scale` and `read` have K last.
    recipe: Recipe
    scale: Tensor
    scaling: Scaling  # the recipe's, or "row" for parts with a tensor scale each
    inputs: scheme.Inputs
    beside: tuple[Stored, ...]  # the weight's scale, and any of the input's

    @property
    def shape(self) -> tuple[int, ...]:
        return k_last(self.weight.shape, self.transposed)

    def read(self) -> Tensor:
        data = self.weight.read()
        return data.view(torch.uint8).mT.contiguous().view(data.dtype) if self.transposed else data


def k_last(shape: Sequence[int], transposed: bool) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2]) if transposed else tuple(shape)


def find_matrix(
    weight: Stored, tensors: Mapping[str, Stored], recipe: Recipe, parts: Sequence[int], transposed: bool
) -> StoredMatrix | PackedMatrix:
    """`parts` are the heights of the projections that it was joined from. Each may have kept a scale of its own."""
    if recipe.four_bits:
        if not isinstance(weight, Packed) and weight.dtype != "I8":
            raise weight.refusal(f"has type {weight.dtype}, but its settings give it 4 bits.")
        members = Members(weight, tensors, parts)
        unpack = recipe.four_bits.unpacker(members, recipe.four_bits)
        inputs, static = _inputs(weight, tensors, recipe, parts)
        return PackedMatrix(weight, k_last(weight.shape, transposed), recipe, inputs, (*members.found, *static), unpack)
    if weight.dtype not in DTYPES:
        raise weight.refusal(f"has type {weight.dtype}, but gemm8 reads {', '.join(DTYPES)}.")

    stored_scale = _first(tensors, f"{weight.name}_scale", f"{weight.name}_scale_inv")
    if stored_scale is None:
        raise weight.refusal(f"has 8 bits, but there is neither {weight.name}_scale nor {weight.name}_scale_inv.")
    scale, scaling = _weight_scale(stored_scale, weight, recipe.scaling, parts, transposed)
    inputs, static = _inputs(weight, tensors, recipe, parts)
    return StoredMatrix(weight, transposed, recipe, scale, scaling, inputs, (stored_scale, *static))


def _first(tensors: Mapping[str, Stored], *names: str) -> Stored | None:
    return next((tensors[name] for name in names if name in tensors), None)


def _inputs(
    weight: Stored, tensors: Mapping[str, Stored], recipe: Recipe, parts: Sequence[int]
) -> tuple[scheme.Inputs, tuple[Stored, ...]]:
    """With the tensor that a static scale is from."""
    static = _first(tensors, name_beside(weight.name, "input_scale"), name_beside(weight.name, "activation_scale"))
    if recipe.inputs != "static" and not (static and recipe.static_if_stored):
        return scheme.Inputs(recipe.inputs, None, recipe.power_of_two, recipe.amax_limit), ()
    if static is None:
        raise weight.refusal(f"takes a static input scale, but there is no {name_beside(weight.name, 'input_scale')}.")
    input_scale = _read_scale(static)
    if input_scale.numel() not in (1, len(parts) or 1, *weight.shape[:-2]):
        raise static.refusal(f"has shape {list(static.shape)}. A static scale has one element.")
    return scheme.Inputs("tensor", input_scale.max()), (static,)


def to_store(
    name: str, weight: Quantized, inputs: scheme.Inputs, settings: Settings, parts: Sequence[int] = ()
) -> dict[str, Tensor]:
    """The named weight's tensors, in the format that has these settings. `parts` are as in `find_matrix`."""
    if isinstance(weight, Quantized4):
        tensors = compressed_packing.to_store(name, weight, inputs.order, parts)
    else:
        scale_name = f"{name}_scale_inv" if settings["quant_method"] == "fp8" else f"{name}_scale"
        tensors = {name: weight.data, scale_name: weight.scale}
    return tensors if inputs.scale is None else tensors | {name_beside(name, "input_scale"): inputs.scale}


def _read_scale(stored: Stored) -> Tensor:
    if stored.dtype not in _SCALE_DTYPES:
        raise stored.refusal(f"has type {stored.dtype}, but a scale is one of {', '.join(_SCALE_DTYPES)}.")
    scale = stored.read().float()
    bad = scale[~scale.isfinite() | (scale < 0)]
    if bad.numel():
        raise stored.refusal(f"holds {bad[0].item()}, but a scale is finite and not negative.")
    return scale


def _weight_scale(
    stored: Stored, weight: Stored, scaling: Scaling, parts: Sequence[int], transposed: bool
) -> tuple[Tensor, Scaling]:
    scale, stack = _read_scale(stored), weight.shape[:-2]
    shape = k_last((*stack, *scheme.scale_shape(k_last(weight.shape, transposed)[-2:], scaling)), transposed)
    # Exporters add and drop axes of size 1 freely.
    if [size for size in scale.shape if size != 1] == [size for size in shape if size != 1]:
        return (scale.reshape(shape).mT if transposed else scale.reshape(shape)), scaling
    if scaling == "tensor" and scale.numel() == 1:
        return scale.reshape(()).expand(shape), scaling
    if scaling == "tensor" and not stack and parts and scale.numel() == len(parts):
        return scale.flatten().repeat_interleave(torch.tensor(parts, device=scale.device))[:, None], "row"
    raise stored.refusal(
        f"has shape {list(stored.shape)}, but {scaling} scales for a weight of {list(weight.shape)} are {list(shape)}."
    )
