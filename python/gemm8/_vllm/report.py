"""The line in vLLM's log that says what gemm8 took, and why not the rest."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class Notes:
    """What happened while this process loaded and compiled its model."""

    refusals: set[str] = field(default_factory=set)
    fused: Counter[str] = field(default_factory=Counter)
    traced: bool = False


NOTES = Notes()


def verdict(refusal: str | None) -> tuple[bool, str | None]:
    """A kernel's answer as vLLM wants it. vLLM drops the reason once another kernel accepts, so it is kept here."""
    if refusal is not None:
        NOTES.refusals.add(refusal)
    return refusal is None, refusal


def summary(model: torch.nn.Module, is_compiled: bool) -> str:
    taken: Counter[str] = Counter()
    unquantized, declined = 0, 0
    for layer in model.modules():
        weights = [weight for name, weight in layer.named_parameters(recurse=False) if _is_matrix(name, weight)]
        if not weights or not _multiplies(layer):
            continue
        kernel = next((each for each in _parts(layer) if hasattr(each, "why_not_layer")), None)
        if kernel is not None and verdict(kernel.why_not_layer(layer))[0]:
            taken[kernel.serves] += 1
        elif all(weight.is_floating_point() and weight.element_size() > 1 for weight in weights):
            unquantized += 1
        else:
            declined += 1

    line = f"took {_counted(taken) or 'no layer'}"
    if taken:
        line += f"; {_fusion(is_compiled)}"
    if declined:
        reasons = ", ".join(sorted(NOTES.refusals)) or "their format, or a back end that was asked for"
        line += f"; left {declined} quantised layers to vLLM, because of {reasons}"
    if unquantized:
        line += f"; left {unquantized} layers that are not quantised"
    return line


def _fusion(is_compiled: bool) -> str:
    if not is_compiled:
        return "fused nothing, since vLLM does not compile this model"
    return f"fused {_counted(NOTES.fused) or 'nothing'}" if NOTES.traced else "fused as in the compile cache"


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items() if count)


def _is_matrix(name: str, weight: torch.Tensor) -> bool:
    return weight.dim() >= 2 and "scale" not in name


def _multiplies(layer: Any) -> bool:
    return hasattr(layer, "quant_method") and not hasattr(layer, "num_embeddings")


def _parts(layer: Any) -> Iterator[Any]:
    """Each of vLLM's formats keeps its kernel under a name of its own."""
    for owner in (layer.quant_method, getattr(layer, "scheme", None)):
        for part in getattr(owner, "__dict__", {}).values():
            yield getattr(part, "fused_experts", part)
