"""Seeded property tests: `--cases 5000` draws more, and `--case NUMBER` repeats one."""

from dataclasses import replace
from functools import partial

import pytest

import gemm8
from gemm8._ops import planner
from support import draw, faults
from support.activity import doing
from support.compare import assert_same_bits
from support.products import Product
from support.tensors import memory_of


@pytest.mark.parametrize("drawn", [draw.case, draw.four_bit_case])
def test_any_product_matches_float64(device, kernel_prefix, case_numbers, drawn):
    """Each case runs as planned, then on one of the other candidates."""

    def check(rng):
        case = drawn(rng)
        product = Product(case, device, partial(draw.rephrased, rng, case))
        product.check()
        candidates = planner.candidates(**product.arguments())
        configs = [each.config for each in candidates if each.config.kernel.startswith(kernel_prefix)]
        if configs:
            product.check(rng.choice(configs))

    draw.for_each(case_numbers, check)


def test_any_wrong_argument_is_refused_and_does_no_harm(device, case_numbers):
    def check(rng):
        case = draw.case(rng)
        sizes = {name: getattr(case, name) % 140 + 2 for name in "mnk"}
        batches = tuple(tuple(max(extent, 1) for extent in batch) for batch in case.batches)
        product = Product(replace(case, batches=batches, **sizes), device)
        arguments = product.arguments()
        fault = rng.choice(faults.ALL)
        changes, *phrases = fault(rng, arguments)
        arguments |= changes
        outputs = [memory_of(arguments[name]) for name in ("out", "amax") if arguments.get(name) is not None]
        outputs = [memory for memory in outputs if not memory.is_meta]
        before = [memory.clone() for memory in outputs]
        with doing(product.case), doing(f"{fault.__name__}, in {list(changes)}"):
            faults.assert_refused(partial(gemm8.scaled_mm, **arguments), "scaled_mm", *phrases)
            for memory, old in zip(outputs, before, strict=True):
                assert_same_bits(memory, old)
        product.check()

    draw.for_each(case_numbers, check)
