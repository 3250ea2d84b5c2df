"""Training with all three products of each linear layer in FP8."""

from gemm8.training._convert import convert
from gemm8.training._linear import Linear

__all__ = ["Linear", "convert"]
