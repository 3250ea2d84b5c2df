"""Small models on disk in the formats that vLLM serves, and what transformers computes from their 16-bit weights."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

VOCABULARY = 256
SIZES = {"hidden_size": 512, "intermediate_size": 768, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128, "pad_token_id": 0}
# Each token takes every expert, in its own order, so that rounding cannot flip a choice.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 256, "norm_topk_prob": True}
STATIC_LIMIT = 24  # above every input of these models


def random_model(folder, family, seed=0, **sizes):
    """The layers outweigh the embedding, and no norm or bias is trivial, so that a wrong wire shows."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **SIZES | (EXPERTS if "moe" in family else {}) | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    embedding = 0.5 if "gemma" in family else 8  # Gemma scales it up itself.
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter.data += torch.randn_like(parameter) * 0.3
        else:
            parameter.data.normal_(std=parameter.shape[-1] ** -0.5 * (embedding if "embed" in name else 1))
    model.bfloat16().save_pretrained(folder)
    return folder


def quantized(source, folder, scheme):
    """`scheme` is "row", "int8", "tensor" (with static inputs) or "block"."""
    tensors = {}
    for name, tensor in load_file(source / "model.safetensors").items():
        if re.search(r"_proj\.weight$", name):
            tensors |= {name.removesuffix("weight") + key: value for key, value in _stored(tensor, scheme).items()}
        else:
            tensors[name] = tensor
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": _config(scheme)}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _stored(weight, scheme):
    weight, fp8 = weight.float(), torch.float8_e4m3fn
    if scheme == "block":
        blocks = weight.unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
        scale = blocks.abs().amax((1, 3), keepdim=True) / 448
        return {"weight": (blocks / scale).to(fp8).view(weight.shape), "weight_scale_inv": scale[:, 0, :, 0].clone()}
    if scheme == "tensor":
        scale = weight.abs().max() / 448
        input_scale = torch.tensor(STATIC_LIMIT / 448)
        return {"weight": (weight / scale).to(fp8), "weight_scale": scale, "input_scale": input_scale}
    scale = weight.abs().amax(1, keepdim=True) / (127 if scheme == "int8" else 448)
    data = (weight / scale).round().to(torch.int8) if scheme == "int8" else (weight / scale).to(fp8)
    return {"weight": data, "weight_scale": scale}


def _config(scheme):
    fp8 = {"quant_method": "fp8", "ignored_layers": [f"model.layers.{index}.mlp.gate" for index in (0, 1)]}
    if scheme == "block":
        return fp8 | {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    if scheme == "tensor":
        return fp8 | {"activation_scheme": "static"}
    kind = {"num_bits": 8, "symmetric": True, "type": "int" if scheme == "int8" else "float"}
    group = {"targets": ["Linear"], "weights": kind | {"strategy": "channel", "dynamic": False}}
    group["input_activations"] = kind | {"strategy": "token", "dynamic": True}
    config = {"quant_method": "compressed-tensors", "format": f"{kind['type']}-quantized"}
    return config | {"config_groups": {"group_0": group}, "ignore": ["lm_head", r"re:.*mlp\.gate$"]}


def adapter(source, folder, merged, rank=8):
    """Writes a LoRA adapter for every projection, and the model with it merged in."""
    torch.manual_seed(1)
    weights, factors = load_file(source / "model.safetensors"), {}
    names = [name for name in weights if name.endswith("_proj.weight")]
    for name in names:
        rows, columns = weights[name].shape
        a, b = torch.randn(rank, columns) * columns**-0.5, torch.randn(rows, rank) * 0.2
        stem = f"base_model.model.{name.removesuffix('.weight')}"
        factors |= {f"{stem}.lora_A.weight": a.bfloat16(), f"{stem}.lora_B.weight": b.bfloat16()}
        weights[name] = (weights[name] + b @ a).bfloat16()
    for each in (folder, merged):
        each.mkdir()
    save_file(factors, folder / "adapter_model.safetensors")
    config = {"r": rank, "lora_alpha": rank, "target_modules": sorted({name.split(".")[-2] for name in names})}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(weights, merged / "model.safetensors", {"format": "pt"})
    (merged / "config.json").write_text((source / "config.json").read_text())
    return folder, merged


@torch.no_grad()
def reference_logits(folder, batches, steps):
    """As `engines.logits` gives them, in float64."""
    options = {"dtype": torch.float64, "attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    prompts = [prompt for batch in batches for prompt in batch]
    rows = torch.cat([model(torch.tensor([each + each[:1] * (steps - 1)])).logits[0, -steps:] for each in prompts])
    return rows - rows.mean(1, keepdim=True)
