"""Times the planner's candidates on each shape of a suite: the data that its cost model is fitted to.

python -m gemm8._bench.sweep mid random --csv plans.csv --vary stages=2,4 --vary prefetch_steps=0,8
"""

import argparse
import csv
import dataclasses
import math
import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import torch

from gemm8._bench import drawn, tables
from gemm8._bench.command import find_gpu, positive_integer
from gemm8._bench.contest import best_peer, cause, kept_apart
from gemm8._bench.operands import FOUR_BITS
from gemm8._bench.products import ProductCase, cublaslt, plain_twin, torch_mm
from gemm8._bench.reference import WrongResultError
from gemm8._bench.suites import SUITES, tables_of
from gemm8._ops import planner
from gemm8._timing import timing

_CONFIG_FIELDS = tuple(name for name, member in vars(planner.Config).items() if isinstance(member, property))
_PRODUCT_FIELDS = ("types", "batch", "m", "n", "k", "activation", "bias", "addend", "out")
_RESULT_FIELDS = ("estimate_us", "measured_us", "peer_us", "is_default", "ok")
_COLUMNS = ("suite", *_PRODUCT_FIELDS, "constant_b", "apart", *_CONFIG_FIELDS, *_RESULT_FIELDS)
_VARIED_PLANS = 2
# Two right results differ by a unit in bf16's last place at most, which is 2^-7 of the largest element.
_AGREEMENT = 2**-6

_OUTPUTS = (*drawn.COMMON_OUTPUTS, *drawn.OTHER_OUTPUTS)
# The kinds of product in each suite that only the sweep has.
_RANDOM_SUITES = {
    "random": (drawn.PLAIN,),
    "random-outputs": _OUTPUTS,
    "random-weight-only": tuple(dataclasses.replace(drawn.PLAIN, a_type="bf16", b_type=b) for b in ("int8", "e4m3")),
    "random-four-bits": tuple(
        dataclasses.replace(drawn.PLAIN, a_type=a, b_type=b) for a in ("bf16", "e4m3") for b in FOUR_BITS
    ),
    "random-four-bit-outputs": tuple(
        dataclasses.replace(kind, a_type="bf16", b_type="int4") for kind in _OUTPUTS if kind.out == "bf16"
    ),
    "random-block": (drawn.BLOCK,),
    "random-block-outputs": tuple(dataclasses.replace(kind, block_scales=True) for kind in _OUTPUTS),
}


def _benchmark_cases(suite: str, seed: int) -> list[ProductCase]:
    return [case for table in tables_of(suite, seed) for case in table.cases if isinstance(case, ProductCase)]


def _cases(suite: str, args: argparse.Namespace) -> list[ProductCase]:
    if suite in _RANDOM_SUITES:
        kinds = _RANDOM_SUITES[suite]
        peer = (
            cublaslt
            if kinds[0] in (drawn.PLAIN, drawn.BLOCK)
            else torch_mm
            if kinds[0].a_type == "bf16"
            else plain_twin
        )
        cases = [ProductCase(p, peer) for p in drawn.products(args.random_shapes, args.seed, args.tokens, kinds)]
    else:
        cases = _benchmark_cases(suite, args.seed)
    return [dataclasses.replace(case, apart=case.apart or args.apart) for case in cases]


def _has_peer(case: ProductCase) -> bool:
    """With block scales, cuBLASLt takes only multiples of 4 tokens."""
    return not (case.peer is cublaslt and case.product.block_scales and case.product.m % 4)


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
        self._device, self._args, self._apart = device, args, case.apart
        self._operands = case.product.operands(device)
        self._options = {"constant_b": args.constant_b}
        self.trials: list[_Trial] = []
        self.problems: list[str] = []

        result = self._operands.multiply(0, None, **self._options)
        self._expected = result.to(torch.float32, copy=True)
        self._tolerance = max(_AGREEMENT, torch.finfo(result.dtype).eps) * float(self._expected.abs().max())
        self._default_is_right = True
        try:
            self._operands.reference.check("the default plan", result)
        except WrongResultError as failure:
            self._default_is_right = False
            self.problems.append(str(failure))
        self._peer = {}
        if _has_peer(case) and not args.no_peer:
            try:
                _, self._peer["peer"] = best_peer(case.contest_on(self._operands), device)
            except Exception as failure:
                self.problems.append(f"no peer: {cause(failure)}")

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
            except Exception as failure:
                self.problems.append(f"{name} could not run: {cause(failure)}")
                continue
            calls[name] = call
            trial.ok = agrees and self._default_is_right
            if not agrees:
                self.problems.append(f"{name} differs from the default plan")
        if not new:
            return
        calls |= self._peer
        times = timing.compare(
            kept_apart(calls, self._device) if self._apart else calls,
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
        if not float((result.float() - self._expected).abs_().max()) <= self._tolerance:
            return False
        # A unit in FP8's last place hides much, so float64 has a say too. Its check also spoils the result, and the
        # next plan does not find a right answer in the memory that it is given.
        try:
            self._operands.reference.check("a plan", result)
        except WrongResultError:
            return not self._default_is_right
        return True


def _row(suite: str, case: ProductCase, constant_b: bool, trial: _Trial) -> list[object]:
    cells = [
        suite,
        *("none" if (value := getattr(case.product, field)) is None else value for field in _PRODUCT_FIELDS),
        constant_b,
        case.apart,
        *(getattr(trial.config, field) for field in _CONFIG_FIELDS),
        *("" if us is None else f"{us:.3f}" for us in (trial.estimate_us, trial.measured_us, trial.peer_us)),
        trial.is_default,
        trial.ok,
    ]
    return [int(cell) if isinstance(cell, bool) else cell for cell in cells]


def _describe(trial: _Trial) -> str:
    return f"{trial.measured_us or math.nan:.2f} ({trial.config})"


def _mean_speedup(trials: Sequence[_Trial]) -> float:
    ratios = [trial.peer_us / trial.measured_us for trial in trials if trial.peer_us and trial.measured_us]
    return statistics.geometric_mean(ratios) if ratios else math.nan


def _sweep_suite(suite: str, device: torch.device, args: argparse.Namespace, file: TextIO) -> bool:
    """Says whether everything ran and was right."""
    defaults, winners, clean = [], [], True
    for case in _cases(suite, args):
        try:
            sweep = _ShapeSweep(case, device, args)
            csv.writer(file).writerows(_row(suite, case, args.constant_b, trial) for trial in sweep.run())
        except Exception as failure:
            problems = [cause(failure)]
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
    """Tries the values on some plan, since only the library knows what a plan's fields take."""
    field, _, listed = text.partition("=")
    values = [int(value) if value.isdecimal() else value for value in listed.split(",")]
    config = planner.candidates(torch.empty(1, 1), torch.empty(1, 1))[0].config
    try:
        for value in values:
            config.replace(**{field: value})
    except (AttributeError, TypeError, ValueError) as error:
        fields = ", ".join(name for name in _CONFIG_FIELDS if name != "kernel")
        raise argparse.ArgumentTypeError(f"cannot vary {text!r}. The fields are {fields}. {error}") from error
    return field, values


def _token_range(text: str) -> tuple[int, int]:
    least, _, most = text.partition("-")
    tokens = positive_integer(least), positive_integer(most or least)
    if tokens[0] > tokens[1]:
        raise argparse.ArgumentTypeError(f"{text!r} ends before it starts")
    return tokens


def parse_arguments(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m gemm8._bench.sweep", description="Times the planner's candidates.")
    suites = [*(suite for suite in SUITES if _benchmark_cases(suite, seed=0)), *_RANDOM_SUITES]
    add = parser.add_argument
    add("suites", nargs="+", choices=suites, metavar="SUITE", help=", ".join(suites))
    add("--csv", type=Path, required=True, metavar="FILE", help="receives a row for each plan")
    add("--rounds", type=positive_integer, default=3, metavar="N", help="timed turns of each plan")
    add("--turn-ms", type=float, default=1.0, metavar="MS", help="the length of a turn")
    add("--within", type=float, default=1.5, metavar="FACTOR", help="times plans this close to the best estimate")
    add("--constant-b", action="store_true", help="promises constant weights")
    add("--apart", action="store_true", help="puts a small PyTorch kernel before each call, and counts its time")
    add("--no-peer", action="store_true", help="saves the time that finding and timing the peer takes")
    add("--vary", type=_variation, action="append", default=[], metavar="FIELD=A,B", help="on the two fastest plans")
    add("--random-shapes", type=positive_integer, default=40, metavar="N", help="the size of each random suite")
    add("--tokens", type=_token_range, default=(1, 8191), metavar="LEAST-MOST", help="of the random suites")
    add("--seed", type=int, default=0, help="picks the drawn shapes, and those of the random suites")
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
