"""Modules for inference."""

from gemm8._modules.linear import Linear

__all__ = ["Linear"]
