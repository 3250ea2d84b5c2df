"""Says, in one kind of error, why a layer cannot be tuned here and now."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gemm8._error import Error
from gemm8._ops.operands import SIZE_LIMIT
from gemm8._timing.queued import DisturbedError
from gemm8._tuning.workload import Layer


class NotTunedError(Error):
    def __init__(self, layer: Layer, tokens: int, reason: str) -> None:
        super().__init__(f"{layer} is not tuned for {tokens} tokens, because {reason}.")


def check_size(layer: Layer, tokens: int, device: torch.device) -> None:
    """The CPU's allocator may grant more than there is, and the system then ends the process."""
    if max(layer.n, layer.k) >= SIZE_LIMIT:
        raise NotTunedError(layer, tokens, "each dimension must be below 2^31")
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if (needed := layer.least_bytes(tokens)) > memory:
        raise NotTunedError(layer, tokens, f"that needs {needed / 1e9:.1f} GB, and {device} has {memory / 1e9:.1f}")


@contextmanager
def attempt(layer: Layer, tokens: int, device: torch.device) -> Iterator[None]:
    check_size(layer, tokens, device)
    try:
        yield
    except DisturbedError as error:
        raise NotTunedError(layer, tokens, str(error)) from None
    except (MemoryError, RuntimeError) as error:
        # The CPU's allocator raises a plain RuntimeError.
        if not isinstance(error, (MemoryError, torch.OutOfMemoryError)) and "DefaultCPUAllocator" not in str(error):
            raise
        raise NotTunedError(layer, tokens, f"{device} has too little free memory") from None
