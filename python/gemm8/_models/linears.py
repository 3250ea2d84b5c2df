"""Which modules are linear layers that gemm8 can stand in for. It imports neither transformers nor `gemm8.training`."""

import copy
import functools
from typing import Any

import torch
from torch.nn import Module


def path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def is_conv1d(module: Module) -> bool:
    """GPT-2's linear layer, whose weight is [K, N]."""
    return path(type(module)) == "transformers.pytorch_utils.Conv1D"


def is_training_layer(module: Module) -> bool:
    return path(type(module)) == "gemm8.training.Linear"


def is_linear(module: Module) -> bool:
    return isinstance(module, torch.nn.Linear) or is_conv1d(module)


def is_plain_linear(module: Module) -> bool:
    if type(module) is torch.nn.Linear or is_conv1d(module) or is_training_layer(module):
        return True
    # A user's own subclass may have methods that its program needs, whatever it computes.
    return (
        isinstance(module, torch.nn.Linear) and path(type(module)).startswith("transformers.") and _is_product(module)
    )


def shape_of(module: Any) -> tuple[int, int]:
    """(N, K)"""
    return (module.nf, module.nx) if is_conv1d(module) else (module.out_features, module.in_features)


@functools.cache
def _plain_attributes() -> frozenset[str]:
    return frozenset(vars(torch.nn.Linear(1, 1, device="meta")))


def _is_product(layer: Any) -> bool:
    """Whether a subclass holds nothing more than a linear layer does, and gives the same result."""
    own = {name for name in vars(layer) if not name.startswith("_")} - _plain_attributes() - {"forward"}
    if own or layer._modules or layer._buffers or layer._parameters.keys() != {"weight", "bias"}:
        return False
    x, weight = torch.arange(-12, 12, dtype=torch.bfloat16, device="cpu").remainder(7).sub(3).view(2, 3, 4)
    twin = copy.copy(layer)
    twin._parameters = {"weight": weight, "bias": weight[:, 0]}
    try:
        result, wanted = type(layer).forward(twin, x), torch.nn.functional.linear(x, weight, weight[:, 0])
        return bool(result.dtype == wanted.dtype and torch.equal(result, wanted))
    except Exception:  # Whatever it needs, a linear layer does not.
        return False
