"""Converts a model's linear layers in place."""

import warnings
from typing import TypeVar, cast

import torch
from torch import nn

from gemm8._error import Error
from gemm8._modules import roles
from gemm8._modules.skip import Skip, skipped_names
from gemm8.training._linear import FLOAT_DTYPES, Linear
from gemm8.training._recipe import RecipeName, find_recipe

_Model = TypeVar("_Model", bound=nn.Module)


def convert(
    model: _Model, recipe: RecipeName = "row", *, gradient_dtype: torch.dtype | None = None, skip: Skip = ()
) -> _Model:
    """Turns each `torch.nn.Linear` in `model` into a `gemm8.training.Linear`, in place, and returns `model`.

    Parameters, hooks and ties stay as they are. Adapters and task heads are left alone. One warning lists the layers
    that are not converted, with reasons.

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
    layers = {name: each for name, each in model.named_modules(remove_duplicate=False) if _is_linear(each)}
    settled = {layers[name] for name in skipped_names("training.convert", layers, skip)}
    left_alone = dict.fromkeys(roles.task_heads(model), "it is in a task head")
    left_alone |= dict.fromkeys(roles.adapters(model), "it is in an adapter")
    refusals = []
    for name, layer in layers.items():
        if layer in settled:
            continue
        settled.add(layer)
        if reason := _why_not(layer) or (type(layer) is not Linear and left_alone.get(layer)):
            refusals.append(f"\n  {name or 'the model itself'}: {reason}")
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


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"  # GPT-2's, in transformers


def _why_not(layer: nn.Module) -> str | None:
    if not isinstance(layer, nn.Linear):
        return "Conv1D keeps its weight transposed"
    if type(layer) is nn.modules.linear.NonDynamicallyQuantizableLinear:
        return "its attention module multiplies by the weight itself, and never calls the layer"
    if type(layer) not in (nn.Linear, Linear):
        return f"{type(layer).__name__} is a subclass of nn.Linear, which may compute something else"
    if "forward" in vars(layer):
        return "its forward method has been replaced"
    if layer.weight.dtype not in FLOAT_DTYPES:
        return f"its weight is {layer.weight.dtype}, not float32, bfloat16 or float16"
    return None
