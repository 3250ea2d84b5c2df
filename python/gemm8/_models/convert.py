"""Quantises a model that is in memory."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from gemm8._error import Error
from gemm8._models import experts, fusion, scheme
from gemm8._models.classes import is_conv1d, is_plain_experts, is_plain_layer, is_training_layer
from gemm8._models.frozen import Frozen
from gemm8._models.storage import aligned
from gemm8._ops.layers import InputScaling
from gemm8._ops.quantize import Quantized, Scaling, quantize
from gemm8._skip import Skip, skipped_names
from gemm8.nn import Linear

_Model = TypeVar("_Model", bound=Module)

_NAMES_SHOWN = 3
_SCALE_OF_ZEROS = 1e-30  # or less. It would round every later input to nothing.


@dataclass(frozen=True, repr=False)
class Report:
    """What `convert` did, by module name."""

    converted: dict[str, str]  # how
    skipped: dict[str, str]  # why
    fused: list[str]

    def __repr__(self) -> str:
        lines = [
            f"Converted {len(self.converted)} layers, skipped {len(self.skipped)}, fused {len(self.fused)} blocks."
        ]
        for verb, notes in (("converted", self.converted), ("skipped", self.skipped)):
            for note in dict.fromkeys(notes.values()):
                names = [name or "the model" for name in notes if notes[name] == note]
                others = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
                lines.append(f"  {verb} {', '.join(names[:_NAMES_SHOWN])}{others}: {note}")
        return "\n".join(lines)


def convert(
    model: _Model,
    scaling: Scaling = "row",
    *,
    weight_dtype: torch.dtype = torch.float8_e4m3fn,
    input_scaling: InputScaling = "auto",
    samples: Iterable[Any] | None = None,
    skip: Skip = (),
    head: bool = False,
    fuse: bool = True,
    report: Callable[[Report], object] | None = print,
) -> _Model:
    """Turns a model's `torch.nn.Linear` and GPT-2 `Conv1D` layers into `gemm8.nn.Linear` in place, and returns it.

    It takes the layers of `gemm8.training` too. The experts of Qwen3-MoE, Mixtral and DeepSeek-V3 are quantised, and
    run through `gemm8.moe`.

    Args:
        model: Any module, on the CPU or CUDA devices.
        scaling: What shares a weight's scale.
        weight_dtype: float8_e4m3fn, float8_e5m2 or int8.
        input_scaling: As in `gemm8.linear`. None leaves inputs in 16 bits.
        samples: Inputs to calibrate static input scales on. Each is a tensor, a tuple of the model's arguments or a
            mapping of its keyword arguments.
        skip: Layers to leave alone: shell patterns for their full names, such as "*.down_proj", or a function of the
            name and the layer.
        head: Also converts a transformers model's output embedding, and unties it.
        fuse: Fuses the blocks of Llama, Mistral, Qwen and GPT-2.
        report: Gets a printable report, whose `converted` and `skipped` say how and why, by layer name.
    """
    if not isinstance(model, Module):
        raise Error(f"gemm8.convert: model has type {type(model).__name__}. Use a torch.nn.Module.")
    scheme.check_options("convert", scaling, weight_dtype, input_scaling)
    if report is not None and not callable(report):
        raise Error(f"gemm8.convert: report is {report!r}. Use a function that takes the report, or None.")
    if samples is not None and input_scaling not in ("auto", "tensor"):
        raise Error(
            f"gemm8.convert: samples give each layer one static scale, but input_scaling is {input_scaling!r}. "
            "Leave one of them unset."
        )

    layers, skipped = choose("convert", model, skip, head)
    for name, layer in list(layers.items()):
        if (device := next(layer.parameters()).device.type) not in ("cpu", "cuda"):
            skipped[name] = f"its weight is on the {device} device"
            del layers[name]
    linears = {name: layer for name, layer in layers.items() if is_plain_layer(layer)}
    static = {} if samples is None else _calibrate(model, linears, samples, weight_dtype)
    for name, layer in layers.items():
        inputs = scheme.Inputs(input_scaling, static.get(name))
        if name in linears:
            quantize_layer(layer, layer.weight, scaling, weight_dtype, inputs)
        else:
            quantize_experts(layer, experts.split(layer.gate_up_proj, layer.down_proj), scaling, weight_dtype, inputs)
    fused = finish(model, fuse)
    if report is not None:
        report(Report({name: layer._description() for name, layer in layers.items()}, skipped, fused))
    return model


def is_layer(module: Module) -> bool:
    """Whether the report has a word on it."""
    return isinstance(module, (torch.nn.Linear, experts.Experts)) or is_conv1d(module) or is_plain_experts(module)


def choose(function: str, model: Module, skip: Skip, head: bool) -> tuple[dict[str, Any], dict[str, str]]:
    """The layers to convert, and the reason against each of the others."""
    layers = {name: each for name, each in model.named_modules() if is_layer(each)}
    aliases = {name: each for name, each in model.named_modules(remove_duplicate=False) if is_layer(each)}
    unwanted = {aliases[name] for name in skipped_names(function, aliases, skip)}
    owners = Counter(id(parameter) for module in model.modules() for parameter in module.parameters(recurse=False))
    heads = [each.get_output_embeddings() for each in _pretrained_models(model)]

    def objection(layer: Module) -> str | None:
        if isinstance(layer, (Linear, experts.Experts)):
            return "it is quantised already"
        if not (is_plain_layer(layer) or is_plain_experts(layer)):
            return f"it is a {type(layer).__name__}, a subclass that may mean something else"
        if layer in unwanted:
            return "skip names it"
        weight = layer._parameters.get("down_proj" if is_plain_experts(layer) else "weight")
        if type(weight) is not torch.nn.Parameter:
            return "its weight is not a plain parameter"
        if weight.dtype not in scheme.WIDE_DTYPES:
            return f"its weight is {weight.dtype}"
        if type(layer) is not torch.nn.Linear and "forward" in vars(layer):
            return "its forward method was replaced by one that expects its own weights"
        if is_plain_experts(layer):
            return experts.objection(layer)
        if any(layer is each for each in heads):
            return None if head else "it is the output embedding; head=True converts it"
        return "its weight is tied to another module's" if owners[id(weight)] > 1 else None

    reasons = {name: objection(layer) for name, layer in layers.items()}
    chosen = {name: layer for name, layer in layers.items() if reasons[name] is None}
    return chosen, {name: reason for name, reason in reasons.items() if reason is not None}


def quantize_layer(layer: Any, weight: Tensor, scaling: Scaling, dtype: torch.dtype, inputs: scheme.Inputs) -> None:
    """`weight` is laid out as the layer's own."""
    if is_training_layer(layer):
        layer._forget_recipe()
    Linear._take_over(layer, _quantize(weight.mT if is_conv1d(layer) else weight, scaling, dtype), scaling, inputs)


def quantize_experts(
    module: Any, weights: Mapping[str, Iterable[Tensor]], scaling: Scaling, dtype: torch.dtype, inputs: scheme.Inputs
) -> None:
    """`weights` has each part's matrices, in the experts' order."""
    stacks = {}
    for part, matrices in weights.items():
        quantized = (_quantize(matrix, scaling, dtype) for matrix in matrices)
        stacks[part] = experts.Stack(quantized, module.num_experts, scaling, inputs, module.down_proj.dtype)
    experts.Experts._take_over(module, stacks)


def _quantize(weight: Tensor, scaling: Scaling, dtype: torch.dtype) -> Quantized:
    with torch.inference_mode(False), torch.no_grad():
        return quantize(aligned(weight.detach()), scaling, dtype)


def finish(model: Module, fuse: bool) -> list[str]:
    """Fits the rest of a model to its quantised layers. Returns the names of the fused blocks."""
    for parameter in model.parameters():
        if type(parameter) is torch.nn.Parameter and parameter.dim() == 1:  # biases, and the norms that get fused
            parameter.data = aligned(parameter.data)
    for module in model.modules():
        if isinstance(module, torch.nn.TransformerEncoderLayer) and _holds_quantized(module):
            module.activation_relu_or_gelu = 0  # Or compiled code takes a path that reads the real weights.
    for pretrained in filter(_holds_quantized, _pretrained_models(model)):
        from gemm8._models.save import make_savable

        make_savable(pretrained)
    return fusion.fuse(model) if fuse else []


def _holds_quantized(module: Module) -> bool:
    return any(isinstance(each, Frozen) for each in module.modules())


def _pretrained_models(model: Module) -> list[Any]:
    modeling = sys.modules.get("transformers.modeling_utils")  # Whoever has such a model has imported it.
    return [module for module in model.modules() if modeling and isinstance(module, modeling.PreTrainedModel)]


def _calibrate(
    model: Module, layers: Mapping[str, Module], samples: Iterable[Any], weight_dtype: torch.dtype
) -> dict[str, Tensor]:
    """A static scale for each layer that gets more than zeros: the largest that any of its inputs would get."""
    if isinstance(samples, (Tensor, Mapping, str)) or not isinstance(samples, Iterable):
        raise Error(f"gemm8.convert: samples has type {type(samples).__name__}. Use a list of the model's inputs.")
    dtype = torch.int8 if weight_dtype == torch.int8 else torch.float8_e4m3fn
    names = {layer: name for name, layer in layers.items()}
    scales: dict[str, Tensor] = {}

    def observe(layer: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x, name = (*args, *kwargs.values())[0], names[layer]
        scale = quantize(x.values() if x.is_nested else x, "tensor", dtype).scale.reshape(1)
        scales[name] = torch.maximum(scales.get(name, scale), scale)

    modes = {module: module.training for module in model.modules()}
    hooks = [layer.register_forward_pre_hook(observe, with_kwargs=True) for layer in names]
    try:
        model.eval()
        with torch.no_grad():
            for sample in samples:
                if isinstance(sample, Mapping):
                    model(**sample)
                else:
                    model(*sample if isinstance(sample, (tuple, list)) else (sample,))
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes.items():
            module.training = training
    scales = {name: scale for name, scale in scales.items() if scale > _SCALE_OF_ZEROS}
    if layers and not scales:
        raise Error("gemm8.convert: samples is empty, or gives no layer anything but zeros. Use real inputs.")
    return scales
