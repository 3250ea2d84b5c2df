"""Quantises one layer's weights, and turns the layer into gemm8's own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gemm8._models import linears
from gemm8._models.options import Options
from gemm8._modules import offload, scheme
from gemm8._modules.experts import Experts, stacked
from gemm8._modules.experts_probe import activation_of, form_of
from gemm8._modules.linear import Linear
from gemm8._modules.storage import aligned
from gemm8._ops.quantize import checked_group_size, empty_4bit, four_bit_weight, quantize
from gemm8._ops.quantized import FOUR_BIT_FORMATS, Quantized

Parts = Mapping[str, scheme.FrozenWeight]  # a linear layer's "weight", or each part of a module of experts


def parameters_of(layer: Any) -> tuple[str, ...]:
    """The names of those that are quantised."""
    form = form_of(layer)
    return ("weight",) if form is None else form.parameters


def quantize_parameter(layer: Any, name: str, value: Tensor, options: Options, device: Any) -> Parts:
    """`value` is laid out as the layer's own parameter. It goes to the device one matrix at a time."""

    def quantized(matrix: Tensor) -> Quantized:
        with torch.inference_mode(False), torch.no_grad():
            if scheme.has_four_bits(options.weight_dtype):
                return _in_four_bits(matrix if matrix.is_meta else aligned(matrix.detach().to(device)), options)
            if matrix.is_meta:
                scale = matrix.new_empty(scheme.scale_shape(matrix.shape, options._weight_scaling), dtype=torch.float32)
                return Quantized(matrix.new_empty(matrix.shape, dtype=options.weight_dtype), scale)
            return quantize(aligned(matrix.detach().to(device)), options._weight_scaling, options.weight_dtype)

    form = form_of(layer)
    if form is None:
        weights = {name: quantized(value.mT if linears.is_conv1d(layer) else value)}
    else:
        stacks = form.weights(name, value.detach())
        weights = {
            part: stacked(map(quantized, each), len(each), options._weight_scaling) for part, each in stacks.items()
        }
    inputs = scheme.Inputs(options.input_scaling)
    return {part: scheme.FrozenWeight(weight, options._weight_scaling, inputs) for part, weight in weights.items()}


def _in_four_bits(matrix: Tensor, options: Options) -> Quantized:
    scaling, dtype, size = options._weight_scaling, options.weight_dtype, options.group_size
    if matrix.is_meta:
        name, size = FOUR_BIT_FORMATS[dtype], checked_group_size("convert", scaling, dtype, size)
        return four_bit_weight(empty_4bit(matrix, name, size), name, size, matrix.shape[-1])
    return quantize(matrix, scaling, dtype, group_size=size, search_clipping=True)


def quantize_in_place(layer: Any, options: Options, device: Any = None) -> None:
    parts: dict[str, scheme.FrozenWeight] = {}
    for name in parameters_of(layer):
        value = getattr(layer, name)
        parts |= quantize_parameter(layer, name, value, options, value.device if device is None else device)
    replace(layer, parts)


def replace(layer: Any, parts: Parts) -> None:
    leave_training(layer)
    form = form_of(layer)
    if form is not None:
        Experts._take_over(layer, form, activation_of(layer, form), parts)
        return
    if type(layer) is not torch.nn.Linear and not linears.is_conv1d(layer):
        layer._subclass = type(layer)  # for a state_dict that has this layer in 16 bits
    Linear._take_over(layer, parts["weight"])


def leave_training(layer: Any) -> None:
    """Makes a layer of `gemm8.training` a plain one again."""
    if linears.is_training_layer(layer):
        layer._forget_recipe()
        offload.change_class(layer, torch.nn.Linear)
    elif hasattr(layer, "_forget_recipe") and (form := form_of(layer)) is not None:
        layer._forget_recipe()
        offload.change_class(layer, form.original)
