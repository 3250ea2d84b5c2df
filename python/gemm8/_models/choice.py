"""Chooses the layers to quantise, and gives the reason for each matrix that stays as it is."""

from collections import Counter
from typing import Any

import torch
from torch.nn import Module

from gemm8._models import linears
from gemm8._models.routers import routers
from gemm8._modules import offload, roles, scheme
from gemm8._modules.experts import Experts
from gemm8._modules.experts_probe import form_of
from gemm8._modules.linear import Linear
from gemm8._modules.skip import Skip, skipped_names
from gemm8._ops.routing import MOST_EXPERTS


def is_layer(module: Module) -> bool:
    return linears.is_linear(module) or isinstance(module, Experts) or form_of(module) is not None


def choose(
    function: str, model: Module, skip: Skip, head: bool, devices: tuple[str, ...]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The layers to convert, of those on these types of device, and the reason against each of the others."""
    layers = {module: None for module in model.modules() if is_layer(module)}
    aliases = {name: each for name, each in model.named_modules(remove_duplicate=False) if each in layers}
    by_role = _roles(model, head)
    by_role |= {aliases[name]: "skip names it" for name in skipped_names(function, aliases, skip)}

    chosen, skipped = {}, {}
    for name, module in model.named_modules():
        if isinstance(module, (Linear, Experts)):
            skipped[name] = "it is quantised already"
        elif module not in layers:
            if _holds_matrices(module):
                skipped[name] = by_role.get(module) or _unknown(module)
        elif reason := by_role.get(module) or objection(module, devices):
            skipped[name] = reason
        else:
            chosen[name] = module
    return chosen, skipped


def _roles(model: Module, head: bool) -> dict[Module, str]:
    """The reasons that come from a module's place in the model. A later one overrules an earlier one."""
    output_embeddings = roles.output_embeddings(model)
    reasons = dict.fromkeys(_tied(model) - output_embeddings, "its weight is tied to another module's")
    if not head:
        reasons |= dict.fromkeys(roles.task_heads(model), "it is in a task head; head=True converts it")
        reasons |= dict.fromkeys(output_embeddings, "it is the output embedding; head=True converts it")
    reasons |= dict.fromkeys(routers(model), "it is a router, and rounding would change its choice of experts")
    reasons |= dict.fromkeys(roles.adapters(model), "it is in an adapter")
    for wrapper in model.modules():
        if hasattr(wrapper, "parameter_name") and hasattr(wrapper, "get_base_layer"):  # peft's, for target_parameters
            reasons[wrapper.get_base_layer()] = "an adapter changes its weight on each call"  # type: ignore[operator]
    return reasons


def _tied(model: Module) -> set[Module]:
    owners = Counter(id(parameter) for module in model.modules() for parameter in module.parameters(recurse=False))
    weights = ((module, each) for module in model.modules() for each in module.parameters(recurse=False))
    tied = {
        module for module, weight in weights if owners[id(weight)] > 1 and weight is not module._parameters.get("bias")
    }
    for pretrained in roles.pretrained_models(model):  # While it loads, a model has only declared its ties.
        for names in getattr(pretrained, "all_tied_weights_keys", {}).items():
            first, second = (_owner_of_empty_matrix(pretrained, name) for name in names)
            if first is not None and second is not None and first is not second:
                tied |= {first, second}
    return tied


def _owner_of_empty_matrix(model: Module, name: str) -> Module | None:
    try:
        weight = model.get_parameter(name)
    except AttributeError:
        return None
    return model.get_submodule(name.rpartition(".")[0]) if weight.is_meta and weight.dim() > 1 else None


def objection(layer: Module, devices: tuple[str, ...]) -> str | None:
    """Why a layer cannot be quantised, wherever it sits."""
    form = form_of(layer)
    if form is None and not linears.is_plain_linear(layer):
        return f"it is a {type(layer).__name__}, a subclass that may mean something else"
    weight = layer._parameters.get("weight" if form is None else "down_proj")
    if type(weight) is not torch.nn.Parameter:
        return "its weight is not a plain parameter"
    if weight.dtype not in scheme.WIDE_DTYPES:
        return f"its weight is {weight.dtype}"
    if not weight.numel():
        return "its weight is empty"
    if weight.device.type not in devices or offload.is_offloaded(layer):
        return f"its weight is on the {weight.device.type} device"
    if type(layer) is not torch.nn.Linear and not offload.keeps_its_forward(layer):
        return "its forward method was replaced by one that expects its own weights"
    if form is not None and len(weight) > MOST_EXPERTS:
        return f"it has more than {MOST_EXPERTS} experts"
    return None


def _holds_matrices(module: Module) -> bool:
    """An embedding's table is looked up, not multiplied."""
    if isinstance(module, (torch.nn.Embedding, torch.nn.EmbeddingBag)):
        return False
    shapes = (each.shape for each in module.parameters(recurse=False) if not torch.nn.parameter.is_lazy(each))
    return any(sum(size > 1 for size in shape) > 1 for shape in shapes)


def _unknown(module: Module) -> str:
    if isinstance(module, torch.nn.modules.conv._ConvNd):
        return "it is a convolution"
    return f"{type(module).__name__} uses its own weights, in a way that gemm8 does not know"
