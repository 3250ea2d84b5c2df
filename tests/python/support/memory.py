"""Tensors that are huge but take no memory, and a guard that shows whether a call allocated."""

import resource
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

HEADROOM = 2**28


@contextmanager
def capped_memory(device, small_tensors=False):
    """PyTorch's statistics show any allocation on a GPU. On the CPU, a large one fails."""
    if device.type == "cuda":
        count = "allocation.large_pool.allocated" if small_tensors else "allocation.all.allocated"
        before = torch.cuda.memory_stats()[count]
        yield
        assert torch.cuda.memory_stats()[count] == before
        return
    limits = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text("ascii").split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + HEADROOM, limits[1]))
    try:
        with pytest.raises(RuntimeError, match="allocate"):
            torch.empty(4 * HEADROOM, dtype=torch.uint8)
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def expanded(device, dtype, *shape):
    return torch.ones(1, device=device).to(dtype).expand(shape)
