"""One shape of a suite: gemm8's variants and the peer's, checked and then timed together."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch

from gemm8._bench.reference import Reference
from gemm8._ops.operands import Operand
from gemm8._timing import timing

# Measured on an H100 80GB HBM3.
_BYTES_PER_MICROSECOND = 3.15e6
_FP8_OPERATIONS_PER_MICROSECOND = 1.7e9

_PEER, _TWIN, _SPACED = "peer", "twin", ", kernel between"


def h100_floor(bytes_moved: int, operations: int = 0) -> float:
    return max(bytes_moved / _BYTES_PER_MICROSECOND, operations / _FP8_OPERATIONS_PER_MICROSECOND)


@dataclass(frozen=True)
class Contender:
    call: Callable[[int], Operand]  # takes the index of the weight copy
    reference: Reference


@dataclass(frozen=True)
class Contest:
    ours: Mapping[str, Contender]  # by variant
    peers: Callable[[], Mapping[str, Contender]] | None  # the fastest counts; with None, `floor_us` is the peer's time
    copies: int = 1
    kernel: str | None = None
    floor_us: float | None = None
    apart: bool = False  # a small PyTorch kernel comes before each call, on both sides
    spaced: bool = False  # times both sides apart as well as back to back
    eager: bool = False


class Case(Protocol):
    @property
    def name(self) -> str: ...

    def contest(self, device: torch.device) -> Contest: ...


@dataclass(frozen=True)
class Times:
    gemm8_us: float
    peer_us: float | None
    spread: float | None = None  # the range of the middle half of gemm8's rounds, over their median


@dataclass
class Result:
    shape: str
    variants: dict[str, Times] = field(default_factory=dict)
    h100_floor_us: float | None = None
    kernel: str | None = None
    peer: str | None = None
    twin_ratio: float | None = None  # between two copies of one candidate: the noise of the measurement
    error: str | None = None


def checked(contenders: Mapping[str, Contender]) -> dict[str, timing.Call]:
    for name, contender in contenders.items():
        contender.reference.check(name, contender.call(0))
    return {name: contender.call for name, contender in contenders.items()}


def kept_apart(calls: Mapping[str, timing.Call], device: torch.device) -> dict[str, timing.Call]:
    """PyTorch's kernels take no part in dependent launch, so a product cannot start under the one before it."""
    counter = torch.zeros(1, device=device)

    def after_a_kernel(call: timing.Call) -> timing.Call:
        return lambda copy: (counter.add_(1), call(copy))

    return {name: after_a_kernel(call) for name, call in calls.items()}


def best_peer(contest: Contest, device: torch.device) -> tuple[str, timing.Call]:
    """The call is the bare one, even where it won apart."""
    assert contest.peers is not None
    calls = checked(contest.peers())
    timed = kept_apart(calls, device) if contest.apart else calls
    name = timing.fastest(timed, device, copies=contest.copies, eager=contest.eager)
    return name, calls[name]


def measure(case: Case, device: torch.device, *, rounds: int, twin: bool, alone: bool = False) -> Result:
    """Any failure ends this shape and not the run. `alone` leaves out the peer."""
    result = Result(case.name)
    try:
        _hold(case.contest(device), result, device, rounds, twin, alone)
    except Exception as failure:
        result.error = cause(failure)
    return result


def cause(failure: Exception) -> str:
    """Refusals, wrong results and PyTorch's errors explain themselves. Any other needs its type."""
    return str(failure) if isinstance(failure, (ValueError, RuntimeError)) else repr(failure)


def _hold(contest: Contest, result: Result, device: torch.device, rounds: int, twin: bool, alone: bool) -> None:
    result.kernel, result.h100_floor_us = contest.kernel, contest.floor_us
    calls = checked(contest.ours)
    against_floor = not alone and contest.peers is None
    if against_floor:
        result.peer = "the floor"
    elif not alone:
        try:
            result.peer, calls[_PEER] = best_peer(contest, device)
        except Exception as failure:
            result.error = f"no peer: {cause(failure)}"
    if contest.apart:
        calls = kept_apart(calls, device)
    if contest.spaced:
        calls |= {name + _SPACED: call for name, call in kept_apart(calls, device).items()}
    first = next(iter(calls))
    if twin:
        calls[_TWIN] = calls[first]

    samples = timing.time_rounds(calls, device, contest.copies, rounds, timing.TURN_SECONDS, contest.eager)
    times = {name: statistics.median(each) for name, each in samples.items()}
    for suffix in ("", _SPACED) if contest.spaced else ("",):
        for name in contest.ours:
            variant = name + suffix
            peer_us = contest.floor_us if against_floor else times.get(_PEER + suffix)
            result.variants[variant] = Times(times[variant], peer_us, _spread(samples[variant]))
    if twin:
        result.twin_ratio = times[_TWIN] / times[first]


def _spread(samples: Sequence[float]) -> float | None:
    if len(samples) < 2:
        return None
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return (high - low) / median
