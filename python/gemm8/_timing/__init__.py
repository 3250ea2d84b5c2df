"""Timed rounds and test data, for the tuner and the benchmarks."""
