"""Modules for inference."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from gemm8._error import Error
from gemm8._layers import InputScaling
from gemm8._models import promise, scheme
from gemm8._models.projections import Projections
from gemm8._models.real_weight import READ_ONLY, RealWeight
from gemm8._models.storage import held, move_bits, standalone
from gemm8._operands import default_dtype
from gemm8._quantize import Quantized, Scaling, dequantize, quantize

__all__ = ["Linear"]

_STORED = ("weight_data", "weight_scale", "input_scale")


class Linear(torch.nn.Linear):
    """A linear layer with a frozen 8-bit weight. `gemm8.convert` makes them from a model's own layers.

    Its `state_dict` holds the stored `weight` [N, K], `weight_scale`, and any `bias` and `input_scale`. Casts such as
    `.half()` change only the bias. The attribute `weight` is read-only, and stands for the real values.

    Args:
        weight: [N, K], with any scaling.
        bias: [N].
        input_scaling: How inputs are quantised. "auto" is "group" for group or block weights and "row" otherwise. None
            leaves them in 16 bits.
        input_scale: A static scale for inputs: a number or one element.
        power_of_two: Rounds the inputs' computed scales up to a power of two.
        amax_limit: Caps the magnitude that they are computed from.
    """

    weight_data: Tensor
    weight_scale: Tensor
    input_scale: Tensor | None

    def __init__(
        self,
        weight: Quantized,
        bias: Tensor | None = None,
        *,
        input_scaling: InputScaling = "auto",
        input_scale: Tensor | float | None = None,
        power_of_two: bool = False,
        amax_limit: float | None = None,
    ) -> None:
        torch.nn.Module.__init__(self)
        scaling = _scaling_of(weight)
        if bias is not None and not (isinstance(bias, Tensor) and bias.shape == weight.shape[:1]):
            found = f"shape {list(bias.shape)}" if isinstance(bias, Tensor) else f"type {type(bias).__name__}"
            raise Error(f"gemm8.nn.Linear: bias has {found}. Use a tensor of {list(weight.shape[:1])}, or None.")
        if bias is not None and not isinstance(bias, torch.nn.Parameter):
            bias = torch.nn.Parameter(bias, requires_grad=bias.requires_grad)
        self.register_parameter("bias", bias)
        static = None if input_scale is None else torch.as_tensor(input_scale, dtype=torch.float32)
        inputs = scheme.Inputs(input_scaling, static, power_of_two, amax_limit)
        _check_inputs(inputs)
        self._hold(weight, scaling, inputs, torch.bfloat16 if bias is None else bias.dtype)

    @classmethod
    def _take_over(cls, module: Any, weight: Quantized, scaling: Scaling, inputs: scheme.Inputs) -> None:
        """Turns a float layer into this class. It stays the same object, so its hooks and all its parents follow."""
        dtype = module._parameters.pop("weight").dtype
        module.__class__ = cls
        module._hold(weight, scaling, inputs, dtype)

    def _hold(self, weight: Quantized, scaling: Scaling, inputs: scheme.Inputs, dtype: torch.dtype) -> None:
        self.out_features, self.in_features = weight.shape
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

    @property
    def quantized_weight(self) -> Quantized:
        """The stored bytes and scales."""
        return Quantized(self.weight_data, self.weight_scale)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return dequantize(self.quantized_weight, self.dtype) if is_compiling() else RealWeight(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise Error(READ_ONLY)
        super().__setattr__(name, value)

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Projections):
            return input.of(self)
        return self._multiply(input, self.bias)

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if not isinstance(x, Tensor) or x.dtype not in scheme.WIDE_DTYPES:
            found = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise Error(f"gemm8.nn.Linear: the input has type {found}. Use a bfloat16, float16 or float32 tensor.")
        if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
            out: Tensor = _WithGradient.apply(x, bias, self)  # type: ignore[no-untyped-call]
            return out
        return self._product(*self._operand(x), self.weight_data, self.weight_scale, bias, default_dtype(x))

    @property
    def _shapes_input_scales(self) -> bool:
        """Whether its input needs options that only `quantize` has."""
        return self.power_of_two or self.amax_limit is not None

    def _operand(self, x: Tensor, *, shared: bool = False) -> tuple[Tensor, Tensor | None]:
        """`x` and its scale, for `_product`. It is quantised here only if it is shared, or the product cannot do it."""
        if self.input_scaling is None:
            return (x.bfloat16() if x.dtype == torch.float32 else x), None
        if not (shared or self._shapes_input_scales):
            return x, self.input_scale
        dtype = torch.int8 if self.weight_data.dtype == torch.int8 else torch.float8_e4m3fn
        options = {"scale": self.input_scale, "power_of_two": self.power_of_two, "amax_limit": self.amax_limit}
        quantized = quantize(x, self.input_scaling, dtype, **options)  # type: ignore[arg-type]
        return quantized.data, quantized.scale

    def _product(
        self,
        x: Tensor,
        x_scale: Tensor | None,
        data: Tensor,
        scale: Tensor,
        bias: Tensor | None,
        out_dtype: torch.dtype,
    ) -> Tensor:
        out: Tensor = promise.LINEAR.call(
            x, x_scale, data, scale, None, None, bias, None, self.input_scaling, None, None, out_dtype, None
        )
        return out

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Linear":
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
                    f"gemm8.nn.Linear: {key} is {state_dict[key].dtype}, but the layer stores "
                    f"{self.weight_data.dtype}. Load the weights first, then call gemm8.convert."
                )
                return
            state_dict[own_key] = state_dict.pop(key)
        if self.scaling == "row" and scale_key in state_dict and state_dict[scale_key].numel() == 1:
            state_dict[scale_key] = state_dict[scale_key].reshape(1, 1).repeat(self.out_features, 1)
        missing: list[str] = []
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, missing, unexpected_keys, error_msgs)
        missing_keys += [key if name == own_key else name for name in missing]
        # A CUDA graph that was captured earlier runs no check of its own.
        promise.settle(self.weight_data)
        promise.settle(self.weight_scale)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._description()}"

    def _description(self) -> str:
        dtype = str(self.weight_data.dtype).removeprefix("torch.")
        inputs = "static" if self.input_scale is not None else self.input_scaling or "16-bit"
        return f"{dtype}, {self.scaling} scales, {inputs} inputs"


class _WithGradient(torch.autograd.Function):
    """Treats the rounding of the input as if it were not there."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, layer: Linear) -> Tensor:
        ctx.save_for_backward(layer.weight_data, layer.weight_scale)
        return layer._product(*layer._operand(x), layer.weight_data, layer.weight_scale, bias, default_dtype(x))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        grad_x = grad @ dequantize(Quantized(*ctx.saved_tensors), grad.dtype) if ctx.needs_input_grad[0] else None
        grad_bias = grad.sum_to_size(grad.shape[-1:]) if ctx.needs_input_grad[1] else None
        return grad_x, grad_bias, None


def _scaling_of(weight: Quantized) -> Scaling:
    if not isinstance(weight, Quantized):
        raise Error(
            f"gemm8.nn.Linear: weight has type {type(weight).__name__}. Use gemm8.quantize(weight), "
            "or gemm8.convert on a torch.nn.Linear."
        )
    if not isinstance(weight.scale, Tensor):
        raise Error(f"gemm8.nn.Linear: weight.scale has type {type(weight.scale).__name__}. Use a float32 tensor.")
    if weight.data.dim() != 2:
        raise Error(f"gemm8.nn.Linear: weight has shape {list(weight.shape)}. Use a matrix [N, K].")
    scheme.check_choice("nn.Linear", "the type of weight.data", weight.data.dtype, scheme.NARROW_DTYPES)
    shapes = {scaling: list(scheme.scale_shape(weight.shape, scaling)) for scaling in scheme.SCALINGS}
    for scaling, shape in shapes.items():
        if list(weight.scale.shape) == shape:
            return scaling
    raise Error(
        f"gemm8.nn.Linear: weight.scale has shape {list(weight.scale.shape)}, but weight is {list(weight.shape)}. "
        f"Use one of {', '.join(dict.fromkeys(map(str, shapes.values())))}."
    )


def _check_inputs(inputs: scheme.Inputs) -> None:
    scheme.check_input_scaling("nn.Linear", inputs.scaling)
    shapes_scales = inputs.power_of_two or inputs.amax_limit is not None
    if inputs.scale is not None and inputs.scale.numel() != 1:
        raise Error(f"gemm8.nn.Linear: input_scale has shape {list(inputs.scale.shape)}. Use one element.")
    static = None if inputs.scale is None or inputs.scale.is_meta else inputs.scale.item()
    for name, value in (("input_scale", static), ("amax_limit", inputs.amax_limit)):
        if value is not None and not 0 < value < math.inf:
            raise Error(f"gemm8.nn.Linear: {name} is {value}. Use a finite number above 0.")
    if inputs.scale is not None and inputs.scaling is None:
        raise Error("gemm8.nn.Linear: input_scale is given, but input_scaling is None. Leave one of them unset.")
    if shapes_scales and (inputs.scale is not None or inputs.scaling is None):
        raise Error(
            "gemm8.nn.Linear: power_of_two and amax_limit shape computed scales, but the input has none. "
            "Leave them unset."
        )
