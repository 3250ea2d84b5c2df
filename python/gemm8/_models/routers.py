"""Finds the modules that choose among a mixture's experts. Rounding their scores would send tokens to other experts."""

import re
from collections.abc import Iterator

import torch
from torch.nn import Module

from gemm8._modules.experts import Experts
from gemm8._modules.experts_probe import form_of

_COUNT = re.compile(r"(num|n|total)_(\w+_)?experts")


def routers(model: Module) -> set[Module]:
    """A router sits beside the experts, and its last matrix gives a score for each of them."""
    found: set[Module] = set()
    for parent in model.modules():
        holders = {child: count for name, child in parent.named_children() if (count := _experts_in(name, child))}
        for branch in parent.children() if holders else ():
            if branch not in holders and _gives_scores(branch, {*holders.values(), *_declared_counts(branch)}):
                found.update(branch.modules())
    return found


def _declared_counts(module: Module) -> Iterator[int]:
    return (value for name, value in vars(module).items() if _COUNT.fullmatch(name) and isinstance(value, int))


def _experts_in(name: str, module: Module) -> int:
    """How many it holds, or 0."""
    if isinstance(module, Experts):
        return len(module.down_proj.weight_data)
    if form_of(module) is not None:
        return len(module.get_parameter("down_proj"))
    if isinstance(module, (torch.nn.ModuleList, torch.nn.ModuleDict)):
        return len(module) if "expert" in name else 0
    count = max(_declared_counts(module), default=0)
    stacked = count and any(parameter.dim() == 3 for parameter in module.parameters(recurse=False))
    return count if stacked or name == "experts" else 0


def _gives_scores(branch: Module, counts: set[int]) -> bool:
    layers = [module for module in branch.modules() if isinstance(module, torch.nn.Linear)]
    if not layers:
        return any(each.dim() == 2 and len(each) in counts for each in branch.parameters())
    if len(layers) == 1:  # One score is the gate of a shared expert.
        return layers[0].out_features in {1, *counts}
    # Attention or a shared expert ends at the width that it starts from, which may be the number of experts by chance.
    return layers[0].in_features != layers[-1].out_features in counts
