"""`gemm8 tune`: fills the tuning table ahead of time."""

import argparse
import re
import time
import warnings
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, get_args

import torch

from gemm8 import _core
from gemm8._error import Error
from gemm8._ops.operands import Accumulate
from gemm8._ops.planner import cuda_index
from gemm8._ops.quantize import group_sizes
from gemm8._ops.quantized import FOUR_BIT_FORMATS
from gemm8._tuning.limits import check_size
from gemm8._tuning.model_config import decoder_layers
from gemm8._tuning.session import default_device, tune, unsaved_error
from gemm8._tuning.workload import DTYPES, WEIGHT_DTYPES, Layer, Workload, four_bit_scales

_SIZE = "([1-9][0-9]{0,8})"
_TRAITS = ("scales", "accumulate", "gated", "constant_b", "activated", "addend")
_SCALES = ("row", "group", "block")
_FOUR_BIT_SCALES = {
    dtype: [*map(four_bit_scales, group_sizes(dtype)), *([] if name == "e2m1" else ["row"])]
    for dtype, name in FOUR_BIT_FORMATS.items()
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("targets", nargs="+", metavar="TARGET", help="a weight's shape NxK, or a model's config.json or its folder")
    add("--tokens", type=_spans, default="1-4096", help="counts and ranges, such as 1-64,512 (default: %(default)s)")
    add("--device", help="cpu, cuda or cuda:N (default: the GPU, if there is one)")
    add = parser.add_argument_group("what an entry is for; these override a config.json").add_argument
    add("--a", choices=DTYPES, help="the tokens' type (default: e4m3, or 16 bits beside a 4-bit weight)")
    add("--b", choices=WEIGHT_DTYPES, help="the weight's type (default: e4m3)")
    add("--out", choices=[name for name in DTYPES if name != "int8"], help="the result's type (default: bf16)")
    scales = list(dict.fromkeys(chain(_SCALES, *_FOUR_BIT_SCALES.values())))
    add("--scales", choices=scales, help="the weight's; row covers tensor too (default: row, or group for 4 bits)")
    add("--accumulate", choices=get_args(Accumulate), help="(default: precise)")
    add("--gated", action="store_const", const=True, help="N counts the gate's rows and the up projection's")
    add("--constant-b", action="store_const", const=True, help="the weight is promised constant, as modules do")
    add("--activated", action="store_const", const=True, help="the result has an activation with no gate, such as GELU")
    add("--addend", action="store_const", const=True, help="a matrix, such as a residual, is added to the result")


def main(args: argparse.Namespace) -> int:
    device = _device(args.device)
    given: dict[str, Any] = {name: getattr(args, name) for name in _TRAITS}
    given |= {name: WEIGHT_DTYPES.get(getattr(args, name)) for name in ("a", "b", "out")}
    given = {name: value for name, value in given.items() if value is not None}
    layers = list(dict.fromkeys(_overridden(layer, given) for target in args.targets for layer in _layers(target)))
    for layer in layers:
        if layer.scales not in (scales := _FOUR_BIT_SCALES.get(layer.b, _SCALES)):
            raise Error(f"{layer} cannot exist: its weight has no such scales. Set --scales to {' or '.join(scales)}.")
        if layer.gated and layer.activated:
            raise Error(f"{layer} cannot exist: --activated is for a product with no gate. Tune the two kinds apart.")
        if layer.gated and layer.n % 2:
            raise Error(f"{layer} has an odd number of rows. Count the gate's and the up projection's together.")
        check_size(layer, max(last for _, last in args.tokens), device)
    if Workload(replace(layers[0], n=2, k=1), device).product(1).case is None:
        raise Error("GEMM8_IGNORE_TUNING is set, so no table would be used. Unset it.")

    start = time.perf_counter()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "gemm8: the tuning table")  # the error says the same
        if reason := _core.save_tuning(cuda_index(device)):
            raise unsaved_error(device, reason)
        outcomes = tune(layers, args.tokens, device, strict=True)
    wins = [(layer, tokens, winner) for layer, tokens, winner, _ in outcomes if winner]
    for layer, (low, high), winner in wins:
        print(f"{layer}, {low}-{high} tokens: {winner.speedup:.2f} times as fast with {winner.config}")
    path = _core.tuning_path(cuda_index(device))
    if outcomes:
        seconds = time.perf_counter() - start
        print(f"Tuned {len(outcomes)} entries in {seconds:.1f} s, and {len(wins)} beat the default plan. Table: {path}")
    else:
        print(f"Every entry is already in {path}. Delete it to tune again.")
    return 0


def _layers(target: str) -> list[Layer]:
    if shape := re.fullmatch("([1-9][0-9]{0,99})x([1-9][0-9]{0,99})", target, re.IGNORECASE):
        return [Layer(int(shape[1]), int(shape[2]))]
    return decoder_layers(Path(target))


def _overridden(layer: Layer, given: dict[str, Any]) -> Layer:
    """A weight that becomes 4-bit gets the tokens and the groups that `convert` would give it."""
    changed = replace(layer, **given)
    if changed.b not in FOUR_BIT_FORMATS:
        return changed
    if layer.b not in FOUR_BIT_FORMATS:
        changed = replace(replace(changed.with_16_bit_tokens(), scales="group"), **given)
    return replace(changed, scales=_FOUR_BIT_SCALES[changed.b][0]) if changed.scales == "group" else changed


def _spans(text: str) -> list[tuple[int, int]]:
    spans = []
    for part in text.split(","):
        span = re.fullmatch(f"{_SIZE}(?:-{_SIZE})?", part.strip())
        if not span or int(span[1]) > int(span[2] or span[1]):
            raise argparse.ArgumentTypeError(f"{part!r} is not a count above 0, or a rising range such as 1-4096")
        spans.append((int(span[1]), int(span[2] or span[1])))
    return spans


def _device(name: str | None) -> torch.device:
    if name is None:
        return default_device()
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in ("cpu", *gpus) and not (name == "cuda" and gpus):
        raise Error(f"--device is {name}, but this machine has {', '.join(['cpu', *gpus])}.")
    return default_device() if name == "cuda" else torch.device(name)
