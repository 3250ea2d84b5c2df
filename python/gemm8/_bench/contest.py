"""One shape of a suite: gemm8's variants and the peer's, checked and then timed together."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import torch

import gemm8
from gemm8._bench.reference import Reference
from gemm8._ops.operands import Operand
from gemm8._timing import timing

# What ends one shape and not the run: a refusal, a wrong result, or a failure inside PyTorch.
FAILURES = (gemm8.Error, RuntimeError)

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
    peers: Callable[[], Mapping[str, Contender]]  # the peer's ways to do the work; the fastest counts
    copies: int = 1
    kernel: str | None = None
    floor_us: float | None = None
    spaced: bool = False  # also time both sides with an ordinary PyTorch kernel after each call
    eager: bool = False


class Case(Protocol):
    @property
    def name(self) -> str: ...

    def contest(self, device: torch.device) -> Contest: ...


@dataclass(frozen=True)
class Times:
    gemm8_us: float
    peer_us: float | None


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


def best_peer(contest: Contest, device: torch.device) -> tuple[str, timing.Call]:
    calls = checked(contest.peers())
    name = timing.fastest(calls, device, copies=contest.copies, eager=contest.eager)
    return name, calls[name]


def measure(case: Case, device: torch.device, *, rounds: int, twin: bool) -> Result:
    result = Result(case.name)
    try:
        _hold(case.contest(device), result, device, rounds, twin)
    except FAILURES as failure:
        result.error = str(failure)
    return result


def _hold(contest: Contest, result: Result, device: torch.device, rounds: int, twin: bool) -> None:
    result.kernel, result.h100_floor_us = contest.kernel, contest.floor_us
    calls = checked(contest.ours)
    try:
        result.peer, calls[_PEER] = best_peer(contest, device)
    except FAILURES as failure:
        result.error = f"no peer: {failure}"
    if contest.spaced:
        calls |= {name + _SPACED: _followed_by_kernel(call, device) for name, call in calls.items()}
    first = next(iter(calls))
    if twin:
        calls[_TWIN] = calls[first]

    times = timing.compare(calls, device, copies=contest.copies, rounds=rounds, eager=contest.eager)
    for suffix in ("", _SPACED) if contest.spaced else ("",):
        for name in contest.ours:
            result.variants[name + suffix] = Times(times[name + suffix], times.get(_PEER + suffix))
    if twin:
        result.twin_ratio = times[_TWIN] / times[first]


def _followed_by_kernel(call: timing.Call, device: torch.device) -> timing.Call:
    """PyTorch's kernels take no part in dependent launch, so the next product cannot start under this one."""
    counter = torch.zeros(1, device=device)
    return lambda copy: (call(copy), counter.add_(1))
