"""Quantises a model that is in memory."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch.nn import Module

from gemm8._error import Error
from gemm8._models import fusion, linears
from gemm8._models.choice import choose
from gemm8._models.options import Options, Samples
from gemm8._models.other_choice import follow_states
from gemm8._models.replace import leave_training, quantize_in_place
from gemm8._models.report import SMALL_WIDTH, Report
from gemm8._models.samples import calibrate
from gemm8._modules import offload, roles
from gemm8._modules.frozen import Frozen
from gemm8._modules.skip import Skip
from gemm8._modules.storage import aligned
from gemm8._ops.layers import InputScaling
from gemm8._ops.quantize import Scaling

_Model = TypeVar("_Model", bound=Module)


def convert(
    model: _Model,
    scaling: Scaling | None = None,
    *,
    weight_dtype: torch.dtype = torch.float8_e4m3fn,
    input_scaling: InputScaling = "auto",
    samples: Samples | None = None,
    skip: Skip = (),
    head: bool = False,
    fuse: bool = True,
    report: Callable[[Report], object] | None = print,
    margin: float = 1.0,
    group_size: int | None = None,
) -> _Model:
    """Quantises a model's linear layers and experts in place, and returns it.

    Routers, adapters and heads stay as they are. A model whose parameters are all on the meta device gets empty
    layers, for `load_state_dict(state, assign=True)` to fill.

    Args:
        model: Any module, on the CPU or CUDA devices.
        scaling: What shares a weight's scale. By default a row, or for 4 bits a group.
        weight_dtype: float8_e4m3fn, float8_e5m2 or int8; or int4, uint4 or float4_e2m1fn_x2, for which each group's
            clipping is searched.
        input_scaling: As in `gemm8.linear`. None leaves inputs in 16 bits.
        samples: Inputs to calibrate static input scales on. Each is a tensor, a tuple of the model's arguments or a
            mapping of its keyword arguments. Or a function that takes the model and runs it.
        skip: Layers to leave alone: shell patterns for their full names, such as "*.down_proj", or a function of the
            name and the layer.
        head: Also converts task heads, and a transformers model's output embedding, which it unties.
        fuse: Reads each block's `forward`, and moves its norms, activations and residual sums into the products.
        report: Gets a printable report, whose `converted` and `skipped` say how and why, by layer name.
        margin: Multiplies each static scale, to leave room for larger inputs than the samples'.
        group_size: For 4 bits, as in `gemm8.quantize`.
    """
    if not isinstance(model, Module):
        raise Error(f"gemm8.convert: model has type {type(model).__name__}. Use a torch.nn.Module.")
    options = Options(
        scaling,
        weight_dtype=weight_dtype,
        input_scaling=input_scaling,
        samples=samples,
        margin=margin,
        skip=skip,
        head=head,
        fuse=fuse,
        report=report,
        group_size=group_size,
    )
    options._check("convert")
    empty = offload.HOOK not in vars(model) and all(parameter.is_meta for parameter in model.parameters())
    layers, skipped = choose("convert", model, skip, head, ("meta",) if empty else ("cpu", "cuda"))
    static = {}
    if samples is not None:
        dtypes = {name: weight_dtype for name, layer in layers.items() if linears.is_linear(layer)}
        static = calibrate("convert", model, dtypes, samples, margin)
    for name, layer in layers.items():
        quantize_in_place(layer, options)
        if name in static:
            layer._make_static(static[name])
    for name in skipped:
        leave_training(model.get_submodule(name))
    finish(model, options, layers, skipped)
    return model


def finish(model: Module, options: Options, converted: Mapping[str, Any], skipped: dict[str, str]) -> None:
    """Fits the rest of a model to its quantised layers, and reports."""
    for parameter in model.parameters():
        if type(parameter) is torch.nn.Parameter and parameter.dim() == 1:  # biases, and the norms that get fused
            parameter.data = aligned(parameter.data)
    for module in model.modules():
        if isinstance(module, torch.nn.TransformerEncoderLayer) and _holds_quantized(module):
            module.activation_relu_or_gelu = 0  # Or compiled code takes a path that reads the real weights.
    for pretrained in filter(_holds_quantized, roles.pretrained_models(model)):
        from gemm8._models.save import make_savable  # It imports transformers.

        make_savable(pretrained)
    follow_states(model, options)
    # accelerate hooks every part of a model that it spreads over devices, and a block with hooks is never fused.
    fused = fusion.fuse(model) if options.fuse and offload.HOOK not in vars(model) else {}
    if options.report is not None:
        descriptions = {name: layer._description() for name, layer in converted.items()}
        options.report(Report(descriptions, skipped, list(fused), fused, _are_small(converted)))


def _are_small(converted: Mapping[str, Any]) -> bool:
    """Whether most of the weights are in small layers."""
    shapes = [each._shape for layer in converted.values() for each in layer.modules() if isinstance(each, Frozen)]
    small = [shape for shape in shapes if len(shape) == 2 and min(shape) < SMALL_WIDTH]
    return 2 * sum(map(math.prod, small)) > sum(map(math.prod, shapes))


def _holds_quantized(module: Module) -> bool:
    return any(isinstance(each, Frozen) for each in module.modules())
