"""Tiny transformers models, and their float64 twins."""

import copy

import pytest
import torch

import gemm8
from support import four_bits, reference
from support.compare import assert_same_bits
from support.formats import BF16, E4M3, INT8

transformers = pytest.importorskip("transformers")

# Where a 16-bit sum tips a value over the edge between two 8-bit ones, the twin differs by a whole step. That comes to
# at most 0.02 in these models: it shows faults in wiring and clipping. A single layer's tests check the rounding.
TWIN_TOLERANCE = 0.03
VOCABULARY = 64
OPTIONS = {
    "row": {},
    "tensor": {"scaling": "tensor"},
    "group": {"scaling": "group"},
    "block": {"scaling": "block"},
    "int8": {"weight_dtype": INT8},
    "weight-only": {"input_scaling": None},
}


def make(family="Llama", device="cpu", dtype=BF16, **changes):
    """Its heads are 64 wide, so the queries, keys and values are each a whole number of blocks."""
    sizes = {"num_hidden_layers": 2, "hidden_size": 256, "num_attention_heads": 4, "max_position_embeddings": 64}
    if family != "GPT2":
        sizes |= {"intermediate_size": 320, "num_key_value_heads": 2, "head_dim": 64}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    config = getattr(transformers, f"{family}Config")(**sizes | tokens | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    with torch.no_grad():
        model.get_input_embeddings().weight.normal_(std=0.2)
        for parameter in model.parameters():
            if parameter.dim() == 1:  # Norms of ones and biases of zeros would hide a mix-up.
                parameter += torch.randn_like(parameter) / 4
    return model.to(device)


EXPERTS = 4
_MIXTURE = {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": 160}
_LOCAL = {"num_local_experts": EXPERTS, "num_experts_per_tok": 2}
_ROUTED = {"n_routed_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": 160, "n_group": 1}
_LATENT = {"kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32}
_SMALL = {
    "Qwen3Moe": _MIXTURE,
    "Olmoe": _MIXTURE,
    "Qwen2Moe": _MIXTURE | {"shared_expert_intermediate_size": 64},
    **dict.fromkeys(["Mixtral", "MiniMaxM2", "GptOss", "JetMoe"], _LOCAL),
    "Glm4Moe": _ROUTED,
    "KimiLinear": _LOCAL
    | _LATENT
    | {"moe_intermediate_size": 160, "linear_num_heads": 2, "linear_head_dim": 32, "head_dim": 16}
    | {"layer_types": ["linear_attention", "full_attention"]},
    "Gemma4Text": _MIXTURE
    | {"enable_moe_block": True, "top_k_experts": 2, "vocab_size_per_layer_input": VOCABULARY, "global_head_dim": 64},
    "Llama4Text": _LOCAL | {"intermediate_size_mlp": 160},
    "NemotronH": _ROUTED | {"layers_block_type": ["attention", "moe"], "moe_shared_expert_intermediate_size": 64},
    "HunYuanMoEV1": {"num_experts": EXPERTS, "moe_topk": 2},
    "Dbrx": {
        "d_model": 128,
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4},
        "ffn_config": {"ffn_hidden_size": 64},
    },
    "Mamba2": {"num_heads": 4, "n_groups": 1, "state_size": 16, "chunk_size": 8},
}


def small_config(family, **changes):
    """Two layers of width 128, whose MLPs end in a ragged block."""
    sizes = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 160, "max_position_embeddings": 64}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    return getattr(transformers, f"{family}Config")(**sizes | heads | tokens | _SMALL.get(family, {}) | changes)


def small(family, task="CausalLM", dtype=BF16, **changes):
    auto = getattr(transformers, f"AutoModelFor{task}" if task else "AutoModel")
    model = auto.from_config(small_config(family, **changes), dtype=dtype).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("_proj_bias") or (parameter.dim() > 1 and not parameter.any()):
                parameter.normal_(std=0.05)
    return model


def llava():
    vision = small_config("CLIPVision", image_size=28, patch_size=14)
    config = transformers.LlavaConfig(vision_config=vision, text_config=small_config("Llama"), image_token_index=63)
    return transformers.AutoModelForImageTextToText.from_config(config, dtype=BF16).eval()


def convert(model, *args, **kwargs):
    reports = []
    assert gemm8.convert(model, *args, report=reports.append, **kwargs) is model
    return reports[0]


def converted(family="Llama", device="cpu", *args, **kwargs):
    return gemm8.convert(make(family, device), *args, report=None, **kwargs)


def ids(model):
    return (torch.arange(24).reshape(2, 12) * 7 % 31 + 1).to(model.device)


@torch.no_grad()
def logits(model):
    return model(ids(model)).logits


def layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, gemm8.nn.Linear)}


def rounded_input(layer, x):
    if layer.input_scaling is None:
        return x.double()
    dtype = INT8 if layer.weight_data.dtype == INT8 else E4M3
    rows = x.reshape(-1, x.shape[-1])
    if layer.input_scale is None:
        scale = reference.dynamic_scale(rows, layer.input_scaling, dtype, layer.power_of_two, layer.amax_limit)
    else:
        scale = layer.input_scale.reshape(1, 1)
    return reference.real(reference.quantize(rows, scale, dtype), scale).reshape(x.shape)


def twin(model):
    """A float64 model of transformers' own classes, with the real values of the weights, that rounds their inputs."""
    result = type(model)(copy.deepcopy(model.config)).to(model.device, torch.float64).eval()
    result.load_state_dict(dict(model.named_parameters()), strict=False)
    for name, layer in layers(model).items():
        wide, values = result.get_submodule(name), four_bits.real(layer.quantized_weight)
        wide.weight.data = values if isinstance(wide, torch.nn.Linear) else values.mT
        wide.register_forward_pre_hook(lambda _, args, layer=layer: rounded_input(layer, args[0]))
    return result


def distance(actual, wanted):
    return ((actual.double() - wanted.double()).norm() / wanted.double().norm()).item()


def assert_matches_twin(model, tolerance=TWIN_TOLERANCE):
    assert distance(logits(model), logits(twin(model))) < tolerance


def assert_same_state(actual, wanted):
    actual, wanted = actual.state_dict(), wanted.state_dict()
    assert actual.keys() == wanted.keys()
    for name in wanted:
        assert_same_bits(actual[name], wanted[name].to(actual[name].device))


class GemmCalls(torch.utils._python_dispatch.TorchDispatchMode):
    """Lists the calls of gemm8's operators."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "gemm8":
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def calls(model):
    with GemmCalls() as mode:
        logits(model)
    return mode.names
