"""Entries of the tuning table, made without timing anything."""

from gemm8 import _core
from gemm8._ops import planner
from gemm8._ops.matmul import ask_planner


def case_of(*arguments, **options):
    return ask_planner(_core.tuning_case, *arguments, **options)


def enter_runner_up(a, b, **options):
    """Saves the planner's second choice as this product's tuned plan, and returns it."""
    config = sorted(planner.candidates(a, b, **options), key=lambda each: each.microseconds)[1].config
    index = planner.cuda_index(a.data.device)
    _core.record_tuning(index, case_of(a, b, **options), config)
    _core.save_tuning(index)
    return config
