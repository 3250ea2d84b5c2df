"""A run as an SVG chart: a bar for each shape, up from 1 where gemm8 is faster and down where it is slower."""

import itertools
import math
import re
import statistics
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gemm8._bench.report import Report
from gemm8._bench.run import Run

# Each has enough contrast on a white page and on a black one, so the chart needs no background.
_INK, _FASTER, _SLOWER = "#797f88", "#2f81f7", "#e8630a"
_STYLE = {
    "font.size": 9,
    "svg.fonttype": "none",  # text, not outlines
    "text.parse_math": False,  # `$` and `_` in a name are not a formula
    "text.usetex": False,
    "svg.hashsalt": "gemm8",  # the same results give the same file
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
}
_WIDTH_INCHES, _ROW_INCHES = 10, 3.3
# Widths are counted in bars, which are about as wide as a small letter.
_ROW_WIDTH, _LEAST_WIDTH, _LABEL_WIDTH, _GAP = 180, 22, 12, 3
_TICKS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 1.75, 2, 2.5, 3, 4, 5, 7, 10)
_MOST_NAMED_BARS, _RANGES = 6, 4
_UNWRITABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")  # invisible, or not allowed in XML
_TOKENS = re.compile(r"(\d+)x\d+x\d+( |$)")  # MxNxK, and not a batch of them


@dataclass(frozen=True)
class _Panel:
    heading: str
    caption: str
    groups: dict[str, list[float | None]]  # by label: each shape's speed over its peer's, or None if it failed

    @property
    def speeds(self) -> list[float]:
        return [speed for group in self.groups.values() for speed in group if speed is not None]

    @property
    def width(self) -> int:
        lines = [line for label in self.groups for line in _wrapped(label, _LABEL_WIDTH).splitlines()]
        widest = max(*map(len, self.groups.values()), *(len(line) * 5 // 4 for line in lines))
        return max(_LEAST_WIDTH, len(self.groups) * (widest + _GAP))


def draw(run: Run, path: Path) -> None:
    rows = _rows([panel for report in run.reports for panel in _panels(report)])
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(_WIDTH_INCHES, _ROW_INCHES * len(rows)), layout="constrained")
        figure.supxlabel(
            f"One bar for each shape, over its name or its number of tokens. {_visible(run.heading)}", fontsize="small"
        )
        cells = figure.add_gridspec(len(rows), 1)
        for index, row in enumerate(rows):
            grid = cells[index].subgridspec(1, len(row), width_ratios=[panel.width for panel in row])
            first = figure.add_subplot(grid[0])
            all_axes = [first, *(figure.add_subplot(grid[column], sharey=first) for column in range(1, len(row)))]
            for panel, axes in zip(row, all_axes, strict=True):
                _draw_panel(panel, axes)
            _draw_scale(first, [speed for panel in row for speed in panel.speeds])
        figure.savefig(path, format="svg", transparent=True, metadata={"Date": None})


def _panels(report: Report) -> Iterator[_Panel]:
    """Where a table has defaults and opt-in variants, such as `constant_b`, only the defaults are drawn."""
    labels = [_visible(result.shape) for result in report.results]
    if len(labels) > _MOST_NAMED_BARS:
        labels = [tokens[1] if (tokens := _TOKENS.match(name)) else name for name in labels]
    order = sorted(dict.fromkeys(labels), key=lambda label: int(label) if label.isdecimal() else 0)
    if len(order) > _MOST_NAMED_BARS and all(label.isdecimal() for label in order):
        ranges = _token_ranges(order)
        labels, order = [ranges[label] for label in labels], list(dict.fromkeys(ranges.values()))
    for variant in [name for name in report.variants if name.startswith("default")] or report.variants or ["default"]:
        groups: dict[str, list[float | None]] = {label: [] for label in order}
        for label, result in zip(labels, report.results, strict=True):
            times = result.variants.get(variant)
            groups[label].append(times.peer_us / times.gemm8_us if times and times.peer_us else None)
        yield _Panel(_visible(f"{report.suite}, {variant}".replace(", default", "")), _visible(report.title), groups)


def _token_ranges(counts: Sequence[str]) -> dict[str, str]:
    """Each drawn shape has a token count of its own, and a label for each would make a panel fill a row."""
    size = math.ceil(len(counts) / _RANGES)
    runs = [counts[start : start + size] for start in range(0, len(counts), size)]
    return {count: "-".join(dict.fromkeys((run[0], run[-1]))) for run in runs for count in run}


def _rows(panels: Sequence[_Panel]) -> list[list[_Panel]]:
    rows: list[list[_Panel]] = []
    for panel in panels:
        if not rows or sum(each.width for each in rows[-1]) + panel.width > _ROW_WIDTH:
            rows.append([])
        rows[-1].append(panel)
    return rows


def _draw_panel(panel: _Panel, axes: Axes) -> None:
    pitch = panel.width / len(panel.groups)
    centres = [pitch * (index + 0.5) for index in range(len(panel.groups))]
    step = min(2, (pitch - _GAP) / max(map(len, panel.groups.values())))
    for centre, group in zip(centres, panel.groups.values(), strict=True):
        for x, speed in zip(itertools.count(centre - step * (len(group) - 1) / 2, step), group, strict=False):
            if speed is None:
                axes.text(x, 1, " failed", color=_SLOWER, rotation=90, ha="center", va="bottom", fontsize="x-small")
            else:
                axes.bar(x, speed - 1, 0.8 * step, bottom=1, color=_FASTER if speed >= 1 else _SLOWER, clip_on=False)
    axes.axhline(1, color=_INK, linewidth=1)

    speeds = panel.speeds
    summary = f"mean {statistics.geometric_mean(speeds):.2f}, worst {min(speeds):.2f}" if speeds else "no result"
    axes.set_title(panel.heading, fontsize="medium", fontweight="bold", pad=18)
    axes.annotate(summary, (0.5, 1), (0, 6), "axes fraction", "offset points", ha="center", fontsize="small")
    axes.set_xlim(0, panel.width)
    axes.set_xticks(centres, [_wrapped(label, _LABEL_WIDTH) for label in panel.groups], fontsize="small")
    axes.set_xlabel(_wrapped(panel.caption, panel.width - _GAP), fontsize="small")
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0, labelleft=False)
    axes.grid(axis="y", color=_INK, alpha=0.25, linewidth=0.6)
    axes.set_axisbelow(True)


def _draw_scale(axes: Axes, speeds: Sequence[float]) -> None:
    """Logarithmic, so that half as fast is as long a bar as twice as fast."""
    low, high = min([0.9, *speeds]) / 1.04, max([1.1, *speeds]) * 1.04
    shown = [tick for tick in _TICKS if low <= tick <= high]
    axes.set_yscale("log")
    axes.minorticks_off()
    axes.tick_params(labelleft=True)
    axes.set_yticks(shown, [f"{tick:g}" for tick in shown])
    axes.set_ylim(low, high)
    axes.set_ylabel("gemm8's speed over its peer's")


def _visible(text: str) -> str:
    """Spells out control characters, such as the one that starts a terminal's colour code."""
    return _UNWRITABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def _wrapped(text: str, width: int) -> str:
    return textwrap.fill(text, width, break_long_words=False)
