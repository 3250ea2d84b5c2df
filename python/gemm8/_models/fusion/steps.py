"""The products that a fused `forward` calls. Each makes as few calls as its layers' formats and its tensors allow."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gemm8._models.fusion import joined
from gemm8._models.fusion.algebra import GATES
from gemm8._models.fusion.groups import Group, checks_when_run
from gemm8._models.fusion.lines import Place
from gemm8._modules import promise
from gemm8._modules.linear import Linear, result_dtype
from gemm8._ops.norms import NORM_PARAMETERS
from gemm8._ops.quantize import rms_norm_quantize

# The fields of `lines.Norm`, with tensors and types in place of variables.
Norm = tuple[str, Tensor | None, Tensor | None, float, bool, tuple[torch.dtype, ...]]
# The arguments after an operator's own, if it is one that norms.
Norming = tuple[Any, ...]

_PLAIN = (Tensor, torch.nn.Parameter)


def several(
    group: Group, layers: tuple[Linear, ...], x: Tensor, norm: Norm | None, dense: tuple[bool, ...]
) -> list[Tensor]:
    """Each layer's result."""
    first = layers[0]
    if not group.holds(layers):
        x = x if norm is None else _normed(x, norm)
        return [layer.forward(x) for layer in layers]
    weight = group.weight()
    x, scale, norming, dtype = _operand(first, x, norm, weight is None)
    if weight is None:
        return [_linear(x, scale, layer._tensors(), layer, None, None, dtype, ()) for layer in layers]
    bias = group.bias(dtype)
    if checks_when_run() and first._layout is None:
        norm_arguments = norming[1:] or (None,) * len(NORM_PARAMETERS)
        whole = joined.linear(
            x, scale, *weight, bias, joined.parts_of(layers), first.input_scaling, dtype, *norm_arguments
        )
    else:
        whole = _linear(x, scale, (*weight, None, None, bias, None), first, None, None, dtype, norming)
    parts = whole.split_with_sizes(group.widths, -1)
    return [part.contiguous() if copy else part for part, copy in zip(parts, dense)]  # noqa: B905 - faster


def chain(
    group: Group,
    ups: tuple[Linear, ...],
    x: Tensor,
    norm: Norm | None,
    activation: str | None,
    down: Linear | None,
    place: Place | None,
    residual: Any,
) -> Any:
    """`down(activation(ups(norm(x)))) + residual`. Two layers in `ups` are a gate and what it multiplies."""
    first = ups[0]
    if len(ups) > 1 and not group.holds(ups):
        x = x if norm is None else _normed(x, norm)
        out = _alone(first, x, GATES[activation or ""], None) * ups[1].forward(x)
        out = out if down is None else down.forward(out)
        return out if place is None else _sum(out, place, residual)

    x, scale, norming, dtype = _operand(first, x, norm, False)
    tensors = first._tensors()
    if len(ups) > 1:
        second = ups[1]._tensors()
        tensors = (tensors[0], tensors[1], second[0], second[1], tensors[4], second[4])
    width = first.out_features if down is None else down.out_features
    if down is None and len(ups) == 1 and activation in GATES:
        width //= 2
    # Any other sum would change the result's type or shape.
    fits = type(residual) is Tensor and residual.dtype == dtype and residual.device == x.device
    if fits and group.keeps_strides and place == "first":
        fits = residual.is_contiguous()
    addend = residual if fits and residual.shape == (*x.shape[:-1], width) else None
    if down is None:
        out = _linear(x, scale, tensors, first, activation, addend, dtype, norming)
    elif down.input_scaling == first.input_scaling and not down._prepares_input:
        data, down_scale, _, _, bias, _ = down._tensors()
        options = (down.input_scaling, activation, down._buffers["input_scale"], addend, dtype)
        mlp = promise.NORMED_MLP if norming else promise.MLP
        out = mlp.call(x, scale, *tensors, data, down_scale, bias, *options, *norming)
    else:
        out = _alone(down, _linear(x, scale, tensors, first, activation, None, dtype, norming), None, addend)
    return out if place is None or addend is not None else _sum(out, place, residual)


def modulated(x: Tensor, norm: Norm, gain: Any, shifts: bool, shift: Any) -> tuple[Tensor, Norm | None]:
    """An input and its norm for `norm(x) * gain + shift`. If all tokens share those, they are the norm's own terms."""
    kind, _, _, eps, _, types = norm
    terms = (gain, shift) if shifts else (gain,)
    alike = _result_type(norm) == x.dtype and _are_alike(x, terms)
    if alike and (kind == "layer" or not shifts) and _are_one_row(x, terms):
        return x, (kind, gain.reshape(-1), shift.reshape(-1) if shifts else None, eps, False, types)
    x = _normed(x, norm)
    if not shifts:
        return x * gain, None
    return (torch.addcmul(shift, x, gain) if alike else x * gain + shift), None


def gated_sum(out: Tensor, gate: Any, place: Place, residual: Any) -> Any:
    """`out * gate + residual`, in one pass if they allow it."""
    if _are_alike(out, (gate, residual)) and (place == "first" or residual.is_contiguous()):
        return torch.addcmul(residual, out, gate)
    return _sum(out * gate, place, residual)


def _sum(out: Tensor, place: Place, residual: Any) -> Any:
    return residual + out if place == "first" else out + residual


def _are_alike(x: Tensor, others: tuple[Any, ...]) -> bool:
    dtype, device = x.dtype, x.device
    for other in others:
        if type(other) not in _PLAIN or other.dtype != dtype or other.device != device:
            return False
    return type(x) is Tensor


def _are_one_row(x: Tensor, others: tuple[Tensor, ...]) -> bool:
    shape = x.shape
    return all(0 < other.dim() <= len(shape) and other.shape[-1] == other.numel() == shape[-1] for other in others)


def _linear(
    x: Tensor,
    scale: Tensor | None,
    tensors: tuple[Any, ...],
    layer: Linear,
    activation: str | None,
    residual: Tensor | None,
    dtype: torch.dtype,
    norming: Norming,
) -> Any:
    linear = promise.NORMED_LINEAR if norming else promise.LINEAR
    return linear.call(x, scale, *tensors, layer.input_scaling, activation, residual, dtype, None, *norming)


def _alone(layer: Linear, x: Tensor, activation: str | None, residual: Tensor | None) -> Any:
    x, scale, _, dtype = _operand(layer, x, None, False)
    return _linear(x, scale, layer._tensors(), layer, activation, residual, dtype, ())


def _operand(layer: Linear, x: Tensor, norm: Norm | None, shared: bool) -> tuple[Tensor, Any, Norming, torch.dtype]:
    """`x` and its scale as a product takes them, what is left for it to norm, and the type of its result."""
    if norm is not None:
        kind, weight, bias, eps, adds_one, _ = norm
        scaling, own = layer.input_scaling, x.dtype
        narrows = scaling is None and own == torch.float32
        if not (narrows or layer._prepares_input) and _result_type(norm) == own:
            dtype = result_dtype(x)
            if adds_one and weight is not None:
                weight = weight.float() + 1
            if not shared:
                return x, layer._buffers["input_scale"], (None, kind, weight, bias, eps), dtype
            if kind == "rms" and scaling in ("row", "group") and layer.weight_data.dtype != torch.int8:
                quantized = rms_norm_quantize(x, weight, eps, scaling)  # type: ignore[arg-type]
                return quantized.data, quantized.scale, (), dtype
        x = _normed(x, norm)
    dtype = result_dtype(x)
    data, scale = layer._operand(x, shared=shared)
    return data, scale, (), dtype


def _result_type(norm: Norm) -> torch.dtype:
    dtype = norm[5][0]
    for other in norm[5]:
        if other != dtype:
            dtype = torch.promote_types(dtype, other)
    return dtype


def _normed(x: Tensor, norm: Norm) -> Tensor:
    """For where no product can take the norm."""
    kind, weight, bias, eps, adds_one, _ = norm
    dtype = _result_type(norm)
    # PyTorch's norms work in float32 as it is, so a bare one needs no wide copy.
    if weight is not None or bias is not None or x.dtype != dtype or not x.is_floating_point():
        x = x.to(torch.promote_types(x.dtype, torch.float32))
    if weight is not None:
        weight = weight.to(x.dtype) + 1 if adds_one else weight.to(x.dtype)
    if kind == "rms":
        out = functional.rms_norm(x, x.shape[-1:], weight, eps)
    else:
        out = functional.layer_norm(x, x.shape[-1:], weight, None if bias is None else bias.to(x.dtype), eps)
    return out.to(dtype)
