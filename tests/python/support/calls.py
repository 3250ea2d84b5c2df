"""A call down each path of each public function, for the tests that treat them all alike."""

import torch
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_map_only

import gemm8
from gemm8._ops.experts import routed_mm
from gemm8._ops.matmul import segment_sums
from support import streams
from support.activity import doing
from support.compare import assert_same_bits
from support.experts import Layer, expert_weight
from support.formats import BF16, E4M3, FP32, INT8, SCALINGS
from support.products import Case
from support.tensors import ALIGNED, LAYOUTS, memory_of, normal, place, uneven, weight

K, HIDDEN, N = 272, 400, 136


class Call:
    """A function with its arguments. `written` names those that it writes."""

    def __init__(self, function, written=(), **arguments):
        self.function, self.written, self.arguments = function, written, arguments
        leaves = [(keystr(path), leaf) for path, leaf in tree_flatten_with_path(arguments)[0] if torch.is_tensor(leaf)]
        self.names, self.tensors = zip(*leaves, strict=True)
        self.first_contents = [memory_of(tensor).clone() for tensor in self.tensors]
        self.device = self.tensors[0].device

    def results(self, arguments):
        """Everything that the call returns or writes."""
        returned = [leaf for leaf in tree_leaves(self.function(**arguments)) if leaf is not None]
        return returned + [arguments[name] for name in self.written]

    def run(self):
        return self.results(self.arguments)

    def reset(self):
        for tensor, contents in zip(self.tensors, self.first_contents, strict=True):
            memory_of(tensor).copy_(contents)

    def run_alone(self):
        self.reset()
        streams.synchronize(self.device)
        results = [result.clone() for result in self.run()]
        streams.synchronize(self.device)
        return results


def assert_same_results(results, wanted):
    for index, pair in enumerate(zip(results, wanted, strict=True)):
        with doing(f"in result {index}"):
            assert_same_bits(*pair)


def make(name, device, m=5):
    """Only the tensors that hold a row for each token have `m` in their shape."""

    def x(k=K, dtype=BF16):
        return normal((m, k), dtype, device)

    def vector(size):
        return normal((size,), BF16, device)

    def number(around):
        return uneven((1,), device, around)

    def product(written=(), **arguments):
        return Call(gemm8.scaled_mm, written, a=weight(m, K, device), b=weight(N, K, device).mT, **arguments)

    def repacked(**options):
        inputs = Case(m, N, K, **options).inputs(device)
        return Call(gemm8.scaled_mm, **inputs | {"scale_b": inputs["scale_b"].to(BF16)})

    def norm(k=K, written=(), **options):
        return Call(gemm8.rms_norm_quantize, written, x=x(k), weight=vector(k), **options)

    def mlp(up, dtype=E4M3, **options):
        return Call(gemm8.mlp, x=x(), up=up, down=weight(N, HIDDEN, device, dtype=dtype), **options)

    def grouped(scaling, written=(), **arguments):
        offsets = torch.tensor([m // 3, m // 3, m - 1], dtype=torch.int32, device=device)
        operands = {"a": weight(m, K, device), "b": expert_weight(3, N, K, device, scaling).mT}
        return Call(gemm8.grouped_mm, written, **operands, scale_a=None, scale_b=None, offsets=offsets, **arguments)

    def moe(**options):
        arguments = Layer(m, **options).arguments(device)
        return Call(gemm8.moe, **tree_map_only(torch.Tensor, torch.clone, arguments))

    def masked(written=(), **arguments):
        """Every row is live, since the others would hold junk."""
        a, counts = normal((3, m, K), BF16, device), torch.full((3,), m, dtype=torch.int32, device=device)
        return Call(gemm8.scaled_mm, written, a=a, b=expert_weight(3, N, K, device).mT, counts=counts, **arguments)

    def ends(*values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    def four_bits(n, k, dtype=torch.uint4, **options):
        return gemm8.quantize(normal((n, k), BF16, device, k**-0.5), "group", dtype, **options)

    makers = {
        "masked_mm": masked,
        "masked_mm_out": lambda: masked(["out"], out=normal((3, m, N), FP32, device)),
        "routed_mm": lambda: Call(
            routed_mm,
            ["out"],
            a=weight(m, K, device),
            b=expert_weight(3, N, K, device).mT,
            offsets=ends(m // 2, m),
            experts=ends(2, 0),
            out=x(N),
        ),
        "segment_sums": lambda: Call(
            segment_sums,
            a=weight(m, 384, device),
            b=weight(N, 384, device).mT,
            k_offsets=ends(128, 384),
            out_dtype=FP32,
        ),
        "quantize_4bit": lambda: Call(gemm8.quantize, x=x(), scaling="group", dtype=torch.uint4),
        "linear_4bit": lambda: Call(gemm8.linear, x=x(), weight=four_bits(N, K), bias=vector(N), residual=x(N)),
        "mlp_4bit": lambda: Call(
            gemm8.mlp, x=x(), up=four_bits(2 * HIDDEN, K, torch.int4), down=four_bits(N, HIDDEN, group_size=32)
        ),
        "scaled_mm": lambda: product(bias=vector(N), activation="gelu", addend=x(N)),
        "scaled_mm_fp8": lambda: product(["amax"], out_dtype=E4M3, out_scale=number(0.01), amax=number(1e-3)),
        "scaled_mm_out": lambda: product(["out"], out=x(N, FP32)),
        "scaled_mm_two_outputs": lambda: product(
            ["out_before_bias"], bias=vector(N), out_before_bias=x(N), round_before_bias=True, overlap=0.5, prefetch=1
        ),
        "scaled_mm_no_k": lambda: Call(gemm8.scaled_mm, bias=vector(N), a=x(0), b=normal((0, N), BF16, device)),
        "repack_a": lambda: repacked(layouts=(LAYOUTS["offset"], ALIGNED)),
        "repack_b": lambda: repacked(layouts=(ALIGNED, LAYOUTS["transposed"])),
        **{f"quantize_{each}": lambda each=each: Call(gemm8.quantize, x=x(), scaling=each) for each in SCALINGS},
        "quantize_long_rows": lambda: Call(gemm8.quantize, x=x(70_000)),
        "quantize_transposed": lambda: Call(gemm8.quantize, x=place(x(), LAYOUTS["transposed"]), dtype=INT8),
        "quantize_static": lambda: Call(gemm8.quantize, x=x(), scale=number(0.01)),
        "quantize_out": lambda: Call(gemm8.quantize, ["out"], x=x(), scale=number(0.01), out=x(K, E4M3)),
        "dequantize": lambda: Call(gemm8.dequantize, q=weight(m, K, device, "group"), dtype=BF16),
        "norm": norm,
        "norm_long_rows": lambda: norm(70_000),
        **{
            f"norm_residual_{each}": lambda each=each: norm(K, ["residual"], residual=x(), scaling=each)
            for each in SCALINGS
        },
        "linear": lambda: Call(
            gemm8.linear, x=x(), weight=weight(N, K, device, "block"), bias=vector(N), residual=x(N)
        ),
        "linear_weight_only": lambda: Call(
            gemm8.linear, x=x(), weight=weight(N, K, device, dtype=INT8), input_scaling=None
        ),
        "linear_rms_norm": lambda: Call(
            gemm8.linear, x=x(), weight=weight(N, K, device), norm=gemm8.RmsNorm(vector(K)), residual=x(N)
        ),
        "linear_weight_only_layer_norm": lambda: Call(
            gemm8.linear, x=x(), weight=weight(N, K, device), input_scaling=None, norm=gemm8.LayerNorm(None, vector(K))
        ),
        "mlp": lambda: mlp((weight(HIDDEN, K, device), weight(HIDDEN, K, device)), residual=x(N)),
        "mlp_static": lambda: mlp(
            weight(HIDDEN, K, device),
            activation="gelu",
            input_scale=number(0.02),
            hidden_scale=number(0.02),
            up_bias=vector(HIDDEN),
        ),
        "mlp_groups": lambda: mlp(weight(2 * HIDDEN, K, device), input_scaling="group"),
        "mlp_int8": lambda: mlp(weight(2 * HIDDEN, K, device, dtype=INT8), INT8, down_bias=vector(N)),
        "mlp_layer_norm": lambda: mlp(
            weight(2 * HIDDEN, K, device, "block"), norm=gemm8.LayerNorm(vector(K), vector(K)), residual=x(N)
        ),
        "grouped_mm": lambda: grouped("row", bias=vector(N), activation="swiglu"),
        "grouped_mm_out": lambda: grouped("block", ["out"], out=x(N, FP32)),
        "moe": lambda: moe(residual=BF16),
        "moe_biases": lambda: moe(biases=BF16, pair=True),
        "moe_groups": lambda: moe(scaling="block", pair=True, routing="dropped"),
    }
    return list(makers) if name is None else makers[name]()


NAMES = make(None, None)
