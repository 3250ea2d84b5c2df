"""The bounds and guards that the other tests rely on catch the faults that kernels really have."""

import math

import pytest
import torch

import gemm8
from support.formats import BF16, FP32, bits
from support.products import Case, Product


def drop_the_last_k(out, arguments):
    a, b = arguments["a"][:, :-1], arguments["b"][:-1]
    gemm8.scaled_mm(**arguments | {"a": a, "b": b})


def truncate_to_bf16(out, arguments):
    wide = gemm8.scaled_mm(**arguments | {"out": None, "out_dtype": FP32})
    out.copy_((bits(wide) & -(2**16)).view(FP32))


FAULTS = {
    "unwritten": (lambda out, _: out[32:36, 7].fill_(math.nan), r"rows \(4\): 32-35\n  columns \(1\): 7\n"),
    "swapped": (lambda out, _: out[3].copy_(out[4]), r"rows \(1\): 3\n"),
    "past_the_row": (lambda out, _: out.as_strided((1, 51), out.stride()).__setitem__((0, 50), 0), r"\(0, 50\)"),
    "short_k": (drop_the_last_k, "norm-wise"),
    "truncated": (truncate_to_bf16, "norm-wise"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_caught_and_located(name):
    spoil, message = FAULTS[name]

    def launch(arguments):
        out = gemm8.scaled_mm(**arguments)
        spoil(out, arguments)
        return out

    with pytest.raises(AssertionError, match=message):
        Product(Case(40, 50, 4000, out_type=BF16), torch.device("cpu")).check(launch=launch)
