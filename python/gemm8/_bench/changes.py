"""What moved between two runs: gemm8's own times, shape by shape."""

import math
import statistics
from dataclasses import dataclass

from gemm8._bench.contest import Result, Times
from gemm8._bench.run import Run

# Two processes differ in where their tensors lie and in how warm the GPU is, which no spread within a run shows.
_LEAST_NOISE = 0.03
# Those causes are shared by a table's shapes, so a mean over many of them is no more than this much steadier.
_MOST_STEADYING = 2
_NOISE = (
    f"Noise is taken to be {_LEAST_NOISE:.0%} of a time or, if that is more, the two runs' spreads together. A spread "
    "is the range of the middle half of a shape's rounds. A table's mean is allowed half of its shapes' noise, or more "
    "if it has under four times."
)

_Key = tuple[str, str, str]  # the table, the shape and the variant


@dataclass(frozen=True)
class _Change:
    subject: str
    ratio: float  # the later time over the earlier
    noise: float
    detail: str = ""

    @property
    def verdict(self) -> str | None:
        if self.ratio > 1 + self.noise:
            return "slower"
        return "faster" if 1 / self.ratio > 1 + self.noise else None

    def __str__(self) -> str:
        return f"{self.verdict} {self.ratio - 1:+6.1%} (noise {self.noise:.1%})  {self.subject}{self.detail}"


def describe(earlier: Run, later: Run) -> str:
    before, after = _timings(earlier), _timings(later)
    lines = [f"Changes in gemm8's time since: {earlier.heading}", _NOISE]
    if earlier.machine != later.machine:
        lines.append(f"This run is from another machine: {later.machine}")

    by_table: dict[str, list[_Change]] = {}
    for key in filter(before.__contains__, after):
        by_table.setdefault(key[0], []).append(_change(key, before[key], after[key]))
    for table, changes in by_table.items():
        mean = [_mean(changes)] if len(changes) > 1 else []
        if moved := [change for change in mean + changes if change.verdict]:
            lines += ["", table, *(f"  {change}" for change in moved)]

    lines.append("")
    for run, which in ((earlier, "the earlier run"), (later, "this run")):
        lines += [
            f"FAILED in {which}: {report.suite}: {report.title}: {result.shape}"
            for report in run.reports
            for result in report.failures
        ]
    if unmatched := before.keys() ^ after.keys():
        tables = "; ".join(sorted({table for table, _, _ in unmatched}))
        lines.append(f"Not compared, because only one run has them: {len(unmatched)} times of {tables}")
    compared = [change for changes in by_table.values() for change in changes]
    if not compared:
        return "\n".join([*lines, "The runs have no time in common."])
    verdicts = [change.verdict for change in compared]
    counts = (
        f"{verdicts.count('slower')} slower, {verdicts.count('faster')} faster, {verdicts.count(None)} within noise"
    )
    return "\n".join([*lines, f"{counts}. Geometric mean of all: {_mean(compared).ratio - 1:+.1%}."])


def _timings(run: Run) -> dict[_Key, tuple[Result, Times]]:
    return {
        (f"{report.suite}: {report.title}", result.shape, variant): (result, times)
        for report in run.reports
        for result in report.results
        for variant, times in result.variants.items()
    }


def _change(key: _Key, before: tuple[Result, Times], after: tuple[Result, Times]) -> _Change:
    (_, shape, variant), (old_result, old), (new_result, new) = key, before, after
    detail = f": {old.gemm8_us:.2f} -> {new.gemm8_us:.2f} microseconds"
    if old_result.kernel != new_result.kernel:
        detail += f"; {old_result.kernel} -> {new_result.kernel}"
    noise = max(_LEAST_NOISE, (old.spread or 0) + (new.spread or 0))
    return _Change(f"{shape}, {variant}", new.gemm8_us / old.gemm8_us, noise, detail)


def _mean(changes: list[_Change]) -> _Change:
    noise = statistics.mean(change.noise for change in changes) / min(_MOST_STEADYING, math.sqrt(len(changes)))
    return _Change("geometric mean", statistics.geometric_mean(change.ratio for change in changes), noise)
