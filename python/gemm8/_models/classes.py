"""The classes that `convert` knows, recognised without importing transformers or `gemm8.training`."""

import torch
from torch.nn import Module

_PACKAGES = {"Qwen3Moe": "qwen3_moe", "DeepseekV3": "deepseek_v3"}
_ACTIVATIONS = {
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.SiLU": "silu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
}
_GATED = {"silu": "swiglu", "gelu_tanh": "geglu"}


def path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def paths(block: str, *families: str) -> list[str]:
    """Of one kind of block, such as "MLP", in each family."""
    packages = [_PACKAGES.get(family, family.lower()) for family in families]
    return [
        f"transformers.models.{package}.modeling_{package}.{family}{block}"
        for package, family in zip(packages, families, strict=True)
    ]


_EXPERTS = paths("Experts", "Qwen3Moe", "Mixtral", "DeepseekV3")


def activation_of(module: object, *, gated: bool) -> str | None:
    """gemm8's name for it, if it has one."""
    name = _ACTIVATIONS.get(path(type(module)))
    return _GATED.get(name) if name and gated else name


def is_conv1d(module: Module) -> bool:
    """GPT-2's linear layer, whose weight is [K, N]."""
    return path(type(module)) == "transformers.pytorch_utils.Conv1D"


def is_training_layer(module: Module) -> bool:
    return path(type(module)) == "gemm8.training.Linear"


def is_plain_layer(module: Module) -> bool:
    return type(module) is torch.nn.Linear or is_conv1d(module) or is_training_layer(module)


def is_plain_experts(module: Module) -> bool:
    """They hold `gate_up_proj` [E, 2I, H] and `down_proj` [E, H, I]."""
    return path(type(module)) in _EXPERTS
