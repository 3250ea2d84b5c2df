"""Lets accelerate's hooks move a frozen weight off the device, and back for each call.

A hook offloads parameters, and finds them by their names in `state_dict`. A frozen weight is a buffer, so that neither
optimisers nor code that reads a model's type off its parameters ever meet it. And `state_dict` calls it `weight`, a
name that the layer itself keeps for the real values. So a frozen module tells its hook about both.
"""

from collections.abc import Iterator, Mapping
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary, WeakMethod

from torch import Tensor
from torch.nn import Module

HOOK = "_hf_hook"
_HOOKED_FORWARD = "_old_forward"

_listeners: WeakKeyDictionary[Module, WeakMethod[Any]] = WeakKeyDictionary()


class _Offloaded(Mapping[str, Tensor]):
    """A hook's tensors, under the module's own names."""

    def __init__(self, given: Mapping[str, Tensor]) -> None:
        self.given = given
        self.kept: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        if name in self.kept:
            return self.kept[name]
        try:
            return self.given[name]
        except KeyError:
            return self.given[name.removesuffix("_data")]

    def __iter__(self) -> Iterator[str]:
        return iter({*self.given, *self.kept})

    def __len__(self) -> int:
        return len({*self.given, *self.kept})


def _offloading_hooks(module: Module) -> list[Any]:
    hook = vars(module).get(HOOK)
    return [each for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", False)]


def join_hook(module: Module) -> None:
    """Hands a frozen module's buffers to its hook, if that offloads."""
    for hook in _offloading_hooks(module):
        if not isinstance(hook.weights_map, _Offloaded):
            hook.weights_map, hook.offload_buffers = _Offloaded(hook.weights_map), True
        for name, tensor in module._buffers.items():
            if tensor is not None and not tensor.is_meta:
                if name != "weight_data" or name not in hook.weights_map:
                    hook.weights_map.kept[name] = tensor.cpu()
                module._buffers[name] = tensor.to("meta")
        if (listener := _listeners.pop(module, None)) and (release := listener()):
            release()


def when_offloaded(module: Module, release: Any) -> None:
    """For a parent that shares the module's memory. `release` is a bound method."""
    _listeners[module] = WeakMethod(release)


def fetch(module: Module, name: str) -> Tensor:
    """One of a module's own tensors, even while it is offloaded."""
    tensor: Tensor = getattr(module, name)
    hooks = _offloading_hooks(module)
    return hooks[0].weights_map[name] if hooks and tensor.is_meta else tensor


def is_offloaded(module: Module) -> bool:
    return bool(_offloading_hooks(module))


def _bound_forward(module: Module) -> str:
    """A hook keeps the method that it wraps, and leaves it on the module when it is removed."""
    return _HOOKED_FORWARD if _HOOKED_FORWARD in vars(module) else "forward"


def keeps_its_forward(module: Module) -> bool:
    """Whether a call reaches the `forward` of the module's class, perhaps through a hook."""
    return getattr(getattr(module, _bound_forward(module)), "__func__", None) is type(module).forward


def change_class(module: Any, kind: type[Module]) -> None:
    if "forward" in vars(module) and keeps_its_forward(module):
        setattr(module, _bound_forward(module), MethodType(kind.forward, module))
    module.__class__ = kind
