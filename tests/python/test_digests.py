"""The script that compares the bits of two builds."""

import pytest
import torch

import digests
from support.formats import BF16, E4M3, FP32, bits


@pytest.mark.parametrize("dtype", [E4M3, BF16, FP32])
def test_a_digest_sees_one_bit_and_a_swap(device, dtype):
    values = torch.arange(12.0, device=device).reshape(3, 4).to(dtype)
    flipped = values.clone()
    bits(flipped)[2, 3] ^= 1
    swapped = bits(values).flip(0).view(dtype)
    assert len({digests.digest(each) for each in (values, flipped, swapped)}) == 3
    assert digests.digest(values.mT.contiguous().mT) == digests.digest(values)


def test_each_kind_of_call_runs_and_repeats(device):
    numbers = range(len(digests.KINDS))
    lines = [digests.line(number, device) for number in numbers]
    assert [digests.line(number, device) for number in reversed(numbers)] == lines[::-1]
    assert len({line.split()[1] for line in lines if line.split()[2] != "refused"}) == 8
