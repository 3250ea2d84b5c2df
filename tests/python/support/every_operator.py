"""A module that calls each operator of the first release. As a program, it saves the fixtures of test_exported.py.

Run it with the release whose programs are to keep loading: `python every_operator.py FOLDER`.
"""

import sys
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

import gemm8

E4M3, BF16 = torch.float8_e4m3fn, torch.bfloat16


def inputs():
    generator = torch.Generator().manual_seed(0)
    return torch.randn(4, 16, generator=generator), torch.randn(2, 16, 16, generator=generator)


class EveryOperator(torch.nn.Module):
    def forward(self, x, stack):
        ops, ids = torch.ops.gemm8, torch.arange(8).view(4, 2) % 2
        a, w, experts = gemm8.quantize(x), gemm8.quantize(stack[0]), gemm8.quantize(stack)
        grouped = (a, experts.mT, None, None, torch.tensor([1, 4]))
        amax, residual, bias = x.new_zeros(1), x.clone(), stack[1, 0]
        first = (x, None, 0.02, w.data, w.scale, None, None, bias, None)
        results = [
            gemm8.scaled_mm(a.data, w.data.mT, 0.01, w.scale.mT, bias, activation="gelu", addend=x),
            gemm8.scaled_mm(a, w.mT, amax=amax, out_dtype=E4M3, out_scale=2.0),
            gemm8.scaled_mm(a, w.mT, out=torch.empty_like(x)),
            gemm8.grouped_mm(*grouped, activation="swiglu"),
            gemm8.grouped_mm(*grouped, out=torch.empty_like(x)),
            gemm8.dequantize(gemm8.quantize(x, scale=0.02)),
            gemm8.quantize(x, scale=0.02, out=torch.empty_like(x, dtype=E4M3)),
            gemm8.rms_norm_quantize(x, bias),
            gemm8.rms_norm_quantize(x, bias, residual=residual),
            gemm8.linear(x, w, bias, residual=x),
            gemm8.mlp(x, (w, w), w, (bias, bias), bias, hidden_scale=0.5),
            gemm8.moe(x, (experts, experts), experts, ids, x[:, :2], residual=x),
            # Modules and training call these.
            ops.module_linear(*first, "auto", "relu", None, BF16, None, None),
            ops.module_mlp(*first, w.data, w.scale, None, "auto", "relu", None, None, x, BF16),
            ops.quantize_both_ways(x, "row", E4M3, False, True, True, True, None),
            ops.quantize_both_ways_amax(x, "tensor", E4M3, False, True, True, False, x.new_ones(1, 1), amax),
        ]
        return [*tree_leaves(results), amax, residual]


def schemas():
    names = sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith("gemm8::"))
    return [str(torch._C._get_schema(name, "")) for name in names]


if __name__ == "__main__":
    import gemm8.training  # which defines operators too

    program = torch.export.export(EveryOperator(), inputs())
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this file's path.
    torch.export.save(program, Path(sys.argv[1]) / f"exported-{gemm8.__version__}.pt2")
    (Path(sys.argv[1]) / f"schemas-{gemm8.__version__}.txt").write_text("\n".join(schemas()) + "\n", "utf-8")
