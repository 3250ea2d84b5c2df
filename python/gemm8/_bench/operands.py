"""A product's description, and random operands for it."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import gemm8
from gemm8._bench import tables
from gemm8._bench.contest import Contender, h100_floor
from gemm8._bench.reference import Reference, activate, real, sample
from gemm8._ops import planner
from gemm8._ops.activations import is_gated
from gemm8._ops.operands import Activation, Operand
from gemm8._ops.quantize import Scaling
from gemm8._ops.quantized import FOUR_BIT_DTYPES
from gemm8._timing import data

DTYPES = {"e4m3": torch.float8_e4m3fn, "int8": torch.int8, "bf16": torch.bfloat16, "fp32": torch.float32}
# Each one's format and group size.
FOUR_BITS = {
    "int4": ("int4", 128),
    "uint4": ("uint4", 128),
    "int4-32": ("int4", 32),
    "mxfp4": ("e2m1", 32),
    "nvfp4": ("e2m1", 16),
}
# Rounding to bf16 costs 2e-3, and a peer that splits K may round every partial sum. A lost step of K costs over 8e-2.
TOLERANCE = 1e-2
_E4M3_TOLERANCE = 0.04  # Rounding to e4m3 costs 0.027 on average, and more where a few large outputs decide the norm.
_E4M3_OUT_SCALE = 1 / 16  # holds outputs up to 28
_TUNED = ", tuned)"  # how `explain` marks a plan from the table


@dataclass(frozen=True)
class Product:
    m: int
    n: int
    k: int
    batch: int = 1
    a_type: str = "e4m3"
    b_type: str = "e4m3"
    block_scales: bool = False  # group x block, instead of row x row
    row_major: bool = False  # b has N contiguous
    activation: Activation | None = None  # with a gate, n counts the gate's columns too
    bias: bool = False
    addend: bool = False  # a residual of the output's shape, in bf16 or, for an fp32 output, in fp32
    out: str = "bf16"  # e4m3 has a static scale

    @property
    def gated(self) -> bool:
        return is_gated(self.activation)

    @property
    def out_width(self) -> int:
        return self.n // 2 if self.gated else self.n

    @property
    def addend_dtype(self) -> torch.dtype:
        return torch.float32 if self.out == "fp32" else torch.bfloat16

    @property
    def types(self) -> str:
        """All that sets the product apart from others of its size."""
        traits = (
            f"{self.a_type}*{self.b_type}",
            self.block_scales and "block",
            self.row_major and "row-major",
            "+".join(step for step in (self.bias and "bias", self.activation, self.addend and "residual") if step),
            self.out != "bf16" and f"to {self.out}",
        )
        return " ".join(trait for trait in traits if trait)

    @property
    def name(self) -> str:
        size = "x".join(map(str, (*self.batch_axes, self.m, self.n, self.k)))
        return size + f" {self.types}".removeprefix(" e4m3*e4m3")

    @property
    def floor_us(self) -> float:
        a_size, b_size = DTYPES[self.a_type].itemsize, weight_bytes(self.b_type)
        out_size = DTYPES[self.out].itemsize + self.addend * self.addend_dtype.itemsize
        moved = self.m * self.k * a_size + self.n * self.k * b_size + self.m * self.out_width * out_size
        # The tensor cores take twice as long over 16-bit operands.
        return h100_floor(int(self.batch * moved), self.batch * 2 * self.m * self.n * self.k * a_size)

    @property
    def batch_axes(self) -> tuple[int, ...]:
        return (self.batch,) if self.batch > 1 else ()

    def operands(self, device: torch.device) -> "Operands":
        x = data.normal(*self.batch_axes, self.m, self.k, device=device)
        a = stored(x, self.a_type, "group" if self.block_scales else "row")
        weight_shape = (*self.batch_axes, self.n, self.k)
        weights = _weights(weight_shape, self.b_type, self.block_scales, self.row_major, device)
        return Operands(a, weights, **self._output_options(device))

    def _output_options(self, device: torch.device) -> dict[str, Any]:
        options: dict[str, Any] = {}
        if self.bias:
            options["bias"] = data.normal(self.n, device=device)
        if self.activation:
            options["activation"] = self.activation
        if self.addend:
            addend = data.normal(*self.batch_axes, self.m, self.out_width, device=device)
            options["addend"] = addend.to(self.addend_dtype)
        if self.out != "bf16":
            options["out_dtype"] = DTYPES[self.out]
        if self.out == "e4m3":
            options["out_scale"] = torch.full((1,), _E4M3_OUT_SCALE, device=device)
        return options


def weight_bytes(type_name: str) -> float:
    """For each element. With 4 bits, the scales are no longer negligible."""
    if type_name not in FOUR_BITS:
        return DTYPES[type_name].itemsize
    name, group_size = FOUR_BITS[type_name]
    return 0.5 + {"int4": 2, "uint4": 3, "e2m1": 1}[name] / group_size


def stored(x: Tensor, type_name: str, scaling: Scaling) -> Operand:
    if type_name in FOUR_BITS:
        name, group_size = FOUR_BITS[type_name]
        return gemm8.quantize(x, "group", FOUR_BIT_DTYPES[name], group_size=group_size)
    dtype = DTYPES[type_name]
    return x.to(dtype) if dtype.itemsize > 1 else gemm8.quantize(x, scaling, dtype)


@functools.lru_cache(maxsize=1)  # Suites run all the token counts of one weight in a row.
def _weights(
    shape: tuple[int, ...], type_name: str, block_scales: bool, row_major: bool, device: torch.device
) -> Sequence[Operand]:
    b = stored(data.normal_weight(*shape, device=device), type_name, "block" if block_scales else "row").mT
    if row_major:
        b = b.contiguous() if isinstance(b, Tensor) else gemm8.Quantized(b.data.contiguous(), b.scale)
    return data.rotation(b, data.copies_needed(b))


class Operands:
    """The arguments of `scaled_mm`, with copies of `b`. The methods take more of its keyword arguments."""

    def __init__(self, a: Operand, weights: Sequence[Operand], **options: Any) -> None:
        self.a, self.weights, self._options = a, weights, options

    @functools.cached_property
    def reference(self) -> Reference:
        product = sample(self.a) @ real(self.weights[0]) + self._options.get("bias", 0)
        rows = activate(product, self._options.get("activation"))
        if "addend" in self._options:
            rows = rows + sample(self._options["addend"])
        if "out_scale" in self._options:
            return Reference(rows / self._options["out_scale"], _E4M3_TOLERANCE)
        return Reference(rows, TOLERANCE)

    def multiply(self, copy: int, config: planner.Config | None = None, **options: Any) -> Tensor:
        with _planned_as(config):
            return gemm8.scaled_mm(self.a, self.weights[copy], **self._options, **options)

    def contender(self, config: planner.Config | None = None, **options: Any) -> Contender:
        return Contender(functools.partial(self.multiply, config=config, **options), self.reference)

    def candidates(self, **options: Any) -> list[planner.Candidate]:
        return planner.candidates(self.a, self.weights[0], **self._options, **options)

    def explain(self, config: planner.Config | None = None, **options: Any) -> str:
        with _planned_as(config):
            return gemm8.explain(self.a, self.weights[0], **self._options, **options)

    def allows(self, config: planner.Config, **options: Any) -> bool:
        try:
            self.explain(config, **options)
        except gemm8.Error:
            return False
        return True

    def default_plan(self, **options: Any) -> planner.Candidate:
        """The candidate that a user gets."""
        default = self.explain(**options)
        for candidate in sorted(self.candidates(**options), key=lambda candidate: candidate.microseconds):
            if self.explain(candidate.config, **options) == default:
                return candidate
        raise RuntimeError(f"the default plan is not among the planner's candidates: {default}")

    def tuned_plan(self, **options: Any) -> planner.Config | None:
        """The plan in the user's tuning table, if it has one."""
        with tables.users_plans():
            plan = self.explain(**options)
        if _TUNED not in plan:
            return None
        configs = (candidate.config for candidate in self.candidates(**options))
        return next(config for config in configs if self.explain(config, **options) == plan.replace(_TUNED, ")"))


def _planned_as(config: planner.Config | None) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if config is None else planner.force(config)
