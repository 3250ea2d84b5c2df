"""A call of `linear` or `mlp` described by plain values, and its check against the same steps in float64."""

from dataclasses import dataclass, replace

import torch

import gemm8
from support import draw, four_bits, reference, streams
from support.activity import check_each, doing
from support.compare import assert_same_bits, assert_within
from support.formats import ACTIVATIONS, BF16, E4M3, EIGHT_BIT, FLOATS, FP16, FP32, GATED, INT8, SCALINGS, largest
from support.four_bits import real
from support.tensors import ALIGNED, Brief, Layout, memory_of, normal, place, uneven, weight

NORMS = {"rms": reference.rms_norm, "layer": reference.layer_norm}


@dataclass(frozen=True)
class LayerCase(Brief):
    tokens: tuple  # all the axes of x but K
    k: int
    n: int = 75
    hidden: int | None = None  # makes it an MLP
    norm: str | None = "rms"
    norm_weight: torch.dtype | None = BF16
    norm_bias: torch.dtype | None = BF16  # which only a layer norm has
    eps: float = 1e-5
    x_type: torch.dtype = BF16
    deviation: float = 3  # of x; each token has between half and twice this, and the same for the mean
    mean: float = 1
    weight_type: torch.dtype | four_bits.Format | None = E4M3  # None is x's type
    scaling: str = "row"
    input_scaling: str | None = "auto"  # or "static"
    activation: str | None = None
    pair: bool = False  # a gated weight is two tensors
    bias: torch.dtype | None = None
    residual: torch.dtype | None = None
    out_type: torch.dtype = FP32
    constant: bool = False
    layout: Layout = ALIGNED  # of x and the residual
    norm_layout: Layout = ALIGNED

    @property
    def function(self):
        return gemm8.linear if self.hidden is None else gemm8.mlp

    @property
    def has_four_bits(self):
        return isinstance(self.weight_type, four_bits.Format)

    @property
    def quantized_type(self):
        """What the tokens are quantised to, if they are."""
        if self.weight_type is None or self.input_scaling in (None, self.has_four_bits and "auto"):
            return None
        return INT8 if self.weight_type == INT8 else E4M3

    def arguments(self, device):
        def placed(shape, dtype, layout=ALIGNED):
            return dtype and place(normal(shape, dtype, device), layout)

        def stored(rows, k):
            if self.weight_type is None:
                return normal((rows, k), self.x_type, device, max(k, 1) ** -0.5)
            if self.has_four_bits:
                return four_bits.weight((rows, k), self.weight_type, device)
            return weight(rows, k, device, self.scaling, self.weight_type)

        def static_scale():
            """Some values saturate."""
            is_static = self.input_scaling == "static" and self.quantized_type
            return uneven((1,), device, 4 / largest(self.quantized_type)) if is_static else None

        deviations, means = (uneven((*self.tokens, 1), device, around) for around in (self.deviation, 1))
        x = torch.randn((*self.tokens, self.k), device=device) * deviations + means * self.mean
        gain, shift = (placed((self.k,), dtype, self.norm_layout) for dtype in (self.norm_weight, self.norm_bias))
        norms = {"rms": gemm8.RmsNorm(gain, self.eps), "layer": gemm8.LayerNorm(gain, shift, self.eps)}
        static = "tensor" if self.has_four_bits else "auto"
        arguments = {
            "x": place(x.to(self.x_type), self.layout),
            "norm": norms.get(self.norm),
            "input_scaling": static if self.input_scaling == "static" else self.input_scaling,
            "input_scale": static_scale(),
            "activation": self.activation,
            "residual": placed((*self.tokens, self.n), self.residual, self.layout),
            "out_dtype": self.out_type,
        }
        width, halves = self.n if self.hidden is None else self.hidden, 2 if self.activation in GATED else 1
        is_pair = self.pair and halves == 2
        first = (stored(width, self.k), stored(width, self.k)) if is_pair else stored(halves * width, self.k)
        first_bias = placed((halves * width,), self.bias)
        if self.hidden is None:
            return arguments | {"weight": first, "bias": first_bias, "constant_weight": self.constant}
        arguments |= {"up": first, "up_bias": first_bias, "hidden_scale": static_scale()}
        arguments |= {"down": stored(self.n, width), "down_bias": placed((self.n,), self.bias)}
        return arguments | {"constant_weights": self.constant}

    def expected(self, arguments):
        tokens = self._multiplied_tokens(arguments)
        if self.hidden is None:
            sums = tokens.times(real(arguments["weight"]).mT).plus(arguments["bias"]).activated(self.activation)
        else:
            hidden = tokens.times(real(arguments["up"]).mT).plus(arguments["up_bias"]).activated(self.activation)
            hidden = self._multiplied_hidden_layer(hidden.stored_as(self.x_type), arguments["hidden_scale"])
            sums = hidden.times(real(arguments["down"]).mT).plus(arguments["down_bias"])
        return sums.plus(arguments["residual"]).stored_as(self.out_type)

    def check(self, device):
        """Returns the checked result."""
        with doing(self):
            arguments = self.arguments(device)
            before = memory_of(arguments["x"]).clone()
            if self.constant:
                streams.synchronize(device)
            out = self.function(**arguments)
            assert out.dtype == self.out_type
            assert_within(out, self.expected(arguments))
            with doing("in the memory of x"):
                assert_same_bits(memory_of(arguments["x"]), before)
        return out

    @property
    def _dynamic_scaling(self):
        if self.input_scaling != "auto":
            return self.input_scaling
        return "group" if self.scaling in ("group", "block") else "row"

    def _multiplied_tokens(self, arguments):
        x, norm, scale = arguments["x"], arguments["norm"], arguments["input_scale"]
        normed = NORMS[self.norm](x, *norm) if norm else reference.Expected.within(x.double())
        if self.quantized_type is None:
            return normed.rounded_to(self.x_type)
        if scale is None:
            return normed.rounded_by(self._dynamic_scaling, self.quantized_type)
        return normed.rounded_to(self.quantized_type, scale.double())

    def _multiplied_hidden_layer(self, hidden, scale):
        if self.quantized_type is None:
            return hidden
        if scale is None:
            return hidden.requantized_by(self._dynamic_scaling, self.quantized_type)
        return hidden.requantized(self.quantized_type, scale.double())


def check_layers(cases, device):
    check_each(cases, lambda case: case.check(device))


def drawn_layer(rng):
    """Half have few tokens and a K of whole 16 bytes, as decoding does."""
    decoding, is_mlp, x_type = rng.random() < 0.5, rng.random() < 0.4, rng.choice([BF16, *FLOATS])
    # Neither the mean nor eps may make the tokens all alike, or a few sums that cancel would decide a norm-wise bound.
    deviation = rng.choice([0.01, 1, 3])
    return LayerCase(
        tokens=(rng.randint(1, 17),) if decoding else (*draw.batches(rng)[0][:2], draw.size(rng, 150) % 151),
        k=8 * rng.randint(1, 260) if decoding else draw.size(rng, 1200),
        n=draw.size(rng, 300),
        hidden=draw.size(rng, 300) if is_mlp else None,
        norm=rng.choice([*NORMS, *NORMS, None]),
        norm_weight=draw.maybe(rng, 0.8, FLOATS),
        norm_bias=draw.maybe(rng, 0.6, FLOATS),
        eps=deviation**2 * rng.choice([1e-12, 1e-6, 0.5]),
        x_type=x_type,
        deviation=deviation,
        mean=deviation * rng.choice([0, 0.3, -1]),
        weight_type=rng.choice([E4M3, E4M3, *EIGHT_BIT, None]),
        scaling=rng.choice(SCALINGS),
        input_scaling=rng.choice(["auto", "auto", "static", *SCALINGS, "auto" if x_type == FP32 else None]),
        activation=draw.maybe(rng, 0.5, ACTIVATIONS),
        pair=rng.random() < 0.5,
        bias=draw.maybe(rng, 0.4, FLOATS),
        residual=draw.maybe(rng, 0.4, FLOATS),
        out_type=rng.choice(FLOATS),
        constant=rng.random() < 0.3,
        layout=draw.layout(rng),
        norm_layout=draw.layout(rng),
    )


def drawn_four_bit_layer(rng):
    return replace(
        drawn_layer(rng),
        x_type=rng.choice([BF16, BF16, FP16]),
        weight_type=rng.choice(four_bits.FORMATS),
        input_scaling=rng.choice(["auto", "auto", "auto", None, "row", "row", "tensor", "static"]),
    )
