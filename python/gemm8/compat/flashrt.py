"""FlashRT's FP8 feed-forward kernels.

Weights are [out, in] in e4m3, and scales have one element: real value = stored value * scale. The optional tensors are
buffers to write. With `pad_to`, the input is padded with zeros to that many rows, and the buffers have that many.
Only the input's own rows are returned.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemm8 import Error, quantize, scaled_mm
from gemm8._ops import settings
from gemm8._ops.operands import SIZE_LIMIT
from gemm8.compat._calls import check_shape, check_sizes, drop_in

__all__ = [
    "bf16_fp8_gelu_mlp_bf16",
    "bf16_fp8_gelu_mlp_v2_bf16",
    "bf16_fp8_linear_bias_bf16",
    "fp8_gelu_mlp_bf16",
    "fp8_gelu_mlp_v2_bf16",
    "fp8_gemm_bf16",
    "fp8_linear_bias_bf16",
    "fp8_linear_bias_gelu_quant_bf16",
]

_E4M3, _BF16 = torch.float8_e4m3fn, torch.bfloat16
_FP8, _FLOATS = (_E4M3, torch.float8_e5m2), (_BF16, torch.float16, torch.float32)
# FlashRT's own check wants the bits of an fp32 sum and a full-precision GELU. Up to here, memory sets the time anyway.
_MOST_EXACT_TOKENS = 16


@drop_in()
def fp8_gemm_bf16(
    input: Tensor, weight: Tensor, input_scale: Tensor, weight_scale: Tensor, out: Tensor | None = None
) -> Tensor:
    """`input @ weight.T`."""
    call = _Call(input, _FP8)
    return call.layer("", input.shape[-1], weight, None, input_scale, weight_scale).linear(input, out)


@drop_in()
def fp8_linear_bias_bf16(
    input: Tensor, weight: Tensor, bias: Tensor, input_scale: Tensor, weight_scale: Tensor, out: Tensor | None = None
) -> Tensor:
    """`input @ weight.T + bias`, rounded once."""
    call = _Call(input, _FP8)
    return call.layer("", input.shape[-1], weight, bias, input_scale, weight_scale).linear(input, out)


@drop_in()
def bf16_fp8_linear_bias_bf16(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    input_scale: Tensor,
    weight_scale: Tensor,
    input_fp8: Tensor | None = None,
    out: Tensor | None = None,
    *,
    pad_to: int | None = None,
) -> Tensor:
    """`fp8_linear_bias_bf16` of a bfloat16 input, which `input_scale` quantises into `input_fp8`."""
    call = _Call(input, _FLOATS, pad_to)
    layer = call.layer("", input.shape[-1], weight, bias, input_scale, weight_scale)
    out = call.buffer("out", out, layer.width, _BF16)
    return call.unpadded(layer.linear(call.quantized_input(input_scale, input_fp8), out))


@drop_in()
def fp8_linear_bias_gelu_quant_bf16(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    input_scale: Tensor,
    weight_scale: Tensor,
    output_scale: Tensor,
    hidden_bf16: Tensor | None = None,
    out_fp8: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`input @ weight.T` in bfloat16, and the tanh GELU of that plus the bias, quantised by `output_scale`."""
    call = _Call(input, _FP8)
    layer = call.layer("", input.shape[-1], weight, bias, input_scale, weight_scale)
    if hidden_bf16 is None:
        hidden_bf16 = input.new_empty((*input.shape[:-1], layer.width), dtype=_BF16)
    return hidden_bf16, layer.gelu(input, output_scale, hidden_bf16, out_fp8)


def _fp8_mlp(name: str, *, rounds_twice: bool) -> Callable[..., Tensor]:
    def mlp(
        input: Tensor,
        up_weight: Tensor,
        up_bias: Tensor,
        down_weight: Tensor,
        down_bias: Tensor,
        input_scale: Tensor,
        up_weight_scale: Tensor,
        hidden_scale: Tensor,
        down_weight_scale: Tensor,
        hidden_bf16: Tensor | None = None,
        hidden_fp8: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """`fp8_linear_bias_gelu_quant_bf16`, then the down product. Only `v2` adds its bias before rounding."""
        call = _Call(input, _FP8)
        up = call.layer("up_", input.shape[-1], up_weight, up_bias, input_scale, up_weight_scale)
        down = call.layer("down_", up.width, down_weight, down_bias, hidden_scale, down_weight_scale)
        out = call.buffer("out", out, down.width, _BF16)
        return down.linear(up.gelu(input, hidden_scale, hidden_bf16, hidden_fp8), out, rounds_twice)

    mlp.__name__ = mlp.__qualname__ = name
    return drop_in()(mlp)


def _bf16_mlp(name: str, *, rounds_twice: bool) -> Callable[..., Tensor]:
    def mlp(
        input: Tensor,
        up_weight: Tensor,
        up_bias: Tensor,
        down_weight: Tensor,
        down_bias: Tensor,
        input_scale: Tensor,
        up_weight_scale: Tensor,
        hidden_scale: Tensor,
        down_weight_scale: Tensor,
        input_fp8: Tensor | None = None,
        hidden_bf16: Tensor | None = None,
        hidden_fp8: Tensor | None = None,
        out: Tensor | None = None,
        *,
        pad_to: int | None = None,
    ) -> Tensor:
        """The FP8 MLP of the same version on a bfloat16 input, which `input_scale` quantises into `input_fp8`."""
        call = _Call(input, _FLOATS, pad_to)
        up = call.layer("up_", input.shape[-1], up_weight, up_bias, input_scale, up_weight_scale)
        down = call.layer("down_", up.width, down_weight, down_bias, hidden_scale, down_weight_scale)
        hidden_bf16 = call.buffer("hidden_bf16", hidden_bf16, up.width, _BF16)
        hidden_fp8 = call.buffer("hidden_fp8", hidden_fp8, up.width, _E4M3)
        out = call.buffer("out", out, down.width, _BF16)
        input_fp8 = call.quantized_input(input_scale, input_fp8)
        return call.unpadded(down.linear(up.gelu(input_fp8, hidden_scale, hidden_bf16, hidden_fp8), out, rounds_twice))

    mlp.__name__ = mlp.__qualname__ = name
    return drop_in()(mlp)


fp8_gelu_mlp_bf16 = _fp8_mlp("fp8_gelu_mlp_bf16", rounds_twice=True)
fp8_gelu_mlp_v2_bf16 = _fp8_mlp("fp8_gelu_mlp_v2_bf16", rounds_twice=False)
bf16_fp8_gelu_mlp_bf16 = _bf16_mlp("bf16_fp8_gelu_mlp_bf16", rounds_twice=True)
bf16_fp8_gelu_mlp_v2_bf16 = _bf16_mlp("bf16_fp8_gelu_mlp_v2_bf16", rounds_twice=False)


class _Layer(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    input_scale: Tensor
    weight_scale: Tensor

    @property
    def width(self) -> int:
        return self.weight.shape[0]

    def linear(self, x: Tensor, out: Tensor | None, rounds_twice: bool = False) -> Tensor:
        return self._multiply(x, out=out, out_dtype=_BF16, round_before_bias=rounds_twice)

    def gelu(self, x: Tensor, out_scale: Tensor, product: Tensor | None, out: Tensor | None) -> Tensor:
        return self._multiply(
            x,
            out=out,
            out_dtype=_E4M3,
            out_scale=out_scale,
            activation="gelu_tanh",
            out_before_bias=product,
            round_before_bias=True,
        )

    def _multiply(self, x: Tensor, **options: Any) -> Tensor:
        exact = not settings.is_batch_invariant and math.prod(x.shape[:-1]) <= _MOST_EXACT_TOKENS
        options["accumulate"] = "exact" if exact else "precise"
        return scaled_mm(x, self.weight.mT, self.input_scale, self.weight_scale, self.bias, **options)


class _Call:
    """Checks a call's tensors, so that no step of a chain is refused after an earlier one has written."""

    def __init__(self, input: Tensor, dtypes: tuple[torch.dtype, ...], pad_to: int | None = None) -> None:
        self._input = input
        self._check_type("input", input, dtypes)
        if input.dim() < 2:
            raise Error(f"input has shape {list(input.shape)}. Use [M, K].")
        self._rows = input.shape[-2] if pad_to is None else pad_to
        if pad_to is not None and not input.shape[-2] <= pad_to < SIZE_LIMIT:
            raise Error(f"pad_to is {pad_to}, but input is {list(input.shape)}. Use at least its rows, and below 2^31.")

    def layer(
        self, prefix: str, depth: int, weight: Tensor, bias: Tensor | None, input_scale: Tensor, weight_scale: Tensor
    ) -> _Layer:
        self._check_type(f"{prefix}weight", weight, _FP8)
        check_shape(f"{prefix}weight", weight, (*weight.shape[:1], depth))
        if bias is not None:
            self._check_type(f"{prefix}bias", bias, _FLOATS)
            check_shape(f"{prefix}bias", bias, (weight.shape[0],))
        self._check_scale("hidden_scale" if prefix == "down_" else "input_scale", input_scale)
        self._check_scale(f"{prefix}weight_scale", weight_scale)
        return _Layer(weight, bias, input_scale, weight_scale)

    def buffer(self, name: str, tensor: Tensor | None, width: int, dtype: torch.dtype) -> Tensor | None:
        if tensor is not None:
            self._check_type(name, tensor, (dtype,))
            check_shape(name, tensor, (*self._input.shape[:-2], self._rows, width))
        return tensor

    def quantized_input(self, scale: Tensor, input_fp8: Tensor | None) -> Tensor:
        rows, k = self._input.shape[-2:]
        out = self.buffer("input_fp8", input_fp8, k, _E4M3)
        padded = (
            self._input if rows == self._rows else torch.nn.functional.pad(self._input, (0, 0, 0, self._rows - rows))
        )
        return quantize(padded, scale=scale, out=out).data

    def unpadded(self, result: Tensor) -> Tensor:
        rows = self._input.shape[-2]
        return result if rows == self._rows else result[..., :rows, :]

    def _check_type(self, name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
        if not isinstance(tensor, Tensor):
            raise Error(f"{name} has type {type(tensor).__name__}. Use a torch.Tensor.")
        if tensor.dtype not in dtypes:
            raise Error(f"{name} is {tensor.dtype}. Use {dtypes[0]}.")
        if tensor.device != self._input.device:
            raise Error(f"{name} is on {tensor.device}. Move it to input's device, {self._input.device}.")
        check_sizes(**{name: tensor})

    def _check_scale(self, name: str, scale: Tensor) -> None:
        self._check_type(name, scale, _FLOATS[::-1])
        if scale.numel() != 1:
            raise Error(f"{name} has shape {list(scale.shape)}. Use one element.")
