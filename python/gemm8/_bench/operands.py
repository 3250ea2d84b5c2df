"""A product's description, and random operands for it."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

import gemm8
from gemm8._bench import tables
from gemm8._bench.contest import Contender, h100_floor
from gemm8._bench.reference import Reference, activate, real, sample
from gemm8._ops import planner
from gemm8._ops.operands import Operand
from gemm8._ops.quantize import Scaling
from gemm8._timing import data

DTYPES = {"e4m3": torch.float8_e4m3fn, "int8": torch.int8, "bf16": torch.bfloat16}
# Rounding to bf16 costs 2e-3, and a peer that splits K may round every partial sum. A lost step of K costs over 8e-2.
TOLERANCE = 1e-2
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
    activation: Literal["gelu", "gelu_tanh"] | None = None  # comes with a bias

    @property
    def types(self) -> str:
        """All that sets the product apart from others of its size."""
        traits = (
            f"{self.a_type}*{self.b_type}",
            self.block_scales and "block",
            self.row_major and "row-major",
            self.activation and f"bias+{self.activation}",
        )
        return " ".join(trait for trait in traits if trait)

    @property
    def name(self) -> str:
        size = "x".join(map(str, (*self.batch_axes, self.m, self.n, self.k)))
        return size + f" {self.types}".removeprefix(" e4m3*e4m3")

    @property
    def floor_us(self) -> float:
        a_size, b_size = DTYPES[self.a_type].itemsize, DTYPES[self.b_type].itemsize
        moved = self.m * self.k * a_size + self.n * self.k * b_size + self.m * self.n * torch.bfloat16.itemsize
        # The tensor cores take twice as long over 16-bit operands.
        return h100_floor(self.batch * moved, self.batch * 2 * self.m * self.n * self.k * a_size)

    @property
    def batch_axes(self) -> tuple[int, ...]:
        return (self.batch,) if self.batch > 1 else ()

    def operands(self, device: torch.device) -> "Operands":
        x = data.normal(*self.batch_axes, self.m, self.k, device=device)
        a = _stored(x, self.a_type, "group" if self.block_scales else "row")
        weight_shape = (*self.batch_axes, self.n, self.k)
        weights = _weights(weight_shape, self.b_type, self.block_scales, self.row_major, device)
        if self.activation is None:
            return Operands(a, weights)
        return Operands(a, weights, bias=data.normal(self.n, device=device), activation=self.activation)


def _stored(x: Tensor, type_name: str, scaling: Scaling) -> Operand:
    return x if type_name == "bf16" else gemm8.quantize(x, scaling, DTYPES[type_name])


@functools.lru_cache(maxsize=1)  # Suites run all the token counts of one weight in a row.
def _weights(
    shape: tuple[int, ...], type_name: str, block_scales: bool, row_major: bool, device: torch.device
) -> Sequence[Operand]:
    b = _stored(data.normal_weight(*shape, device=device), type_name, "block" if block_scales else "row").mT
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
        return Reference(activate(product, self._options.get("activation")), TOLERANCE)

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
