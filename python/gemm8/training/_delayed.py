"""Delayed scaling: each scale comes from the largest magnitudes of earlier steps, so a cast reads its tensor once.

Only a backward pass changes the state. A forward pass that is repeated, as activation checkpointing does, therefore
gives the same bits and counts once, and evaluation leaves no trace. While a history holds only zeros, the cast measures
its scale instead.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from gemm8._error import Error
from gemm8.training._recipe import E4M3

# The state's rows.
INPUT, WEIGHT, GRADIENT = range(3)

_VERSION = 1
_STEPS = 1024

# The state, with each buffer's first value.
BUFFERS = {"delayed_scales": 1.0, "delayed_history": 0.0, "delayed_version": _VERSION}


def fresh_state(device: torch.device) -> dict[str, Tensor]:
    layouts = ((3,), torch.float32), ((3, _STEPS), torch.float32), ((), torch.int64)
    return {
        name: torch.full(shape, value, dtype=dtype, device=device)
        for (name, value), (shape, dtype) in zip(BUFFERS.items(), layouts, strict=True)
    }


def advance(scales: Tensor, history: Tensor, amaxes: Tensor, gradient_dtype: torch.dtype) -> None:
    """Puts one step's `amaxes` first in the history, and sets the scales for the next step."""
    history.copy_(torch.cat([amaxes[:, None], history[:, :-1]], dim=1))
    amax = history.amax(dim=1)
    smallest_amax = 1e-30  # not a global, which torch.compile(dynamic=True) makes symbolic and then fails to trace
    # Compilers and devices round a product alike, which they do not a quotient. The second factor is a power of two.
    following = amax.clamp(min=smallest_amax) * (1 / torch.finfo(E4M3).max)
    following[GRADIENT] *= torch.finfo(E4M3).max / torch.finfo(gradient_dtype).max
    scales.copy_(torch.where(amax > 0, following, scales))


def check_version(state_dict: Mapping[str, Tensor], prefix: str) -> None:
    key = f"{prefix}delayed_version"
    if key in state_dict and (version := int(state_dict[key])) != _VERSION:
        raise Error(
            f"gemm8.training.Linear: {key} is {version}, but this release reads version {_VERSION}. "
            f"Upgrade gemm8, or remove the {prefix}delayed_* entries to start a new history."
        )
