"""Transformer Engine's names for types, which nanotron hands to its kernels."""

import enum
import functools
import importlib
from typing import Any


class DType(enum.IntEnum):
    """Stands in for Transformer Engine's, with the names and numbers of its version 2."""

    __module__ = "gemm8.compat.nanotron"

    kByte, kInt16, kInt32, kInt64, kFloat32, kFloat16, kBFloat16, kFloat8E4M3, kFloat8E5M2 = range(9)  # noqa: N815


@functools.cache
def dtypes() -> Any:
    """Transformer Engine's own `DType`, if it is installed."""
    # nanotron imports the first name, which later versions replaced with the second.
    for extension in ("transformer_engine_extensions", "transformer_engine_torch"):
        try:
            importlib.import_module("transformer_engine")  # loads the libraries that its extension needs
            return importlib.import_module(extension).DType
        except ImportError:
            continue
    return DType
