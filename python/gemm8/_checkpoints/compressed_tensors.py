"""`quant_method: compressed-tensors`: groups of layers, each with a scheme of its own."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import torch

from gemm8._checkpoints.compressed_packing import read_floats, read_integers
from gemm8._checkpoints.recipe import (
    FourBits,
    Kinds,
    Reader,
    Recipe,
    Settings,
    UnsupportedError,
    expect,
    integer_recipe,
    unsavable,
)
from gemm8._ops.quantize import Scaling
from gemm8._ops.quantized import GROUP

_STRATEGIES: dict[str, dict[str, Any]] = {
    "tensor": {"strategy": "tensor"},
    "row": {"strategy": "channel"},
    "group": {"strategy": "group", "group_size": GROUP},
    "block": {"strategy": "block", "block_structure": [GROUP, GROUP]},
}
_FOUR_BIT_LAYOUTS = (
    *("pack-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized"),
    *("int-quantized", "naive-quantized", "mixed-precision"),
)


def reader(settings: Settings) -> Reader:
    if settings.get("transform_config"):
        raise UnsupportedError("transform_config rotates the layers' inputs, which gemm8 does not do.")
    expect(settings.get("sparsity_config") or {}, "format", None, "dense")
    # As in compressed-tensors, the last group with a target has it, and patterns are tried in alphabetical order.
    groups = {target: group for group in settings["config_groups"].values() for target in group["targets"]}
    patterns = {target: re.compile(target[3:]) for target in sorted(groups) if target.startswith("re:")}

    def recipe(names: Sequence[str]) -> Recipe:
        """A layer's own name comes first, then a pattern, then its class."""
        matches = (target for target, pattern in patterns.items() if any(map(pattern.match, names)))
        for targets in (names, matches, ("Linear", "Conv1D")):
            for target in targets:
                if target in groups:
                    return _recipe(groups[target], settings.get("format"))
        raise UnsupportedError(f"none of the config_groups has {names[0]} among its targets.")

    return recipe


def _recipe(group: Settings, layout: str | None) -> Recipe:
    weights, inputs = group["weights"], group.get("input_activations")
    if expect(weights, "num_bits", 8, 4, None) == 4:
        expect({"format": group.get("format") or layout}, "format", *_FOUR_BIT_LAYOUTS)
        # There are no 4-bit products, so such inputs stay in 16 bits. 8-bit ones of either type become FP8.
        rounding = _inputs(inputs, with_groups=False) if inputs and inputs.get("num_bits") != 4 else None
        return dataclasses.replace(_four_bits(weights), inputs=rounding)
    if (group.get("format") or layout) == "pack-quantized":
        raise UnsupportedError("format is 'pack-quantized' with 8 bits, but gemm8 reads it only with 4.")
    scaling = _strategy(weights, {"tensor": "tensor", "channel": "row", "group": "group", "block": "block"})
    expect(weights, "symmetric", True, None)
    expect(weights, "actorder", None, False, "weight", "static")
    int8 = weights.get("type") == "int"
    if not inputs:
        return Recipe(scaling, None, int8=int8)
    expect(inputs, "type", weights.get("type"))
    return Recipe(scaling, _inputs(inputs, with_groups=True), int8=int8)


def _four_bits(weights: Settings) -> Recipe:
    if expect(weights, "type", "int", "float") == "float":
        size = expect(weights, "group_size", 16, 32)
        expect(weights, "strategy", "tensor_group" if size == 16 else "group")
        return Recipe("group", None, four_bits=FourBits("e2m1", size, read_floats))
    size = weights.get("group_size") if expect(weights, "strategy", "group", "channel") == "group" else -1
    return integer_recipe(weights.get("symmetric") is not False, size, read_integers)


def _inputs(inputs: Settings, *, with_groups: bool) -> Any:
    if not inputs.get("dynamic"):
        _strategy(inputs, {"tensor": "tensor"})
        expect(inputs, "symmetric", True, None)
        return "static"
    # Nothing stored depends on how a dynamic input is rounded, so an asymmetric one is rounded symmetrically.
    return _strategy(inputs, {"tensor": "tensor", "token": "row", **({"group": "group"} if with_groups else {})})


def _strategy(arguments: Settings, scalings: dict[str, Scaling]) -> Scaling:
    expect(arguments, "num_bits", 8, None)
    scaling = scalings[expect(arguments, "strategy", *scalings)]
    if scaling == "group":
        expect(arguments, "group_size", GROUP)
    if scaling == "block":
        expect(arguments, "block_structure", [GROUP, GROUP], f"{GROUP}x{GROUP}")
    return scaling


def describe(kinds: Kinds, others: list[str]) -> Settings:
    """The largest group targets the class, and the others name their layers."""
    ordered = sorted(kinds.items(), key=lambda kind: -len(kind[1]))
    groups = [{**_group(*kind, names[0]), "targets": list(names)} for kind, names in ordered]
    groups[0]["targets"] = ["Linear"]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": others,
    }


def _group(dtype: torch.dtype, recipe: Recipe, layer: str) -> Settings:
    if dtype == torch.float8_e5m2 or recipe.power_of_two or recipe.amax_limit is not None:
        trait = "an e5m2 weight" if dtype == torch.float8_e5m2 else "power_of_two or amax_limit in this model"
        raise unsavable(layer, trait)
    kind = "int" if dtype == torch.int8 else "float"
    shared = {"num_bits": 8, "type": kind, "symmetric": True}
    weights = {**shared, "dynamic": False, **_STRATEGIES[recipe.scaling]}
    layout = "naive-quantized" if recipe.inputs is None else f"{kind}-quantized"
    if recipe.four_bits:
        layout, weights = _packing(recipe.four_bits, recipe.reordered)
    if recipe.inputs is None:
        return {"format": layout, "weights": weights, "input_activations": None}
    strategy = (_STRATEGIES | {"row": {"strategy": "token"}, "static": _STRATEGIES["tensor"]})[recipe.inputs]
    inputs = {**shared, "dynamic": recipe.inputs != "static", **strategy}
    return {"format": layout, "weights": weights, "input_activations": inputs}


def _packing(kind: FourBits, reordered: bool) -> tuple[str, Settings]:
    name, size, _ = kind
    weights: Settings = {"num_bits": 4, "type": "int", "symmetric": name != "uint4", "dynamic": False}
    weights |= {"strategy": "group", "group_size": size} if size else {"strategy": "channel"}
    if name != "e2m1":
        return "pack-quantized", weights | ({"actorder": "group"} if reordered else {})
    if size == 16:
        nvfp4 = {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
        return "nvfp4-pack-quantized", weights | {"type": "float"} | nvfp4
    return "mxfp4-pack-quantized", weights | {"type": "float", "scale_dtype": "torch.uint8"}
