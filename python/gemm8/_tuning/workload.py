"""Products on the tuner's own tensors, so that tuning never touches a caller's."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from itertools import cycle, islice
from typing import Any, cast

import torch
from torch import Tensor

from gemm8 import _core
from gemm8._ops import planner
from gemm8._ops.matmul import ask_planner
from gemm8._ops.operands import Accumulate, Operand, Scale, unpack
from gemm8._ops.quantize import Scaling, quantize
from gemm8._ops.quantized import FOUR_BIT_DTYPES, FOUR_BIT_FORMATS, Quantized
from gemm8._timing import data

DTYPES = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "int8": torch.int8,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
}
WEIGHT_DTYPES = DTYPES | FOUR_BIT_DTYPES
_NAMES = {dtype: name for name, dtype in WEIGHT_DTYPES.items()}
_ROW_ALIGNMENT = 16

Case = dict[str, Any]  # the key of an entry of the table


def four_bit_scales(group_size: int | None) -> str:
    """As the table names them."""
    return f"group{group_size}" if group_size else "row"


@dataclass(frozen=True)
class Layer:
    """A product, but for its number of tokens."""

    n: int  # gate and up together, if it is gated
    k: int
    a: torch.dtype = torch.float8_e4m3fn
    b: torch.dtype = torch.float8_e4m3fn
    out: torch.dtype = torch.bfloat16
    # The weight's: "row"; "group" or "block", under which the tokens' are by groups; or for 4 bits, such as "group32".
    scales: str = "row"
    gated: bool = False
    accumulate: Accumulate = "precise"
    constant_b: bool = False
    row_major: bool = False  # the weight lies as [K, N]
    batch: int = 1
    activated: bool = False  # by an activation that has no gate
    addend: bool = False

    @classmethod
    def of(cls, case: Case) -> "Layer":
        fields: Case = case | {name: WEIGHT_DTYPES[case[name]] for name in ("a", "b", "out")}
        del fields["m"]
        return cls(**fields)

    @property
    def width(self) -> int:
        return self.n // 2 if self.gated else self.n

    @property
    def term_dtype(self) -> torch.dtype:
        """Of its bias and its addend."""
        return torch.bfloat16 if self.out.itemsize == 1 else self.out

    def with_16_bit_tokens(self) -> "Layer":
        """As a model runs it. A gated result is an MLP's hidden layer, which has the tokens' type."""
        a = torch.float16 if self.out == torch.float16 else torch.bfloat16
        return replace(self, a=a, out=a if self.gated else self.out)

    def least_bytes(self, tokens: int) -> int:
        """What tuning it holds at once, at least: the weight and a copy, the tokens, and the result, in float32 too."""
        each_result = self.out.itemsize + 8 + (self.term_dtype.itemsize if self.addend else 0)
        weights, inputs = 2 * self.n * self.k * self.b.itemsize, tokens * self.k * self.a.itemsize
        return self.batch * (weights + inputs + tokens * self.width * each_result)

    def __str__(self) -> str:
        usual = asdict(Layer(self.n, self.k))
        traits = {name: value for name, value in asdict(self).items() if value != usual[name]}
        words = (name if value is True else f"{name}={_NAMES.get(value, value)}" for name, value in traits.items())
        return " ".join([f"{self.n}x{self.k}", *words])


class Workload:
    """A layer's weight, which all its token counts share."""

    def __init__(self, layer: Layer, device: torch.device) -> None:
        self.layer, self.device = layer, device
        self._generator = torch.Generator(device).manual_seed(0)  # The caller's random stream stays as it is.
        self.weight = self._random_weight().mT
        if layer.row_major:
            self.weight = _row_major(self.weight)
        self._copies: Iterator[tuple[Tensor, Scale]] | None = None

    def cold_weights(self, count: int) -> list[tuple[Tensor, Scale]]:
        """The copies of the weight that have gone unused for longest, each as (data, scale)."""
        # Not a functools.cached_property: before Python 3.12 that holds a lock, which a forked child would inherit.
        if self._copies is None:
            copies = data.rotation(self.weight, data.capped_copies(self.weight))
            self._copies = cycle([unpack("autotune", "b", copy) for copy in copies])
        return list(islice(self._copies, count))

    def product(self, tokens: int) -> "Product":
        layer = self.layer
        a = self._random(tokens, layer.a, "group" if layer.scales in ("group", "block") else "row")
        out = torch.empty((layer.batch, tokens, layer.width), dtype=layer.out, device=self.device)
        options = {
            "activation": "swiglu" if layer.gated else "gelu" if layer.activated else None,
            "bias": self._normal((layer.width,), layer.term_dtype) if layer.activated else None,
            "addend": self._normal(out.shape, layer.term_dtype) if layer.addend else None,
            "accumulate": layer.accumulate,
            "constant_b": layer.constant_b,
        }
        return Product(self, a, out, options)

    def _normal(self, shape: tuple[int, ...], dtype: torch.dtype, deviation: float = 1) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device).normal_(0, deviation, generator=self._generator)

    def _random_weight(self) -> Operand:
        layer, deviation = self.layer, max(self.layer.k, 1) ** -0.5
        if layer.b not in FOUR_BIT_FORMATS:
            return self._random(layer.n, layer.b, cast(Scaling, layer.scales), deviation)
        values = self._normal((layer.batch, layer.n, layer.k), torch.bfloat16, deviation)
        if layer.scales == "row":
            return quantize(values, "row", layer.b)
        return quantize(values, "group", layer.b, group_size=int(layer.scales.removeprefix("group")))

    def _random(self, rows: int, dtype: torch.dtype, scaling: Scaling, deviation: float = 1) -> Operand:
        """Normal values, since a GPU's speed depends on them, in rows that the kernels read in place."""
        k, eight_bit = self.layer.k, dtype.itemsize == 1
        shape = (self.layer.batch, rows, k + -k % _ROW_ALIGNMENT)
        values = self._normal(shape, torch.bfloat16 if eight_bit else dtype, deviation)
        if eight_bit:
            stored = quantize(values, scaling, dtype)
            return Quantized(stored.data[..., :k], stored.scale)
        if scaling == "row":
            return values[..., :k]
        return Quantized(values[..., :k], quantize(values, scaling).scale.fill_(1))


def _row_major(weight: Operand) -> Operand:
    return Quantized(weight.data.contiguous(), weight.scale) if isinstance(weight, Quantized) else weight.contiguous()


class Product:
    def __init__(self, workload: Workload, a: Operand, out: Tensor, options: dict[str, Any]) -> None:
        """`options` are the keywords that give a `scaled_mm` the layer's entry in the table."""
        self.workload, self._a, self._out = workload, a, out
        self._options = options | {"out": out}
        found = planner.candidates(a, workload.weight, **self._options)
        self.candidates = sorted(found, key=lambda candidate: candidate.microseconds)  # The first is the default plan.

    @property
    def case(self) -> Case | None:
        return ask_planner(_core.tuning_case, self._a, self.workload.weight, **self._options)

    def launcher(self, config: planner.Config) -> Callable[[int], None]:
        """A function that runs the plan so many times, each on another copy of the weight."""
        self.workload.cold_weights(0)  # makes them now, on this stream
        with planner.force(config):
            planned = ask_planner(_core.planned_product, self._a, self.workload.weight, **self._options)
        return lambda calls: planned.run(self.workload.cold_weights(calls))  # `self` keeps the tensors alive

    def result(self, config: planner.Config) -> Tensor:
        """In float32, with NaN wherever the plan wrote nothing."""
        launch = self.launcher(config)
        self._out.fill_(math.nan)
        launch(1)
        return self._out.to(torch.float32, copy=True)
