"""A fused class has no name to be imported by, so a pickle or a copy holds the original class and plans again.

Stored pickles name `_restore` and `_replan`.
"""

import copyreg
from typing import Any

from torch.nn import Module

from gemm8._models.fusion.blocks import Fused, fused_class


def picklable_class(unfused: Any) -> type[Fused]:
    kind = fused_class(unfused)
    copyreg.pickle(kind, _reduce)
    return kind


def _reduce(block: Fused) -> Any:
    whole = block.__getstate__()  # type: ignore[no-untyped-call]
    state = {name: value for name, value in whole.items() if name not in ("_fusions", "_parts_classes")}
    return _restore, (block._unfused,), state


def _restore(unfused: type[Module]) -> Fused:
    return object.__new__(picklable_class(unfused))


def _replan(block: Fused, incompatible_keys: object) -> None:
    """The hook that runs after `load_state_dict`."""
    block._plan()
