"""The benchmarks' timing: short turns, in an order shuffled every round, and the median of each."""

import functools
import math
import random
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import torch

ROUNDS = 40
TURN_SECONDS = 4e-3
# A longer graph takes longer to capture; a shorter one shows the gap between two graph launches.
_REPLAYS_PER_TURN = 4
_SHUFFLER = random.Random()  # The tuner runs inside programs that seed the global one.

Call = Callable[[int], object]
_Work = Callable[[], None]


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def shuffled_rounds(names: Collection[str], rounds: int) -> list[str]:
    return [name for _ in range(rounds) for name in _SHUFFLER.sample(list(names), len(names))]


class _Clock(Protocol):
    def record(self, call: Call, copies: Sequence[int]) -> _Work:
        """Work that makes one call for each of `copies`."""

    def seconds(self, works: Sequence[_Work]) -> list[float]:
        """Runs each work in order, and says how long it took."""


@dataclass(frozen=True)
class _WallClock:
    device: torch.device

    def record(self, call: Call, copies: Sequence[int]) -> _Work:
        def work() -> None:
            for copy in copies:
                call(copy)

        return work

    def seconds(self, works: Sequence[_Work]) -> list[float]:
        marks = [self._mark()]
        for work in works:
            work()
            marks.append(self._mark())
        return [end - start for start, end in pairwise(marks)]

    def _mark(self) -> float:
        synchronize(self.device)
        return time.perf_counter()


class _GraphClock:
    """Use it with `stream` current. All its graphs share one memory pool, so they must not run at the same time."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        # PyTorch refuses a pool once its last graph has died, so this graph holds it open. The first capture also
        # makes the random generator's graph state, which later ones could not update if it were an inference tensor.
        self._pool_owner = torch.cuda.CUDAGraph()
        with torch.inference_mode(False), torch.cuda.stream(self.stream):
            scratch = torch.zeros(1, device=device)
            self._pool_owner.capture_begin()
            scratch.zero_()
            self._pool_owner.capture_end()

    def record(self, call: Call, copies: Sequence[int]) -> _Work:
        call(copies[0])  # Libraries load kernels and allocate a stream's workspace on first use.
        # torch.cuda.graph would empty the allocator's cache, which takes far longer than the capture.
        graph = torch.cuda.CUDAGraph()
        # Relaxed, so that the capture survives if Python collects an older graph meanwhile.
        graph.capture_begin(pool=self._pool_owner.pool(), capture_error_mode="relaxed")
        try:
            for copy in copies:
                call(copy)
        finally:
            graph.capture_end()
        return graph.replay

    def seconds(self, works: Sequence[_Work]) -> list[float]:
        # The host runs ahead, so the GPU neither cools nor waits for a launch between turns.
        marks = [self._mark()]
        for work in works:
            work()
            marks.append(self._mark())
        self.stream.synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in pairwise(marks)]

    def _mark(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(self.stream)
        return event


_graph_clock = functools.cache(_GraphClock)


@contextmanager
def _clock(device: torch.device, eager: bool) -> Iterator[_Clock]:
    if eager or device.type != "cuda":
        yield _WallClock(device)
        return
    synchronize(device)
    clock = _graph_clock(device)
    with torch.cuda.stream(clock.stream):
        yield clock


class _Turn:
    """Whole passes over the weight copies that last about `seconds` together."""

    def __init__(self, clock: _Clock, call: Call, copies: int, seconds: float) -> None:
        def record(passes: int) -> tuple[_Work, float]:
            work = clock.record(call, [*range(copies)] * passes)
            _cold, warm = clock.seconds([work, work])
            return work, warm

        self._work, duration = record(1)
        passes = max(1, round(seconds / _REPLAYS_PER_TURN / duration))
        if passes > 1:
            self._work, duration = record(passes)
        self._replays = max(1, round(seconds / duration))
        self.calls = copies * passes * self._replays

    def __call__(self) -> None:
        for _ in range(self._replays):
            self._work()


def compare(
    candidates: Mapping[str, Call],
    device: torch.device | str,
    *,
    copies: int = 1,
    rounds: int = ROUNDS,
    turn_seconds: float = TURN_SECONDS,
    eager: bool = False,
) -> dict[str, float]:
    """The median of each candidate's `time_rounds`."""
    samples = time_rounds(candidates, device, copies, rounds, turn_seconds, eager)
    return {name: statistics.median(times) for name, times in samples.items()}


def time_rounds(
    candidates: Mapping[str, Call],
    device: torch.device | str,
    copies: int,
    rounds: int,
    turn_seconds: float,
    eager: bool,
) -> dict[str, list[float]]:
    """Microseconds per call in each round. A candidate gets the index of the weight copy to use.

    On a GPU the calls are replayed from CUDA graphs, unless `eager` asks for the wall clock that the CPU gets.
    """
    order = shuffled_rounds(candidates, rounds)
    with _clock(torch.device(device), eager) as clock:
        turns = {name: _Turn(clock, call, copies, turn_seconds) for name, call in candidates.items()}
        seconds = clock.seconds([turns[name] for name in order])
    samples: dict[str, list[float]] = {name: [] for name in candidates}
    for name, duration in zip(order, seconds, strict=True):
        samples[name].append(duration * 1e6 / turns[name].calls)
    return samples


def fastest(candidates: Mapping[str, Call], device: torch.device, *, copies: int = 1, eager: bool = False) -> str:
    """The winner of two short heats: a rough one for all, then a closer look at the best three."""
    # A small weight has hundreds of copies, and capturing a call for each takes longer than the rough heat itself.
    # A third of them is still more than an H100's L2 holds.
    for survivors, used, rounds, turn_seconds in ((3, math.ceil(copies / 3), 2, 0.5e-3), (1, copies, 5, 1.5e-3)):
        if len(candidates) > survivors:
            samples = time_rounds(candidates, device, used, rounds, turn_seconds, eager)
            # Of two rounds this is the faster, so one that was disturbed does not put the best candidate out.
            times = {name: statistics.median_low(each) for name, each in samples.items()}
            candidates = {name: candidates[name] for name in sorted(times, key=times.__getitem__)[:survivors]}
    return next(iter(candidates))
