"""Experts that a checkpoint holds one by one."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from gemm8._models import experts
from gemm8._models.files import Stored, refusal
from gemm8._models.stored_layer import StoredLayer

_NAME = re.compile(r"(?P<prefix>.*)\.\d+\.\w+\.weight")


def find_expert_weights(folder: Path, name: str, module: Any, found: Sequence[Stored]) -> dict[str, list[Stored]]:
    """Each part's weights, in the experts' order. `found` are those that transformers would stack into `module`."""
    by_name = {tensor.name: tensor for tensor in found}
    prefix = match["prefix"] if (match := _NAME.fullmatch(found[0].name)) else name
    first = None
    weights: dict[str, list[Stored]] = {part: [] for part in experts.PARTS}
    stacks = experts.split(module.gate_up_proj, module.down_proj)
    for part, stored_name in zip(experts.PARTS, experts.stored_names(module), strict=True):
        for index in range(module.num_experts):
            key = f"{prefix}.{index}.{stored_name}.weight"
            if key not in by_name:
                raise refusal(folder, f"its files lack {key}, and config.json has {module.num_experts} experts.")
            tensor = by_name[key]
            first = first or tensor
            tensor.check_shape(stacks[part].shape[1:])
            if tensor.dtype != first.dtype:
                raise tensor.refusal(f"has type {tensor.dtype}, but {first.name} has {first.dtype}. They must agree.")
            weights[part].append(tensor)
    return weights


@dataclass(frozen=True)
class StoredExperts:
    """Experts in 8 bits."""

    parts: Mapping[str, Sequence[StoredLayer]]

    def __post_init__(self) -> None:
        first, *others = (layer for layers in self.parts.values() for layer in layers)
        for layer in others:
            if _scheme(layer) != _scheme(first):
                raise layer.weight.refusal(f"is not quantised as {first.weight.name} is. They must agree.")

    def read_into(self, module: Any, device: torch.device) -> None:
        stacks = {}
        for part, layers in self.parts.items():
            inputs = layers[0].inputs
            if inputs.scale is not None:  # Tokens are quantised once for all experts, so the largest scale serves.
                sharing = layers if part == "down_proj" else [*self.parts["gate_proj"], *self.parts["up_proj"]]
                scales = [layer.inputs.scale for layer in sharing if layer.inputs.scale is not None]
                inputs = inputs._replace(scale=torch.stack(scales).max())
            weights = (layer.read(device) for layer in layers)
            stacks[part] = experts.Stack(weights, len(layers), layers[0].scaling, inputs, module.down_proj.dtype)
        experts.Experts._take_over(module, stacks)


def _scheme(layer: StoredLayer) -> tuple[Any, ...]:
    return layer.scaling, layer.inputs._replace(scale=None), layer.inputs.scale is None
