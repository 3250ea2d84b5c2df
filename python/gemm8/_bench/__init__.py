"""Benchmarks of gemm8 beside its peers."""

from gemm8._bench.command import add_arguments, main

__all__ = ["add_arguments", "main"]
