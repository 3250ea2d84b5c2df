"""Which of a model's modules become fused blocks."""

import abc
import inspect
from collections.abc import Iterator

from torch.nn import Module

from gemm8._models.fusion import pickling, wrappers
from gemm8._models.fusion.blocks import Fused
from gemm8._models.fusion.program import programs_for
from gemm8._modules import offload, roles
from gemm8._modules.linear import Linear

# A module with more is a stack of blocks. One hook anywhere in it would stop its program, so its blocks get their own.
_MOST_LAYERS = 16
_COPYING = ("__reduce__", "__reduce_ex__", "__deepcopy__", "__copy__")
_VIEWS = frozenset({"view", "view_as"})
_REORDERINGS = frozenset({"transpose", "permute", "movedim", "swapaxes", "swapdims", "t", "T", "mT"})


def fuse(model: Module) -> dict[str, str]:
    """Fuses each block that gains by it, and says what went into its products, by name."""
    modules = dict(model.named_modules())
    for module in modules.values():
        if isinstance(module, Fused):
            module._fusions = ()  # so that no old group keeps a layer from a new one
    whole_models = roles.pretrained_models(model)  # transformers looks some things up by their class.
    viewed = {part for module in modules.values() if _may_count_on_strides(module) for part in _parts(module)}
    descriptions: dict[Module, str] = {}
    savings: dict[Module, int] = {}  # the calls that a module saves, by its own program or by its children's
    for module in _children_first(model, set()):
        savings[module] = sum(savings.get(child, 0) for child in module.children())
        if module not in whole_models and _could_fuse(module):
            programs = programs_for(module)
            if programs and programs[0].savings > savings[module]:
                _change_class(module)
        if isinstance(module, Fused):
            module._keeps_strides = module in viewed
            if programs := module._plan():
                descriptions[module], savings[module] = programs[0].description, programs[0].savings
    return {name: descriptions[module] for name, module in modules.items() if module in descriptions}


def _children_first(module: Module, seen: set[Module]) -> Iterator[Module]:
    if module not in seen:
        seen.add(module)
        for child in module.children():
            yield from _children_first(child, seen)
        yield module


def _parts(module: Module) -> Iterator[Module]:
    return (each for each in module.modules() if each is not module)


def _may_count_on_strides(module: Module) -> bool:
    """A product writes its sum contiguously, whatever strides the residual has, and the blocks after it gain by that.

    Only a `view` of a reordered tensor can tell the difference. Its code is not always readable, so the names decide.
    """
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and not (_VIEWS.isdisjoint(code.co_names) or _REORDERINGS.isdisjoint(code.co_names))


def _could_fuse(module: Module) -> bool:
    kind = type(module)
    # A subclass must be no event for its base, and must be copied in the usual way.
    if type(kind) not in (type, abc.ABCMeta) or not wrappers.takes_subclasses_quietly(kind):
        return False
    if any(getattr(kind, name, None) is not getattr(Module, name, None) for name in _COPYING):
        return False
    layers = sum(type(each) is Linear for each in module.modules())
    return 0 < layers <= _MOST_LAYERS and not isinstance(module, (Fused, Linear))


def _change_class(module: Module) -> None:
    offload.change_class(module, pickling.picklable_class(type(module)))
    module.register_load_state_dict_post_hook(pickling._replan)
