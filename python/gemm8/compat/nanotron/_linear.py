"""The product, and the layer that trains with it."""

from typing import Any

import torch
from torch import Tensor

from gemm8 import Error, Quantized, quantize, scaled_mm
from gemm8.compat._calls import DropInAssertionError, check_rows, drop_in
from gemm8.compat.nanotron._meta import DTypes, fp8_dtype
from gemm8.compat.nanotron._tensor import FP8Parameter, FP8Tensor, as_quantized


@drop_in(DropInAssertionError)
def fp8_matmul_kernel(
    mat_a: FP8Tensor, transpose_a: bool, mat_b: FP8Tensor, transpose_b: bool, use_split_accumulator: bool
) -> Tensor:
    """`op(mat_b) @ op(mat_a)` in float32, where `op` transposes if asked. Mind the order."""
    a, b = _operand("mat_a", mat_a), _operand("mat_b", mat_b)
    return scaled_mm(
        b.mT if transpose_b else b,
        a.mT if transpose_a else a,
        out_dtype=torch.float32,
        accumulate="precise" if use_split_accumulator else "fast",
    )


def _operand(name: str, matrix: Tensor) -> Quantized:
    matrix = matrix.data if isinstance(matrix, FP8Parameter) else matrix
    if not isinstance(matrix, FP8Tensor):
        raise Error(f"{name} has type {type(matrix).__name__}. Use an FP8Tensor.")
    if matrix.dim() < 2:
        raise Error(f"{name} has shape {list(matrix.shape)}. Use a matrix.")
    return as_quantized(matrix, matrix.fp8_meta)


class FP8Linear(torch.nn.Linear):
    """A linear layer with e4m3 inputs and weights, e5m2 output gradients, and float32 results."""

    __module__ = "gemm8.compat.nanotron"

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: torch.device | str | None = None
    ) -> None:
        super().__init__(in_features, out_features, bias, device, torch.float32)
        self.weight = FP8Parameter(self.weight, DTypes.FP8E4M3)

    @drop_in(DropInAssertionError)
    def forward(self, input: Tensor) -> Tensor:
        if input.shape[-1:] != self.weight.shape[1:]:
            raise Error(
                f"input has shape {list(input.shape)}, but weight is "
                f"{list(self.weight.shape)}. Use [..., {self.weight.shape[1]}]."
            )
        check_rows("input", input)
        out: Tensor = _Linear.apply(input, self.weight, self.bias)  # type: ignore[no-untyped-call]
        return out.view(*input.shape[:-1], out.shape[-1])


def _cast(tensor: Tensor, dtype: DTypes) -> Quantized:
    """As a matrix. The bytes are those of `FP8Tensor(tensor, dtype)`, in fewer launches."""
    rows = torch.atleast_2d(tensor).flatten(0, -2)
    if isinstance(tensor, FP8Tensor):
        return as_quantized(rows, tensor.fp8_meta)
    return quantize(rows, "tensor", fp8_dtype(dtype), power_of_two=True)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x = _cast(input, DTypes.FP8E4M3)
        w = _cast(weight, weight._fp8_dtype if isinstance(weight, FP8Parameter) else DTypes.FP8E4M3)
        ctx.save_for_backward(x.data, x.scale, w.data, w.scale)
        ctx.input_shape = input.shape
        return scaled_mm(x, w.mT, bias=bias, out_dtype=torch.float32, accumulate="fast")

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        x, w, g = Quantized(*saved[:2]), Quantized(*saved[2:]), _cast(grad, DTypes.FP8E5M2)
        of_input, of_weight, of_bias = ctx.needs_input_grad
        return (
            scaled_mm(g, w, out_dtype=torch.float32).view(ctx.input_shape) if of_input else None,
            scaled_mm(g.mT, x, out_dtype=torch.float32) if of_weight else None,
            grad.sum(0) if of_bias else None,
        )
