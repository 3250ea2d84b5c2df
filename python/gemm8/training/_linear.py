"""The layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gemm8.training import _delayed, _products
from gemm8.training._checks import check_linear
from gemm8.training._recipe import RecipeName, find_recipe


class Linear(nn.Linear):
    """A `torch.nn.Linear` whose output and two gradients are FP8 products. Its parameters stay ordinary tensors.

    Args:
        recipe: What shares a scale. "row": each row or column that a product sums along. "tensor": a whole tensor.
            "block": groups of 128 in activations and gradients, and blocks of 128 x 128 in the weight. "delayed": a
            whole tensor, with the scale taken from the last 1024 steps.
        gradient_dtype: float8_e4m3fn or float8_e5m2. By default e4m3 for "row" and "block", and e5m2 for the others.
    """

    __module__ = "gemm8.training"

    delayed_scales: Tensor
    delayed_history: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: RecipeName = "row",
        gradient_dtype: torch.dtype | None = None,
    ) -> None:
        gradient_dtype = find_recipe("Linear", recipe, gradient_dtype).gradient_dtype
        super().__init__(in_features, out_features, bias, device, dtype)
        self._adopt(recipe, gradient_dtype)

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        check_linear("Linear", input, weight, self.bias)
        recipe = find_recipe("Linear", self.recipe, self.gradient_dtype)
        # A frozen layer may never see a backward pass, so it would never learn its scales. It measures them instead.
        delayed = self.recipe == "delayed" and weight.requires_grad
        scales, history = (self.delayed_scales, self.delayed_history) if delayed else (None, None)
        return _products.linear(input, weight, self.bias, recipe, scales, history)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe!r}, gradient_dtype={self.gradient_dtype}"

    def _adopt(self, recipe: RecipeName, gradient_dtype: torch.dtype) -> None:
        """Adds all that an `nn.Linear` lacks, in place of any earlier recipe."""
        self._forget_recipe()
        self.recipe, self.gradient_dtype = recipe, gradient_dtype
        if recipe == "delayed":
            self._buffers.update(_delayed.fresh_state(self.weight.device))

    def _forget_recipe(self) -> None:
        for name in ("recipe", "gradient_dtype", *_delayed.BUFFERS):
            if hasattr(self, name):
                delattr(self, name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Linear":
        """The delayed state follows the layer to a device, but stays float32 and is never left uninitialised."""
        before = {name: tensor for name in _delayed.BUFFERS if (tensor := self._buffers.get(name)) is not None}
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name, tensor in before.items():
            device = self.get_buffer(name).device
            self._buffers[name] = _delayed.fresh_state(device)[name] if tensor.is_meta else tensor.to(device)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        if self.recipe == "delayed":
            _delayed.check_version(state_dict, prefix)
            weight = state_dict.get(f"{prefix}weight")
            # An unconverted model's checkpoint starts a new history. PyTorch hands each module a copy of the dict.
            if weight is not None and not any(prefix + name in state_dict for name in _delayed.BUFFERS):
                for name, value in _delayed.BUFFERS.items():
                    state_dict[prefix + name] = torch.full_like(self.get_buffer(name), value, device=weight.device)
        super()._load_from_state_dict(state_dict, prefix, *args)
