"""Fewer launches and Python calls for any block, found by reading the code of its `forward`.

    wrappers  the `forward` that an author wrote, under transformers' decorators
    source    the syntax tree of a function, checked against the code that runs
    facts     what is known of a block before it is called, and the checks that it still holds
    reader    a `forward`, with its children's, as one flat list of `lines`
    formulas  which of those lines compute an activation or a norm, by their `algebra`
    patterns  moves those, residual sums and neighbouring layers into products
    program   the lines as a Python function, which calls `steps`; `groups` holds the joined weights
    joined    the operator that checks those for compiled code
    blocks    gives a module its programs; `hooks` says when they must step aside, and `pickling` copies it
    choice    which modules become such blocks

Whatever no pattern takes runs as it was written, so a block with an extra clamp or branch keeps its meaning.
"""

from gemm8._models.fusion.choice import fuse
from gemm8._models.fusion.pickling import _replan, _restore

__all__ = ["_replan", "_restore", "fuse"]

# Stored pickles find them here.
_replan.__module__ = _restore.__module__ = __name__
