"""What modules with a frozen 8-bit weight have in common."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemm8._modules import offload, promise, scheme
from gemm8._modules.storage import held, move_bits, standalone
from gemm8._ops.quantize import Quantized, Scaling, quantize

_STORED = ("weight_data", "weight_scale", "input_scale")


class Frozen(torch.nn.Module):
    """A weight whose bytes and scales survive casts, copies and saving, and the way to quantise its input."""

    weight_data: Tensor
    weight_scale: Tensor
    input_scale: Tensor | None

    def _hold(self, weight: Quantized, scaling: Scaling, inputs: scheme.Inputs, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.scaling = scaling
        automatic: Scaling = "group" if scaling in ("group", "block") else "row"
        self.input_scaling: Scaling | None = automatic if inputs.scaling == "auto" else inputs.scaling
        if inputs.scale is not None:
            self.input_scaling = "tensor"
        self.power_of_two, self.amax_limit = inputs.power_of_two, inputs.amax_limit
        static = None if inputs.scale is None else held(inputs.scale.to(weight.data.device, copy=True).reshape(1))
        self.register_buffer("weight_data", held(weight.data))
        self.register_buffer("weight_scale", held(weight.scale.float()))
        self.register_buffer("input_scale", static)

    def _make_static(self, scale: Tensor) -> None:
        """Gives the input a static scale, in place of any other way to quantise it."""
        device = "cpu" if self.weight_data.is_meta else self.weight_data.device
        self.input_scaling, self.power_of_two, self.amax_limit = "tensor", False, None
        self.input_scale = held(scale.to(device, torch.float32, copy=True).reshape(1))
        offload.join_hook(self)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == offload.HOOK:
            offload.join_hook(self)

    @property
    def quantized_weight(self) -> Quantized:
        """The stored bytes and scales."""
        return Quantized(self.weight_data, self.weight_scale)

    @property
    def _shapes_input_scales(self) -> bool:
        """Whether its input needs options that only `quantize` has."""
        return self.power_of_two or self.amax_limit is not None

    def _operand(self, x: Tensor, *, shared: bool = False) -> tuple[Tensor, Tensor | None]:
        """`x` and its scale, for a product. It is quantised here only if it is shared, or the product cannot do it."""
        if self.input_scaling is None:
            return (x.bfloat16() if x.dtype == torch.float32 else x), None
        if not (shared or self._shapes_input_scales):
            return x, self._buffers["input_scale"]
        dtype = torch.int8 if self.weight_data.dtype == torch.int8 else torch.float8_e4m3fn
        options = {"scale": self.input_scale, "power_of_two": self.power_of_two, "amax_limit": self.amax_limit}
        quantized = quantize(x, self.input_scaling, dtype, **options)  # type: ignore[arg-type]
        return quantized.data, quantized.scale

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Frozen":
        stored = {name: self._buffers[name] for name in _STORED}
        dtype = fn(torch.empty(0, dtype=self.dtype, device="cpu")).dtype
        moved = {name: None if tensor is None else move_bits(tensor, fn) for name, tensor in stored.items()}
        self._buffers.update(dict.fromkeys(_STORED))
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._buffers.update(moved)
        self.dtype = dtype
        return self

    def __getstate__(self) -> dict[str, Any]:
        buffers = {name: None if tensor is None else standalone(tensor) for name, tensor in self._buffers.items()}
        # Plain pickle cannot read an FP8 tensor back.
        buffers["weight_data"] = standalone(self.weight_data.view(torch.uint8))
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {**state, "_buffers": buffers, "weight_dtype": self.weight_data.dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        dtype = state.pop("weight_dtype")
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.weight_data = held(self.weight_data.view(dtype))
        self.weight_scale = held(self.weight_scale)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = standalone(destination.pop(f"{prefix}weight_data"))
        destination[f"{prefix}weight_scale"] = standalone(destination[f"{prefix}weight_scale"].contiguous())
        if destination.get(f"{prefix}bias") is not None and not keep_vars:
            destination[f"{prefix}bias"] = standalone(destination[f"{prefix}bias"])

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        key, own_key, scale_key = f"{prefix}weight", f"{prefix}weight_data", f"{prefix}weight_scale"
        if key in state_dict:
            if state_dict[key].dtype != self.weight_data.dtype:  # A copy would cast it, and keep the old scale.
                error_msgs.append(
                    f"gemm8: {key} is {state_dict[key].dtype}, but the layer stores "
                    f"{self.weight_data.dtype}. Load the weights first, then call gemm8.convert."
                )
                return
            state_dict[own_key] = state_dict.pop(key)
        if scale_key in state_dict:
            state_dict[scale_key] = self._fitted_scale(state_dict[scale_key])
        if self.input_scale is None and self.input_scaling is not None and f"{prefix}input_scale" in state_dict:
            self._make_static(torch.ones(1))
        missing: list[str] = []
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, missing, unexpected_keys, error_msgs)
        missing_keys += [key if name == own_key else name for name in missing]
        # A CUDA graph that was captured earlier runs no check of its own.
        promise.settle(self.weight_data)
        promise.settle(self.weight_scale)

    def _fitted_scale(self, scale: Tensor) -> Tensor:
        """Fusion turns tensor scales into row scales, so either may meet a layer that has the other."""
        if self.scaling == "row" and scale.numel() == 1:
            return scale.reshape(()).expand_as(self.weight_scale).contiguous()
        if self.scaling == "tensor" and scale.numel() > 1 and scale.shape == (*self.weight_data.shape[:-1], 1):
            self.scaling, self.weight_scale = "row", held(self.weight_scale.expand(scale.shape).contiguous())
        return scheme.kernel_layout(scale, self.scaling) if scale.dim() > 1 else scale

    def _description(self) -> str:
        dtype = str(self.weight_data.dtype).removeprefix("torch.")
        inputs = "static" if self.input_scale is not None else self.input_scaling or "16-bit"
        return f"{dtype}, {self.scaling} scales, {inputs} inputs"
