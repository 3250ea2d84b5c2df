"""Grouped products, and a whole mixture-of-experts layer. Every token chooses its experts at random."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import gemm8
from gemm8 import Quantized, _core
from gemm8._bench.contest import Contender, Contest, h100_floor
from gemm8._bench.operands import TOLERANCE
from gemm8._bench.reference import Reference, activate, real, sample
from gemm8._ops.experts import ask_grouped_planner
from gemm8._ops.operands import Activation
from gemm8._ops.quantize import Scaling
from gemm8._timing import data

# The reference rounds neither the input nor the hidden layer to e4m3. Those roundings come to 0.045.
_LAYER_TOLERANCE = 0.07


class Routing:
    def __init__(self, tokens: int, experts: int, top_k: int, device: torch.device) -> None:
        scores, self.ids = torch.rand(tokens, experts, device=device).topk(top_k)
        self.weights = scores.softmax(-1)
        self.expert_of_row, choices = self.ids.flatten().sort(stable=True)
        self.token_of_row = choices // top_k
        sizes = self.expert_of_row.bincount(minlength=experts)
        self.offsets = sizes.cumsum(0, dtype=torch.int32)
        self._chosen_experts = int(sizes.count_nonzero())

    def bytes_read(self, *weights: Quantized) -> int:
        return self._chosen_experts * sum(weight.data[0].nbytes for weight in weights)

    def rotation(self, *weights: Quantized) -> list[tuple[Quantized, ...]]:
        """Enough copies that the chosen experts alone always come from memory."""
        copies = math.ceil(data.ROTATION_BYTES / self.bytes_read(*weights))
        return list(zip(*(data.rotation(weight, copies) for weight in weights), strict=True))


@functools.lru_cache(maxsize=2)  # Suites run all the token counts of one layer in a row.
def _weight(*shape: int, scaling: Scaling, device: torch.device) -> Quantized:
    return gemm8.quantize(data.normal_weight(*shape, device=device), scaling)


def _expert(weight: Quantized, index: int) -> Tensor:
    return real(Quantized(weight.data[index], weight.scale[index]))


def _exact_sums(x: Tensor, ids: Tensor, weights: Tensor, expert: Callable[[Tensor, int], Tensor]) -> Tensor:
    """For each row of `x`, the weighted sum of `expert(row, id)` over its ids."""
    terms = [(weights * (ids == index)).sum(1, keepdim=True) * expert(x, int(index)) for index in ids.unique().tolist()]
    return torch.stack(terms).sum(0)


def _product_reference(a: Quantized, weight: Quantized, routing: Routing, activation: Activation | None) -> Reference:
    def product(rows: Tensor, index: int) -> Tensor:
        return activate(rows @ _expert(weight, index).mT, activation)

    ids = sample(routing.expert_of_row[:, None])
    return Reference(_exact_sums(sample(a), ids, torch.ones_like(ids), product), TOLERANCE)


class GroupedProduct:
    def __init__(self, a: Quantized, weight: Quantized, routing: Routing) -> None:
        self.a, self.routing = a, routing
        self.copies = [copy.mT for (copy,) in routing.rotation(weight)]
        self.reference = _product_reference(a, weight, routing, None)

    def ours(self, copy: int) -> Tensor:
        return gemm8.grouped_mm(self.a, self.copies[copy], None, None, self.routing.offsets)

    def candidates(self) -> list[_core.Candidate]:
        return ask_grouped_planner(_core.grouped_candidates, self.a, self.copies[0], offsets=self.routing.offsets)

    def peer(self, copy: int) -> Tensor:
        a, b = self.a, self.copies[copy]
        scales = a.scale.squeeze(1), b.scale.squeeze(1)
        return torch._scaled_grouped_mm(
            a.data, b.data, *scales, offs=self.routing.offsets, out_dtype=torch.bfloat16, use_fast_accum=True
        )


@dataclass(frozen=True)
class GroupedCase:
    """Row scales and precise accumulation, against PyTorch's fast mode."""

    tokens: int
    experts: int
    top_k: int
    n: int
    k: int

    @property
    def name(self) -> str:
        return f"{self.tokens} tokens, {self.top_k} of {self.experts}, {self.n}x{self.k}"

    def product(self, device: torch.device) -> GroupedProduct:
        routing = Routing(self.tokens, self.experts, self.top_k, device)
        a = gemm8.quantize(data.normal(self.tokens, self.k, device=device)[routing.token_of_row])
        return GroupedProduct(a, _weight(self.experts, self.n, self.k, scaling="row", device=device), routing)

    def contest(self, device: torch.device) -> Contest:
        product, rows = self.product(device), self.tokens * self.top_k
        moved = product.routing.bytes_read(product.copies[0]) + rows * (self.k + self.n * torch.bfloat16.itemsize)
        return Contest(
            {"default": Contender(product.ours, product.reference)},
            lambda: {"torch._scaled_grouped_mm": Contender(product.peer, product.reference)},
            copies=len(product.copies),
            kernel=str(min(product.candidates(), key=lambda candidate: candidate.microseconds).config),
            floor_us=h100_floor(moved, 2 * rows * self.n * self.k),
        )


@dataclass(frozen=True)
class MoeCase:
    """A SwiGLU layer with bf16 in and out. The peer is its two grouped products, on sorted, quantised rows."""

    tokens: int
    scaling: Scaling  # of the weights
    experts: int
    top_k: int
    width: int
    hidden: int

    @property
    def name(self) -> str:
        return f"{self.tokens} tokens, {self.scaling} scales"

    def contest(self, device: torch.device) -> Contest:
        routing = Routing(self.tokens, self.experts, self.top_k, device)
        up = _weight(self.experts, 2 * self.hidden, self.width, scaling=self.scaling, device=device)
        down = _weight(self.experts, self.width, self.hidden, scaling=self.scaling, device=device)
        copies = routing.rotation(up, down)
        x = data.normal(self.tokens, self.width, device=device)

        def ours(copy: int) -> Tensor:
            up, down = copies[copy]
            return gemm8.moe(x, up, down, routing.ids, routing.weights)

        def mlp(rows: Tensor, index: int) -> Tensor:
            return activate(rows @ _expert(up, index).mT, "swiglu") @ _expert(down, index).mT

        expected = _exact_sums(sample(x), sample(routing.ids), sample(routing.weights), mlp)
        return Contest(
            {"default": Contender(ours, Reference(expected, _LAYER_TOLERANCE))},
            lambda: {"two grouped products": self._products(x, copies, routing)},
            copies=len(copies),
            floor_us=h100_floor(routing.bytes_read(up, down), 6 * routing.ids.numel() * self.width * self.hidden),
        )

    def _products(self, x: Tensor, copies: list[tuple[Quantized, ...]], routing: Routing) -> Contender:
        def multiply(a: Quantized, weight: Quantized, activation: Activation | None = None) -> Tensor:
            return gemm8.grouped_mm(a, weight.mT, None, None, routing.offsets, activation=activation)

        scaling: Scaling = "group" if self.scaling == "block" else "row"
        up, down = copies[0]
        rows = gemm8.quantize(x[routing.token_of_row], scaling)
        wide_hidden = multiply(rows, up, "swiglu")
        hidden = gemm8.quantize(wide_hidden, scaling)
        _product_reference(rows, up, routing, "swiglu").check("the up product", wide_hidden)

        def both(copy: int) -> Tensor:
            up, down = copies[copy]
            multiply(rows, up, "swiglu")
            return multiply(hidden, down)

        return Contender(both, _product_reference(hidden, down, routing, None))
