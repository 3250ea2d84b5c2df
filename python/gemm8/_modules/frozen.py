"""What modules with a frozen weight of 8 or 4 bits have in common."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemm8._error import Error
from gemm8._modules import four_bits, offload, promise, scheme
from gemm8._modules.storage import held, move_bits, standalone
from gemm8._ops.quantize import Scaling, dequantize, quantize
from gemm8._ops.quantized import LAYOUT_VERSION, GroupScales, Quantized, Quantized4, group_layout

STORED = (*four_bits.BUFFERS, "input_scale", "input_order")


def buffers_of(weight: Quantized, inputs: scheme.Inputs) -> dict[str, Tensor | None]:
    """Those of a module that holds this weight, but for a static scale."""
    if not isinstance(weight, Quantized4):
        return {"weight_data": weight.data, "weight_scale": weight.scale.float()}
    tensors = four_bits.with_row_factors(weight)._laid_out()._tensors()
    order = None if inputs.order is None else inputs.order.to(weight.data.device)
    return {**dict(zip(four_bits.BUFFERS, tensors, strict=True)), "input_order": order}


class Frozen(torch.nn.Module):
    """A weight whose bytes and scales survive casts, copies and saving, and the way to quantise its input."""

    weight_data: Tensor
    weight_scale: Tensor
    input_scale: Tensor | None
    _layout: four_bits.Layout | None = None  # of a 4-bit weight

    def _hold(self, weight: Quantized, scaling: Scaling, inputs: scheme.Inputs, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.scaling = scaling
        automatic: Scaling | None = "group" if scaling in ("group", "block") else "row"
        if isinstance(weight, Quantized4):
            automatic, self._layout = None, four_bits.Layout.of(weight)
        self.input_scaling: Scaling | None = automatic if inputs.scaling == "auto" else inputs.scaling
        if inputs.scale is not None:
            self.input_scaling = "tensor"
        self.power_of_two, self.amax_limit = inputs.power_of_two, inputs.amax_limit
        static = None if inputs.scale is None else held(inputs.scale.to(weight.data.device, copy=True).reshape(1))
        for name, tensor in buffers_of(weight, inputs).items():
            self.register_buffer(name, None if tensor is None else held(tensor))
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
        if self._layout is None:
            return Quantized(self.weight_data, self.weight_scale)
        return self._layout.weight([self._buffers[name] for name in four_bits.BUFFERS])

    def _scale(self) -> Any:
        """As the operators take it."""
        stored: Any = self._buffers
        if (layout := self._layout) is None:
            return stored["weight_scale"]
        return GroupScales(stored["weight_scale"], stored["weight_zeros"], stored["weight_factor"], *layout[1:], False)

    @property
    def _shape(self) -> tuple[int, ...]:
        stored = self.weight_data.shape
        return tuple(stored) if self._layout is None else (*stored[:-1], self._layout.k)

    @property
    def _order(self) -> Tensor | None:
        return self._buffers.get("input_order")

    def _real_weight(self, dtype: torch.dtype) -> Tensor:
        real = dequantize(self.quantized_weight, dtype)
        return real if self._order is None else real.index_select(-1, self._order.argsort())

    @property
    def _prepares_input(self) -> bool:
        """Whether its input needs a step that no product has: options of `quantize`, or another order."""
        return self.power_of_two or self.amax_limit is not None or self._order is not None

    def _operand(self, x: Tensor, *, shared: bool = False) -> tuple[Tensor, Tensor | None]:
        """`x` and its scale, for a product. It is quantised here only if it is shared, or the product cannot do it."""
        if self.input_scaling is None:
            return (x.bfloat16() if x.dtype == torch.float32 else x), None
        if not (shared or self.power_of_two or self.amax_limit is not None):
            return x, self._buffers["input_scale"]
        dtype = torch.int8 if self.weight_data.dtype == torch.int8 else torch.float8_e4m3fn
        options = {"scale": self.input_scale, "power_of_two": self.power_of_two, "amax_limit": self.amax_limit}
        quantized = quantize(x, self.input_scaling, dtype, **options)  # type: ignore[arg-type]
        return quantized.data, quantized.scale

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Frozen":
        stored = {name: self._buffers[name] for name in STORED if name in self._buffers}
        dtype = fn(torch.empty(0, dtype=self.dtype, device="cpu")).dtype
        moved = {name: None if tensor is None else move_bits(tensor, fn) for name, tensor in stored.items()}
        self._buffers.update(dict.fromkeys(stored))
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._buffers.update(moved)
        self.dtype = dtype
        self._lay_out_grids()
        return self

    def _lay_out_grids(self) -> None:
        """A copy drops the padding that starts each group's scales on 16 bytes."""
        for name in four_bits.GRIDS if self._layout else ():
            if (grid := self._buffers[name]) is not None:
                with torch.inference_mode(False):
                    self._buffers[name] = group_layout(grid)

    def __getstate__(self) -> dict[str, Any]:
        buffers = {name: None if tensor is None else standalone(tensor) for name, tensor in self._buffers.items()}
        # Plain pickle cannot read an FP8 tensor back.
        buffers["weight_data"] = standalone(self.weight_data.view(torch.uint8))
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        if self._layout is not None and self.weight_scale.itemsize == 1:
            buffers["weight_scale"], state["scale_dtype"] = self.weight_scale.view(torch.uint8), self.weight_scale.dtype
        return {**state, "_buffers": buffers, "weight_dtype": self.weight_data.dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        dtype, scale_dtype = state.pop("weight_dtype"), state.pop("scale_dtype", None)
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.weight_data = held(self.weight_data.view(dtype))
        self.weight_scale = held(self.weight_scale if scale_dtype is None else self.weight_scale.view(scale_dtype))
        if self._layout is not None and self._layout.version != LAYOUT_VERSION:
            raise Error(f"gemm8: a layer's 4-bit weight has layout {self._layout.version}. Use a newer gemm8.")
        self._lay_out_grids()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = standalone(destination.pop(f"{prefix}weight_data"))
        for key in (prefix + name for name in four_bits.BUFFERS[1:] if prefix + name in destination):
            destination[key] = standalone(destination[key].contiguous())
        if self._layout is not None:
            destination[f"{prefix}weight_layout"] = torch.tensor(self._layout.numbers(), device="cpu")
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
            if problem := self._take_layout(state_dict, prefix):
                error_msgs.append(f"gemm8: {key} {problem}. Convert the model with the options that it was saved with.")
                return
            state_dict[own_key] = state_dict.pop(key)
        if scale_key in state_dict and self._layout is None:
            state_dict[scale_key] = self._fitted_scale(state_dict[scale_key])
        # Beside 4 bits, "auto" leaves inputs in 16 bits only for want of a static scale.
        may_be_static = self.input_scaling is not None or self._layout is not None
        if self.input_scale is None and may_be_static and f"{prefix}input_scale" in state_dict:
            self._make_static(torch.ones(1))
        missing: list[str] = []
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, missing, unexpected_keys, error_msgs)
        missing_keys += [key if name == own_key else name for name in missing]
        self._lay_out_grids()
        # A CUDA graph that was captured earlier runs no check of its own.
        promise.settle(self.weight_data)
        promise.settle(self._scale())

    def _take_layout(self, state: dict[str, Tensor], prefix: str) -> str | None:
        """Fits a 4-bit layer to the state's order of columns and type of scale. Returns what cannot be fitted."""
        if self._layout is None:
            return None
        stored = state.pop(f"{prefix}weight_layout", None)
        if (numbers := None if stored is None else stored.tolist()) != self._layout.numbers():
            return f"has the weight_layout {numbers}, but the layer's is {self._layout.numbers()}"
        with torch.inference_mode(False):
            scale, order = state.get(f"{prefix}weight_scale"), state.get(f"{prefix}input_order")
            if scale is not None and scale.dtype != self.weight_scale.dtype:  # A copy would round it.
                self.weight_scale = torch.empty_like(self.weight_scale, dtype=scale.dtype)
            if (order is None) != (self._order is None):
                self.input_order = None if order is None else torch.empty_like(order, device=self.weight_data.device)
        return None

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
        weight = f"{dtype}, {self.scaling} scales" if self._layout is None else self._layout.description()
        return f"{weight}, {inputs} inputs" + ("" if self._order is None else ", gathered into the weight's order")
