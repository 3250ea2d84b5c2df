"""Training with all three products of each linear layer, and of each expert, in FP8."""

from gemm8.training._convert import convert
from gemm8.training._functions import grouped_mm, linear
from gemm8.training._linear import Linear

__all__ = ["Linear", "convert", "grouped_mm", "linear"]
