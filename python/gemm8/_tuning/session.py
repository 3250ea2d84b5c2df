"""The two ways to tune: whatever a block of code runs, or given layers."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from gemm8 import _core
from gemm8._ops.planner import cuda_index
from gemm8._tuning.search import Winner, best_plan
from gemm8._tuning.workload import Case, Layer, Workload

# Two threads would disturb each other's timings, and they would capture graphs on one stream.
_ONE_AT_A_TIME = threading.Lock()


@contextmanager
def autotune() -> Iterator[None]:
    """Tunes each product that this thread runs inside the block, unless the tuning table already holds it.

    Plans are timed on tensors of the tuner's own, and each result is saved at once, for later processes too. Nothing is
    tuned while a CUDA graph is being captured.
    """
    previous = _core.set_tuner(_tune_before_launch)
    try:
        yield
    finally:
        _core.set_tuner(previous)


def _tune_before_launch(index: int | None, case: Case) -> None:
    if index is not None:
        with torch.cuda.device(index):
            if torch.cuda.is_current_stream_capturing():
                return
    device = torch.device("cpu") if index is None else torch.device("cuda", index)
    with _ONE_AT_A_TIME:
        if not _core.is_tuned(index, case):
            _settle(Workload(Layer.of(case), device), case["m"], case)


def _settle(workload: Workload, tokens: int, case: Case) -> Winner | None:
    winner, index = best_plan(workload, tokens), cuda_index(workload.device)
    _core.record_tuning(index, case, winner.config if winner else None)
    _core.save_tuning(index)
    return winner


class Outcome(NamedTuple):
    layer: Layer
    tokens: tuple[int, int]  # all that share the entry
    winner: Winner | None


def tune(layers: Sequence[Layer], spans: Sequence[tuple[int, int]], device: torch.device) -> list[Outcome]:
    """Fills the entries that the table lacks, for the token counts from the first to the last of each span."""
    from tqdm import tqdm  # not on the way of `import gemm8`

    counts, outcomes = _token_counts(spans), []
    with _ONE_AT_A_TIME, tqdm(total=len(layers) * len(counts), desc="gemm8 tune", unit="entry", leave=False) as bar:
        for layer in layers:
            workload = Workload(layer, device)
            for tokens in counts:
                case = workload.product(tokens).case
                if case is not None and not _core.is_tuned(cuda_index(device), case):
                    outcomes.append(Outcome(layer, _core.tuning_token_range(tokens), _settle(workload, tokens, case)))
                bar.update()
    return outcomes


def _token_counts(spans: Sequence[tuple[int, int]]) -> list[int]:
    """For each entry, the largest count of it that is asked for."""
    counts: dict[int, int] = {}
    for first, last in spans:
        while first <= last:
            _, high = _core.tuning_token_range(first)
            counts[high] = max(counts.get(high, 0), min(high, last))
            first = high + 1
    return sorted(counts.values())


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
