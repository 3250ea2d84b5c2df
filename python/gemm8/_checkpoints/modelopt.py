"""NVIDIA ModelOpt's format. It is read, and never written."""

from gemm8._checkpoints.recipe import Reader, Recipe, Settings, expect

# Older exports keep their settings in this file alone.
FILE = "hf_quant_config.json"

_RECIPES = {
    "FP8": Recipe("tensor", "static"),
    "FP8_PER_CHANNEL_PER_TOKEN": Recipe("row", "row"),
    "FP8_PB_WO": Recipe("block", None),
}


def reader(settings: Settings) -> Reader:
    algorithm = settings.get("quantization", settings).get("quant_algo")
    recipe = _RECIPES[expect({"quant_algo": algorithm and algorithm.upper()}, "quant_algo", *_RECIPES)]
    return lambda names: recipe
