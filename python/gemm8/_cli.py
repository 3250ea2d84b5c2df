"""The command line."""

import argparse
import platform
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from gemm8 import Error, __version__, _demo
from gemm8._bench import command as bench_command
from gemm8._ops import planner
from gemm8._tuning import command as tune_command


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    try:
        status: int = args.run(args)
    except Error as error:
        print(f"gemm8 {args.command}: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        sys.stdout = None  # or Python would try to flush it again
        return 1
    return status


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gemm8", description="8-bit matrix multiplication.")
    parser.add_argument("--version", action="version", version=f"gemm8 {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    info = commands.add_parser("info", help="show versions, devices and back ends")
    info.set_defaults(run=_info)

    demo = commands.add_parser("demo", help="show error and speed against bf16 on a model's weights")
    demo.add_argument(
        "model",
        nargs="?",
        type=Path,
        metavar="MODEL",
        help="a safetensors file, or a folder of them (default: GPT-2, from the Hugging Face hub)",
    )
    demo.set_defaults(run=lambda args: _demo.run(args.model))

    bench = commands.add_parser("bench", help="time suites of shapes beside their peers")
    bench_command.add_arguments(bench)
    bench.set_defaults(run=bench_command.main)

    tune = commands.add_parser("tune", help="time the plans for some weights, and keep those that beat the default")
    tune_command.add_arguments(tune)
    tune.set_defaults(run=tune_command.main)

    for each in (parser, *commands.choices.values()):
        each.allow_abbrev = False  # An abbreviation that works today would break when a flag is added.
    return parser


def _info(_: argparse.Namespace) -> int:
    built_for = "no CUDA" if torch.version.cuda is None else f"CUDA {torch.version.cuda}"
    rows = {
        "gemm8": __version__,
        "Python": platform.python_version(),
        "PyTorch": f"{torch.__version__}, {built_for}, {torch.get_num_threads()} threads",
    }
    for backend in planner.backends():
        rows[backend.name] = backend.detail if backend.available else f"not available: {backend.detail}"
    for name, value in rows.items():
        print(f"{name:<10}{value}")
    return 0
