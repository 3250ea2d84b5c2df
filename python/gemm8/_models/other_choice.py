"""Opens a `state_dict` that was saved with another choice of layers, as earlier releases made it.

They quantised heads, adapters and routers, and left most architectures' experts and transformers' subclasses of the
linear layer alone. The model follows the state, so that it computes what the saved one did.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from gemm8._models import linears
from gemm8._models.options import Options
from gemm8._models.replace import quantize_in_place
from gemm8._models.report import some_of
from gemm8._modules import offload, scheme
from gemm8._modules.experts import Experts
from gemm8._modules.frozen import STORED, Frozen
from gemm8._modules.linear import Linear
from gemm8._ops.layers import InputScaling
from gemm8._ops.quantize import Scaling


@dataclass
class FollowState:
    """A hook for `load_state_dict`. Pickles name it."""

    scaling: Scaling
    input_scaling: InputScaling

    def __call__(self, model: Module, state: dict[str, Tensor], prefix: str, *others: Any) -> None:
        changed = [
            name
            for name, module in list(model.named_modules())
            if name and (self._narrow(module, state, f"{prefix}{name}.") or _widen(module, state, f"{prefix}{name}."))
        ]
        if changed:
            warnings.warn(
                f"gemm8: the state_dict was saved with another choice of quantised layers. {some_of(changed)} "
                "changed between 8 and 16 bits to match it.",
                stacklevel=2,
            )

    def _narrow(self, layer: Module, state: dict[str, Tensor], prefix: str) -> bool:
        if f"{prefix}weight_scale" not in state or not linears.is_plain_linear(layer):
            return False
        weight = state.get(f"{prefix}weight")
        if weight is None or weight.dtype not in scheme.NARROW_DTYPES:
            return False
        quantize_in_place(layer, Options(self.scaling, weight_dtype=weight.dtype, input_scaling=self.input_scaling))
        return True


def _widen(layer: Any, state: dict[str, Tensor], prefix: str) -> bool:
    names: tuple[str, ...]
    frozen: Frozen
    if isinstance(layer, Experts) and layer._form.original is not None:
        original, names, frozen = layer._form.original, layer._form.parameters, layer.down_proj
    elif isinstance(layer, Linear) and "_subclass" in vars(layer):
        original, names, frozen = layer._subclass, ("weight",), layer
    else:
        return False
    if not all(prefix + name in state and state[prefix + name].dtype in scheme.WIDE_DTYPES for name in names):
        return False
    dtype, device = frozen.dtype, frozen.weight_data.device
    for name in _ADDED[type(layer)]:
        if name in vars(layer) or name in layer._buffers or name in layer._modules:
            delattr(layer, name)
    offload.change_class(layer, original)
    for name in names:
        layer.register_parameter(
            name, torch.nn.Parameter(torch.empty_like(state[prefix + name], dtype=dtype, device=device))
        )
    return True


_ADDED = {
    Experts: ("gate_proj", "up_proj", "down_proj", "activation", "_form"),
    Linear: (
        *STORED,
        *("_subclass", "_layout"),
        *("dtype", "scaling", "input_scaling", "power_of_two", "amax_limit"),
    ),
}


def follow_states(model: Module, options: Options) -> None:
    if not any(
        isinstance(getattr(each, "hook", None), FollowState) for each in model._load_state_dict_pre_hooks.values()
    ):
        model.register_load_state_dict_pre_hook(FollowState(options._weight_scaling, options.input_scaling))
