"""Forward and backward of one training layer, casts included."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gemm8 import training
from gemm8._bench import torch_fp8
from gemm8._bench.contest import Contender, Contest, h100_floor
from gemm8._bench.reference import Reference, real, sample
from gemm8._timing import data
from gemm8.training._recipe import E4M3, RecipeName, find_recipe

# The reference rounds nothing. An e4m3 operand adds 0.027 in quadrature, and an e5m2 one 0.053.
_TOLERANCE = 0.07

# For one copy of the weight: the output, the input's gradient and the weight's.
_Step = Callable[[int], Sequence[Tensor]]


@dataclass(frozen=True)
class TrainingCase:
    """A bf16 layer with no bias. The peer is compiled PyTorch FP8 with the one recipe given, or else bf16."""

    m: int
    n: int
    k: int
    recipes: tuple[RecipeName, ...]
    against_bf16: bool = False

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    def contest(self, device: torch.device) -> Contest:
        x, grad = (data.normal(self.m, width, device=device) for width in (self.k, self.n))
        weight = data.normal_weight(self.n, self.k, device=device)
        weights = data.rotation(weight, data.copies_needed(weight))
        factors = (x, weight.mT), (grad, weight), (grad.mT, x)
        references = [Reference(sample(a) @ real(b), _TOLERANCE) for a, b in factors]

        def contender(name: str, step: _Step) -> Contender:
            """The contest checks the last result, and this the other two."""
            for reference, result in zip(references[:-1], step(0), strict=False):
                reference.check(name, result)
            return Contender(lambda copy: step(copy)[-1], references[-1])

        def peers() -> dict[str, Contender]:
            if self.against_bf16:
                return {"bf16": contender("bf16", _layer_step(x, weights, grad, None))}
            (recipe,) = self.recipes
            return {torch_fp8.NAME: contender(torch_fp8.NAME, lambda copy: _torch_step(x, weights[copy], grad, recipe))}

        return Contest(
            {recipe: contender(recipe, _layer_step(x, weights, grad, recipe)) for recipe in self.recipes},
            peers,
            copies=len(weights),
            floor_us=h100_floor(2 * (x.nbytes + weight.nbytes + grad.nbytes), 6 * self.m * self.n * self.k),
        )


def _layer_step(x: Tensor, weights: Sequence[Tensor], grad: Tensor, recipe: RecipeName | None) -> _Step:
    layers = [nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta") for weight in weights]
    for layer, weight in zip(layers, weights, strict=True):
        layer.weight = nn.Parameter(weight)
        if recipe is not None:
            training.convert(layer, recipe)

    def step(copy: int) -> Sequence[Tensor]:
        leaf = x.detach().requires_grad_()
        out = layers[copy](leaf)
        return out.detach(), *torch.autograd.grad(out, (leaf, layers[copy].weight), grad)

    step(0)  # The copy that is checked gets its delayed scales.
    return step


def _torch_cast(x: Tensor, dtype: torch.dtype, amax: Tensor) -> torch_fp8.Scaled:
    largest = torch.finfo(dtype).max
    scale = amax.float().clamp(min=1e-12) / largest
    return (x.float() * scale.reciprocal()).clamp(-largest, largest).to(dtype), scale


@torch_fp8.compiled
def _torch_both_ways(x: Tensor, dtype: torch.dtype, by_row: bool) -> tuple[torch_fp8.Scaled, torch_fp8.Scaled]:
    """One graph, so that the compiler may share the reads. The weight too is cast only once a step."""
    rows, row_scale = _torch_cast(x, dtype, x.abs().amax(dim=1 if by_row else (0, 1), keepdim=True))
    columns, column_scale = _torch_cast(x, dtype, x.abs().amax(dim=0, keepdim=True)) if by_row else (rows, row_scale)
    return (rows, row_scale), (columns.mT.contiguous(), column_scale.reshape(-1, 1))


def _torch_product(a: torch_fp8.Scaled, b: torch_fp8.Scaled) -> Tensor:
    return torch._scaled_mm(a[0], b[0].mT, a[1], b[1].mT, out_dtype=torch.bfloat16)


def _torch_step(x: Tensor, weight: Tensor, grad: Tensor, recipe: RecipeName) -> Sequence[Tensor]:
    by_row = recipe == "row"
    x_rows, x_columns = _torch_both_ways(x, E4M3, by_row)
    weight_rows, weight_columns = _torch_both_ways(weight, E4M3, by_row)
    out = _torch_product(x_rows, weight_rows)
    grad_rows, grad_columns = _torch_both_ways(grad, find_recipe("Linear", recipe, None).gradient_dtype, by_row)
    return out, _torch_product(grad_rows, weight_columns), _torch_product(grad_columns, x_columns)
