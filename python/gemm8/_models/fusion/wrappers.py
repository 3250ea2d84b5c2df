"""Finds the `forward` that an author wrote, under fusion's own class and transformers' decorators."""

from types import FunctionType
from typing import Any, NamedTuple

from torch.nn import Module

# Each only calls the function in one of its cells, provided that gradients are off and `Unwrapped`'s lists are heeded.
_CELLS = {
    ("transformers.integrations.accelerate", "wrapped"): "forward_func",
    ("transformers.utils.deprecation", "wrapped_func"): "func",
    ("transformers.modeling_layers", "forward_with_checkpointing"): "forward",
    ("kernels._internals.layer.layer", "new_forward"): "orig_forward",  # `hooks` sees a kernel from the hub.
}


class Unwrapped(NamedTuple):
    function: Any
    children: list[str]  # that must have no hook of accelerate's
    keywords: list[str]  # that the call must not pass


def unwrapped(function: Any) -> Unwrapped:
    children, keywords = [], []
    while isinstance(function, FunctionType) and function.__closure__:
        cell = _CELLS.get((function.__globals__.get("__name__", ""), function.__code__.co_name))
        cells = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))
        if cell not in cells:
            break
        if "child_module_names" in cells:
            children += cells["child_module_names"].cell_contents
        if "old_name" in cells:
            keywords.append(cells["old_name"].cell_contents)
        function = cells[cell].cell_contents
    return Unwrapped(function, children, keywords)


def unfused_class(module: Module) -> type[Module]:
    kind: type[Module] = vars(type(module)).get("_unfused", type(module))
    return kind


def is_patched(kind: type[Module]) -> bool:
    """Whether someone has replaced the `forward` of a fused class."""
    return kind.forward is not vars(kind).get("_fused_forward", kind.forward)


def takes_subclasses_quietly(kind: type[Module]) -> bool:
    """transformers' layers only wrap a subclass's `forward` for checkpointing."""
    watchers = [each for each in kind.mro()[:-1] if "__init_subclass__" in vars(each)]
    return all(each.__module__ == "transformers.modeling_layers" for each in watchers)
