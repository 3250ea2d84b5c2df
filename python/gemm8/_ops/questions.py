"""Puts a product's arguments, as its public function takes them, to one of the planner's questions."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from gemm8._core import Route
from gemm8._ops.operands import default_dtype, unpack
from gemm8._ops.operator import parameters_of

_Answer = TypeVar("_Answer")


def ask(
    product: Callable[..., Any], question: Callable[[Route, tuple[Any, ...]], _Answer], /, *args: Any, **kwargs: Any
) -> _Answer:
    """Scales may be left out, even where `product` has no default for them."""
    signature = inspect.signature(product)
    optional = {name: None for name in ("scale_a", "scale_b") if name not in list(signature.parameters)[: len(args)]}
    bound = signature.bind(*args, **optional | kwargs)
    bound.apply_defaults()
    given = bound.arguments
    for name, scale in (("a", "scale_a"), ("b", "scale_b")):
        given[name], given[scale] = unpack("explain", name, given[name], scale, given[scale])
    if given["out_dtype"] is None and given["out"] is None:
        given["out_dtype"] = default_dtype(given["a"], given["b"])
    return question(Route.inspected, tuple(given.get(name) for name in parameters_of(question)))
