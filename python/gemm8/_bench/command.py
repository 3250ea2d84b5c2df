"""`gemm8 bench`: runs suites beside their peers."""

import argparse
import dataclasses
import importlib.util
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from tqdm import tqdm

from gemm8._bench import changes, serving, tables
from gemm8._bench.contest import measure
from gemm8._bench.quick import QUICK_SUITE, quick_tables
from gemm8._bench.report import Report
from gemm8._bench.run import Run
from gemm8._bench.suites import CPU_SUITE, SUITES, tables_of
from gemm8._error import Error

# The twin adds half to a shape's time, so only some have one. 7 shares no factor with any suite's token counts.
_SHAPES_PER_TWIN = 7
_CPU = torch.device("cpu")


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def find_gpu(command: str, suites: Sequence[str]) -> torch.device | None:
    """The current GPU, or None after saying that there is none."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    print(
        f"{command}: an NVIDIA GPU is needed for {', '.join(suites)}, but PyTorch finds none. "
        "`gemm8 info` says why, and `gemm8 bench cpu` measures the CPU.",
        file=sys.stderr,
    )
    return None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    suites = [*SUITES, serving.VLLM_SUITE, QUICK_SUITE]
    add("suites", nargs="+", choices=suites, metavar="SUITE", help=", ".join(suites))
    add("--json", action="store_true", help="print JSON instead of tables")
    add("--chart", type=Path, metavar="SVG", help="also draw the results in this file; needs gemm8[charts]")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--rounds", type=positive_integer, metavar="N", help="timed turns of each candidate (default: the suite's own)")
    add("--load", type=Path, metavar="JSON", help="time nothing, and take the results from what --json printed")
    add = parser.add_argument
    add("--seed", type=int, default=0, metavar="N", help="picks the drawn shapes (default: 0)")
    add("--against", type=Path, metavar="JSON", help="also say which of gemm8's times moved since this saved run")


def main(args: argparse.Namespace) -> int:
    """The exit status: 1 if a shape failed, 2 if a suite needs a GPU and there is none."""
    if args.chart:
        _check_chart(args.chart, args.suites)
    if args.load:
        saved = Run.load(args.load)
        return _show(args, saved, _saved_reports(args.suites, saved, args.load))
    gpu_suites = [suite for suite in args.suites if suite != CPU_SUITE]
    device = find_gpu("gemm8 bench", gpu_suites) if gpu_suites else _CPU
    return 2 if device is None else run(args, device)


def run(args: argparse.Namespace, device: torch.device) -> int:
    setting = Run.start(device, times_the_cpu=CPU_SUITE in args.suites)
    return _show(args, setting, _timed_reports(args.suites, device, args.rounds, args.seed))


def _check_chart(path: Path, suites: Sequence[str]) -> None:
    if QUICK_SUITE in suites:
        raise Error(f"--chart draws gemm8 beside its peers, but {QUICK_SUITE} times none. Use --against instead.")
    if path.suffix.lower() != ".svg" or path.is_dir():
        raise Error(f"--chart is {path}. Name a file that ends in .svg.")
    if not path.parent.is_dir():
        raise Error(f"--chart is {path}, but there is no folder {path.parent}. Make it first.")
    if importlib.util.find_spec("matplotlib") is None:
        raise Error("--chart needs matplotlib. Install gemm8[charts], or save the output of --json to draw later.")


def _show(args: argparse.Namespace, setting: Run, reports: Iterable[Report]) -> int:
    """Prints each table as soon as it is there."""
    earlier = None
    if args.against:  # read first, so that a bad file costs no timing
        earlier = Run.load(args.against)
        earlier = dataclasses.replace(earlier, reports=_saved_reports(args.suites, earlier, args.against))
    shown = dataclasses.replace(setting, reports=[])
    if not args.json:
        print(shown.heading)
    for report in reports:
        shown.reports.append(report)
        if not args.json:
            print(f"\n{report.text()}", flush=True)
    if args.json:
        print(json.dumps(shown.json(), indent=2), flush=True)
    if earlier:
        print(f"\n{changes.describe(earlier, shown)}", file=sys.stderr if args.json else sys.stdout, flush=True)
    if args.chart:
        from gemm8._bench import chart  # imports matplotlib

        try:
            chart.draw(shown, args.chart)
        except OSError as error:
            raise Error(f"cannot write {args.chart}: {error.strerror}.") from error
    return 1 if any(report.failures for report in shown.reports) else 0


def _saved_reports(suites: Sequence[str], saved: Run, path: Path) -> list[Report]:
    held = dict.fromkeys(report.suite for report in saved.reports)
    if missing := [suite for suite in suites if suite not in held]:
        raise Error(f"{path} has no results of {', '.join(missing)}. It has: {', '.join(held)}.")
    return [report for suite in suites for report in saved.reports if report.suite == suite]


def _timed_reports(suites: Sequence[str], device: torch.device, rounds: int | None, seed: int) -> Iterator[Report]:
    torch.manual_seed(0)
    for suite in suites:
        if suite == serving.VLLM_SUITE:
            yield from serving.reports(rounds)
            continue
        where = _CPU if suite == CPU_SUITE else device
        for table in quick_tables(seed) if suite == QUICK_SUITE else tables_of(suite, seed):
            turns = rounds or table.rounds
            cases = enumerate(tqdm(table.cases, desc=suite, unit="shape", leave=False))
            with tables.default_plans():
                results = [
                    measure(
                        case, where, rounds=turns, twin=not table.alone and i % _SHAPES_PER_TWIN == 0, alone=table.alone
                    )
                    for i, case in cases
                ]
            yield Report(suite, table.title, table.overhead, turns, results)
