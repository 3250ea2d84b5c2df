"""Other libraries' interfaces over gemm8. None needs its library to be installed.

The modules are `nanotron`, `flashinfer`, `flashrt`, `deepspeed`, `trtllm`, `torch`, `vllm` and `deep_gemm`.
"""

import importlib as _importlib
from types import ModuleType as _ModuleType


def __getattr__(name: str) -> _ModuleType:
    if name in ("nanotron", "flashinfer", "flashrt", "deepspeed", "trtllm", "torch", "vllm", "deep_gemm"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
