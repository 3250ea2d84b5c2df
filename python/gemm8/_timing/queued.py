"""The tuner's timing. It runs inside other people's programs, so it captures no graph and waits only for its own work.

A capture belongs to the whole process: while one is open, other threads can neither draw random numbers on the GPU nor
synchronise it. But the host may take longer to launch a small product than the GPU takes to run it. So each turn is
queued behind a kernel of one thread that spins for a fixed time, and the GPU then runs the turn with no gaps.
"""

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch

from gemm8._error import Error
from gemm8._timing.timing import shuffled_rounds

Launch = Callable[[int], object]  # makes that many calls
_Clock = Callable[[Launch, int], float]  # the seconds that they took

# A stream's queue holds about a thousand launches, and the host waits once it is full.
_MOST_CALLS = 128
_TRIAL_CALLS = 4
# The first hold is meant to be long enough. The longest outlasts a few waits of 5 ms for a busy thread's GIL.
_HOLD_SECONDS, _HOLD_SECONDS_PER_CALL, _LONGEST_HOLD_SECONDS = 150e-6, 6e-6, 40e-3
_CYCLES_PER_SECOND = 2e9  # A slower clock only holds for longer.
_ATTEMPTS = 16


class DisturbedError(Error):
    """The GPU kept starting a turn before the host had queued it, so the times would be the host's."""


def compare(
    candidates: Mapping[str, Launch], device: torch.device, rounds: int, turn_seconds: float
) -> dict[str, float]:
    """Each candidate's median microseconds per call, over turns in an order shuffled every round."""
    samples: dict[str, list[float]] = {name: [] for name in candidates}
    with _clock(device) as seconds:
        for launch in candidates.values():
            launch(1)  # loads its kernels and allocates its workspace, either of which may wait for the GPU
        # All turns have as many calls, so that what it costs to start and end one favours no candidate.
        trial = seconds(next(iter(candidates.values())), _TRIAL_CALLS) / _TRIAL_CALLS
        calls = min(max(1, round(turn_seconds / trial)), _MOST_CALLS)
        for name in shuffled_rounds(candidates, rounds):
            samples[name].append(seconds(candidates[name], calls) * 1e6 / calls)
    return {name: statistics.median(times) for name, times in samples.items()}


_own_stream = functools.cache(torch.cuda.Stream)  # The allocator caches memory by stream.


@contextmanager
def _clock(device: torch.device) -> Iterator[_Clock]:
    if device.type != "cuda":
        yield _wall_seconds
        return
    torch.cuda.current_stream(device).synchronize()  # the stream that made the candidates' tensors
    stream = _own_stream(device)
    try:
        with torch.cuda.stream(stream):
            yield _HeldStream().seconds
    finally:
        stream.synchronize()  # before those tensors can be freed


def _wall_seconds(launch: Launch, calls: int) -> float:
    start = time.perf_counter()
    launch(calls)
    return time.perf_counter() - start


class _HeldStream:
    """Times turns on the current stream. The hold ends by itself, so nothing can wait for it for ever."""

    def __init__(self) -> None:
        self._start, self._end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._stretch = 1.0  # of the hold, where the host has been slow

    def seconds(self, launch: Launch, calls: int) -> float:
        usual = _HOLD_SECONDS + calls * _HOLD_SECONDS_PER_CALL
        for _ in range(_ATTEMPTS):
            hold = min(usual * self._stretch, _LONGEST_HOLD_SECONDS)
            torch.cuda._sleep(round(hold * _CYCLES_PER_SECOND))
            self._start.record()
            launch(calls)
            self._end.record()
            queued_in_time = not self._start.query()
            self._end.synchronize()
            if queued_in_time:
                self._stretch = max(1.0, 0.9 * hold / usual)
                return float(self._start.elapsed_time(self._end)) / 1e3
            self._stretch = 2 * hold / usual
        raise DisturbedError(
            "launches could not be queued ahead of the GPU, as under CUDA_LAUNCH_BLOCKING or a debugger"
        )
