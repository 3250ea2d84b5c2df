"""Layers that take unquantised tokens or chain products: a linear layer, two kinds of MLP, and a decoder layer."""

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
from gemm8._bench.operands import stored, weight_bytes
from gemm8._bench.reference import Reference, activate, real, sample
from gemm8._ops.operands import Activation, Operand
from gemm8._ops.quantize import Scaling
from gemm8._timing import data

# The reference never rounds an activation. Each rounding to e4m3 adds 0.027 in quadrature, to 0.055 in a whole layer.
_TOLERANCE = 0.08
_ONE_ROUNDING_TOLERANCE = 0.04
_STREAM_TOLERANCE = 0.045  # The residual stream adds to a layer's norm but not to its error, which is then 0.028.
_EPS = 1e-6

_Weights = tuple[gemm8.Quantized, ...]


@functools.lru_cache(maxsize=1)  # Suites run all the token counts of one layer in a row.
def _weights(*shapes: tuple[int, int], scaling: Scaling, device: torch.device) -> list[_Weights]:
    """Copies of one set of weights, each [N, K]."""
    originals = [gemm8.quantize(data.normal_weight(*shape, device=device), scaling) for shape in shapes]
    copies = data.copies_needed(*originals)
    return list(zip(*(data.rotation(weight, copies) for weight in originals), strict=True))


def _floor_us(weights: _Weights, tokens: int) -> float:
    parameters = sum(map(data.stored_bytes, weights))
    return h100_floor(parameters, 2 * tokens * parameters)


def _contest(
    ours: dict[str, Callable[[int], Tensor]],
    peer: Callable[[int], Tensor],
    expected: Tensor,
    weights: list[_Weights],
    tokens: int,
) -> Contest:
    reference = Reference(expected, _TOLERANCE)
    return Contest(
        {variant: Contender(call, reference) for variant, call in ours.items()},
        lambda: {torch_fp8.NAME: Contender(peer, reference)},
        copies=len(weights),
        floor_us=_floor_us(weights[0], tokens),
    )


def _with_and_without_promise(mlp: Callable[..., Tensor]) -> dict[str, Callable[[int], Tensor]]:
    return {"default": mlp, "constant_weights": functools.partial(mlp, constant_weights=True)}


def _exact_swiglu_mlp(x: Tensor, up: gemm8.Quantized, down: gemm8.Quantized) -> Tensor:
    return activate(x @ real(up).mT, "swiglu") @ real(down).mT


@dataclass(frozen=True)
class LinearCase:
    """bf16 in and out, dynamic row scales and apart, against the same layer left in bf16."""

    m: int
    n: int
    k: int
    b_type: str = "e4m3"

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}x{self.k}" + f" {self.b_type}".removeprefix(" e4m3")

    def contest(self, device: torch.device) -> Contest:
        x = data.normal(self.m, self.k, device=device)
        weight = stored(data.normal_weight(self.n, self.k, device=device), self.b_type, "row")
        weights = data.rotation(weight, data.capped_copies(weight))
        reference = Reference(
            sample(x) @ real(weight).mT, _ONE_ROUNDING_TOLERANCE * (1 if self.b_type == "e4m3" else 2**0.5)
        )
        moved = x.nbytes + int(self.n * self.k * weight_bytes(self.b_type)) + 2 * self.m * self.n

        def ours(promise: bool) -> Contender:
            return Contender(
                lambda copy: gemm8.linear(x, weights[copy], input_scaling="row", constant_weight=promise), reference
            )

        def peers() -> dict[str, Contender]:
            wide = data.rotation(real(weight).bfloat16(), len(weights))
            return {"bf16": Contender(lambda copy: functional.linear(x, wide[copy]), reference)}

        return Contest(
            {"default": ours(False), "constant_weight": ours(True)},
            peers,
            copies=len(weights),
            floor_us=h100_floor(moved, 2 * self.m * self.n * self.k),
            apart=True,
        )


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


class _LayerInputs:
    """One layer's tensors, and the ways to run it. Each way has two norms and two residual sums.

    With `norm=`, the layer takes the residual stream and returns the next. With norms of their own, each sum is part
    of the norm after it: the layer takes the stream and the last MLP's output, and returns its own MLP's.
    """

    def __init__(self, layer: "DecoderLayer", device: torch.device) -> None:
        attention_shapes = (layer.qkv, layer.width), (layer.width, layer.queries)
        mlp_shapes = (2 * layer.hidden, layer.width), (layer.width, layer.hidden)
        self.weights = _weights(*attention_shapes, *mlp_shapes, scaling="row", device=device)
        self._x, self._residual = (data.normal(layer.m, layer.width, device=device) for _ in range(2))
        self._attention_norm, self._mlp_norm = (1 + data.normal(layer.width, device=device) / 4 for _ in range(2))
        self._queries, self._foreign_attention = layer.queries, layer.foreign_attention

        def norm(total: Tensor, weight: Tensor) -> Tensor:
            return functional.rms_norm(total, [layer.width], real(weight), _EPS)

        qkv, out, up, down = self.weights[0]
        total = sample(self._x) + sample(self._residual)
        total += (norm(total, self._attention_norm) @ real(qkv).mT)[:, : layer.queries] @ real(out).mT
        mlp_output = _exact_swiglu_mlp(norm(total, self._mlp_norm), up, down)
        self._mlp_output = Reference(mlp_output, _TOLERANCE)
        self._next_stream = Reference(total + mlp_output, _STREAM_TOLERANCE)

    def with_norm_arguments(self) -> Contender:
        stream = self._x + self._residual
        attention_norm, mlp_norm = gemm8.RmsNorm(self._attention_norm, _EPS), gemm8.RmsNorm(self._mlp_norm, _EPS)

        def call(copy: int) -> Tensor:
            qkv, out, up, down = self.weights[copy]
            attended = self._attend(gemm8.linear(stream, qkv, norm=attention_norm, constant_weight=True))
            total = gemm8.linear(attended, out, residual=stream, constant_weight=True)
            return gemm8.mlp(total, up, down, activation="swiglu", norm=mlp_norm, residual=total, constant_weights=True)

        return Contender(call, self._next_stream)

    def with_own_norms(self, add_and_norm: Callable[..., Operand]) -> Contender:
        # Only the first call, which is the one checked, sees `_residual`. Later sums stay finite: bf16 stops growing.
        running = self._residual.clone()

        def call(copy: int) -> Tensor:
            qkv, out, up, down = self.weights[copy]
            normed = add_and_norm(self._x, self._attention_norm, _EPS, residual=running)
            attended = self._attend(gemm8.linear(normed, qkv, constant_weight=True))
            projected = gemm8.linear(attended, out, constant_weight=True)
            normed = add_and_norm(projected, self._mlp_norm, _EPS, residual=running)
            return gemm8.mlp(normed, up, down, activation="swiglu", constant_weights=True)

        return Contender(call, self._mlp_output)

    def compiled_peers(self) -> dict[str, Contender]:
        def call(copy: int) -> Tensor:
            qkv, out, up, down = self.weights[copy]
            normed, total = torch_fp8.add_norm_quantize(self._x, self._residual, self._attention_norm, _EPS)
            attended = self._attend(torch_fp8.linear(normed, qkv))
            projected = torch_fp8.linear(torch_fp8.quantize_rows(attended), out)
            normed, total = torch_fp8.add_norm_quantize(projected, total, self._mlp_norm, _EPS)
            return torch_fp8.swiglu_mlp(normed, up, down)

        return {torch_fp8.NAME: Contender(call, self._mlp_output)}

    def _attend(self, qkv: Tensor) -> Tensor:
        queries = qkv[:, : self._queries]
        return queries * 1 if self._foreign_attention else queries  # `clone` may be a graph's copy node, not a kernel


@dataclass(frozen=True)
class DecoderLayer:
    """Four projections with their norms, activation and residuals. The queries stand in for attention's output."""

    model: str
    m: int
    width: int
    qkv: int
    queries: int
    hidden: int
    foreign_attention: bool = False  # a PyTorch kernel copies the queries, which breaks the chain as attention does
    compiled_peer: bool = False  # instead of the floor

    @property
    def name(self) -> str:
        return f"{self.model}, M {self.m}"

    def contest(self, device: torch.device) -> Contest:
        inputs = _LayerInputs(self, device)
        return Contest(
            self.variants(inputs),
            inputs.compiled_peers if self.compiled_peer else None,
            copies=len(inputs.weights),
            floor_us=_floor_us(inputs.weights[0], self.m),
        )

    def variants(self, inputs: _LayerInputs) -> dict[str, Contender]:
        return {"constant_weights": inputs.with_norm_arguments()}


@dataclass(frozen=True)
class ModelLayer(DecoderLayer):
    """As in a whole model, PyTorch's kernels break the chain: at attention alone, or at the norms too."""

    foreign_attention: bool = True

    def variants(self, inputs: _LayerInputs) -> dict[str, Contender]:
        def torch_norm(x: Tensor, weight: Tensor, eps: float, *, residual: Tensor) -> Tensor:
            return functional.rms_norm(residual.add_(x), [self.width], weight, eps)

        return {
            "norm=": inputs.with_norm_arguments(),
            "gemm8's norms": inputs.with_own_norms(gemm8.rms_norm_quantize),
            "PyTorch's norms": inputs.with_own_norms(torch_norm),
        }
