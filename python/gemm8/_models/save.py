"""Makes `save_pretrained` write a published format."""

import re
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers.base import HfQuantizer

from gemm8._error import Error
from gemm8._models import scheme
from gemm8._models.convert import is_layer
from gemm8._models.experts import PARTS, Experts, Stack
from gemm8._models.frozen import Frozen
from gemm8._models.storage import standalone
from gemm8.nn import Linear

_STRATEGIES: dict[str, dict[str, Any]] = {
    "tensor": {"strategy": "tensor"},
    "row": {"strategy": "channel"},
    "group": {"strategy": "group", "group_size": scheme.GROUP},
    "block": {"strategy": "block", "block_structure": [scheme.GROUP, scheme.GROUP]},
}


class Saver(HfQuantizer):
    """`save_pretrained` asks a model's quantiser for the tensors, and then writes the config. Pickles name it."""

    is_compileable = True
    is_trainable = True

    def __init__(self) -> None:
        super().__init__(None)  # type: ignore[arg-type]

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        layers = {name: module for name, module in model.named_modules() if isinstance(module, Frozen)}
        mixtures = {name: module for name, module in model.named_modules() if isinstance(module, Experts)}
        others = [
            name
            for name, module in model.named_modules()
            if is_layer(module) and name not in layers and name not in mixtures
        ]
        config = model.config.quantization_config = _describe(layers, others)
        state = model.state_dict()
        for name, layer in layers.items():
            key = f"{name}.weight_scale"
            if config["quant_method"] == "fp8":
                state[f"{key}_inv"] = state.pop(key)
            elif layer.scaling == "tensor":
                state[key] = state[key].squeeze(-1)
        for name, mixture in mixtures.items():
            _unstack(state, name, mixture)
        return state, {}


def _unstack(state: dict[str, Tensor], name: str, mixture: Experts) -> None:
    """Checkpoints hold experts one by one."""
    count = len(mixture.down_proj.weight_data)
    for part, stored_name in zip(PARTS, mixture.stored_names, strict=True):
        for key in [key for key in state if key.startswith(f"{name}.{part}.")]:
            member, stack = key.rpartition(".")[2], state.pop(key)
            for index, tensor in enumerate(stack.repeat(count, 1) if member == "input_scale" else stack):
                state[f"{name}.{index}.{stored_name}.{member}"] = standalone(tensor)


def make_savable(model: Any) -> None:
    model.hf_quantizer = Saver()
    if isinstance(model.get_output_embeddings(), Linear):
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)


def _describe(layers: dict[str, Frozen], others: list[str]) -> dict[str, Any]:
    """The `quantization_config` of the format that holds these layers."""
    kinds = {
        (layer.weight_data.dtype, layer.scaling, layer.input_scaling, layer.power_of_two, layer.amax_limit)
        for layer in layers.values()
    }
    match list(kinds):
        case [(torch.float8_e4m3fn, "block", "group", power_of_two, None)]:
            return {
                "quant_method": "fp8",
                "fmt": "e4m3",
                "activation_scheme": "dynamic",
                "weight_block_size": [scheme.GROUP, scheme.GROUP],
                "modules_to_not_convert": others,
                **({"scale_fmt": "ue8m0"} if power_of_two else {}),
            }
        case [(torch.float8_e4m3fn, "row", "row", False, limit)] if limit is not None:
            return {"quant_method": "fbgemm_fp8", "activation_scale_ub": limit, "modules_to_not_convert": others}
    return _compressed_tensors(layers, others)


def _compressed_tensors(layers: dict[str, Frozen], others: list[str]) -> dict[str, Any]:
    groups: dict[str, dict[str, Any]] = {}
    for name, layer in layers.items():
        group = _config_group(name, layer)
        parent, _, part = name.rpartition(".")
        target = rf"re:{re.escape(parent)}\.\d+\.{part}$" if isinstance(layer, Stack) else name
        groups.setdefault(repr(group), {**group, "targets": []})["targets"].append(target)
    first, *rest = groups.values()
    if not rest:
        first["targets"] = ["Linear"]
    return {
        "quant_method": "compressed-tensors",
        "format": first["format"] if all(group["format"] == first["format"] for group in rest) else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups.values())},
        "ignore": [rf"re:{re.escape(name)}\." if name.endswith(".experts") else name for name in others],
    }


def _config_group(name: str, layer: Frozen) -> dict[str, Any]:
    dtype = layer.weight_data.dtype
    if dtype == torch.float8_e5m2 or layer._shapes_input_scales:
        trait = "an e5m2 weight" if dtype == torch.float8_e5m2 else "power_of_two or amax_limit in this model"
        raise Error(f"gemm8: no published format holds {name}, with {trait}. Save the model's state_dict() instead.")
    kind = "int" if dtype == torch.int8 else "float"
    shared = {"num_bits": 8, "type": kind, "symmetric": True}
    weights = {**shared, "dynamic": False, **_STRATEGIES[layer.scaling]}
    if layer.input_scaling is None:
        return {"format": "naive-quantized", "weights": weights, "input_activations": None}
    strategy = {"strategy": "token"} if layer.input_scaling == "row" else _STRATEGIES[layer.input_scaling]
    inputs = {**shared, "dynamic": layer.input_scale is None, **strategy}
    return {"format": f"{kind}-quantized", "weights": weights, "input_activations": inputs}
