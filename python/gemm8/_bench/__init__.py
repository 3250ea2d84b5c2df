"""Benchmarks of gemm8 beside its peers. The tuner shares `timing` and `data`."""
