"""Fusing a layer's steps, and overlapping one layer with the next, change no bit."""

import math
from dataclasses import dataclass
from functools import cache

import pytest
import torch

import gemm8
from support import draw, streams
from support.activity import check_each, doing
from support.compare import assert_same_bits
from support.formats import (
    ACTIVATIONS,
    BF16,
    E4M3,
    FLOATS,
    FP16,
    FP32,
    GATED,
    INT8,
    SCALINGS,
    grid_shape,
    largest,
    name_of,
)
from support.tensors import normal, uneven, weight

pytestmark = pytest.mark.usefixtures("planned_and_streamed")


def awkward_tokens(m, k, dtype, device):
    """Tokens of many sizes. From the second on, every other one has something that a quantiser treats apart."""
    x = (torch.randn(max(m, 14), k, device=device) * uneven((max(m, 14), 1), device, 2) ** 4).to(dtype)
    x[1], x[3, -1], x[5, 0], x[7, :128], x[9], x[11, 130] = 0, math.nan, math.inf, 0, math.nan, -math.inf
    x[13] = torch.finfo(dtype).smallest_normal / 4
    return x[:m]


@pytest.mark.parametrize("scaling", [*SCALINGS, "static"])
@pytest.mark.parametrize("dtype", [E4M3, INT8], ids=name_of)
def test_linear_has_the_bits_of_quantize_and_scaled_mm(device, dtype, scaling):
    # (N, K, the weight's scaling, x's type, activation)
    layers = [(139, 1040, "row", BF16, None), (2 * 70, 264, "block", FP16, "swiglu")]
    if device.type == "cuda":
        layers += [(2200, 4096, "block", BF16, None), (75, 1932, "tensor", BF16, "gelu")]
    static = uneven((1,), device, 8 / largest(dtype)) if scaling == "static" else None
    how = {"scale": static} if scaling == "static" else {"scaling": scaling}

    def check_layer(layer):
        n, k, weight_scaling, x_type, activation = layer
        w, bias = weight(n, k, device, weight_scaling, dtype), normal((n,), BF16, device)
        options = {"bias": bias, "activation": activation, "out_dtype": FP32}

        def check(m):
            x = awkward_tokens(m, k, x_type, device)
            quantized, inputs = gemm8.quantize(x, dtype=dtype, **how), {"input_scaling": how.get("scaling", "auto")}
            # A residual changes the plan.
            for residual in (None, normal((m, n // 2 if activation in GATED else n), BF16, device)):
                fused = gemm8.linear(x, w, input_scale=static, residual=residual, **inputs, **options)
                assert_same_bits(fused, gemm8.scaled_mm(quantized, w.mT, addend=residual, **options))

        check_each(range(1, 18), check)

    check_each(layers, check_layer)


def test_a_restriction_reaches_the_streaming_kernel(gpu, planned_and_streamed):
    """Without this, the tests that ask for that kernel could pass on another."""
    if planned_and_streamed != "stream":
        pytest.skip("the planner is free")
    for m in range(1, 9):
        assert gemm8.explain(weight(m, 1040, gpu), weight(139, 1040, gpu).mT).startswith("stream")


@cache
def pool(dtype, device):
    """Stored values, of which every weight of a chain is a corner."""
    side = 4352 if device.type == "cuda" else 320
    return weight(2 * side, side, device, "tensor", dtype).data


@dataclass(frozen=True)
class Link:
    function: object
    arguments: dict
    residual: int | None  # which of the last inputs is added: 0 is this link's own

    def __str__(self):
        def brief(value):
            if isinstance(value, gemm8.Quantized):
                return f"{brief(value.data)} scaled by {list(value.scale.shape)}"
            if isinstance(value, tuple):
                return f"{type(value).__name__}({', '.join(map(brief, value))})"
            return f"{name_of(value.dtype)}{list(value.shape)}" if torch.is_tensor(value) else name_of(value)

        given = (f"{name}={brief(value)}" for name, value in self.arguments.items() if value is not None)
        return f"{self.function.__name__}({', '.join(given)}, residual={self.residual})"


class Chain:
    """Random calls of `linear` and `mlp`, each of which feeds the next."""

    def __init__(self, rng, device):
        self.rng, self.device = rng, device
        self.tokens = rng.choice([1, rng.randint(1, 8), rng.randint(1, 17), rng.randint(1, 70)])
        self.dtype = rng.choice([BF16, BF16, FP16])
        self.widths = [self._width()]
        self.links = [self._link() for _ in range(rng.randint(2, 6))]

    def __str__(self):
        return "\n".join([f"{self.tokens} tokens in {name_of(self.dtype)}", *map(str, self.links)])

    def input(self):
        return normal((self.tokens, self.widths[0]), self.dtype, self.device)

    def run(self, x, after_each=lambda: None):
        """A result is freed once nothing needs it, so a later call writes memory that a queued one still reads."""
        inputs = [x]
        for link, later in zip(self.links, [*self.links[1:], None], strict=True):
            residual = None if link.residual is None else inputs[link.residual]
            inputs.insert(0, link.function(inputs[0], **link.arguments, residual=residual))
            del residual, inputs[2 if later and later.residual == 1 else 1 :]
            after_each()
        return inputs[0]

    def _width(self):
        most = pool(E4M3, self.device).shape[1] // self.rng.choice([1, 4, 8])
        unit = self.rng.choice([1, 4, 8, 16, 16, 16, 32])
        return unit * self.rng.randint(32 // unit, most // unit)

    def _weight(self, n, k, dtype, scaling):
        stored = pool(dtype, self.device)
        first = self.rng.randint(0, len(stored) - n)
        scale = uneven(grid_shape((n, k), scaling), self.device, 4 / largest(dtype) / math.sqrt(k))
        return gemm8.Quantized(stored[first : first + n, :k], scale)

    def _vector(self, size, chance):
        dtype = draw.maybe(self.rng, chance, (self.dtype, *FLOATS))
        return dtype and normal((size,), dtype, self.device)

    def _link(self):
        rng, k = self.rng, self.widths[-1]
        residual = rng.choice([None, None, 0, min(1, len(self.widths) - 1)])
        n = self._width() if residual is None else self.widths[-1 - residual]
        self.widths.append(n)
        kind = rng.choice([E4M3, E4M3, INT8]), rng.choice(["row", "row", *SCALINGS])
        is_mlp, activation = rng.random() < 0.4, draw.maybe(rng, 0.5, ("swiglu", "swiglu", *ACTIVATIONS))
        width, halves = self._width() if is_mlp else n, 2 if activation in GATED else 1
        if halves == 2 and rng.random() < 0.5:
            first = self._weight(width, k, *kind), self._weight(width, k, *kind)
        else:
            first = self._weight(halves * width, k, *kind)

        scaling = rng.choice(["auto"] * 5 + [None, *SCALINGS])
        static = 8 / largest(kind[0]) if scaling and rng.random() < 0.15 else None
        arguments = {"activation": activation, "input_scaling": scaling, "input_scale": static, "norm": self._norm(k)}
        bias, constant = self._vector(halves * width, 0.3), rng.random() < 0.6
        if not is_mlp:
            return Link(
                gemm8.linear, arguments | {"weight": first, "bias": bias, "constant_weight": constant}, residual
            )
        arguments |= {"up": first, "down": self._weight(n, width, *kind), "up_bias": bias, "hidden_scale": static}
        return Link(gemm8.mlp, arguments | {"down_bias": self._vector(n, 0.3), "constant_weights": constant}, residual)

    def _norm(self, k):
        match self.rng.choice([None, "rms", "rms", "layer"]):
            case "rms":
                return gemm8.RmsNorm(self._vector(k, 0.9))
            case "layer":
                return gemm8.LayerNorm(self._vector(k, 0.9), self._vector(k, 0.7))


def test_any_chain_has_the_same_bits_however_it_is_queued(device, case_numbers):
    """Two inputs take turns, so a kernel that reads too early finds the other's values and not the right ones."""
    told_apart = []

    def check(rng):
        chain = Chain(rng, device)
        inputs, x = (chain.input(), chain.input()), chain.input()
        streams.synchronize(device)  # as the promise of constant weights asks
        with doing(chain):
            wanted = [chain.run(each, lambda: streams.synchronize(device)).clone() for each in inputs]
            told_apart.append(not torch.equal(*wanted) and bool(wanted[0].isfinite().all()))
            with doing("queued with no wait"):
                streams.delay(device)
                assert_same_bits(chain.run(inputs[0]), wanted[0])
            replay = streams.captured(lambda: chain.run(x), device)
            for turn in (1, 0):
                with doing("in a graph"):
                    x.copy_(inputs[turn])
                    assert_same_bits(replay(), wanted[turn])
        del replay
        torch.cuda.empty_cache()  # Each graph has a pool of its own, and fifty of them take gigabytes.

    draw.for_each(case_numbers if device.type == "cuda" else case_numbers[::5], check)
    assert sum(told_apart) > len(told_apart) / 2, "most chains lose their input"
