"""Converted layers so small that the wall time of their calls is the host's alone."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import gemm8
from gemm8._bench import torch_fp8
from gemm8._bench.contest import Contender, Contest
from gemm8._bench.reference import Reference, real, sample
from gemm8._timing import data

_TOLERANCE = 0.05  # The weight and the input are each rounded to e4m3.
_WIDTH = 256
# So many that the cost of entering compiled code, which both sides pay once, hides little of the layers' own.
_LAYERS = 32


class _Layers(nn.ModuleList):
    def forward(self, x: Tensor) -> list[Tensor]:
        return [layer(x) for layer in self]


@dataclass(frozen=True)
class ModuleHostCase:
    """Unfused layers on one input, against the same `torch.nn.Linear`s in bf16."""

    tokens: int
    bias: bool
    compiled: bool
    layers: int = _LAYERS

    @property
    def name(self) -> str:
        return f"M {self.tokens}, {'a' if self.bias else 'no'} bias, {'compiled' if self.compiled else 'eager'}"

    def contest(self, device: torch.device) -> Contest:
        original = _Layers(nn.Linear(_WIDTH, _WIDTH, self.bias, device, torch.bfloat16) for _ in range(self.layers))
        converted = gemm8.convert(copy.deepcopy(original.requires_grad_(False)), fuse=False, report=None)
        x, last = data.normal(self.tokens, _WIDTH, device=device), original.get_submodule(str(self.layers - 1))
        weight, *bias = map(real, last.parameters())
        reference = Reference(sample(x) @ weight.mT + sum(bias), _TOLERANCE)
        torch.compiler.reset()

        def contender(model: nn.Module) -> Contender:
            run = torch.compile(model, fullgraph=True, backend=torch_fp8.COMPILER) if self.compiled else model
            return Contender(torch.no_grad()(lambda _copy: run(x)[-1]), reference)

        return Contest({"convert": contender(converted)}, lambda: {"bf16": contender(original)}, eager=True)
