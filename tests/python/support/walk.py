"""Reaches the kernels of the table through the planner's candidates, with no knowledge of their names."""

from dataclasses import dataclass, replace
from functools import lru_cache

from gemm8._ops import planner
from support.activity import check_each
from support.formats import MODES
from support.products import Case, Product

# Scales that the epilogue applies, and those that the main loop applies by tile and by column.
SCALING_PAIRS = (("row", "row"), ("group", "block"), ("group", "group"))


@dataclass(frozen=True)
class Run:
    case: Case
    config: object

    def __str__(self):
        return f"{self.case} forced to {self.config}"


def variant(case, config):
    """Tells every tile, split and sharing apart, on every shape."""
    return replace(case, accumulate="precise"), config.kernel, config.tile_n, config.splits, config.share


def path(case, config):
    """Tells the paths through a kernel's code apart."""
    return case.activation, config.kernel, config.splits > 1, config.share


def runs(cases, device, prefix, distinct):
    """The first run of each distinct kind. The modes go from the strictest, so each kernel meets its tightest bound."""
    found = {}
    for case in (replace(case, accumulate=mode) for case in cases for mode in MODES):
        for config in case.configs(device, prefix):
            found.setdefault(distinct(case, config), Run(case, config))
    assert found, "the planner has no candidate"
    return list(found.values())


def is_hopper(device):
    """As gemm8 sees it, which GEMM8_CAPABILITY changes."""
    return "stream" in planner.kernel_names(device)


def family_or_all(family, device):
    """The prefix of one family of kernels, or of all where the device lacks that one."""
    return family if any(name.startswith(family) for name in planner.kernel_names(device)) else ""


def check_runs(chosen, device, **options):
    product = lru_cache(maxsize=1)(lambda case: Product(case, device))
    check_each(chosen, lambda run: product(run.case).check(run.config, **options))


def assert_table_reached(chosen, device, prefix):
    table = {name for name in planner.kernel_names(device) if name.startswith(prefix)}
    table.discard("cublaslt")  # it runs only on request, and has tests of its own
    assert table, "the kernel table is empty"
    missed = table - {run.config.kernel for run in chosen}
    assert not missed, f"no problem reaches {sorted(missed)}"
