"""What the drop-ins share: upstream's kinds of error, its way with gradients, and checks that come before a copy."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from gemm8._error import Error
from gemm8._ops.operands import SIZE_LIMIT

_Function = TypeVar("_Function", bound=Callable[..., Any])


class DropInError(Error, RuntimeError):
    """Every upstream checks its input in C++, which PyTorch reports as a RuntimeError."""


class DropInAssertionError(DropInError, AssertionError):
    """For an upstream whose Python has `assert` statements too."""


class DropInTypeError(DropInAssertionError, TypeError, AttributeError):
    """Something else in place of a tensor, which upstream meets in an assertion, a binding or an attribute."""


def drop_in(
    error_type: type[DropInError] = DropInError, *, backward: Literal["skips", "raises"] = "skips", name: str = ""
) -> Callable[[_Function], _Function]:
    """Turns the function's errors into `error_type`, under its name. A call that succeeds pays for no check.

    gemm8 refuses an input that requires a gradient, but no upstream does. Most give a result that a backward pass
    skips, and PyTorch gives one at which it raises.
    """

    def decorate(function: _Function) -> _Function:
        library, _, _ = function.__module__.removeprefix("gemm8.compat.").partition(".")
        own_name = name or function.__qualname__.removesuffix(".__new__").removesuffix(".forward")
        subject = f"gemm8.compat.{library}.{own_name}"

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except DropInError:
                raise
            except (Error, AttributeError, TypeError) as error:
                if not (isinstance(error, Error) and (inputs := _needing_gradients(args, kwargs))):
                    raise _translated(error, error_type, subject, _mistyped(function, args, kwargs)) from None
            with torch.no_grad():
                result = call(*args, **kwargs)
            if backward == "skips":
                return result
            return _NoDerivative.apply(subject, [result], *inputs)  # type: ignore[no-untyped-call]

        # torch.compile keeps a few graphs for each code object, so the drop-ins must not all share one.
        call.__code__ = call.__code__.replace(co_name=function.__name__)
        return cast(_Function, functools.wraps(function)(call))

    return decorate


def check_sizes(**tensors: Tensor) -> None:
    """For a drop-in that allocates before gemm8's own check. A traced size must not get a guard."""
    if not torch.compiler.is_compiling():
        for name, tensor in tensors.items():
            if max(tensor.shape, default=0) >= SIZE_LIMIT:
                raise Error(f"{name} has shape {list(tensor.shape)}, but each dimension must be below 2^31.")


def check_rows(name: str, tensor: Tensor) -> None:
    """For a drop-in that makes one axis of all but the last, which may copy the tensor."""
    check_sizes(**{name: tensor})
    if not torch.compiler.is_compiling() and math.prod(tensor.shape[:-1]) >= SIZE_LIMIT:
        raise Error(f"{name} has shape {list(tensor.shape)}, which is 2^31 rows or more. Split the call.")


def check_shape(name: str, tensor: Tensor, *shapes: tuple[int, ...]) -> None:
    if not any(tensor.shape == shape for shape in shapes):
        raise Error(f"{name} has shape {list(tensor.shape)}. Use {list(shapes[0])}.")


def check_device(name: str, tensor: Tensor | None, first: Tensor) -> None:
    if tensor is not None and tensor.device != first.device:
        raise Error(f"{name} is on {tensor.device}. Move it to {first.device}.")


def check_matrices(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dim() != 2:
            raise Error(f"{name} has shape {list(tensor.shape)}. Use a matrix.")


def _needing_gradients(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    leaves = tree_leaves((args, kwargs)) if torch.is_grad_enabled() else []
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]


def _mistyped(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that should be tensors, and are not."""
    signature = inspect.signature(function)
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError:
        return {}
    hints = {name: signature.parameters[name].annotation for name in given}
    return {
        name: value
        for name, value in given.items()
        if hints[name] in (Tensor, Tensor | None) and not isinstance(value, hints[name])
    }


def _translated(error: Exception, error_type: type[DropInError], name: str, mistyped: dict[str, Any]) -> Exception:
    if isinstance(error, Error):
        return (DropInTypeError if mistyped else error_type)(f"{name}: {error}")
    for argument, value in mistyped.items():
        return DropInTypeError(f"{name}: {argument} has type {type(value).__name__}. Use a torch.Tensor.")
    return error


class _NoDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, result: list[Tensor], *inputs: Tensor) -> Tensor:
        """The result comes in a list, since autograd would return an input as a view that cannot be written."""
        ctx.function_name = name
        return result[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise DropInError(f"{ctx.function_name}: its derivative is not implemented. Use gemm8.training.")
