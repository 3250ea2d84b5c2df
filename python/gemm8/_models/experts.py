"""Pickles name these two classes here."""

from gemm8._modules.experts import Experts, Stack

__all__ = ["Experts", "Stack"]
