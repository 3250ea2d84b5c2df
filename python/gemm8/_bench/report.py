"""A table's results as JSON data and as text."""

import dataclasses
import platform
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

import gemm8
from gemm8 import _inspect
from gemm8._bench.contest import Result, Times
from gemm8._bench.suites import Table


def environment(device: torch.device) -> dict[str, dict[str, Any]]:
    processor = torch.cpu.get_capabilities()["cpu_name"]
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else processor
    backends = {backend.name: backend.detail for backend in _inspect.backends() if backend.available}
    return {
        "hardware": {"device": name, "processor": processor, "threads": torch.get_num_threads(), **backends},
        "versions": {"gemm8": gemm8.__version__, "torch": str(torch.__version__), "python": platform.python_version()},
    }


@dataclass(frozen=True)
class Summary:
    geometric_mean: float
    shapes: int
    worst_shape: str
    worst_ratio: float


@dataclass(frozen=True)
class Report:
    suite: str
    table: Table
    results: Sequence[Result]

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.error is not None]

    def json(self) -> dict[str, Any]:
        return {
            "suite": self.suite,
            "title": self.table.title,
            "ratio": self._ratio_meaning,
            "shapes": [self._shape_json(result) for result in self.results],
            "summary": {variant: dataclasses.asdict(summary) for variant, summary in self._summaries().items()},
            "twin_ratio": statistics.geometric_mean(self._twins) if self._twins else None,
        }

    def text(self) -> str:
        lines = [f"{self.suite}: {self.table.title}. Microseconds; ratio = {self._ratio_meaning}.", *self._grid()]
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
        return "gemm8 / peer" if self.table.overhead else "peer / gemm8"

    @property
    def _variants(self) -> list[str]:
        return list(dict.fromkeys(variant for result in self.results for variant in result.variants))

    @property
    def _twins(self) -> list[float]:
        return [result.twin_ratio for result in self.results if result.twin_ratio is not None]

    def _ratio(self, times: Times | None) -> float | None:
        if times is None or times.peer_us is None:
            return None
        return times.gemm8_us / times.peer_us if self.table.overhead else times.peer_us / times.gemm8_us

    def _summaries(self) -> dict[str, Summary]:
        summaries = {}
        for variant in self._variants:
            ratios = {r.shape: ratio for r in self.results if (ratio := self._ratio(r.variants.get(variant)))}
            if ratios:
                worst = (max if self.table.overhead else min)(ratios, key=ratios.__getitem__)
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
            return f"{ours:>8} {peer:>8} {_number(self._ratio(times), 3):>6}"

        columns = [["", "shape", *(result.shape for result in self.results)]]
        columns += [
            [f"{variant:^24}", f"{'gemm8':>8}{'peer':>9}{'ratio':>7}", *(figures(r, variant) for r in self.results)]
            for variant in self._variants
        ]
        if any(result.h100_floor_us for result in self.results):
            columns.append(["   H100", "  floor", *(f"{_number(r.h100_floor_us):>7}" for r in self.results)])
        if any(result.kernel for result in self.results):
            columns.append(["", "kernel", *(result.kernel or "-" for result in self.results)])
        columns.append(["", "peer", *(result.peer or "-" for result in self.results)])
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
        return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def _number(value: float | None, decimals: int = 2) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"
