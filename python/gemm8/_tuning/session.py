"""The two ways to tune: whatever a block of code runs, or given layers."""

import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch

from gemm8 import _core
from gemm8._error import Error
from gemm8._ops.planner import cuda_index
from gemm8._tuning import limits
from gemm8._tuning.search import Winner, best_plan
from gemm8._tuning.workload import Case, Layer, Workload

if TYPE_CHECKING:
    from tqdm import tqdm

_one_at_a_time = threading.Lock()  # Two threads would disturb each other's timings.
# Entries that this process could not tune, and does not try again on every call.
_given_up: set[tuple[torch.device, Layer, tuple[int, int]]] = set()


def _renew_lock() -> None:
    """A forked child has the lock as it was, but not the thread that would release it."""
    global _one_at_a_time
    _one_at_a_time = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


@contextmanager
def autotune() -> Iterator[None]:
    """Tunes each product that this thread runs inside the block, unless the tuning table already holds it.

    Plans are timed on tensors of the tuner's own, and each result is saved at once, for later processes too. Nothing is
    tuned while this thread captures a CUDA graph. Other threads may go on using the GPU.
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
    layer, tokens = Layer.of(case), case["m"]
    entry = device, layer, _core.tuning_token_range(tokens)
    try:
        with _one_at_a_time:
            if entry not in _given_up and not _core.is_tuned(index, case):
                with limits.attempt(layer, tokens, device):
                    _settle(Workload(layer, device), tokens, case)
    except limits.NotTunedError as error:
        _given_up.add(entry)
        _warn(error)


def _warn(error: limits.NotTunedError) -> None:
    warnings.warn(f"gemm8: {error} It keeps the default plan.", RuntimeWarning, stacklevel=1)


class Outcome(NamedTuple):
    layer: Layer
    tokens: tuple[int, int]  # all that share the entry
    winner: Winner | None
    why_unsaved: str


def _settle(workload: Workload, tokens: int, case: Case) -> Outcome:
    winner, index = best_plan(workload, tokens), cuda_index(workload.device)
    _core.record_tuning(index, case, winner.config if winner else None)
    return Outcome(workload.layer, _core.tuning_token_range(tokens), winner, _core.save_tuning(index))


def tune(
    layers: Sequence[Layer], spans: Sequence[tuple[int, int]], device: torch.device, *, strict: bool = False
) -> list[Outcome]:
    """Fills the entries that the table lacks, for the token counts from the first to the last of each span.

    An entry that cannot be tuned or saved gives a warning. With `strict`, the first such entry raises an error.
    """
    counts, outcomes = _token_counts(spans), list[Outcome]()
    with _progress_bar(len(layers) * len(counts)) as bar:
        for layer in layers:
            try:
                for outcome in _tune_layer(layer, counts, device):
                    if outcome and outcome.why_unsaved and strict:
                        raise unsaved_error(device, outcome.why_unsaved, len(outcomes))
                    outcomes += [outcome] if outcome else []
                    bar.update()
            except limits.NotTunedError as error:
                if strict:
                    raise
                _warn(error)
    return outcomes


def _tune_layer(layer: Layer, counts: Sequence[int], device: torch.device) -> Iterator[Outcome | None]:
    """None for an entry that needs no tuning."""
    workload = None
    for tokens in counts:
        with _one_at_a_time, limits.attempt(layer, tokens, device):
            workload = workload or Workload(layer, device)
            case = workload.product(tokens).case
            outcome = None
            if case is not None and not _core.is_tuned(cuda_index(device), case):
                outcome = _settle(workload, tokens, case)
        yield outcome


def unsaved_error(device: torch.device, reason: str, saved: int = 0) -> Error:
    what = f"Only {saved} entries were" if saved else "Nothing was"
    return Error(
        f"{what} saved to {_core.tuning_path(cuda_index(device))}, because {reason}. "
        "Move it away, or set GEMM8_TUNING_DIR to another folder."
    )


def _progress_bar(entries: int) -> "tqdm[Any]":
    from tqdm import tqdm  # not on the way of `import gemm8`

    # tqdm's bars share a lock, which a forked child may inherit while it is held.
    own_lock = type("Bar", (tqdm,), {"_lock": threading.RLock(), "monitor_interval": 0})
    return cast("tqdm[Any]", own_lock(total=entries, desc="gemm8 tune", unit="entry", leave=False))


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
