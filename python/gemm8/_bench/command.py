"""`gemm8 bench`: runs suites beside their peers."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence

import torch
from tqdm import tqdm

from gemm8._bench import tables, timing
from gemm8._bench.contest import measure
from gemm8._bench.report import Report, environment
from gemm8._bench.suites import CPU_SUITE, SUITES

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
    parser.add_argument("suites", nargs="+", choices=SUITES, metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument(
        "--rounds",
        type=positive_integer,
        default=timing.ROUNDS,
        metavar="N",
        help="timed turns of each candidate (default: %(default)s)",
    )


def main(args: argparse.Namespace) -> int:
    """The exit status: 1 if a shape failed, 2 if a suite needs a GPU and there is none."""
    gpu_suites = [suite for suite in args.suites if suite != CPU_SUITE]
    device = find_gpu("gemm8 bench", gpu_suites) if gpu_suites else _CPU
    return 2 if device is None else run(args, device)


def run(args: argparse.Namespace, device: torch.device) -> int:
    setting = environment(device)
    if not args.json:
        hardware = setting["hardware"]
        names = [hardware["device"]] if device != _CPU else []
        if device == _CPU or CPU_SUITE in args.suites:
            names += [hardware["processor"], hardware["cpu"], f"{hardware['threads']} threads"]
        print(*names, *(" ".join(item) for item in setting["versions"].items()), sep=", ")
    reports = []
    for report in _reports(args.suites, device, args.rounds):
        reports.append(report)
        if not args.json:
            print(f"\n{report.text()}", flush=True)
    if args.json:
        print(json.dumps({**setting, "rounds": args.rounds, "tables": [each.json() for each in reports]}, indent=2))
    return 1 if any(report.failures for report in reports) else 0


def _reports(suites: Sequence[str], device: torch.device, rounds: int) -> Iterator[Report]:
    torch.manual_seed(0)
    for suite in suites:
        where = _CPU if suite == CPU_SUITE else device
        for table in SUITES[suite]:
            cases = enumerate(tqdm(table.cases, desc=suite, unit="shape", leave=False))
            with tables.default_plans():
                results = [measure(case, where, rounds=rounds, twin=i % _SHAPES_PER_TWIN == 0) for i, case in cases]
            yield Report(suite, table, results)
