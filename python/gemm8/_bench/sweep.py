"""Times the planner's candidates on each shape of a suite: the data that its cost model is fitted to.

python -m gemm8._bench.sweep mid random --csv plans.csv --vary stages=2,4 --vary prefetch_steps=0,8
"""

import argparse
import csv
import math
import random
import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import torch

from gemm8._bench import tables
from gemm8._bench.command import find_gpu, positive_integer
from gemm8._bench.contest import FAILURES, best_peer
from gemm8._bench.operands import Product
from gemm8._bench.products import ProductCase
from gemm8._bench.reference import WrongResultError
from gemm8._bench.suites import SUITES
from gemm8._ops import planner
from gemm8._timing import timing

_NUMBER_FIELDS = ("tile_n", "splits", "stages", "blocks", "band", "prefetch_steps")
_SHARES = ("nothing", "weights", "tokens", "scales")
_CONFIG_FIELDS = ("kernel", "share", *_NUMBER_FIELDS)
_PRODUCT_FIELDS = ("types", "batch", "m", "n", "k")
_RESULT_FIELDS = ("estimate_us", "measured_us", "peer_us", "is_default", "ok")
_COLUMNS = ("suite", *_PRODUCT_FIELDS, "constant_b", *_CONFIG_FIELDS, *_RESULT_FIELDS)
_VARIED_PLANS = 2
# Two right results differ by a unit in bf16's last place at most, which is 2^-7 of the largest element.
_AGREEMENT = 2**-6

# The hidden size, the width of the fused QKV projection and the MLP's, as open models have them.
_MODELS = (
    (1536, 2048, 8960),
    (2048, 3072, 8192),
    (2560, 6144, 9728),
    (3072, 5120, 8192),
    (3584, 4608, 18944),
    (4096, 12288, 11008),
    (5120, 7168, 13824),
    (5376, 8192, 21504),
    (6144, 8192, 16384),
    (8192, 10240, 29568),
)


def random_products(count: int, seed: int) -> list[Product]:
    """Projections of models, whole or split over GPUs, with 1 to 8191 tokens and never a multiple of 8."""
    generator = random.Random(seed)
    products = []
    for _ in range(count):
        width, qkv, hidden = generator.choice(_MODELS)
        ways = generator.choice((1, 2, 4, 8) if width >= 4096 else (1,))
        weights = ((qkv // ways, width), (width, width // ways), (2 * hidden // ways, width), (width, hidden // ways))
        m = int(2 ** generator.uniform(0, 13))
        products.append(Product(m if m % 8 else m + generator.randrange(1, 8), *generator.choice(weights)))
    return products


def _cases(suite: str) -> list[ProductCase]:
    return [case for table in SUITES[suite] for case in table.cases if isinstance(case, ProductCase)]


@dataclass
class _Trial:
    config: planner.Config
    estimate_us: float | None = None
    is_default: bool = False
    ok: bool = False
    measured_us: float | None = None  # None if the plan could not run
    peer_us: float | None = None  # from the same rounds


class _ShapeSweep:
    def __init__(self, case: ProductCase, device: torch.device, args: argparse.Namespace) -> None:
        self._device, self._args = device, args
        self._operands = case.product.operands(device)
        self._options = {"constant_b": args.constant_b}
        self.trials: list[_Trial] = []
        self.problems: list[str] = []

        self._expected = self._operands.multiply(0, None, **self._options)
        self._tolerance = _AGREEMENT * float(self._expected.abs().max())
        self._default_is_right = True
        try:
            self._operands.reference.check("the default plan", self._expected.clone())
        except WrongResultError as failure:
            self._default_is_right = False
            self.problems.append(str(failure))
        self._peer = {}
        try:
            _, self._peer["peer"] = best_peer(case.contest_on(self._operands), device)
        except FAILURES as failure:
            self.problems.append(f"no peer: {failure}")

    def run(self) -> Iterator[_Trial]:
        """The default plan comes first."""
        default = self._operands.default_plan(**self._options)
        candidates = self._operands.candidates(**self._options)
        limit = self._args.within * min(candidate.microseconds for candidate in candidates)
        rivals = [_Trial(each.config, each.microseconds) for each in candidates if each.microseconds <= limit]
        yield from self._measure([_Trial(default.config, default.microseconds, is_default=True), *rivals])
        yield from self._measure([_Trial(config) for config in self._variations()])

    def ranking(self) -> list[_Trial]:
        return sorted((trial for trial in self.trials if trial.ok), key=lambda trial: trial.measured_us or math.inf)

    def _variations(self) -> Iterator[planner.Config]:
        for trial in self.ranking()[:_VARIED_PLANS]:
            for field, values in self._args.vary:
                for value in values:
                    config = trial.config.replace(**{field: value})
                    if self._operands.allows(config, **self._options):
                        yield config

    def _measure(self, trials: Sequence[_Trial]) -> Iterator[_Trial]:
        """Checks and times those that are new."""
        known = {str(trial.config) for trial in self.trials}
        new: dict[str, _Trial] = {}
        calls: dict[str, timing.Call] = {}
        for trial in trials:
            name = str(trial.config)
            if name in known or name in new:
                continue
            new[name] = trial
            call = self._operands.contender(None if trial.is_default else trial.config, **self._options).call
            try:
                agrees = self._agrees(call(0).data)
            except FAILURES as failure:
                self.problems.append(f"{name} could not run: {failure}")
                continue
            calls[name] = call
            trial.ok = agrees and self._default_is_right
            if not agrees:
                self.problems.append(f"{name} differs from the default plan")
        if not new:
            return
        times = timing.compare(
            calls | self._peer,
            self._device,
            copies=len(self._operands.weights),
            rounds=self._args.rounds,
            turn_seconds=self._args.turn_ms / 1e3,
        )
        for name, trial in new.items():
            trial.measured_us, trial.peer_us = times.get(name), times.get("peer")
            self.trials.append(trial)
            yield trial

    def _agrees(self, result: torch.Tensor) -> bool:
        # In place, so that the next plan does not find a right answer in the memory that it is given.
        return float(result.sub_(self._expected).abs_().max()) <= self._tolerance


def _row(suite: str, product: Product, constant_b: bool, trial: _Trial) -> list[object]:
    return [
        suite,
        *(getattr(product, field) for field in _PRODUCT_FIELDS),
        int(constant_b),
        *(getattr(trial.config, field) for field in _CONFIG_FIELDS),
        *("" if us is None else f"{us:.3f}" for us in (trial.estimate_us, trial.measured_us, trial.peer_us)),
        int(trial.is_default),
        int(trial.ok),
    ]


def _describe(trial: _Trial) -> str:
    return f"{trial.measured_us or math.nan:.2f} ({trial.config})"


def _mean_speedup(trials: Sequence[_Trial]) -> float:
    ratios = [trial.peer_us / trial.measured_us for trial in trials if trial.peer_us and trial.measured_us]
    return statistics.geometric_mean(ratios) if ratios else math.nan


def _sweep_suite(suite: str, device: torch.device, args: argparse.Namespace, file: TextIO) -> bool:
    """Says whether everything ran and was right."""
    if suite == "random":
        cases = [ProductCase(product) for product in random_products(args.random_shapes, args.seed)]
    else:
        cases = _cases(suite)
    defaults, winners, clean = [], [], True
    for case in cases:
        try:
            sweep = _ShapeSweep(case, device, args)
            csv.writer(file).writerows(_row(suite, case.product, args.constant_b, trial) for trial in sweep.run())
        except FAILURES as failure:
            problems = [str(failure)]
        else:
            problems = sweep.problems
            if ranking := sweep.ranking():
                default, best = sweep.trials[0], ranking[0]
                defaults.append(default)
                winners.append(best)
                peer = f"{default.peer_us or math.nan:.2f}"
                print(f"{case.name}: default {_describe(default)}, best {_describe(best)}, peer {peer}", flush=True)
        for problem in problems:
            clean = False
            print(f"FAILED {case.name}: {problem}", flush=True)
    means = f"peer / default {_mean_speedup(defaults):.3f}, peer / best {_mean_speedup(winners):.3f}"
    losses = [
        (default.measured_us or math.nan) / (best.measured_us or math.nan)
        for default, best in zip(defaults, winners, strict=True)
    ] or [math.nan]
    print(f"{suite}: {means}, default / best {statistics.mean(losses):.3f}, at worst {max(losses):.3f}\n", flush=True)
    return clean


def _variation(text: str) -> tuple[str, Sequence[int | str]]:
    field, _, listed = text.partition("=")
    values = listed.split(",")
    if field == "share" and set(values) <= set(_SHARES):
        return field, values
    if field in _NUMBER_FIELDS and all(value.isdecimal() for value in values):
        return field, [int(value) for value in values]
    raise argparse.ArgumentTypeError(
        f"cannot vary {text!r}. Use share={','.join(_SHARES)}, or whole numbers for one of {', '.join(_NUMBER_FIELDS)}"
    )


def parse_arguments(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m gemm8._bench.sweep", description="Times the planner's candidates.")
    suites = [*filter(_cases, SUITES), "random"]
    add = parser.add_argument
    add("suites", nargs="+", choices=suites, metavar="SUITE", help=", ".join(suites))
    add("--csv", type=Path, required=True, metavar="FILE", help="receives a row for each plan")
    add("--rounds", type=positive_integer, default=3, metavar="N", help="timed turns of each plan")
    add("--turn-ms", type=float, default=1.0, metavar="MS", help="the length of a turn")
    add("--within", type=float, default=1.5, metavar="FACTOR", help="times plans this close to the best estimate")
    add("--constant-b", action="store_true", help="promises constant weights")
    add("--vary", type=_variation, action="append", default=[], metavar="FIELD=A,B", help="on the two fastest plans")
    add("--random-shapes", type=positive_integer, default=40, metavar="N", help="the size of the suite `random`")
    add("--seed", type=int, default=0, help="picks the shapes of the suite `random`")
    return parser.parse_args(argv)


def run(args: argparse.Namespace, device: torch.device) -> int:
    torch.manual_seed(args.seed)
    # Line buffering keeps the rows so far if a plan hangs and the process is killed.
    with tables.default_plans(), args.csv.open("w", buffering=1, newline="") as file:
        csv.writer(file).writerow(_COLUMNS)
        clean = [_sweep_suite(suite, device, args, file) for suite in args.suites]
    return 0 if all(clean) else 1


def main() -> int:
    args = parse_arguments()
    device = find_gpu("gemm8 sweep", args.suites)
    return 2 if device is None else run(args, device)


if __name__ == "__main__":
    sys.exit(main())
