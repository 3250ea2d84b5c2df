"""Single products and their peers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, cast

import torch

import gemm8
from gemm8._bench.contest import Contender, Contest
from gemm8._bench.operands import DTYPES, Operands, Product
from gemm8._bench.reference import real
from gemm8._ops.operands import Operand
from gemm8._timing import data

PEER_BACKEND: Literal["cublaslt", "native"] = "cublaslt"

Peer = Callable[[Product, Operands], dict[str, Contender]]


def cublaslt(product: Product, operands: Operands, **options: Any) -> dict[str, Contender]:
    """Its first 8 algorithms, precise by default, under each kind of scale that it accepts for this shape."""
    contenders, refusals = {}, []
    for scaling, scaled in _peer_scalings(product, operands):
        try:
            algorithms = scaled.candidates(backend=PEER_BACKEND, **options)
        except gemm8.Error as refusal:
            refusals.append(str(refusal))
            continue
        for index, algorithm in enumerate(algorithms):
            name = f"cuBLASLt #{index}, {scaling} scales"
            contenders[name] = scaled.contender(algorithm.config, backend=PEER_BACKEND, **options)
    if not contenders:
        raise RuntimeError(" ".join(["cuBLASLt has no algorithm for this product.", *refusals]))
    return contenders


def torch_mm(product: Product, operands: Operands) -> dict[str, Contender]:
    """The same operands in bf16, unless they are fp32. PyTorch's default for those is not tf32."""
    name = "fp32" if product.a_type == "fp32" else "bf16"
    x = real(operands.a).to(DTYPES[name])
    weights = data.rotation(real(operands.weights[0]).to(x.dtype).mT.contiguous().mT, len(operands.weights))
    return {f"{name} torch.mm": Contender(lambda copy: torch.mm(x, weights[copy]), operands.reference)}


def plain_twin(product: Product, operands: Operands) -> dict[str, Contender]:
    """gemm8's own product with no epilogue and nothing to repack: K contiguous and cut to a multiple of 16."""
    p = product
    twin = Product(p.m, p.n, p.k // 16 * 16, p.batch, p.a_type, p.b_type, p.block_scales)
    return {f"gemm8 {twin.name}": twin.operands(operands.a.data.device).contender()}


def _peer_scalings(product: Product, operands: Operands) -> Iterator[tuple[str, Operands]]:
    """The same stored bytes throughout, since a GPU's speed depends on them."""
    if product.block_scales:
        yield ("block", Operands(operands.a, [_with_padded_scales(b) for b in operands.weights]))
        return
    yield ("tensor", Operands(_with_one_scale(operands.a), [_with_one_scale(b) for b in operands.weights]))
    if cast(gemm8.Quantized, operands.weights[0]).scale.numel() > 1:
        yield "row", operands


def _with_one_scale(operand: Operand) -> gemm8.Quantized:
    quantized = cast(gemm8.Quantized, operand)
    return gemm8.Quantized(quantized.data, quantized.scale.mean().reshape([1] * quantized.data.dim()))


def _with_padded_scales(b: Operand) -> gemm8.Quantized:
    """cuBLASLt reads block scales with K contiguous and that axis's pitch a multiple of 4."""
    quantized = cast(gemm8.Quantized, b)
    k_blocks, n_blocks = quantized.scale.shape
    padded = quantized.scale.new_zeros(n_blocks, k_blocks + -k_blocks % 4)
    return gemm8.Quantized(quantized.data, padded.mT[:k_blocks].copy_(quantized.scale))


@dataclass(frozen=True)
class ProductCase:
    product: Product
    peer: Peer = cublaslt
    decoding: bool = False  # adds `constant_b` and, unless all are apart, the runs with a kernel between products
    apart: bool = False

    @property
    def name(self) -> str:
        return self.product.name

    def contest(self, device: torch.device) -> Contest:
        return self.contest_on(self.product.operands(device))

    def contest_on(self, operands: Operands) -> Contest:
        promises = {"default": False, "constant_b": True} if self.decoding else {"default": False}
        ours = {name: operands.contender(constant_b=promise) for name, promise in promises.items()}
        for name, promise in promises.items():
            if tuned := operands.tuned_plan(constant_b=promise):
                ours["tuned" if name == "default" else f"tuned {name}"] = operands.contender(tuned, constant_b=promise)
        return Contest(
            ours,
            lambda: self.peer(self.product, operands),
            copies=len(operands.weights),
            kernel=str(operands.default_plan().config),
            floor_us=self.product.floor_us,
            apart=self.apart,
            spaced=self.decoding and not self.apart,
        )


@dataclass(frozen=True)
class InvariantCase:
    """A product with batch invariance, against itself without."""

    product: Product

    @property
    def name(self) -> str:
        return self.product.name

    def contest(self, device: torch.device) -> Contest:
        operands = self.product.operands(device)

        def multiply(copy: int) -> torch.Tensor:
            with gemm8.configure(batch_invariant=True):
                return operands.multiply(copy)

        with gemm8.configure(batch_invariant=True):
            kernel = str(operands.default_plan().config)
        return Contest(
            {"default": Contender(multiply, operands.reference)},
            lambda: {str(operands.default_plan().config): operands.contender()},
            copies=len(operands.weights),
            kernel=kernel,
            floor_us=self.product.floor_us,
        )


@dataclass(frozen=True)
class HostCase:
    """A product so small that the wall time of eager calls is the host's alone."""

    product: Product

    @property
    def name(self) -> str:
        return self.product.name

    def contest(self, device: torch.device) -> Contest:
        a = gemm8.quantize(data.normal(self.product.m, self.product.k, device=device))
        b = gemm8.quantize(data.normal_weight(self.product.n, self.product.k, device=device)).mT
        operands = Operands(a, [b])
        peers = {
            f"torch._scaled_mm, {scaling} scales": _eager_call(torch._scaled_mm, scaled)
            for scaling, scaled in _peer_scalings(self.product, operands)
        }
        ours = {"default": _eager_call(gemm8.scaled_mm, operands)}
        return Contest(ours, lambda: peers, kernel=str(operands.default_plan().config), eager=True)


def _eager_call(scaled_mm: Callable[..., torch.Tensor], operands: Operands) -> Contender:
    a, b = cast(gemm8.Quantized, operands.a), cast(gemm8.Quantized, operands.weights[0])
    arguments = (a.data, b.data, a.scale, b.scale)
    return Contender(lambda _: scaled_mm(*arguments, out_dtype=torch.bfloat16), operands.reference)
