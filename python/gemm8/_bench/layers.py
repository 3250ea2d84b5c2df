"""Chains of products: two kinds of MLP, and a decoder layer."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

import gemm8
from gemm8._bench import torch_fp8
from gemm8._bench.contest import Contender, Contest, h100_floor
from gemm8._bench.reference import Reference, activate, real, sample
from gemm8._ops.operands import Activation, Operand
from gemm8._ops.quantize import Scaling
from gemm8._timing import data

# The reference never rounds an activation. Each rounding to e4m3 adds 0.027 in quadrature, to 0.055 in a whole layer.
_TOLERANCE = 0.08
_EPS = 1e-6

_Weights = tuple[gemm8.Quantized, ...]


@functools.lru_cache(maxsize=1)  # Suites run all the token counts of one layer in a row.
def _weights(*shapes: tuple[int, int], scaling: Scaling, device: torch.device) -> list[_Weights]:
    """Copies of one set of weights, each [N, K]."""
    originals = [gemm8.quantize(data.normal_weight(*shape, device=device), scaling) for shape in shapes]
    copies = data.copies_needed(*originals)
    return list(zip(*(data.rotation(weight, copies) for weight in originals), strict=True))


def _contest(
    ours: dict[str, Callable[[int], Tensor]],
    peer: Callable[[int], Tensor],
    expected: Tensor,
    weights: list[_Weights],
    tokens: int,
) -> Contest:
    reference = Reference(expected, _TOLERANCE)
    parameters = sum(map(data.stored_bytes, weights[0]))
    return Contest(
        {variant: Contender(call, reference) for variant, call in ours.items()},
        lambda: {torch_fp8.NAME: Contender(peer, reference)},
        copies=len(weights),
        floor_us=h100_floor(parameters, 2 * tokens * parameters),
    )


def _with_and_without_promise(mlp: Callable[..., Tensor]) -> dict[str, Callable[[int], Tensor]]:
    return {"default": mlp, "constant_weights": functools.partial(mlp, constant_weights=True)}


def _exact_swiglu_mlp(x: Tensor, up: gemm8.Quantized, down: gemm8.Quantized) -> Tensor:
    return activate(x @ real(up).mT, "swiglu") @ real(down).mT


@dataclass(frozen=True)
class _Mlp:
    m: int
    k: int
    hidden: int
    activation: ClassVar[Activation]

    @property
    def name(self) -> str:
        return f"{self.m}x{self.k}x{self.hidden} {self.activation}"


class GeluMlp(_Mlp):
    """FP8 in, static tensor scales, biases."""

    activation = "gelu_tanh"

    def contest(self, device: torch.device) -> Contest:
        weights = _weights((self.hidden, self.k), (self.k, self.hidden), scaling="tensor", device=device)
        x = gemm8.quantize(data.normal(self.m, self.k, device=device), "tensor")
        up_bias, down_bias = (data.normal(size, device=device) for size in (self.hidden, self.k))
        up, down = weights[0]
        hidden = activate(sample(x) @ real(up).mT + up_bias, self.activation)
        hidden_scale = (hidden.abs().max() / torch.finfo(x.data.dtype).max).float().reshape(1, 1)

        def peer(copy: int) -> Tensor:
            up, down = weights[copy]
            return torch_fp8.gelu_mlp((x.data, x.scale), up, down, up_bias, down_bias, hidden_scale)

        ours = self.variants(x, weights, up_bias, down_bias, hidden_scale)
        return _contest(ours, peer, hidden @ real(down).mT + down_bias, weights, self.m)

    def variants(
        self, x: gemm8.Quantized, weights: list[_Weights], up_bias: Tensor, down_bias: Tensor, scale: Tensor
    ) -> dict[str, Callable[[int], Tensor]]:
        def ours(copy: int, constant_weights: bool = False) -> Tensor:
            up, down = weights[copy]
            return gemm8.mlp(
                x,
                up,
                down,
                up_bias,
                down_bias,
                activation=self.activation,
                hidden_scale=scale,
                constant_weights=constant_weights,
            )

        return _with_and_without_promise(ours)


class SwigluMlp(_Mlp):
    """bf16 in, dynamic row scales."""

    activation = "swiglu"

    def contest(self, device: torch.device) -> Contest:
        weights = _weights((2 * self.hidden, self.k), (self.k, self.hidden), scaling="row", device=device)
        x = data.normal(self.m, self.k, device=device)

        def ours(copy: int, constant_weights: bool = False) -> Tensor:
            up, down = weights[copy]
            return gemm8.mlp(x, up, down, activation=self.activation, constant_weights=constant_weights)

        def peer(copy: int) -> Tensor:
            return torch_fp8.swiglu_mlp(torch_fp8.quantize_rows(x), *weights[copy])

        expected = _exact_swiglu_mlp(sample(x), *weights[0])
        return _contest(_with_and_without_promise(ours), peer, expected, weights, self.m)


@dataclass(frozen=True)
class _LayerInputs:
    x: Tensor
    residual: Tensor
    attention_norm: Tensor
    mlp_norm: Tensor
    weights: list[_Weights]

    def layer(
        self, add_and_norm: Callable[..., Operand], attention: Callable[[Tensor], Tensor]
    ) -> Callable[[int], Tensor]:
        # Only the first call, which is the one checked, sees `residual`. Later sums stay finite: bf16 stops growing.
        running = self.residual.clone()

        def call(copy: int) -> Tensor:
            qkv, out, up, down = self.weights[copy]
            normed = add_and_norm(self.x, self.attention_norm, _EPS, residual=running)
            queries = gemm8.linear(normed, qkv, constant_weight=True)[:, : out.shape[1]]
            attended = gemm8.linear(attention(queries), out, constant_weight=True)
            normed = add_and_norm(attended, self.mlp_norm, _EPS, residual=running)
            return gemm8.mlp(normed, up, down, activation="swiglu", constant_weights=True)

        return call


@dataclass(frozen=True)
class DecoderLayer:
    """Four projections with their norms, activation and residuals. The queries stand in for attention's output."""

    model: str
    m: int
    width: int
    qkv: int
    queries: int
    hidden: int

    @property
    def name(self) -> str:
        return f"{self.model}, M {self.m}"

    def contest(self, device: torch.device) -> Contest:
        attention_shapes = (self.qkv, self.width), (self.width, self.queries)
        mlp_shapes = (2 * self.hidden, self.width), (self.width, self.hidden)
        weights = _weights(*attention_shapes, *mlp_shapes, scaling="row", device=device)
        x, residual = (data.normal(self.m, self.width, device=device) for _ in range(2))
        attention_norm, mlp_norm = (1 + data.normal(self.width, device=device) / 4 for _ in range(2))

        def peer(copy: int) -> Tensor:
            qkv, out, up, down = weights[copy]
            normed, total = torch_fp8.add_norm_quantize(x, residual, attention_norm, _EPS)
            queries = torch_fp8.linear(normed, qkv)[:, : self.queries]
            attended = torch_fp8.linear(torch_fp8.quantize_rows(queries), out)
            normed, total = torch_fp8.add_norm_quantize(attended, total, mlp_norm, _EPS)
            return torch_fp8.swiglu_mlp(normed, up, down)

        def norm(total: Tensor, weight: Tensor) -> Tensor:
            return functional.rms_norm(total, [self.width], real(weight), _EPS)

        qkv, out, up, down = weights[0]
        total = sample(x) + sample(residual)
        total += (norm(total, attention_norm) @ real(qkv).mT)[:, : self.queries] @ real(out).mT
        expected = _exact_swiglu_mlp(norm(total, mlp_norm), up, down)
        ours = self.variants(_LayerInputs(x, residual, attention_norm, mlp_norm, weights))
        return _contest(ours, peer, expected, weights, self.m)

    def variants(self, inputs: _LayerInputs) -> dict[str, Callable[[int], Tensor]]:
        return {"constant_weights": inputs.layer(gemm8.rms_norm_quantize, attention=lambda queries: queries)}


class ModelLayer(DecoderLayer):
    """As in a whole model, PyTorch's kernels break the chain: at attention alone, or at the norms too."""

    def variants(self, inputs: _LayerInputs) -> dict[str, Callable[[int], Tensor]]:
        def attention(queries: Tensor) -> Tensor:
            return queries * 1  # a kernel, where `clone` may be a copy node of the graph

        def torch_norm(x: Tensor, weight: Tensor, eps: float, *, residual: Tensor) -> Tensor:
            return functional.rms_norm(residual.add_(x), [self.width], weight, eps)

        return {
            "gemm8's norms": inputs.layer(gemm8.rms_norm_quantize, attention),
            "PyTorch's norms": inputs.layer(torch_norm, attention),
        }
