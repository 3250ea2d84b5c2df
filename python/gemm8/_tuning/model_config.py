"""The products of a decoder layer, from the config.json that transformers stores."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from gemm8._checkpoints.formats import Recipe, find_format
from gemm8._error import Error
from gemm8._ops.quantized import FOUR_BIT_DTYPES, GROUP
from gemm8._tuning.workload import Layer, four_bit_scales

_DTYPES = {"float16": torch.float16, "float32": torch.float32}
_A_LAYER = "model.layers.0.mlp.down_proj"  # whose quantisation stands for all
_WAY_OUT = "Give the weights' shapes instead, or run the model under gemm8.autotune()."


def decoder_layers(path: Path) -> list[Layer]:
    """As a converted model runs them, if its layers are built like Llama's. `path` is the file, or its folder."""
    path = path / "config.json" if path.is_dir() else path
    whole = _read(path)
    config = whole["text_config"] if isinstance(whole.get("text_config"), dict) else whole

    def size(name: str, default: int | None = None) -> int:
        value = default if config.get(name) is None else config[name]
        if type(value) is not int or value <= 0:
            found = f"no {name}" if value is None else f"{name} {value!r}, which is not a whole number above 0"
            raise Error(f"{path} has {found}. {_WAY_OUT}")
        return value

    if config.get("kv_lora_rank"):
        raise Error(f"{path} describes latent attention, whose shapes are not known here. {_WAY_OUT}")
    width, hidden, heads = size("hidden_size"), size("intermediate_size"), size("num_attention_heads")
    head = size("head_dim", width // heads)
    queries, keys = heads * head, size("num_key_value_heads", heads) * head
    published = find_format(path.parent, whole)
    if published is not None and published.settings["quant_method"] == "mxfp4":
        raise Error(
            f"{path} quantises only experts, whose grouped products always take the default plan. Leave it out."
        )
    recipe = Recipe("row", "row") if published is None else published.recipe(_A_LAYER, f"{_A_LAYER}.weight")
    joined = recipe.scaling != "block" or queries % GROUP == keys % GROUP == 0
    layers = [Layer(queries + 2 * keys, width)] if joined else [Layer(queries, width), Layer(keys, width)]
    layers += [
        Layer(2 * hidden, width, gated=True),
        Layer(width, queries, addend=True),
        Layer(width, hidden, addend=True),
    ]
    out = _DTYPES.get(str(whole.get("dtype") or whole.get("torch_dtype")), torch.bfloat16)
    return _as_stored([replace(layer, out=out, constant_b=True) for layer in layers], recipe)


def _as_stored(layers: list[Layer], recipe: Recipe) -> list[Layer]:
    if kind := recipe.four_bits:
        scales = four_bit_scales(kind.loaded_group_size)
        layers = [replace(layer, b=FOUR_BIT_DTYPES[kind.format], scales=scales) for layer in layers]
    elif recipe.scaling in ("group", "block"):
        layers = [replace(layer, scales=recipe.scaling) for layer in layers]
    elif recipe.inputs == "group":
        # Beside such inputs, row scales count as groups and a tensor's as blocks. Joined layers have row scales.
        by_row = [recipe.scaling == "row" or not (layer.gated or layer.addend) for layer in layers]
        layers = [replace(each, scales="group" if row else "block") for each, row in zip(layers, by_row, strict=True)]
    if recipe.int8:
        layers = [replace(layer, a=torch.int8, b=torch.int8) for layer in layers]
    if recipe.inputs is None:
        return [layer.with_16_bit_tokens() for layer in layers]
    if recipe.int8:  # No product writes int8.
        return layers
    # A fused MLP's up product may quantise its own result. One that writes group scales takes no entry.
    if recipe.inputs == "static":
        return [replace(layer, out=torch.float8_e4m3fn) if layer.gated else layer for layer in layers]
    writes_groups = recipe.inputs == "group" and not recipe.power_of_two
    return [layer for layer in layers if not (layer.gated and writes_groups)]


def _read(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise Error(f"{path} does not exist. Give a config.json, or a weight's shape such as 4096x14336.") from None
    except OSError as error:
        raise Error(f"{path} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise Error(f"{path} is not JSON: {error}.") from None
    if not isinstance(config, dict):
        raise Error(f"{path} holds no JSON object, so it is not a model's config.json.")
    return config
