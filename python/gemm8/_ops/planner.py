"""What the tuner, tests and benchmarks may ask of the planner."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gemm8 import _core
from gemm8._core import Candidate, Config, backends, restrict_kernels
from gemm8._ops.matmul import ask_planner

__all__ = ["Candidate", "Config", "backends", "candidates", "cuda_index", "force", "kernel_names", "restrict_kernels"]


def candidates(*args: Any, **kwargs: Any) -> list[Candidate]:
    """Every legal way to run `scaled_mm` with these arguments."""
    return ask_planner(_core.candidates, *args, **kwargs)


@contextmanager
def force(config: Config) -> Iterator[None]:
    """Runs every product on this thread with `config`."""
    previous = _core.exchange_forced_config(config)
    try:
        yield
    finally:
        _core.exchange_forced_config(previous)


def kernel_names(device: torch.device | str) -> list[str]:
    """The kernels that this device can run."""
    return _core.kernel_names(cuda_index(device))


def cuda_index(device: torch.device | str) -> int | None:
    """How the binding names a device."""
    device = torch.device(device)
    if device.type != "cuda":
        return None
    return torch.cuda.current_device() if device.index is None else device.index
