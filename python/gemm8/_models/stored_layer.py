"""A layer that a checkpoint holds in 8 bits."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gemm8._models import scheme
from gemm8._models.files import Stored
from gemm8._models.formats import Recipe
from gemm8._ops.quantize import Quantized, Scaling
from gemm8.nn import Linear

_WEIGHT_DTYPES = ("F8_E4M3", "F8_E5M2", "I8")
_SCALE_DTYPES = ("F64", "F32", "BF16", "F16", "F8_E8M0")


@dataclass(frozen=True)
class StoredLayer:
    """All but its weight is read and checked, so that a bad checkpoint is refused before the long part of loading."""

    weight: Stored
    scale: Tensor
    scaling: Scaling
    inputs: scheme.Inputs

    def read(self, device: torch.device) -> Quantized:
        return Quantized(self.weight.read(device), self.scale.to(device))

    def read_into(self, module: Any, device: torch.device) -> None:
        Linear._take_over(module, self.read(device), self.scaling, self.inputs)


def is_narrow(tensor: Stored) -> bool:
    return tensor.is_fp8 or tensor.dtype == "I8"


def find_stored_layer(weight: Stored, tensors: Mapping[str, Stored], recipe: Recipe, config: Any) -> StoredLayer:
    if weight.dtype not in _WEIGHT_DTYPES:
        raise weight.refusal(f"has type {weight.dtype}, but gemm8 reads {', '.join(_WEIGHT_DTYPES)}.")
    layer = weight.name.removesuffix("weight")

    def beside(*names: str) -> Stored | None:
        return next((tensors[layer + name] for name in names if layer + name in tensors), None)

    stored_scale = beside("weight_scale", "weight_scale_inv")
    if stored_scale is None:
        raise weight.refusal(f"has 8 bits, but there is neither {layer}weight_scale nor {layer}weight_scale_inv.")
    parts = _part_rows(layer, weight.shape[0], config)
    scale, scaling = _weight_scale(stored_scale, weight, recipe.scaling, parts)

    static = beside("input_scale", "activation_scale")
    if recipe.inputs != "static" and not (static and recipe.static_if_stored):
        inputs = scheme.Inputs(recipe.inputs, None, recipe.power_of_two, recipe.amax_limit)
        return StoredLayer(weight, scale, scaling, inputs)
    if static is None:
        raise weight.refusal(f"takes a static input scale, but there is no {layer}input_scale.")
    input_scale = _read_scale(static)
    if input_scale.numel() not in (1, len(parts)):
        raise static.refusal(f"has shape {list(static.shape)}. A static scale has one element.")
    if not input_scale.max() > 0:
        raise static.refusal("is 0, as when calibration never reached the layer. Export the model again.")
    return StoredLayer(weight, scale, scaling, scheme.Inputs("tensor", input_scale.max()))


def _read_scale(stored: Stored) -> Tensor:
    if stored.dtype not in _SCALE_DTYPES:
        raise stored.refusal(f"has type {stored.dtype}, but a scale is one of {', '.join(_SCALE_DTYPES)}.")
    scale = stored.read().float()
    bad = scale[~scale.isfinite() | (scale < 0)]
    if bad.numel():
        raise stored.refusal(f"holds {bad[0].item()}, but a scale is finite and not negative.")
    return scale


def _weight_scale(stored: Stored, weight: Stored, scaling: Scaling, parts: list[int]) -> tuple[Tensor, Scaling]:
    scale, shape = _read_scale(stored), scheme.scale_shape(weight.shape, scaling)
    # Exporters add and drop axes of size 1 freely.
    if [size for size in scale.shape if size != 1] == [size for size in shape if size != 1]:
        scale = scale.reshape(shape)
        return (scale.mT.contiguous().mT if scaling == "group" else scale), scaling
    if scaling == "tensor" and scale.numel() == len(parts):
        return scale.flatten().repeat_interleave(torch.tensor(parts, device=scale.device))[:, None], "row"
    raise stored.refusal(
        f"has shape {list(stored.shape)}, but {scaling} scales for a weight of {list(weight.shape)} are {list(shape)}."
    )


def _part_rows(layer: str, rows: int, config: Any) -> list[int]:
    """The heights of the projections that a layer was joined from. Each may have kept a scale of its own."""
    if layer.endswith("gate_up_proj.") and rows % 2 == 0:
        return [rows // 2] * 2
    if layer.endswith(("qkv_proj.", "c_attn.")):
        heads = config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        head, remainder = divmod(rows, heads + 2 * kv_heads)
        if not remainder:
            return [heads * head, kv_heads * head, kv_heads * head]
    return [rows]
