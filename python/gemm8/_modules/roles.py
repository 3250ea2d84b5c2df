"""The parts of a model that users go on to train, and that no `convert` quantises: adapters and task heads."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

# A repeated block with this many linear layers is an encoder's or a decoder's, not a head's.
_LAYERS_OF_A_BLOCK = 4


def pretrained_models(model: Module) -> list[Any]:
    modeling = sys.modules.get("transformers.modeling_utils")  # Whoever has such a model has imported it.
    return [module for module in model.modules() if modeling and isinstance(module, modeling.PreTrainedModel)]


def adapters(model: Module) -> set[Module]:
    """peft's wrappers list the children that they add. Other libraries follow LoRA's own names."""
    found: set[Module] = set()
    for module in model.modules():
        added = (*getattr(type(module), "adapter_layer_names", ()), "prompt_encoder" * hasattr(module, "peft_config"))
        for name, child in module.named_children():
            if name in added or name.startswith("lora_"):
                found.update(child.modules())
    return found


def output_embeddings(model: Module) -> set[Module]:
    """With the layer inside, where an adapter wraps one."""
    heads = [each.get_output_embeddings() for each in pretrained_models(model)]
    return {module for head in heads if isinstance(head, Module) for module in head.modules()}


def task_heads(model: Module) -> set[Module]:
    """What a model adds to its backbone for one task, other than an output embedding."""
    branches = [branch for each in pretrained_models(model) for branch in _added_to_backbone(each)]
    # timm's models name theirs.
    branches += [each.get_classifier() for each in model.modules() if hasattr(type(each), "get_classifier")]  # type: ignore[operator]
    found = {module for branch in branches if isinstance(branch, Module) for module in branch.modules()}
    return found - output_embeddings(model)


def _added_to_backbone(model: Any) -> Iterator[Module]:
    backbone, labels = model.base_model, getattr(model.config, "num_labels", None)
    for branch in model.children():
        if branch is backbone or pretrained_models(branch) or _has_blocks(branch):
            continue
        layers = _linear_layers(branch)
        # Some models name no backbone, and hold all its parts themselves.
        if backbone is not model or (layers and layers[-1].out_features == labels):
            yield branch


def _has_blocks(branch: Module) -> bool:
    lists = (module for module in branch.modules() if isinstance(module, torch.nn.ModuleList))
    return any(len(_linear_layers(block)) >= _LAYERS_OF_A_BLOCK for each in lists for block in each)


def _linear_layers(module: Module | None) -> list[torch.nn.Linear]:
    return [] if module is None else [each for each in module.modules() if isinstance(each, torch.nn.Linear)]
