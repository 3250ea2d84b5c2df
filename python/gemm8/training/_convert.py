"""Converts a model's linear layers and experts in place."""

import warnings
from typing import TypeVar, cast

import torch
from torch import nn

from gemm8._error import Error
from gemm8._modules import roles
from gemm8._modules.experts_probe import form_of
from gemm8._modules.skip import Skip, skipped_names
from gemm8._ops.routing import MOST_EXPERTS
from gemm8.training._checks import FLOAT_DTYPES
from gemm8.training._experts import Experts
from gemm8.training._linear import Linear
from gemm8.training._recipe import GROUPED_RECIPES, RecipeName, find_recipe

_Model = TypeVar("_Model", bound=nn.Module)


def convert(
    model: _Model, recipe: RecipeName = "row", *, gradient_dtype: torch.dtype | None = None, skip: Skip = ()
) -> _Model:
    """Turns each `torch.nn.Linear` in `model` into a `gemm8.training.Linear`, in place, and returns `model`.

    Under "row" and "block" it converts transformers' experts too. Parameters, hooks and ties stay as they are. Adapters
    and task heads are left alone. One warning lists the layers that are not converted, with reasons.

    Args:
        model: Any module, or one layer. Layers that are converted already take the new recipe.
        recipe: "row", "tensor", "block" or "delayed", as for `Linear`.
        gradient_dtype: As for `Linear`.
        skip: Layers to leave alone: shell patterns for their full names, such as "lm_head" and "*.router", or a
            function of the name and the layer.
    """
    if not isinstance(model, nn.Module):
        raise Error(f"gemm8.training.convert: model has type {type(model).__name__}. Use a torch.nn.Module.")
    gradient_dtype = find_recipe("convert", recipe, gradient_dtype).gradient_dtype
    layers = {name: each for name, each in model.named_modules(remove_duplicate=False) if _is_layer(each)}
    settled = {layers[name] for name in skipped_names("training.convert", layers, skip)}
    left_alone = dict.fromkeys(roles.task_heads(model), "it is in a task head")
    left_alone |= dict.fromkeys(roles.adapters(model), "it is in an adapter")
    refusals = []
    for name, layer in layers.items():
        if layer in settled:
            continue
        settled.add(layer)
        if reason := _why_not(layer, recipe) or (type(layer) is not Linear and left_alone.get(layer)):
            refusals.append(f"\n  {name or 'the model itself'}: {reason}")
        elif form := form_of(layer):
            Experts._take_over(layer, form, recipe, gradient_dtype)
        else:
            layer.__class__ = Linear
            cast(Linear, layer)._adopt(recipe, gradient_dtype)
    if refusals:
        warnings.warn(
            "gemm8.training.convert left these layers as they were. Naming them in skip= silences this."
            + "".join(refusals),
            stacklevel=2,
        )
    return model


def _is_layer(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or _is_conv1d(module) or form_of(module) is not None or _holds_experts(module)


def _is_conv1d(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D"  # GPT-2's, in transformers


def _holds_experts(module: nn.Module) -> bool:
    """Whether it has a stack of matrices, or several matrices and a count of experts. A router has just one."""
    if isinstance(module, nn.modules.conv._ConvNd):
        return False
    shapes = [each.shape for each in module.parameters(recurse=False) if not nn.parameter.is_lazy(each)]
    matrices = [shape for shape in shapes if len(shape) > 1 and min(shape) > 1]
    counts = any(name.endswith("num_experts") for name in vars(module))
    return any(len(shape) == 3 for shape in matrices) or (counts and len(matrices) > 1)


def _why_not(layer: nn.Module, recipe: RecipeName) -> str | None:
    if _is_conv1d(layer):
        return "Conv1D keeps its weight transposed"
    return _why_not_linear(layer) if isinstance(layer, nn.Linear) else _why_not_experts(layer, recipe)


def _why_not_experts(layer: nn.Module, recipe: RecipeName) -> str | None:
    form = form_of(layer)
    if form is None:
        return "it uses its stacked weights in a way that gemm8 does not know; training.grouped_mm may serve it"
    if recipe not in GROUPED_RECIPES:
        return f"under {recipe!r}, experts would share a scale; 'row' and 'block' convert them"
    if len(layer.get_parameter("down_proj")) > MOST_EXPERTS:
        return f"it has more than {MOST_EXPERTS} experts"
    if form.normed:
        return "it normalises each expert's result"
    return _why_not_any(layer, layer.get_parameter("down_proj"))


def _why_not_linear(layer: nn.Linear) -> str | None:
    if type(layer) is nn.modules.linear.NonDynamicallyQuantizableLinear:
        return "its attention module multiplies by the weight itself, and never calls the layer"
    if type(layer) not in (nn.Linear, Linear):
        return f"{type(layer).__name__} is a subclass of nn.Linear, which may compute something else"
    return _why_not_any(layer, layer.weight)


def _why_not_any(layer: nn.Module, weight: torch.Tensor) -> str | None:
    if "forward" in vars(layer):
        return "its forward method has been replaced"
    if weight.dtype not in FLOAT_DTYPES:
        return f"its weight is {weight.dtype}, not float32, bfloat16 or float16"
    return None
