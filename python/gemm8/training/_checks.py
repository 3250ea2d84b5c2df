"""The checks of a product's operands, which come before the first cast is launched."""

import torch
from torch import Tensor

from gemm8._error import Error

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def check_linear(function: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    _check(function, x, weight, bias, "[N, K]")


def check_grouped(function: str, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
    _check(function, x, weight, bias, "[E, N, K]")
    if x.dim() != 2:
        raise Error(f"gemm8.training.{function}: the input has shape {list(x.shape)}. Use a matrix [T, K].")


def check_offsets(function: str, offsets: Tensor, weight: Tensor) -> None:
    subject = f"gemm8.training.{function}: offsets"
    if not isinstance(offsets, Tensor):
        raise Error(f"{subject} has type {type(offsets).__name__}. Use a torch.Tensor.")
    if offsets.shape != weight.shape[:1]:
        raise Error(
            f"{subject} has shape {list(offsets.shape)}, but the weight is {list(weight.shape)}. "
            f"Use {list(weight.shape[:1])}: the row at which each group ends."
        )


def _check(function: str, x: Tensor, weight: Tensor, bias: Tensor | None, form: str) -> None:
    subject = f"gemm8.training.{function}: the"
    operands = [("weight", weight), ("input", x)] + ([] if bias is None else [("bias", bias)])
    for name, tensor in operands:
        if not isinstance(tensor, Tensor):
            raise Error(f"{subject} {name} has type {type(tensor).__name__}. Use a torch.Tensor.")
        if tensor.is_nested:
            raise Error(f"{subject} {name} is a nested tensor. Use its values(), or a padded tensor.")
        if tensor.device != weight.device:
            raise Error(
                f"{subject} {name} is on {tensor.device}, but the weight is on {weight.device}. Move one of them."
            )
        if tensor.dtype not in FLOAT_DTYPES:
            raise Error(f"{subject} {name} is {tensor.dtype}. Use float32, bfloat16 or float16.")
    if weight.dim() != form.count(",") + 1:
        raise Error(f"{subject} weight has shape {list(weight.shape)}. Use {form}.")
    if x.dim() == 0 or x.shape[-1] != weight.shape[-1]:
        raise Error(
            f"{subject} input has shape {list(x.shape)}, but the weight is {list(weight.shape)}. "
            f"Use an input of [..., {weight.shape[-1]}]."
        )
    if bias is not None and bias.shape != weight.shape[:-1]:
        raise Error(
            f"{subject} bias has shape {list(bias.shape)}, but the weight is {list(weight.shape)}. "
            f"Use {list(weight.shape[:-1])}."
        )
