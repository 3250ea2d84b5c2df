"""Whether a module's call may be passed over: it must do no more than run the `forward` of its class."""

import sys
from types import FunctionType
from typing import Any

from torch.compiler import is_compiling
from torch.nn import Module

_RECORDING = "transformers.utils.output_capturing"


def is_watched(module: Module) -> bool:
    state = module.__dict__
    if "forward" in state:  # accelerate hooks a module so, and leaves the class's own method there afterwards.
        forward = state["forward"]
        if getattr(forward, "__func__", None) is not type(module).forward or forward.__self__ is not module:
            return True
    if module._forward_hooks or module._forward_pre_hooks:
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
            if not _is_idle(hook):
                return True
    return module._compiled_call_impl is not None or ("_kernel_funcs" in state and has_hub_kernels(module))


def has_hub_kernels(module: Module) -> bool:
    """Hugging Face's `kernelize` replaces the `forward` of hidden children, to which a decorator routes calls."""
    return any(is_watched(function) for function in module.__dict__.get("_kernel_funcs", {}).values())


def _nothing() -> None:
    pass


_NOTHING = _nothing.__code__.co_code, _nothing.__code__.co_consts


def _is_idle(hook: Any) -> bool:
    if not isinstance(hook, FunctionType):
        return False
    if hook.__module__ == _RECORDING and hook.__name__ == "output_capturing_hook":
        return not _is_recording(hook)
    return (hook.__code__.co_code, hook.__code__.co_consts) == _NOTHING


def _is_recording(hook: Any) -> bool:
    """After one call with `output_hidden_states`, transformers leaves hooks that act only while it wants their key."""
    collector = getattr(sys.modules[_RECORDING], "_active_collector", None)
    if collector is None:
        return True
    if not (wanted := collector.get()):
        return False
    names = () if is_compiling() else hook.__code__.co_freevars
    return "key" not in names or hook.__closure__[names.index("key")].cell_contents in wanted
