"""The guard against slowdowns: a sample of every GPU suite, with no peers."""

import re
from collections.abc import Sequence

from gemm8._bench.contest import Case
from gemm8._bench.layers import ModelLayer
from gemm8._bench.suites import CPU_SUITE, SUITES, Table, tables_of

QUICK_SUITE = "quick"
_ROUNDS = 20
# How many shapes each of a suite's tables gives. The numbers make the sample meet each token count of a grid.
_DEFAULT_SHAPES = 2
_SHAPES = {
    "decode": 7,
    "ragged": 12,
    "mid": 6,
    "large": 4,
    "block": 6,
    "quantize": 4,
    "batched": 3,
    "weight-only": 6,
    "four-bits": 3,
    "16-bit": 3,
    "mlp": 9,
    "layer": 6,
    "small": 6,
    "epilogue": 8,
    "invariant": 4,
    "grouped": 6,
    "train": 1,
}
_NOT_SAMPLED = (CPU_SUITE, "model", "encoders", "decoders", "layer-torch")  # The last would repeat `layer`.
_PEER_IN_TITLE = re.compile(r"(^|, )(against|over) .*")

# The suite `model` takes longer to build and compile than this whole suite, so its decoder layer stands in for it.
MODEL_LAYERS: Sequence[Case] = (
    *(ModelLayer("Llama 8B", m, width=4096, qkv=6144, queries=4096, hidden=14336) for m in (1, 16, 777)),
    *(ModelLayer("Qwen3 4B", m, width=2560, qkv=6144, queries=4096, hidden=9728) for m in (1, 8)),
)


def quick_tables(seed: int) -> list[Table]:
    tables = [Table("model, a layer among PyTorch's kernels", MODEL_LAYERS, rounds=_ROUNDS, alone=True)]
    for suite in SUITES:
        if suite not in _NOT_SAMPLED:
            for table in (each for each in tables_of(suite, seed) if each.quick):
                title = ", ".join(filter(None, [suite, _PEER_IN_TITLE.sub("", table.title)]))
                cases = _evenly_spread(table.cases, _SHAPES.get(suite, _DEFAULT_SHAPES))
                tables.append(Table(title, cases, rounds=_ROUNDS, alone=True))
    return tables


def _evenly_spread(cases: Sequence[Case], count: int) -> list[Case]:
    step = (len(cases) - 1) / max(1, count - 1)
    return [cases[index] for index in sorted({round(place * step) for place in range(count)})]
