"""A fused block is the same object with a subclass of its own class, so its names, hooks and attributes stay."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, cast

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as torch_module

from gemm8._models.fusion.groups import Group, can_join_now
from gemm8._models.fusion.program import Program, programs_for


class Fused(Module):
    _unfused: ClassVar[type[Module]]
    _fusions: tuple[tuple[Callable[..., Any], tuple[Group, ...]], ...] = ()  # each program's `run`, and its groups
    _parts_classes: list[type] | None = None  # when it was planned
    _keeps_strides = False  # whether code outside it may count on the strides of its sums

    def _plan(self) -> list[Program]:
        programs = programs_for(self)
        self._fusions = tuple(
            (program.run, tuple(map(Group.of, program.layers_of(self), program.joins))) for program in programs
        )
        for _, groups in self._fusions:
            for group in groups:
                group.keeps_strides = self._keeps_strides
        self._parts_classes = list(map(type, self.modules()))
        return programs

    def _has_other_parts(self) -> bool:
        """As after LoRA was added or removed. What is left may still be fused."""
        return can_join_now() and self._parts_classes not in (None, list(map(type, self.modules())))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Fused":
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._plan()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._plan()


@functools.cache
def fused_class(unfused: Any) -> type[Fused]:
    def forward(self: Fused, /, *args: Any, **kwargs: Any) -> Any:
        if not (
            torch.is_grad_enabled() or torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks
        ):
            for run, groups in self._fusions:
                result = run(groups, self, *args, **kwargs)
                if result is not NotImplemented:
                    return result
            if self._has_other_parts():
                self._plan()
                return forward(self, *args, **kwargs)
        return unfused.forward(self, *args, **kwargs)

    # PyTorch's compiler allows each code object only a few compilations.
    forward.__code__ = forward.__code__.replace()
    functools.update_wrapper(forward, unfused.forward)  # transformers reads signatures.
    # It keeps the name, by which transformers and accelerate find a model's blocks.
    kind: Any = type(unfused.__name__, (Fused, unfused), {"_unfused": unfused, "forward": forward})
    kind._fused_forward = kind.forward  # which its base may have wrapped
    return cast(type[Fused], kind)
