"""The `skip` argument of the functions that convert a model."""

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase

from torch.nn import Module

from gemm8._error import Error

Skip = str | Iterable[str] | Callable[[str, Module], bool]


def skipped_names(function: str, layers: Mapping[str, Module], skip: Skip) -> list[str]:
    if callable(skip) and not isinstance(skip, type):  # A class would be called too, and might skip every layer.
        return [name for name, layer in layers.items() if skip(name, layer)]
    names = []
    for pattern in skip if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]:
        matches = [name for name in layers if isinstance(pattern, str) and fnmatchcase(name, pattern)]
        if not matches:
            raise Error(
                f"gemm8.{function}: skip holds {pattern!r}, which matches no linear layer. "
                f"Use patterns for full names, such as {list(layers)[-3:]}, or a function of the name and the layer."
            )
        names += matches
    return names
