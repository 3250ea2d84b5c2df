"""How a module of experts in 16 bits lays out its weights, and what it computes between its two products."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Form:
    """The defaults are `gate_up_proj` [E, 2I, H] with the gate first, and `down_proj` [E, H, I]."""

    original: Any = None  # the module's class, whose methods hold its gate and its norm
    gated: bool = True  # else `up_proj` [E, I, H] takes the place of `gate_up_proj`
    transposed: bool = False  # K comes before N
    interleaved: bool = False  # the gate's rows and the up projection's alternate
    biased: bool = False  # each weight has a parameter beside it, whose name ends in `_bias`
    normed: bool = False  # each expert's result is normalised
    batched: bool = False  # it is given each expert's rows in turn, and no choices

    @property
    def first(self) -> str:
        """The parameter of the first product."""
        return "gate_up_proj" if self.gated else "up_proj"

    @property
    def parameters(self) -> tuple[str, str]:
        return self.first, "down_proj"

    @property
    def parts(self) -> tuple[str, ...]:
        return ("gate_proj", "up_proj", "down_proj") if self.gated else ("up_proj", "down_proj")

    def split(self, parameter: str, tensor: Tensor, axis: int) -> dict[str, Tensor]:
        """The parts of a parameter, or of anything that has an entry for each of its rows along `axis`."""
        if parameter != "gate_up_proj":
            return {parameter: tensor}
        axis %= tensor.dim()
        halves = tensor.unflatten(axis, (-1, 2)).unbind(axis + 1) if self.interleaved else tensor.chunk(2, axis)
        return dict(zip(self.parts[:2], halves, strict=True))

    def weights(self, parameter: str, tensor: Tensor) -> dict[str, Tensor]:
        """A parameter's parts, each as [E, N, K]."""
        return self.split(parameter, tensor.mT if self.transposed else tensor, 1)

    def join(self, parts: list[Tensor], axis: int) -> Tensor:
        """Undoes `split`."""
        if len(parts) == 1:
            return parts[0]
        axis %= parts[0].dim()
        return torch.stack(parts, axis + 1).flatten(axis, axis + 1) if self.interleaved else torch.cat(parts, axis)

    def hidden(self, module: Any, products: list[Tensor]) -> Tensor:
        """The module's own hidden layer, from the product with each part of its first parameter."""
        if self.gated and hasattr(self.original, "_apply_gate"):
            hidden: Tensor = self.original._apply_gate(module, self.join(products, -1))
            return hidden
        activated: Tensor = module.act_fn(products[0])
        return activated * products[1] if self.gated else activated

    def result(self, module: Any, product: Tensor, experts: Tensor) -> Tensor:
        """The rows of the second product, as the module weights them. `experts` has each row's."""
        if self.normed:
            product = self.original._apply_post_expert_norm(module, product, experts)
        return product
