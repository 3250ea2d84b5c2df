"""A table's results as JSON data and as text."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gemm8._bench.contest import Result, Times

_OVERHEAD, _SPEED = "gemm8 / peer", "peer / gemm8"


@dataclass(frozen=True)
class Summary:
    geometric_mean: float
    shapes: int
    worst_shape: str
    worst_ratio: float


@dataclass(frozen=True)
class Report:
    suite: str
    title: str
    overhead: bool
    rounds: int
    results: Sequence[Result]

    @classmethod
    def from_json(cls, table: dict[str, Any]) -> "Report":
        """Reads the times. Ratios and summaries follow from them."""
        results = [_result_from_json(shape) for shape in table["shapes"]]
        if not results:
            raise ValueError("a table has no shapes")
        return cls(str(table["suite"]), str(table["title"]), table["ratio"] == _OVERHEAD, table["rounds"], results)

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.error is not None]

    @property
    def variants(self) -> list[str]:
        return list(dict.fromkeys(variant for result in self.results for variant in result.variants))

    def json(self) -> dict[str, Any]:
        return {
            "suite": self.suite,
            "title": self.title,
            "rounds": self.rounds,
            "ratio": self._ratio_meaning,
            "shapes": [self._shape_json(result) for result in self.results],
            "summary": {variant: dataclasses.asdict(summary) for variant, summary in self._summaries().items()},
            "twin_ratio": statistics.geometric_mean(self._twins) if self._twins else None,
        }

    def text(self) -> str:
        ratio = f"; ratio = {self._ratio_meaning}" if self._has_peers else ""
        lines = [f"{self.suite}: {self.title}. Microseconds{ratio}.", *self._grid()]
        lines += [
            f"{variant}: geometric mean {summary.geometric_mean:.3f} over {summary.shapes} of {len(self.results)} "
            f"shapes, worst {summary.worst_ratio:.3f} at {summary.worst_shape}"
            for variant, summary in self._summaries().items()
        ]
        if twins := self._twins:
            lines.append(f"twin: {statistics.geometric_mean(twins):.3f}, from {min(twins):.3f} to {max(twins):.3f}")
        lines += [f"FAILED {result.shape}: {result.error}" for result in self.failures]
        return "\n".join(lines)

    @property
    def _ratio_meaning(self) -> str:
        return _OVERHEAD if self.overhead else _SPEED

    @property
    def _has_peers(self) -> bool:
        return any(result.peer for result in self.results)

    @property
    def _twins(self) -> list[float]:
        return [result.twin_ratio for result in self.results if result.twin_ratio is not None]

    def _ratio(self, times: Times | None) -> float | None:
        if times is None or times.peer_us is None:
            return None
        return times.gemm8_us / times.peer_us if self.overhead else times.peer_us / times.gemm8_us

    def _summaries(self) -> dict[str, Summary]:
        summaries = {}
        for variant in self.variants:
            ratios = {r.shape: ratio for r in self.results if (ratio := self._ratio(r.variants.get(variant)))}
            if ratios:
                worst = (max if self.overhead else min)(ratios, key=ratios.__getitem__)
                mean = statistics.geometric_mean(ratios.values())
                summaries[variant] = Summary(mean, len(ratios), worst, ratios[worst])
        return summaries

    def _shape_json(self, result: Result) -> dict[str, Any]:
        shape = dataclasses.asdict(result)
        for variant, times in result.variants.items():
            shape["variants"][variant]["ratio"] = self._ratio(times)
        return shape

    def _grid(self) -> list[str]:
        def figures(result: Result, variant: str) -> str:
            times = result.variants.get(variant)
            if times is None:
                return "-"
            decimals = 2 if max(times.gemm8_us, times.peer_us or 0) < 1e5 else 0  # to fit the column
            ours, peer = _number(times.gemm8_us, decimals), _number(times.peer_us, decimals)
            if not self._has_peers:
                return f"{ours:>8} {'-' if times.spread is None else f'{times.spread:.1%}':>7}"
            return f"{ours:>8} {peer:>8} {_number(self._ratio(times), 3):>6}"

        heading = f"{'gemm8':>8}{'peer':>9}{'ratio':>7}" if self._has_peers else f"{'gemm8':>8}{'spread':>8}"
        columns = [["", "shape", *(result.shape for result in self.results)]]
        columns += [
            [variant.center(len(heading)), heading, *(figures(r, variant) for r in self.results)]
            for variant in self.variants
        ]
        if any(result.h100_floor_us for result in self.results):
            columns.append(["   H100", "  floor", *(f"{_number(r.h100_floor_us):>7}" for r in self.results)])
        if any(result.kernel for result in self.results):
            columns.append(["", "kernel", *(result.kernel or "-" for result in self.results)])
        if self._has_peers:
            columns.append(["", "peer", *(result.peer or "-" for result in self.results)])
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
        return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def _result_from_json(shape: dict[str, Any]) -> Result:
    def number(value: Any) -> float:
        if not isinstance(value, (int, float)) or not 0 < value < math.inf:
            raise ValueError(f"{shape['shape']} has {value!r} where a number above 0 belongs")
        return value

    def optional(value: Any) -> float | None:
        return None if value is None else number(value)

    def times(variant: dict[str, Any]) -> Times:
        spread = variant.get("spread")  # The first release did not record it.
        return Times(
            number(variant["gemm8_us"]), optional(variant["peer_us"]), 0.0 if spread == 0 else optional(spread)
        )

    return Result(
        str(shape["shape"]),
        {name: times(variant) for name, variant in shape["variants"].items()},
        h100_floor_us=optional(shape["h100_floor_us"]),
        twin_ratio=optional(shape["twin_ratio"]),
        **{key: shape[key] and str(shape[key]) for key in ("kernel", "peer", "error")},
    )


def _number(value: float | None, decimals: int = 2) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"
