"""Prints a digest of the bits of seeded random calls, so that `diff` compares two builds on one machine:

    python tests/python/digests.py > before.txt

It uses only what the first release has in public, so that any build since can run it. A line follows from its number
alone, and `--first NUMBER --calls 1 --plans` repeats it with its plan.
"""

import argparse
import collections
import dataclasses
import os
import random
import sys

import torch
from torch.utils._pytree import tree_leaves

import gemm8
from support import draw
from support.formats import BF16, E4M3, E5M2, EIGHT_BIT, FLOATS, FP8, FP16, FP32, GATED, INT8, MODES, SCALINGS, bits
from support.products import FIRST_AMAX
from support.tensors import ALIGNED, normal, operand, place, poisoned, uneven

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "swiglu", "geglu")
CPU_DIVISOR = 16  # of the sizes, which are chosen to fill a GPU


def digest(tensor):
    """The sum of each element's bits times an odd hash of its place, modulo 2^64. It stays on the device."""
    values = bits(tensor).flatten().long()
    factors = torch.arange(1, values.numel() + 1, device=tensor.device).mul_(0x2545F4914F6CDD1D)
    factors.bitwise_xor_(factors >> 29).mul_(0x5851F42D4C957F2D).bitwise_or_(1)
    return f"{int(values.add_(1).mul_(factors).sum()) % 2**64:016x}"


class Drawer:
    """Each of the methods in KINDS returns a function and its keyword arguments."""

    def __init__(self, number, device):
        torch.manual_seed(number)
        self.rng, self.device = random.Random(number), device

    def size(self, least, most, unit=1):
        size = int(least * (most / least) ** self.rng.random()) // (1 if self.device.type == "cuda" else CPU_DIVISOR)
        return max(1, size // unit) * unit

    def tokens(self, most=5000):
        return self.size(*self.rng.choice([(1, 65), (65, most)]))

    def width(self, least=256, most=8192):
        return self.size(least, most, self.rng.choice([16, 128]))

    def maybe(self, chance, make):
        return make() if self.rng.random() < chance else None

    def normal(self, *shape, dtype=BF16):
        return normal(shape, dtype, self.device)

    def static_scale(self, chance):
        return self.maybe(chance, lambda: uneven((1,), self.device, 0.03))

    def quantized(self, shape, scaling, dtype=E4M3):
        return gemm8.Quantized(*operand(shape, dtype, scaling, self.device, shape[-1] ** -0.5))

    def weight_format(self):
        return self.rng.choice([*SCALINGS, "row", "block"]), self.rng.choice([E4M3] * 4 + [INT8, E5M2])

    def small_product(self):
        """Any layout, batch and form of scale."""
        return self.product(draw.case(self.rng, ACTIVATIONS))

    def large_product(self):
        """Many tiles, or so few that K is split."""
        rng = self.rng
        n, k = rng.choice([(self.width(), self.width()), (self.width(64, 2048), self.width(4096, 20000))])
        case = dataclasses.replace(draw.case(rng, ACTIVATIONS), m=self.tokens(), n=n, k=k, batches=((), ()))
        if rng.random() < 0.8:
            scalings = rng.choice([("row", "row"), ("tensor", "tensor"), ("group", "block"), ("group", "group")])
            case = dataclasses.replace(case, scalings=scalings, layouts=(ALIGNED, ALIGNED), out_layout=ALIGNED)
        if rng.random() < 0.5:
            case = dataclasses.replace(case, types=(E4M3, E4M3), term_layout=ALIGNED)
        if rng.random() < 0.3:
            plain = {"bias": None, "activation": None, "addend": None, "out_scale": None, "amax": False}
            case = dataclasses.replace(case, out_type=BF16, **plain)
        if case.types[0] == FP32:  # without tensor cores, a large one would take longer than all the rest
            case = dataclasses.replace(case, m=min(case.m, 300))
        return self.product(case)

    def product(self, case):
        rng = self.rng
        case = dataclasses.replace(case, activation=case.activation and rng.choice(ACTIVATIONS))
        arguments = case.inputs(self.device)
        arguments |= draw.rephrased(rng, case, arguments)
        if case.addend == "out" or rng.random() < 0.6:
            arguments["out"] = poisoned(case.out_shape, case.out_type, self.device, case.out_layout)
        else:
            arguments["out_dtype"] = case.out_type
        if case.addend == "out":
            arguments["addend"] = arguments["out"].copy_(arguments["addend"])
        if case.amax:
            arguments["amax"] = torch.full((1,), FIRST_AMAX, device=self.device)
        if case.activation not in GATED:
            arguments["out_before_bias"] = self.maybe(0.08, lambda: poisoned(case.out_shape, BF16, self.device))
            arguments["round_before_bias"] = rng.random() < 0.08
        hints = {name: draw.maybe(rng, 0.1, [-1.0, 0.5, 1.0]) for name in ("overlap", "prefetch")}
        return gemm8.scaled_mm, arguments | hints

    def grouped_mm(self):
        rng = self.rng
        experts, rows, n, k = rng.choice([1, 3, 8, 32]), self.tokens(), self.width(64, 2048), self.width(128, 3072)
        scaling, dtype = self.weight_format()
        ends = sorted(rng.randint(0, rows) for _ in range(experts - 1))
        return gemm8.grouped_mm, {
            "a": self.quantized((rows, k), "group" if scaling in ("group", "block") else "row", dtype),
            "b": self.quantized((experts, n, k), scaling, dtype).mT,
            "scale_a": None,
            "scale_b": None,
            "offsets": torch.tensor([*ends, rng.choice([rows, rows, max([0, *ends])])], device=self.device).int(),
            "bias": self.maybe(0.3, lambda: self.normal(experts, 1, n)),
            "activation": draw.maybe(rng, 0.4, ACTIVATIONS),
            "out_dtype": rng.choice(FLOATS),
            "accumulate": rng.choice([*MODES, "precise"]),
        }

    def layer_input(self, m, k, n):
        """What `linear`, `mlp` and `moe` have in common."""
        static = self.static_scale(0.15)
        dtype = self.rng.choice([BF16, BF16, FP16])
        return {
            "x": self.normal(m, k, dtype=dtype),
            "input_scale": static,
            "input_scaling": self.rng.choice(["auto"] * 3 + ["row", "group", None]) if static is None else "auto",
            "residual": self.maybe(0.4, lambda: self.normal(m, n, dtype=dtype)),
            "out_dtype": draw.maybe(self.rng, 0.2, FLOATS),
        }

    def first_weight(self, activation, shape, weight_format):
        """With a gate, a pair or one weight of twice the rows."""
        if activation not in GATED:
            return self.quantized(shape, *weight_format)
        if self.rng.random() < 0.5:
            return tuple(self.quantized(shape, *weight_format) for _ in range(2))
        return self.quantized((*shape[:-2], 2 * shape[-2], shape[-1]), *weight_format)

    def linear(self):
        m, n, k, activation = self.tokens(), self.width(), self.width(), draw.maybe(self.rng, 0.4, ACTIVATIONS)
        arguments = self.layer_input(m, k, n) | {
            "weight": self.first_weight(activation, (n, k), self.weight_format()),
            "bias": self.maybe(0.4, lambda: self.normal(2 * n if activation in GATED else n)),
            "activation": activation,
            "constant_weight": self.rng.random() < 0.5,
        }
        if self.rng.random() < 0.15:
            arguments |= {"out_dtype": self.rng.choice(FP8), "out_scale": self.static_scale(1)}
        return gemm8.linear, arguments

    def two_layers(self, experts, m, k, hidden):
        activation, weight_format = self.rng.choice([*ACTIVATIONS, "swiglu"]), self.weight_format()
        arguments = self.layer_input(m, k, k)
        return arguments | {
            "up": self.first_weight(activation, (*experts, hidden, k), weight_format),
            "down": self.quantized((*experts, k, hidden), *weight_format),
            "activation": activation,
            "hidden_scale": self.static_scale(0.25) if arguments["input_scaling"] else None,
        }

    def mlp(self):
        k, hidden = self.width(most=4096), self.width()
        arguments = self.two_layers((), self.tokens(), k, hidden)
        up_width = 2 * hidden if arguments["activation"] in GATED else hidden
        return gemm8.mlp, arguments | {
            "up_bias": self.maybe(0.3, lambda: self.normal(up_width)),
            "down_bias": self.maybe(0.3, lambda: self.normal(k)),
            "constant_weights": self.rng.random() < 0.5,
        }

    def moe(self):
        m, experts, top_k = self.tokens(2000), self.rng.choice([4, 8, 32]), self.rng.choice([1, 2, 4])
        return gemm8.moe, self.two_layers((experts,), m, self.width(128, 2048), self.width(128, 1024)) | {
            "expert_ids": torch.randint(self.rng.choice([0, 0, -1]), experts, (m, top_k), device=self.device),
            "expert_weights": uneven((m, top_k), self.device),
        }

    def matrix(self):
        columns = self.rng.choice([self.width(), self.size(1, 20000)])
        return self.normal(self.tokens(2000), columns, dtype=self.rng.choice(FLOATS))

    def quantize(self):
        rng = self.rng
        arguments = {"x": place(self.matrix(), draw.layout(rng)), "dtype": rng.choice(EIGHT_BIT)}
        if rng.random() < 0.2:
            return gemm8.quantize, arguments | {"scale": self.static_scale(1)}
        options = {"power_of_two": rng.random() < 0.2, "amax_limit": draw.maybe(rng, 0.2, [1.5])}
        return gemm8.quantize, arguments | options | {"scaling": rng.choice(SCALINGS)}

    def rms_norm_quantize(self):
        x = self.matrix()
        return gemm8.rms_norm_quantize, {
            "x": x,
            "weight": self.normal(x.shape[1], dtype=x.dtype),
            "scaling": self.rng.choice(SCALINGS),
            "residual": self.maybe(0.5, lambda: torch.randn_like(x)),
        }

    def dequantize(self):
        q = self.quantized((self.tokens(2000), self.width()), *self.weight_format())
        return gemm8.dequantize, {"q": q, "dtype": self.rng.choice(FLOATS)}


KINDS = (
    *[Drawer.small_product] * 5,
    *[Drawer.large_product] * 7,
    *[Drawer.linear, Drawer.mlp, Drawer.grouped_mm, Drawer.quantize] * 2,
    *[Drawer.moe, Drawer.rms_norm_quantize, Drawer.dequantize],
)


def brief(value):
    if isinstance(value, gemm8.Quantized):
        return f"{brief(value.data)}*{brief(value.scale)}"
    if isinstance(value, tuple):
        return "|".join(map(brief, value))
    text = f"{value.dtype}[{'x'.join(map(str, value.shape))}]" if torch.is_tensor(value) else str(value)
    return text.removeprefix("torch.")


def outcome(function, arguments):
    """The digests of all that the call returns or writes. A refusal's words may change, so they are left out."""
    try:
        result = function(**arguments)
    except gemm8.Error as error:
        print(error, file=sys.stderr)
        return "refused"
    names = ("residual",) if function is gemm8.rms_norm_quantize else ("amax", "out_before_bias")
    written = [arguments[name] for name in names if arguments.get(name) is not None]
    return ",".join(digest(tensor) for tensor in [*tree_leaves(result), *written])


def line(number, device, plans=False):
    drawer = Drawer(number, device)
    function, arguments = KINDS[number % len(KINDS)](drawer)
    settings = {"batch_invariant": drawer.rng.random() < 0.05, "max_sms": draw.maybe(drawer.rng, 0.05, [16, 100]) or 0}
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # which the promise of constant weights needs
    given = [f"{name}={brief(v)}" for name, v in (arguments | settings).items() if torch.is_tensor(v) or v]
    with gemm8.configure(**settings):
        words = [str(number), function.__name__, outcome(function, arguments), *given]
        if plans and function in (gemm8.scaled_mm, gemm8.grouped_mm) and words[2] != "refused":
            words += ["plan:", "; ".join(gemm8.explain(**arguments).splitlines())]
    return " ".join(words)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calls", type=int, default=2000, metavar="N")
    parser.add_argument("--first", type=int, default=0, metavar="NUMBER", help="the first call's number and seed")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--plans", action="store_true", help="end each product's line with its plan")
    args = parser.parse_args()
    os.environ["GEMM8_IGNORE_TUNING"] = "1"
    counts = collections.Counter()
    for number in range(args.first, args.first + args.calls):
        text = line(number, args.device, args.plans)
        counts["refused" if text.split()[2] == "refused" else "ran"] += 1
        print(text, flush=True)
    print(f"{counts['ran']} calls ran, and {counts['refused']} were refused, with {gemm8.__file__}", file=sys.stderr)


if __name__ == "__main__":
    main()
