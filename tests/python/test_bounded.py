"""Batches whose live rows, or parts of K, are given on the device."""

import math
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise

import pytest
import torch

import gemm8
from gemm8 import _core
from gemm8._ops import planner
from gemm8._ops.matmul import segment_sums
from support import draw, reference, streams
from support.activity import check_each, doing
from support.compare import assert_equals, assert_same_bits, assert_within
from support.faults import assert_refused
from support.formats import BF16, E4M3, E5M2, FP32, GROUP, OPERAND_PAIRS, bits, name_of
from support.products import Case, Product, forcing
from support.tensors import POISON, assert_guards_intact, full, operand, place, poisoned, uneven
from support.walk import SCALING_PAIRS
from test_sanitizer import BARE


def one_of_each_kind(candidates, prefix):
    """A plan for each kernel and kind of cluster."""
    kinds = {(each.config.kernel, each.config.splits > 1, each.config.share): each.config for each in candidates}
    return [config for config in kinds.values() if config.kernel.startswith(prefix)]


class Masked(Product):
    """Rows past the counts hold NaN."""

    def __init__(self, case, device, counts, index_type=torch.int32):
        super().__init__(replace(case, batches=((len(counts),),) * 2), device)
        self.counts = torch.tensor(counts, dtype=index_type, device=device)
        self.live = torch.arange(case.m, device=device) < self.counts[:, None]
        bits(self.inputs["a"])[~self.live] = -1
        if case.scalings[0] in ("row", "group"):
            self.inputs["scale_a"][~self.live] = math.nan

    def arguments(self):
        return super().arguments() | {"counts": self.counts}

    def check(self, config=None):
        arguments = self.arguments()
        with doing(self.case), forcing(config), doing(gemm8.explain(**arguments)):
            out = gemm8.scaled_mm(**arguments)
            assert_within(out[self.live], self.expected[self.live])
            assert (out[~self.live].view(torch.uint8) == POISON).all(), "a row past its count was written"
            assert_guards_intact(out)

    def check_every_kernel(self, prefix):
        check_each(one_of_each_kind(planner.candidates(**self.arguments()), prefix), self.check)


@pytest.mark.parametrize("scalings", SCALING_PAIRS, ids=name_of)
@pytest.mark.parametrize("counts", [(300, 0, 129, 17, 128), (3, 0, 8, 1), (0, 0), (40,)], ids=str)
def test_every_kernel_writes_only_live_rows(device, kernel_prefix, counts, scalings):
    case = Case(max(*counts, 8), 264, 528, scalings=scalings, out_type=BF16)
    Masked(case, device, counts).check_every_kernel(kernel_prefix)


@pytest.mark.parametrize("types", OPERAND_PAIRS, ids=name_of)
def test_counts_with_every_type_and_an_epilogue(device, kernel_prefix, types):
    case = Case(150, 139, 403, types, bias=BF16, activation="swiglu", addend=FP32)
    Masked(case, device, (150, 0, 31), torch.int64).check_every_kernel(kernel_prefix)


def test_amax_sees_only_live_rows(device):
    a = full((2, 4, 16), 1, device)
    a[0, 2:] = 8
    amax = torch.zeros(1, device=device)
    gemm8.scaled_mm(a, full((2, 8, 16), 1, device).mT, amax=amax, counts=torch.tensor([2, 4], device=device))
    assert_equals(amax, 16)


def test_any_masked_product_matches_float64(device, case_numbers):
    def check(rng):
        rows = draw.size(rng, 300)
        counts = [rng.choice([0, rows, rng.randint(0, rows)]) for _ in range(rng.randint(1, 5))]
        case = Case(
            rows,
            draw.size(rng, 300),
            draw.size(rng, 400),
            rng.choice(OPERAND_PAIRS),
            rng.choice(SCALING_PAIRS),
            out_type=rng.choice([BF16, FP32]),
            activation=rng.choice([None, "gelu", "swiglu"]),
            layouts=(draw.layout(rng), draw.layout(rng)),
        )
        Masked(case, device, counts).check()

    draw.for_each(case_numbers[::5], check)


@pytest.mark.sanitizer
def test_a_gpu_clamps_wild_counts(gpu, kernel_prefix):
    case = Case(70, 72, 144, layouts=(BARE["aligned"],) * 2)
    Masked(case, gpu, (-1, 71, 2**40, -(2**40), 5), torch.int64).check_every_kernel(kernel_prefix)


@pytest.mark.parametrize("count", [-1, 9])
def test_the_cpu_refuses_wild_counts_before_it_writes(count):
    arguments = Masked(Case(8, 16, 32), torch.device("cpu"), (8, count)).arguments()
    assert_refused(partial(gemm8.scaled_mm, **arguments), "scaled_mm", "counts[1]", str(count))
    assert (arguments["out"].view(torch.uint8) == POISON).all()


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda given: {"counts": given["counts"][:1]}, "counts"),
        (lambda given: {"counts": given["counts"].float()}, "counts"),
        (lambda given: {"counts": [1, 2]}, "counts"),
        (lambda given: {"a": given["a"][0], "scale_a": None}, "[E, M, K]"),
        (lambda _: {"expected_count": -1}, "expected_count"),
        (lambda _: {"expected_count": 2.5}, "expected_count"),
        (lambda _: {"expected_count": 2, "counts": None}, "expected_count"),
    ],
)
def test_wrong_counts_are_refused(device, change, phrase):
    arguments = Masked(Case(8, 16, 32), device, (8, 3)).arguments()
    assert_refused(partial(gemm8.scaled_mm, **arguments | change(arguments)), "scaled_mm", phrase)


def test_one_graph_serves_every_count(device):
    product = Product(Case(140, 64, 256, batches=((3,), (3,))), device)
    arguments, counts = product.arguments(), torch.zeros(3, dtype=torch.int32, device=device)
    replay = streams.captured(partial(gemm8.scaled_mm, **arguments, counts=counts, expected_count=9), device)
    for each in ([140, 0, 1], [0, 0, 0], [7, 139, 64]):
        counts.copy_(torch.tensor(each)), arguments["out"].fill_(math.nan)
        out, live = replay(), torch.arange(140, device=device) < counts[:, None]
        assert_within(out[live], product.expected[live])
        assert out[~live].isnan().all()


@pytest.mark.slow
def test_counts_compile(device):
    torch.compiler.reset()
    product = Masked(Case(8, 16, 32), device, (8, 3))
    compiled, eager = product.arguments(), product.arguments()
    torch.compile(gemm8.scaled_mm, fullgraph=True, backend="aot_eager")(**compiled)
    assert_same_bits(compiled["out"], gemm8.scaled_mm(**eager))


class SegmentSums:
    """Each entry has so many groups of K. NaN follows the last."""

    def __init__(self, groups, m, n, device, by_groups, a_type=E4M3):
        ends = [GROUP * end for end in accumulate(groups)]
        self.ends = torch.tensor(ends, dtype=torch.int32, device=device)
        sides = []
        for rows, dtype in ((m, a_type), (n, E4M3)):
            data, scale = operand((rows, ends[-1] + 200), dtype, "group", device)
            bits(data)[:, ends[-1] :], scale[:, sum(groups) :] = -1, math.nan
            if not by_groups:
                scale = uneven((len(groups), rows, 1), device, 1e-2)
                scale[torch.tensor(groups) == 0] = math.nan
            sides.append(gemm8.Quantized(place(data, BARE["aligned"]), scale))
        self.a, self.b = sides[0], sides[1].mT

        def part(side, entry, columns):
            return reference.real(side.data, side.scale if by_groups else side.scale[entry])[:, columns]

        ranges = enumerate(slice(*each) for each in pairwise([0, *ends]))
        self.expected = [reference.product(part(sides[0], *at), part(sides[1], *at).mT) for at in ranges]

    def candidates(self, out_type):
        a, b = self.a, self.b
        operands = [each.expand(len(self.ends), -1, -1) for each in (a.data, b.data, a.scale, b.scale)]
        options = (None, out_type, None, None, None, "precise", False, "auto", *[None] * 8)
        return _core.candidates(_core.Route.inspected, (*operands, *options, self.ends))

    def check(self, config=None, out_type=BF16):
        poisoned((len(self.ends), self.a.data.shape[0], self.b.data.shape[1]), out_type, self.ends.device)  # freed
        with forcing(config), doing(config):
            out = segment_sums(self.a, self.b, self.ends, out_type)
            for entry, expected in zip(out, self.expected, strict=True):
                assert_within(entry, expected.stored_as(out_type))


@pytest.mark.parametrize("by_groups", [False, True])
@pytest.mark.parametrize("a_type", [E4M3, E5M2], ids=name_of)
@pytest.mark.parametrize("groups", [(1, 0, 9, 2, 0), (0, 0), (3,), (1, 0, 0) * 100], ids=lambda each: str(each[:5]))
def test_every_kernel_sums_its_own_part_of_k(device, kernel_prefix, groups, a_type, by_groups):
    sums = SegmentSums(groups, *((300, 264) if len(groups) < 9 else (9, 16)), device, by_groups, a_type)
    plans = one_of_each_kind(sums.candidates(BF16), kernel_prefix)
    check_each(plans if len(groups) < 9 else plans[:: len(plans) // 3 + 1], sums.check)
    sums.check(out_type=FP32)


@pytest.mark.sanitizer
def test_a_gpu_clamps_wild_k_offsets(gpu):
    a = gemm8.Quantized(full((130, 384), 1, gpu), torch.ones(1, 1, device=gpu))
    ends = torch.tensor([-5, 100, 0, 2**40, 384], device=gpu)
    assert_equals(segment_sums(a, a.mT, ends, FP32), torch.tensor([0, 128, 0, 256, 0]).view(5, 1, 1))


@pytest.mark.parametrize("ends", [(100, 256), (256, 128), (128, 512)], ids=str)
def test_the_cpu_refuses_wild_k_offsets(ends):
    a = gemm8.Quantized(full((4, 384), 1, "cpu"), torch.ones(1, 1))
    assert_refused(partial(segment_sums, a, a.mT, torch.tensor(ends), FP32), "scaled_mm", "k_offsets")
