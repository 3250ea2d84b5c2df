"""Random inputs, and enough copies of a weight that it always comes from memory."""

import math
from typing import TypeVar, cast

import torch
from torch import Tensor

from gemm8._ops.operands import Operand
from gemm8._ops.quantized import Quantized, Quantized4

ROTATION_BYTES = 256 * 2**20
_MOST_COPIES = 256

_Operand = TypeVar("_Operand", bound=Operand)


def normal(*shape: int, device: torch.device) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def normal_weight(*shape: int, device: torch.device) -> Tensor:
    """A weight [..., N, K] whose product keeps the input's variance."""
    return normal(*shape, device=device).mul_(shape[-1] ** -0.5)


def stored_bytes(operand: Operand) -> int:
    return operand.nbytes if isinstance(operand, Tensor) else operand.data.nbytes


def copies_needed(*weights: Operand) -> int:
    return math.ceil(ROTATION_BYTES / sum(map(stored_bytes, weights)))


def capped_copies(weight: Operand) -> int:
    """A weight under 200 KB then stays in L2, but a graph over all the copies that it needs takes seconds to make."""
    return min(copies_needed(weight), _MOST_COPIES)


def rotation(weight: _Operand, copies: int) -> list[_Operand]:
    """Copies with the weight's own strides. They are complete on return, so they may be promised constant."""
    result = [_copy(weight) for _ in range(copies)]
    if weight.data.is_cuda:  # Waiting for the whole device would break another thread's capture.
        torch.cuda.current_stream(weight.data.device).synchronize()
    return cast(list[_Operand], result)


def _copy(operand: Operand) -> Operand:
    if isinstance(operand, Tensor):
        return _copy_tensor(operand)
    if isinstance(operand, Quantized4):
        return operand._map(_copy_tensor)
    return Quantized(_copy_tensor(operand.data), _copy_tensor(operand.scale))


def _copy_tensor(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
