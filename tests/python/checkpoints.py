"""Writes tiny checkpoints in the published formats, with none of gemm8's code."""

import json
from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file

import tiny_models as tiny
from support import reference
from support.formats import E4M3

BLOCK = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
TENSOR = {"quant_method": "fp8", "activation_scheme": "dynamic"}
FBGEMM = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 2.0}
UP = "model.layers.0.mlp.up_proj"


@dataclass
class Checkpoint:
    config: dict
    tensors: dict

    def write(self, folder, shards=1):
        (folder / "config.json").write_text(json.dumps(self.config, indent=2), "utf-8")
        if shards == 1:
            save_file(self.tensors, folder / "model.safetensors")
            return folder
        # Neighbours part, so that a weight and its scale are in different files.
        files = {name: f"model-{index % shards}.safetensors" for index, name in enumerate(sorted(self.tensors))}
        for file in set(files.values()):
            save_file({name: self.tensors[name] for name in files if files[name] == file}, folder / file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}), "utf-8")
        return folder


def quantize(weight, scaling, power_of_two=False):
    scale = reference.dynamic_scale(weight, scaling, E4M3, power_of_two).contiguous()
    return reference.quantize(weight, scale, E4M3), scale


def make(settings=BLOCK, scaling="block", scale_name="weight_scale_inv", model=None, power_of_two=False, **beside):
    """`beside` are tensors that every quantised layer gets."""
    model = model or tiny.make(num_hidden_layers=1)
    tensors = dict(model.state_dict())
    for name, module in model.named_modules():
        if type(module) is torch.nn.Linear and name != "lm_head":
            stored = quantize(module.weight.detach(), scaling, power_of_two)
            tensors[f"{name}.weight"], tensors[f"{name}.{scale_name}"] = stored
            tensors |= {f"{name}.{key}": torch.tensor(value) for key, value in beside.items()}
    config = model.config.to_dict() | {"architectures": [type(model).__name__]}
    return Checkpoint(config | {"quantization_config": json.loads(json.dumps(settings))}, tensors)


def published(
    model, folder, settings=BLOCK, scaling="block", wanted=lambda name: "_proj" in name or ".experts." in name
):
    """transformers' own files, which are left in `folder / "original"`, with the wanted weights quantised."""
    model.save_pretrained(folder / "original")
    config = json.loads((folder / "original" / "config.json").read_bytes()) | {"quantization_config": settings}
    tensors = load_file(folder / "original" / "model.safetensors")
    for name, weight in list(tensors.items()):
        if name.endswith(".weight") and weight.dim() == 2 and wanted(name):
            tensors[name], tensors[f"{name}_scale_inv"] = quantize(weight, scaling)
    return Checkpoint(config, tensors)
