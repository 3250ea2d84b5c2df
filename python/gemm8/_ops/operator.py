"""Makes a function of the binding an operator in torch.ops.gemm8, which calls on plain tensors go around."""

from collections.abc import Callable, Collection
from operator import itemgetter
from string import ascii_lowercase
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_torch_function_mode_enabled, _is_tracing, _len_torch_dispatch_stack
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling
from torch.utils._pytree import tree_map_only

from gemm8 import _core
from gemm8._core import Route
from gemm8._error import Error
from gemm8._ops.quantized import GroupScales

Function = Callable[[Route, tuple[Any, ...]], Any]

_LIBRARY = torch.library.Library("gemm8", "DEF")
_DIRECT = Route.direct

# A schema has no unions, so a parameter of this type becomes two: `Tensor? name, float? name_value`.
_SCALE = "Scale"
# A parameter of the function that this operator always leaves None, and that its schema lacks.
_UNSET = "Unset"
# A weight's scale that may be `GroupScales`. It becomes the two of `_SCALE`, for the factor, and four for the rest.
_GROUPS = "Groups"


def parameters_of(function: Function) -> dict[str, str]:
    """The type of each parameter of one of the binding's functions, by name and in order."""
    return {name: kind for kind, name in map(str.split, _core.parameters[function.__name__].split(","))}


class Operator:
    """`torch.ops.gemm8.<name>`, served by one of the binding's functions.

    It has the function's parameters but those in `without`, which stay None. `call` takes all of them in order, and may
    leave those off the end. `fake` makes empty results from the arguments, which it gets as attributes.

    Exported programs hold the schema, so it never changes. A function's new parameter goes at the end of its list, in
    the `without` of the operators that it had, and in a new operator. So 4-bit weights go to a twin,
    `<name>_4bit`, which an operator has if its function takes them and `without` does not hold "4bit".
    """

    def __init__(
        self,
        name: str,
        function: Function,
        returns: str,
        fake: Callable[[SimpleNamespace], Any],
        without: Collection[str] = (),
        *,
        is_twin: bool = False,
    ) -> None:
        self._function = function
        self._function_name = function.__name__.removeprefix("module_")  # as errors give it
        self._fake = fake
        listed = parameters_of(function)
        has_twin = not is_twin and "4bit" not in without and any(kind.endswith("+") for kind in listed.values())
        self._twin = Operator(f"{name}_4bit", function, returns, fake, without, is_twin=True) if has_twin else None
        kinds = {each: _GROUPS if is_twin and "+" in kind else kind.rstrip("+") for each, kind in listed.items()}
        parameters = [(_UNSET if each in without else kind, each) for each, kind in kinds.items()]
        while parameters[-1][0] == _UNSET:
            parameters.pop()
        self._parameters = tuple(parameters)
        self._join_scales = _scale_joiner(self._parameters)

        schema = _schema(self._parameters)
        _LIBRARY.define(f"{name}({schema}) -> {returns}", tags=torch.Tag.pt2_compliant_tag)
        self._overload = getattr(torch.ops.gemm8, name).default
        join_scales = self._join_scales
        go_around_dispatcher(self._overload, lambda flat: function(_DIRECT, join_scales(flat)))
        # For every kind of tensor, so that the ones gemm8 cannot read get its own error.
        _LIBRARY.impl(name, self._run, "CompositeExplicitAutograd")
        # The binding resolves negated views itself. PyTorch's way fails on operators that write an argument.
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Negative")
        torch.library.register_fake(f"gemm8::{name}", self._trace, lib=_LIBRARY)
        if "!" in schema:
            torch.library.register_torch_dispatch(f"gemm8::{name}", FunctionalTensorMode, _functionalize, lib=_LIBRARY)

    def call(self, *arguments: Any) -> Any:
        if not (is_compiling() or _len_torch_dispatch_stack() or _is_tracing() or forward_ad._current_level >= 0):
            result = self._function(_DIRECT, arguments)
            if result is not NotImplemented:
                return result
        return self._dispatch(arguments)

    def _dispatch(self, arguments: tuple[Any, ...]) -> Any:
        if self._twin is not None and any(isinstance(value, GroupScales) for value in arguments):
            return self._twin._dispatch(arguments)
        flat: list[Any] = []
        written = []
        for (kind, name), value in zip(self._parameters, arguments, strict=False):
            if isinstance(value, Tensor):
                self._check_wrapper(name, value)
                if "!" in kind:
                    written.append(value)
            if kind == _GROUPS and isinstance(value, GroupScales):
                for tensor in (value.scales, value.factor):
                    if tensor is not None:
                        self._check_wrapper(name, tensor)
                sizes = [value.group_size, value.k, int(value.transposed)]
                flat += [value.factor, None, value.scales, value.zeros, value.format, sizes]
            elif kind in (_SCALE, _GROUPS):
                flat += [value, None] if isinstance(value, Tensor) else [None, value]
                flat += [None] * 4 if kind == _GROUPS else []
            elif kind != _UNSET:
                flat.append(value)
        result = self._overload(*flat)
        if not is_compiling():
            torch.autograd.graph.increment_version(written)
        return result

    def _check_wrapper(self, name: str, tensor: Tensor) -> None:
        """Refuses what shows only on the outermost tensor, which the binding may never see."""
        subject = f"gemm8.{self._function_name}: {name}"
        if tensor.is_nested:
            raise Error(f"{subject} is a nested tensor. Use its values(), or a padded tensor.")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise Error(
                f"{subject} requires a gradient, which this function does not compute. "
                f"Call it under torch.no_grad(), or detach {name}."
            )
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
            raise Error(f"{subject} carries a forward-mode gradient, which gemm8 does not compute. Detach {name}.")

    def _run(self, *flat: Any) -> Any:
        return self._function(Route.dispatched, self._join_scales(flat))

    def _trace(self, *flat: Any) -> Any:
        arguments = self._join_scales(flat)
        layouts = tree_map_only(Tensor, _layout, arguments)
        # A size that depends on data has no example. The operator still validates when it runs.
        if not any(isinstance(layout, _Layout) and None in layout.shape + layout.strides for layout in layouts):
            self._function(Route.traced, layouts)
        names = (name for _, name in self._parameters)
        return self._fake(SimpleNamespace(**dict(zip(names, arguments, strict=True))))


def go_around_dispatcher(overload: Any, direct: Callable[[tuple[Any, ...]], Any]) -> None:
    """Compiled code calls an overload itself, and the way into C++ and back would cost more than the rest of the call.

    `direct` takes the schema's arguments, and returns NotImplemented for tensors that are not plain. An overload's hash
    is that of the function that this replaces, so call it before anything is registered for the overload.
    """
    dispatch, count = getattr(overload, "_op", None), len(overload._schema.arguments)
    if dispatch is None:
        return

    def call(*flat: Any, **named: Any) -> Any:
        watched = _len_torch_dispatch_stack() or _is_torch_function_mode_enabled() or profiler._is_profiler_enabled
        recorded = is_grad_enabled() or _is_tracing() or forward_ad._current_level >= 0
        if not (watched or recorded or named) and len(flat) == count:
            result = direct(flat)
            if result is not NotImplemented:
                return result
        return dispatch(*flat, **named)

    overload._op = call


def _schema(parameters: tuple[tuple[str, str], ...]) -> str:
    aliases = iter(ascii_lowercase)  # A schema gives a letter to each tensor that is written.
    words = []
    for kind, name in parameters:
        if kind in (_SCALE, _GROUPS):
            words.append(f"Tensor? {name}, float? {name}_value")
            if kind == _GROUPS:
                words.append(f"Tensor? {name}_groups, Tensor? {name}_zeros, str? {name}_format, int[]? {name}_sizes")
        elif "!" in kind:
            words.append(f"{kind.replace('!', f'({next(aliases)}!)')} {name}")
        elif kind != _UNSET:
            words.append(f"{kind} {name}")
    return ", ".join(words)


def _scale_joiner(parameters: tuple[tuple[str, str], ...]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """A function from the arguments of a schema to those of the binding."""
    sources, numbers, groups, index = [], [], [], 0
    for place, (kind, _) in enumerate(parameters):
        sources.append(-1 if kind == _UNSET else index)
        if kind in (_SCALE, _GROUPS):
            numbers.append((place, index + 1))
        if kind == _GROUPS:
            groups.append((place, index + 2))
        index += {_UNSET: 0, _SCALE: 2, _GROUPS: 6}.get(kind, 1)
    pick = itemgetter(*sources)

    def join(flat: tuple[Any, ...]) -> tuple[Any, ...]:
        arguments: tuple[Any, ...] = pick(flat + (None,))  # noqa: RUF005 - faster
        for place, number in numbers:
            if flat[number] is not None and arguments[place] is None:
                arguments = (*arguments[:place], flat[number], *arguments[place + 1 :])
        for place, first in groups:
            scales, zeros, name, sizes = flat[first : first + 4]
            if scales is not None:
                whole = GroupScales(scales, zeros, arguments[place], name, sizes[0], sizes[1], bool(sizes[2]))
                arguments = (*arguments[:place], whole, *arguments[place + 1 :])
        return arguments

    return join


def _functionalize(mode: Any, overload: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Gives the operator a copy in place of any view that the compiler would write in the wrong place.

    PyTorch 2.11 counts the storage offset of a graph's input twice when an operator writes a view of that input.
    """
    copies = {}
    for index, (parameter, value) in enumerate(zip(overload._schema.arguments, args, strict=True)):
        if parameter.is_write and value is not None:
            base = value._inference_mode_base if torch.is_inference_mode_enabled() else value._base
            if base is not None and base.storage_offset() != 0:
                with mode:
                    copies[index] = value.clone()
    result = mode.__torch_dispatch__(overload, types, tuple(copies.get(i, arg) for i, arg in enumerate(args)), kwargs)
    with mode:
        for index, copy in copies.items():
            args[index].copy_(copy)
    return result


class _Layout(NamedTuple):
    """What the binding validates in place of a tensor that has no memory."""

    shape: tuple[int | None, ...]
    strides: tuple[int | None, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


def _layout(tensor: Tensor) -> _Layout:
    shape, strides = tuple(map(_example, tensor.shape)), tuple(map(_example, tensor.stride()))
    return _Layout(shape, strides, tensor.dtype, tensor.device, tensor.requires_grad)


def _example(size: int | torch.SymInt) -> int | None:
    """The value that a size has in this trace. Unlike int(size), it does not tie the graph to that value."""
    return size.node.hint if isinstance(size, torch.SymInt) else size
