"""The backward passes of `linear`, `mlp` and `moe`, whose weights are frozen.

They run in the result's type on the weights' real values, as if no input had been rounded. The forward pass keeps only
its input, so what an activation was given is computed again.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemm8._ops.activate import activate_backward
from gemm8._ops.differentiable import Arguments, Backward
from gemm8._ops.operands import Scale, as_matrix
from gemm8._ops.quantize import dequantize
from gemm8._ops.quantized import GroupScales, as_quantized
from gemm8._ops.routing import route, row_weights, sum_rows, weights_by_expert

_Gradients = dict[str, Tensor]


def real(data: Tensor, scale: Scale | GroupScales, dtype: torch.dtype) -> Tensor:
    """The values that an operand stands for."""
    if data.dtype.itemsize > 1:
        if scale is not None:  # Only `dequantize` knows every grid of scales, and it takes 8 bits.
            data = data * real(data.new_ones((), dtype=torch.int8).expand(data.shape), scale, torch.float32)
        return data.to(dtype)
    if not isinstance(scale, (Tensor, GroupScales)):
        scale = data.new_full((1,), 1 if scale is None else scale, dtype=torch.float32)
    return dequantize(as_quantized(data, scale), dtype)


def real_transpose(data: Tensor, scale: Tensor | GroupScales | None, dtype: torch.dtype) -> Tensor:
    """[E, N, K] with N contiguous, as a grouped product that sums along N reads it."""
    if isinstance(scale, GroupScales):
        return dequantize(as_quantized(data, scale).mT, dtype).mT
    return real(data.mT, scale if scale is None or scale.dim() < 2 else scale.mT, dtype).mT


class _Part(NamedTuple):
    """A first product's weight, or one of its pair."""

    data: Tensor
    scale: Tensor | None
    bias: Tensor | None


def _parts(call: Arguments, weight: Tensor, scale: Tensor | None, bias: Tensor | None) -> list[_Part]:
    second = call.second_weight if hasattr(call, "second_weight") else call.second_up
    if second is None:
        return [_Part(weight, scale, bias)]
    biases = (bias, call.second_bias) if bias is None or call.second_bias is not None else bias.chunk(2, -1)
    return [_Part(weight, scale, biases[0]), _Part(second, call.second_scale, biases[1])]


def _bias_gradients(call: Arguments, name: str, sums: Tensor) -> _Gradients:
    if call.second_bias is None:
        return {name: sums}
    gate, up = sums.chunk(2, -1)
    return {name: gate, "second_bias": up}


def _real_input(call: Arguments, dtype: torch.dtype) -> Tensor:
    """As a matrix. The scale of an input of 16 or 32 bits only says how it was rounded."""
    return as_matrix(real(call.x, call.input_scale if call.x.dtype.itemsize == 1 else None, dtype))


class _Norm:
    def __init__(self, call: Arguments) -> None:
        x = as_matrix(call.x).float()
        self.centres, self.weight, self.bias = call.norm == "layer", call.norm_weight, call.norm_bias
        if self.centres:
            x = x - x.mean(1, keepdim=True)
        self.factor = (x.square().mean(1, keepdim=True) + call.norm_eps).rsqrt()
        self.plain = x * self.factor

    def result(self) -> Tensor:
        result: Tensor = self.plain if self.weight is None else self.plain * self.weight
        return result if self.bias is None else result + self.bias

    def gradients(self, wanted: Collection[str], grad: Tensor) -> _Gradients:
        found, grad = {}, grad.float()
        if "norm_bias" in wanted:
            found["norm_bias"] = grad.sum(0)
        if "norm_weight" in wanted:
            found["norm_weight"] = (grad * self.plain).sum(0)
        if self.weight is not None:
            grad = grad * self.weight
        grad_x = torch.addcmul(grad, self.plain, (grad * self.plain).mean(1, keepdim=True), value=-1)
        if self.centres:
            grad_x = grad_x - grad.mean(1, keepdim=True)
        found["x"] = grad_x * self.factor
        return found


def _first_product(
    call: Arguments, parts: list[_Part], bias_name: str, wanted: Collection[str], grad: Tensor
) -> _Gradients:
    """Through the activation, the product and the norm."""
    tokens, grad, dtype = grad.shape[:-1], as_matrix(grad), grad.dtype
    for_input = "x" in wanted or "norm_weight" in wanted or "norm_bias" in wanted
    weights = [real(part.data, part.scale, dtype) for part in parts if for_input or call.activation is not None]
    norm = None if call.norm is None else _Norm(call)
    if call.activation is not None:
        x = _real_input(call, dtype) if norm is None else norm.result().to(dtype)
        products = [
            torch.nn.functional.linear(x, weight, None if part.bias is None else part.bias.to(dtype)).to(dtype)
            for weight, part in zip(weights, parts, strict=True)
        ]
        grad, _ = activate_backward(grad, products[0], call.activation, up=products[1] if len(parts) == 2 else None)
    found = {}
    if bias_name in wanted or "second_bias" in wanted:
        found = _bias_gradients(call, bias_name, grad.sum(0, dtype=torch.float32))
    if for_input:
        width = weights[0].shape[0]
        grad_x = grad[:, :width] @ weights[0]
        if len(parts) == 2:
            grad_x = torch.addmm(grad_x, grad[:, width:], weights[1])
        found.update({"x": grad_x} if norm is None else norm.gradients(wanted, grad_x))
        found["x"] = found["x"].view(*tokens, weights[0].shape[1])
    return found


def _linear(call: Arguments, wanted: Collection[str], grad: Tensor) -> _Gradients:
    return _first_product(call, _parts(call, call.weight, call.weight_scale, call.bias), "bias", wanted, grad)


def _mlp(call: Arguments, wanted: Collection[str], grad: Tensor) -> _Gradients:
    found = {"down_bias": as_matrix(grad).sum(0, dtype=torch.float32)} if "down_bias" in wanted else {}
    if any(name not in ("down_bias", "residual") for name in wanted):
        grad_hidden = grad @ real(call.down, call.down_scale, grad.dtype)
        parts = _parts(call, call.up, call.up_scale, call.up_bias)
        found.update(_first_product(call, parts, "up_bias", wanted, grad_hidden))
    return found


def _reads_x(call: Arguments) -> bool:
    return call.activation is not None or call.norm is not None


LINEAR, MLP = Backward(_linear, _reads_x), Backward(_mlp, _reads_x)


def of_moe(grouped_mm: Callable[..., Any]) -> Backward:
    """It is given the product, whose module imports this one."""

    def gradients(call: Arguments, wanted: Collection[str], grad: Tensor) -> _Gradients:
        ids, count, dtype = call.expert_ids, call.down.shape[0], grad.dtype
        routing, parts = route(ids, count), _parts(call, call.up, call.up_scale, call.up_bias)

        def multiply(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            product: Tensor = grouped_mm(rows, weight, None, None, routing.offsets, bias, out_dtype=dtype)
            return product

        tokens = routing.tokens.clamp(0, ids.shape[0] - 1)
        rows = _real_input(call, dtype).index_select(0, tokens)
        products = [multiply(rows, real(part.data, part.scale, dtype).mT, part.bias) for part in parts]
        rows = multiply(grad.index_select(0, tokens), real_transpose(call.down, call.down_scale, dtype))
        factors, up = row_weights(call.expert_weights, routing), products[1] if len(parts) == 2 else None
        rows, grad_factors = activate_backward(rows, products[0], call.activation, factors, up=up)
        del products, up

        found = {}
        if "expert_weights" in wanted:
            grad_weights = grad_factors[routing.slots]
            if call.down_bias is not None:
                grad_weights = grad_weights + (grad @ call.down_bias.to(dtype).mT).gather(
                    1, ids.long().clamp(0, count - 1)
                )
            found["expert_weights"] = grad_weights.where(routing.slots >= 0, 0)
        if "down_bias" in wanted:
            found["down_bias"] = weights_by_expert(ids, call.expert_weights, count).to(dtype).mT @ grad
        if "up_bias" in wanted or "second_bias" in wanted:
            experts = torch.bucketize(torch.arange(rows.shape[0], device=ids.device), routing.offsets, right=True)
            members = experts == torch.arange(count, device=ids.device)[:, None]
            found.update(_bias_gradients(call, "up_bias", members.to(dtype) @ rows))
        if "x" in wanted:
            sums = [
                sum_rows(multiply(half, real_transpose(part.data, part.scale, dtype)), routing.slots, torch.float32)
                for half, part in zip(rows.chunk(len(parts), 1), parts, strict=True)
            ]
            found["x"] = sums[0] + sums[1] if len(parts) == 2 else sums[0]
        return found

    return Backward(gradients)
