"""Grouped products, and a whole mixture-of-experts layer. Every token chooses its experts at random."""

import functools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

import gemm8
from gemm8 import Quantized, _core
from gemm8._bench.contest import Contender, Contest, h100_floor
from gemm8._bench.drawn import token_counts
from gemm8._bench.operands import TOLERANCE
from gemm8._bench.reference import Reference, activate, real, sample
from gemm8._ops.experts import ask_grouped_planner
from gemm8._ops.operands import Activation
from gemm8._ops.quantize import Scaling
from gemm8._timing import data

# The reference rounds neither the input nor the hidden layer to e4m3. Those roundings come to 0.045.
_LAYER_TOLERANCE = 0.07

# Experts, choices, width and hidden width.
_MIXTURES = {
    "Mixtral 8x7B": (8, 2, 4096, 14336),
    "Phi-3.5-MoE": (16, 2, 4096, 6400),
    "Llama 4 Scout": (16, 1, 5120, 8192),
    "OLMoE": (64, 8, 2048, 1024),
    "DeepSeek-V2-Lite": (64, 6, 2048, 1408),
    "DeepSeek-V3": (256, 8, 7168, 2048),
    "Qwen1.5-MoE": (60, 4, 2048, 1408),
    "Qwen3-30B-A3B": (128, 8, 2048, 768),
    "Qwen3-235B-A22B": (128, 8, 4096, 1536),
    "Qwen3-Next": (512, 10, 2048, 512),
    "GLM-4.5-Air": (128, 8, 4096, 1408),
    "gpt-oss-20b": (32, 4, 2880, 2880),
    "Granite 3B-A800M": (40, 8, 1536, 512),
}
_MOST_LAYER_BYTES = 1.5e9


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


def _torch_grouped_mm(a: Quantized, b: Quantized, offsets: Tensor) -> Tensor:
    scales = a.scale.squeeze(1), b.scale.squeeze(1)
    return torch._scaled_grouped_mm(
        a.data, b.data, *scales, offs=offsets, out_dtype=torch.bfloat16, use_fast_accum=True
    )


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
        return _torch_grouped_mm(self.a, self.copies[copy], self.routing.offsets)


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
    """A SwiGLU layer with bf16 in and out.

    The peer is vLLM's Triton layer, or two grouped products on sorted, quantised rows: gemm8's, or PyTorch's.
    """

    tokens: int
    scaling: Scaling  # of the weights
    experts: int
    top_k: int
    width: int
    hidden: int
    peer: Literal["bare", "torch", "triton"] = "bare"

    @property
    def name(self) -> str:
        return f"{self.tokens} tokens, {self.top_k} of {self.experts}x{self.width}x{self.hidden}, {self.scaling} scales"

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
        reference = Reference(expected, _LAYER_TOLERANCE)

        def peers() -> dict[str, Contender]:
            if self.peer == "triton":
                return {"vLLM's Triton kernel": Contender(self._triton(x, copies, routing), reference)}
            products = self._torch_products if self.peer == "torch" else self._products
            return {"two grouped products": products(x, copies, routing)}

        return Contest(
            {"default": Contender(ours, reference)},
            peers,
            copies=len(copies),
            floor_us=h100_floor(routing.bytes_read(up, down), 6 * routing.ids.numel() * self.width * self.hidden),
        )

    def _triton(self, x: Tensor, copies: list[tuple[Quantized, ...]], routing: Routing) -> Callable[[int], Tensor]:
        from vllm.model_executor.layers.fused_moe import fused_experts
        from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config

        by_rows = self.scaling == "row"
        options = {"per_act_token_quant": by_rows, "per_out_ch_quant": by_rows}
        configs = [
            fp8_w8a8_moe_quant_config(
                up.scale.contiguous(), down.scale.contiguous(), block_shape=None if by_rows else [128, 128], **options
            )
            for up, down in copies
        ]
        ids = routing.ids.int()

        def layer(copy: int) -> Tensor:
            up, down = copies[copy]
            out: Tensor = fused_experts(x, up.data, down.data, routing.weights, ids, quant_config=configs[copy])
            return out

        return layer

    def _torch_products(self, x: Tensor, copies: list[tuple[Quantized, ...]], routing: Routing) -> Contender:
        rows = gemm8.quantize(x[routing.token_of_row])
        up, down = copies[0]
        hidden = gemm8.quantize(gemm8.grouped_mm(rows, up.mT, None, None, routing.offsets, activation="swiglu"))

        def both(copy: int) -> Tensor:
            up, down = copies[copy]
            _torch_grouped_mm(rows, up.mT, routing.offsets)
            return _torch_grouped_mm(hidden, down.mT, routing.offsets)

        return Contender(both, _product_reference(hidden, down, routing, None))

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


def drawn_layers(count: int, seed: int, tokens: tuple[int, int]) -> list[MoeCase]:
    """Real models' layers, whole and split 2, 4 and 8 ways along the hidden layer, against PyTorch's products."""
    generator = random.Random(f"{seed} {tokens} experts")
    layers = [
        (experts, top_k, width, hidden // ways)
        for experts, top_k, width, hidden in _MIXTURES.values()
        for ways in (1, 2, 4, 8)
        if hidden % (16 * ways) == 0
        and hidden >= 128 * ways
        and 3 * experts * width * hidden <= _MOST_LAYER_BYTES * ways
    ]
    return [MoeCase(m, "row", *generator.choice(layers), "torch") for m in token_counts(generator, count, tokens)]
