"""Training transformers' own modules, uncompiled and by the wall clock, against the same modules in bf16."""

import copy
import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gemm8 import training
from gemm8._bench.contest import Contender, Contest
from gemm8._bench.model import Llama, import_transformers, random_llama
from gemm8._bench.reference import Reference, sample
from gemm8._timing import data
from gemm8.training._recipe import RecipeName

# Against bf16. An e4m3 operand adds 0.027 in quadrature, and up to ten of them lie behind a gradient.
_TOLERANCE = 0.1
_EIGHTH_OF_LLAMA_8B = Llama(num_hidden_layers=4, vocab_size=Llama.vocab_size // 8)

_Step = Callable[[], Sequence[Tensor]]


def _contest(steps: Mapping[str, _Step], bf16: _Step) -> Contest:
    """Every result of a step is checked here, and the contest checks the last again."""
    references = [Reference(sample(result), _TOLERANCE, "bf16") for result in bf16()]

    def contender(name: str, step: _Step) -> Contender:
        for reference, result in zip(references, step(), strict=True):
            reference.check(name, result)
        return Contender(lambda _copy: step()[-1], references[-1])

    ours = {name: contender(name, step) for name, step in steps.items()}
    return Contest(ours, lambda: {"bf16": contender("bf16", bf16)}, eager=True)


@dataclass(frozen=True)
class MoeBlockCase:
    """Forward and backward of a router and its experts. The peer runs them on PyTorch's `grouped_mm`."""

    model: str
    block: str  # its class, after the folder in `transformers.models`
    tokens: int
    experts: int
    top_k: int
    width: int
    hidden: int

    @property
    def name(self) -> str:
        return f"{self.model}, {self.tokens} tokens"

    def contest(self, device: torch.device) -> Contest:
        block = self.make_block(device)
        # The copies share the block's parameters, which no step changes.
        shared = {id(parameter): parameter for parameter in block.parameters()}
        recipes: tuple[RecipeName, ...] = ("row", "block")
        converted = {recipe: training.convert(copy.deepcopy(block, dict(shared)), recipe) for recipe in recipes}
        x, grad = (data.normal(1, self.tokens, self.width, device=device) for _ in range(2))

        def step_of(module: Any) -> _Step:
            def step() -> Sequence[Tensor]:
                leaf = x.detach().requires_grad_()
                out = module(leaf)
                out = out[0] if isinstance(out, tuple) else out
                gradients = torch.autograd.grad(out, (leaf, *module.parameters()), grad)
                return out.detach(), *(each for each in gradients if each.dim() == 3)

            return step

        return _contest({recipe: step_of(module) for recipe, module in converted.items()}, step_of(block))

    def make_block(self, device: torch.device) -> Any:
        folder, name = self.block.split(".")
        config = import_transformers().AutoConfig.for_model(folder)
        config.hidden_size, config.num_experts_per_tok = self.width, self.top_k
        config.num_experts = config.num_local_experts = self.experts
        config.intermediate_size = config.moe_intermediate_size = self.hidden
        config._experts_implementation = "grouped_mm"
        with device:
            block = getattr(importlib.import_module(f"transformers.models.{folder}.modeling_{folder}"), name)(config)
        for parameter in block.bfloat16().parameters():
            torch.nn.init.normal_(parameter, std=self.width**-0.5)
        return block


MOE_BLOCKS = (
    MoeBlockCase("Qwen3-30B-A3B", "qwen3_moe.Qwen3MoeSparseMoeBlock", 8192, 128, 8, 2048, 768),
    MoeBlockCase("Qwen3-30B-A3B", "qwen3_moe.Qwen3MoeSparseMoeBlock", 32768, 128, 8, 2048, 768),
    MoeBlockCase("Qwen3-235B-A22B", "qwen3_moe.Qwen3MoeSparseMoeBlock", 8192, 128, 8, 4096, 1536),
    MoeBlockCase("OLMoE-1B-7B", "olmoe.OlmoeSparseMoeBlock", 16384, 64, 8, 2048, 1024),
    MoeBlockCase("Mixtral 8x7B", "mixtral.MixtralSparseMoeBlock", 8192, 8, 2, 4096, 14336),
    MoeBlockCase("gpt-oss-20b", "gpt_oss.GptOssMLP", 12000, 32, 4, 2880, 2880),
)


@dataclass(frozen=True)
class StepCase:
    """The loss, its gradients and fused AdamW. The head stays in bf16.

    The default is an eighth of Llama 8B: 4 of its layers, and that share of its vocabulary.
    """

    batch: int = 2
    length: int = 4096
    shape: Llama = _EIGHTH_OF_LLAMA_8B
    recipes: tuple[RecipeName, ...] = ("row", "tensor", "block", "delayed")

    @property
    def name(self) -> str:
        return f"{self.shape.num_hidden_layers} layers, {self.batch} x {self.length} tokens"

    def contest(self, device: torch.device) -> Contest:
        model = random_llama(self.shape, device).train().requires_grad_()
        converted = {recipe: training.convert(copy.deepcopy(model), recipe, skip="lm_head") for recipe in self.recipes}
        return _contest({recipe: self.step_of(each) for recipe, each in converted.items()}, self.step_of(model))

    def step_of(self, model: Any) -> _Step:
        generator = torch.Generator().manual_seed(0)
        ids = torch.randint(self.shape.vocab_size, (self.batch, self.length), generator=generator).to(model.device)
        # It does all of its work, but the steps are too small to take the model away from the reference.
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-9, fused=True)

        def step() -> Sequence[Tensor]:
            result = model(ids, labels=ids, use_cache=False)
            result.loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return [result.logits.detach()]

        return step
