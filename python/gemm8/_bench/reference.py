"""Float64 results that every candidate must match before it is timed. They use none of gemm8's arithmetic."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from gemm8._ops.operands import Operand
from gemm8._ops.quantized import Quantized4

_SAMPLED_ROWS = 128
_SCALE_SPAN = 128
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)


class WrongResultError(RuntimeError):
    pass


def real(operand: Operand) -> Tensor:
    """The values that an operand stands for, in float64."""
    if isinstance(operand, Tensor):
        return operand.double()
    if isinstance(operand, Quantized4):
        return _real_from_4_bits(operand.mT).mT if operand.transposed else _real_from_4_bits(operand)
    scale = operand.scale
    for axis in (-2, -1):
        size = operand.data.shape[axis]
        if scale.shape[axis] not in (1, size):
            scale = scale.repeat_interleave(_SCALE_SPAN, dim=axis).narrow(axis, 0, size)
    return operand.data.float().double().mul_(scale)


def _real_from_4_bits(weight: Quantized4) -> Tensor:
    def spread(grid: Tensor) -> Tensor:
        return grid.float().repeat_interleave(weight.group_size or weight.k, -1)[..., : weight.k]

    codes = weight.codes()
    if weight.format == "e2m1":
        values = torch.tensor(_E2M1, dtype=torch.float64, device=codes.device)[codes.int()]
    else:
        values = codes.double().sub_(8 if weight.zeros is None else spread(weight.zeros))
    return values.mul_(spread(weight.scale)).mul_(1 if weight.factor is None else weight.factor)


def sample(operand: Operand) -> Tensor:
    """The real values of evenly spread rows, the first and the last among them."""
    count = operand.shape[-2]
    rows = torch.linspace(0, count - 1, min(count, _SAMPLED_ROWS), device=operand.data.device).round().long()
    if isinstance(operand, Tensor):
        indexable = operand.view(torch.uint8) if operand.itemsize == 1 else operand  # FP8 has few operators
        return real(indexable.index_select(-2, rows).view(operand.dtype))
    return real(operand).index_select(-2, rows)


def activate(x: Tensor, activation: str | None) -> Tensor:
    match activation:
        case None:
            return x
        case "gelu":
            return functional.gelu(x)
        case "gelu_tanh":
            return functional.gelu(x, approximate="tanh")
        case "relu":
            return functional.relu(x)
        case "silu":
            return functional.silu(x)
        case "swiglu" | "geglu":
            gate, up = x.chunk(2, dim=-1)
            return activate(gate, "silu" if activation == "swiglu" else "gelu_tanh") * up
    raise ValueError(f"no reference for the activation {activation!r}")


@dataclass(frozen=True)
class Reference:
    rows: Tensor  # what `sample` should find in a result
    tolerance: float  # on ||result - rows|| / ||rows||
    origin: str = "float64"  # of `rows`

    def check(self, name: str, result: Operand) -> None:
        """Raises WrongResultError, or spoils `result`: the next candidate may be given its memory and write nothing."""
        error = float((sample(result) - self.rows).norm() / self.rows.norm())
        if not error <= self.tolerance:
            raise WrongResultError(f"{name} is {error:.2g} off {self.origin}, and the limit is {self.tolerance:.2g}")
        result.data.fill_(math.nan)
