"""The tuner. It times plans and records the winners; the table itself belongs to the C++ library."""

from gemm8._tuning.session import autotune, default_device, tune
from gemm8._tuning.workload import Layer

__all__ = ["Layer", "autotune", "default_device", "tune"]
