"""`quant_method: fp8`: blocks as DeepSeek and Qwen3 publish them, or one scale for each tensor."""

import torch

from gemm8._checkpoints.recipe import Kinds, Reader, Recipe, Settings, expect
from gemm8._ops.quantized import GROUP


def reader(settings: Settings) -> Reader:
    static = expect(settings, "activation_scheme", None, "dynamic", "static") == "static"
    if expect(settings, "weight_block_size", None, [GROUP, GROUP]) is None:
        recipe = Recipe("tensor", "static" if static else "row", static_if_stored=True)
    elif static:
        recipe = Recipe("block", "static")
    else:
        recipe = Recipe("block", "group", power_of_two=expect(settings, "scale_fmt", None, "float", "ue8m0") == "ue8m0")
    return lambda names: recipe


def describe(kinds: Kinds, others: list[str]) -> Settings | None:
    match list(kinds):
        case [(torch.float8_e4m3fn, Recipe("block", "group", power_of_two=power_of_two, amax_limit=None))]:
            return {
                "quant_method": "fp8",
                "fmt": "e4m3",
                "activation_scheme": "dynamic",
                "weight_block_size": [GROUP, GROUP],
                "modules_to_not_convert": others,
                **({"scale_fmt": "ue8m0"} if power_of_two else {}),
            }
    return None
