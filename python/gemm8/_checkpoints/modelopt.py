"""NVIDIA ModelOpt's format. It is read, and never written."""

from collections.abc import Callable, Iterator
from typing import Any

from gemm8._checkpoints.packed import Codes, Members, Packed, Tensors, named, nibbles, nvfp4_factor
from gemm8._checkpoints.recipe import FourBits, Reader, Recipe, Settings, expect
from gemm8._ops.quantized import group_count

# Older exports keep their settings in this file alone.
FILE = "hf_quant_config.json"

_NVFP4_GROUP = 16


def matrices(settings: Settings, tensors: Tensors) -> Iterator[Packed]:
    for stem, codes in named(tensors, ".weight"):
        if codes.dtype == "U8":
            yield Packed.of(codes, codes.name, (codes.shape[0], 2 * codes.shape[1]))
            if stored := tensors.get(f"{stem}.pre_quant_scale"):
                raise stored.refusal("multiplies a layer's inputs, which gemm8 does not do.")


def _read_nvfp4(members: Members, kind: FourBits) -> Callable[[Any], Codes]:
    n, k = members.weight.shape
    codes = members.checked(members.codes, ("U8",), (n, k // 2))
    scales = members.need("weight_scale", ("F8_E4M3",), (n, group_count(k, _NVFP4_GROUP)))
    factor = nvfp4_factor(members, "weight_scale_2")
    members.optional("input_scale")  # It is for 4-bit inputs.
    return lambda device: Codes(nibbles(codes.read().to(device)), scales.read().to(device), factor=factor(device))


_NVFP4 = Recipe("group", None, four_bits=FourBits("e2m1", _NVFP4_GROUP, _read_nvfp4))
_RECIPES = {
    "FP8": Recipe("tensor", "static"),
    "FP8_PER_CHANNEL_PER_TOKEN": Recipe("row", "row"),
    "FP8_PB_WO": Recipe("block", None),
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}


def reader(settings: Settings) -> Reader:
    algorithm = settings.get("quantization", settings).get("quant_algo")
    recipe = _RECIPES[expect({"quant_algo": algorithm and algorithm.upper()}, "quant_algo", *_RECIPES)]
    return lambda names: recipe
