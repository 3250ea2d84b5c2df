"""Keeps a layer's stored tensors whole through casts, copies and saving."""

from collections.abc import Callable

import torch
from torch import Tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def held(tensor: Tensor) -> Tensor:
    """`tensor` as a layer keeps it: without a gradient, and with a version counter even in inference mode."""
    with torch.inference_mode(False):
        return tensor.clone() if tensor.is_inference() else tensor.detach()


def aligned(tensor: Tensor) -> Tensor:
    """transformers leaves weights where a mapping of the file has them, which in GPT-2's is at odd addresses."""
    return tensor.clone() if type(tensor) is Tensor and tensor.data_ptr() % tensor.element_size() else tensor


def move_bits(tensor: Tensor, fn: Callable[[Tensor], Tensor]) -> Tensor:
    """What `Module._apply` would make of `tensor`, but never a cast."""
    bits = tensor.view(_INTEGERS[tensor.element_size()])
    with torch.inference_mode(False):
        moved = fn(bits)
        if moved.dtype != bits.dtype:  # Module.type casts integers too.
            moved = bits.to(moved.device)
        return tensor if moved is bits else moved.view(tensor.dtype)


def standalone(tensor: Tensor) -> Tensor:
    """The same memory and version counter. Of a slice, pickle then writes no more, and safetensors accepts it."""
    alias = tensor.detach()
    if type(tensor) is not Tensor or tensor.is_meta or not tensor.is_contiguous():
        return alias
    storage, start = tensor.untyped_storage(), int(tensor.storage_offset()) * tensor.element_size()
    if storage.nbytes() > tensor.nbytes > 0:
        with torch.inference_mode(tensor.is_inference()):
            alias.data = tensor.new_empty(0).set_(storage[start : start + tensor.nbytes]).view(tensor.shape)
    return alias
