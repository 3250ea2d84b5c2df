"""A linear layer with a frozen weight of 8 or 4 bits."""

import math
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_compiling

from gemm8._error import Error
from gemm8._modules import offload, promise, scheme
from gemm8._modules.frozen import Frozen
from gemm8._modules.real_weight import READ_ONLY, RealWeight
from gemm8._ops.gradients import real
from gemm8._ops.layers import InputScaling
from gemm8._ops.operands import default_dtype
from gemm8._ops.quantize import Scaling
from gemm8._ops.quantized import Quantized, Quantized4


class Linear(Frozen, torch.nn.Linear):
    """A linear layer with a frozen weight of 8 or 4 bits. `gemm8.convert` makes them from a model's own layers.

    Its `state_dict` holds the stored `weight` [N, K], `weight_scale`, and any `bias` and `input_scale`. With 4
    bits it also has `weight_layout`, and any `weight_zeros`, `weight_factor` and `input_order`. Casts such as
    `.half()` change only the bias. The attribute `weight` is read-only, and stands for the real values.

    Args:
        weight: [N, K], with any scaling.
        bias: [N].
        input_scaling: How inputs are quantised. "auto" is "group" for group or block weights and "row" otherwise. None
            leaves them in 16 bits, as "auto" does for a 4-bit weight.
        input_scale: A static scale for inputs: a number or one element.
        power_of_two: Rounds the inputs' computed scales up to a power of two.
        amax_limit: Caps the magnitude that they are computed from.
    """

    __module__ = "gemm8.nn"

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
        _check_inputs(inputs, isinstance(weight, Quantized4))
        self._hold(weight, scaling, inputs, torch.bfloat16 if bias is None else bias.dtype)

    @classmethod
    def _take_over(cls, module: Any, frozen: scheme.FrozenWeight) -> None:
        """Turns a float layer into this class. It stays the same object, so its hooks and all its parents follow."""
        dtype = module._parameters.pop("weight").dtype
        offload.change_class(module, cls)
        module._hold(*frozen, dtype)

    def _hold(self, weight: Quantized, scaling: Scaling, inputs: scheme.Inputs, dtype: torch.dtype) -> None:
        super()._hold(weight, scaling, inputs, dtype)
        self.out_features, self.in_features = weight.shape

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self._real_weight(self.dtype) if is_compiling() else RealWeight(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise Error(READ_ONLY)
        super().__setattr__(name, value)

    def forward(self, input: Tensor) -> Tensor:
        return self._multiply(input, self._current_bias())

    def _current_bias(self) -> Tensor | None:
        """`self.bias`, without the slow lookup. Pruning and DataParallel turn it into a plain attribute."""
        parameters = self._parameters
        return parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401

    def _tensors(self) -> tuple[Any, ...]:
        """As the operators take a weight that has no partner."""
        return self._buffers["weight_data"], self._scale(), None, None, self._current_bias(), None

    def _operand(self, x: Tensor, *, shared: bool = False) -> tuple[Tensor, Tensor | None]:
        if self._layout is not None and (order := self._order) is not None and x.shape[-1:] == order.shape:
            x = x.index_select(-1, order)  # The product refuses any other width.
        return Frozen._operand(self, x, shared=shared)

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        dtype = result_dtype(x)
        if is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
            out: Tensor = _WithGradient.apply(x, bias, self)  # type: ignore[no-untyped-call]
            return out
        return self._product(x, bias, dtype)

    def _product(self, x: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        stored, (x, x_scale) = self._buffers, self._operand(x)
        data, scale = stored["weight_data"], self._scale()
        out: Tensor = promise.LINEAR.call(
            x, x_scale, data, scale, None, None, bias, None, self.input_scaling, None, None, dtype, None
        )
        return out

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._description()}"


def result_dtype(x: object) -> torch.dtype:
    """Of a layer for this input, which it checks."""
    if not isinstance(x, Tensor) or (dtype := x.dtype) not in scheme.WIDE_DTYPES:
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise Error(f"gemm8.nn.Linear: the input has type {found}. Use a bfloat16, float16 or float32 tensor.")
    return default_dtype(x) if _is_any_autocast_enabled() else dtype


class _WithGradient(torch.autograd.Function):
    """Treats the rounding of the input as if it were not there."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, layer: Linear) -> Tensor:
        ctx.save_for_backward(layer.weight_data, layer.weight_scale, layer._order)
        ctx.groups = None if layer._layout is None else layer._scale()
        return layer._product(x, bias, default_dtype(x))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (data, scale, order), grad_x = ctx.saved_tensors, None
        if ctx.needs_input_grad[0]:
            grad_x = grad @ real(data, scale if ctx.groups is None else ctx.groups, grad.dtype)
            grad_x = grad_x if order is None else grad_x.index_select(-1, order.argsort())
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
    if isinstance(weight, Quantized4):
        if weight.transposed:
            raise Error("gemm8.nn.Linear: weight is a transposed 4-bit one, whose groups lie along N. Use weight.mT.")
        return "group" if weight.group_size else "row"
    scheme.check_choice("nn.Linear", "the type of weight.data", weight.data.dtype, scheme.NARROW_DTYPES)
    shapes = {scaling: list(scheme.scale_shape(weight.shape, scaling)) for scaling in scheme.SCALINGS}
    for scaling, shape in shapes.items():
        if list(weight.scale.shape) == shape:
            return scaling
    raise Error(
        f"gemm8.nn.Linear: weight.scale has shape {list(weight.scale.shape)}, but weight is {list(weight.shape)}. "
        f"Use one of {', '.join(dict.fromkeys(map(str, shapes.values())))}."
    )


def _check_inputs(inputs: scheme.Inputs, for_four_bits: bool) -> None:
    scheme.check_input_scaling("nn.Linear", inputs.scaling, for_four_bits)
    shapes_scales = inputs.power_of_two or inputs.amax_limit is not None
    if inputs.scale is not None and inputs.scale.numel() != 1:
        raise Error(f"gemm8.nn.Linear: input_scale has shape {list(inputs.scale.shape)}. Use one element.")
    static = None if inputs.scale is None or inputs.scale.is_meta else inputs.scale.item()
    for name, value in (("input_scale", static), ("amax_limit", inputs.amax_limit)):
        if value is not None and not 0 < value < math.inf:
            raise Error(f"gemm8.nn.Linear: {name} is {value}. Use a finite number above 0.")
    if inputs.scale is not None and inputs.scaling is None:
        raise Error("gemm8.nn.Linear: input_scale is given, but input_scaling is None. Leave one of them unset.")
    if shapes_scales and (inputs.scale is not None or inputs.scaling in (None, "auto" if for_four_bits else None)):
        raise Error(
            "gemm8.nn.Linear: power_of_two and amax_limit shape computed scales, but the input has none. "
            "Leave them unset."
        )
