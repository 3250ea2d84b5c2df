"""An operator that passes gradients around its frozen weights."""

from collections.abc import Callable, Collection, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from gemm8._error import Error
from gemm8._ops.operator import Function, Operator, parameters_of

# What can have a gradient, under the names that the layers' parameters have in the binding.
_TRAINABLE = ("x", "residual", "expert_weights", "norm_weight", "norm_bias")
_BIASES = ("bias", "up_bias", "second_bias", "down_bias")


class Arguments:
    """A call's arguments as attributes, with None for those left off the end. The compiler traces no namespace."""

    def __init__(self, names: Sequence[str], values: Sequence[Any]) -> None:
        for index, name in enumerate(names):
            setattr(self, name, values[index] if index < len(values) else None)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class Backward(NamedTuple):
    # From the names that need a gradient and the result's gradient, at least those gradients, by name.
    gradients: Callable[[Arguments, Collection[str], Tensor], dict[str, Tensor]]
    reads_x: Callable[[Arguments], bool] = lambda _: True


class Differentiable(Operator):
    """Its result is the plain operator's, bit for bit. A residual's gradient is the result's own."""

    def __init__(
        self,
        name: str,
        function: Function,
        fake: Callable[[SimpleNamespace], Any],
        backward: Backward,
        without: Collection[str] = (),
    ) -> None:
        super().__init__(name, function, "Tensor", fake, without)
        self.backward = backward
        self.names = tuple(parameters_of(function))

    def call(self, *arguments: Any) -> Any:
        if torch.is_grad_enabled():
            for value in arguments:
                if getattr(value, "requires_grad", False):
                    return self._call_with_gradient(arguments)
        return Operator.call(self, *arguments)

    def _call_with_gradient(self, arguments: tuple[Any, ...]) -> Any:
        subject, out_dtype = f"gemm8.{self._function_name}:", arguments[self.names.index("out_dtype")]
        for name, value in zip(self.names, arguments, strict=False):
            if not (isinstance(value, Tensor) and value.requires_grad):
                continue
            if name not in _TRAINABLE + _BIASES or value.dtype.itemsize == 1:
                raise Error(
                    f"{subject} {name} requires a gradient, but weights, scales and 8-bit inputs are frozen here. "
                    f"Detach {name}, or train weights with gemm8.training."
                )
            if isinstance(out_dtype, torch.dtype) and out_dtype.itemsize == 1:
                raise Error(
                    f"{subject} {name} requires a gradient, but out_dtype is {out_dtype}, which passes none on. "
                    f"Use 16 or 32 bits, or detach {name}."
                )
        if torch.compiler.is_compiling():  # The compiler cannot trace one tensor in two places, as in `residual=x`.
            arguments = tuple(each.view_as(each) if isinstance(each, Tensor) else each for each in arguments)
        return _WithGradient.apply(self, *arguments)  # type: ignore[no-untyped-call]


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: Differentiable, *arguments: Any) -> Any:
        out = Operator.call(operator, *arguments)
        unread = ("residual",) if operator.backward.reads_x(Arguments(operator.names, arguments)) else ("residual", "x")
        kept = [None if name in unread else value for name, value in zip(operator.names, arguments, strict=False)]
        ctx.save_for_backward(*[value if isinstance(value, Tensor) else None for value in kept])
        ctx.operator, ctx.options = operator, [None if isinstance(value, Tensor) else value for value in kept]
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        operator: Differentiable = ctx.operator
        if torch.is_grad_enabled():
            raise Error(
                f"gemm8.{operator._function_name}: backward was called with create_graph=True, but there is no second "
                "derivative. Use PyTorch's own layers where one is needed."
            )
        pairs = zip(ctx.saved_tensors, ctx.options, strict=True)
        call = Arguments(operator.names, [option if tensor is None else tensor for tensor, option in pairs])
        names = operator.names[: len(ctx.options)]
        wanted = [name for name, needed in zip(names, ctx.needs_input_grad[1:], strict=True) if needed]
        if (out_scale := getattr(call, "out_scale", None)) is not None:
            grad = grad / (out_scale.reshape(()) if isinstance(out_scale, Tensor) else out_scale)
        gradients = {"residual": grad}
        if wanted != ["residual"]:
            gradients.update(operator.backward.gradients(call, wanted, grad))
        # Autograd sums each to the shape that was broadcast, and gives it its tensor's type.
        return None, *[gradients[name] if name in wanted else None for name in names]
