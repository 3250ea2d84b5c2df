"""A whole transformers model with random weights: `gemm8.convert` against the same model in bf16.

Both sides are compiled two layers at a time, and all pairs share that code, so compiling takes seconds. The one fusion
that this costs is between every second residual sum and the norm after it.
"""

import copy
import functools
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import gemm8
from gemm8._bench.contest import Contender, Contest
from gemm8._bench.reference import Reference

# The reference never rounds. A branch in FP8 is 0.07 off, and the branches are about half of the residual stream.
_TOLERANCE = 0.08
_LAYERS_COMPILED_TOGETHER = 2

_Step = Callable[[int], Tensor]


@dataclass(frozen=True)
class Llama:
    """The defaults are Llama-3.1-8B's."""

    num_hidden_layers: int = 32
    hidden_size: int = 4096
    intermediate_size: int = 14336
    num_attention_heads: int = 32
    num_key_value_heads: int = 8
    vocab_size: int = 128256


def import_transformers() -> Any:
    if importlib.util.find_spec("transformers") is None:
        raise gemm8.Error("this suite needs transformers. Install gemm8[transformers].")
    return importlib.import_module("transformers")


def random_llama(shape: Llama, device: torch.device) -> Any:
    transformers = import_transformers()
    config = transformers.LlamaConfig(**vars(shape), max_position_embeddings=131072)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.eval().requires_grad_(False)
    model.model.embed_tokens.weight.normal_()
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            branches = shape.num_hidden_layers if name.endswith(("o_proj", "down_proj")) else 1
            module.weight.normal_(std=(module.in_features * branches) ** -0.5)
    return model


@functools.lru_cache(maxsize=1)
def models(shape: Llama, device: torch.device) -> tuple[Any, Any]:
    """In bf16, and converted with the defaults."""
    model = random_llama(shape, device)
    return model, gemm8.convert(copy.deepcopy(model), report=None)


@dataclass(frozen=True)
class ModelCase:
    """One forward pass at batch 1, up to the last token's logits."""

    tokens: int
    context: int  # the cache's length, these tokens included
    eager: bool = False  # uncompiled, with a dynamic cache, by the wall clock
    shape: Llama = Llama()

    @property
    def name(self) -> str:
        work = f"decode, context {self.context}" if self.tokens == 1 else f"prefill of {self.tokens}"
        return f"eager {work}" if self.eager else work

    def contest(self, device: torch.device) -> Contest:
        original, converted = models(self.shape, device)
        reference = Reference(self._exact(original), _TOLERANCE)
        step = self.eager_step if self.eager else self.compiled_step
        return Contest(
            {"convert": Contender(step(converted), reference)},
            lambda: {"bf16": Contender(step(original), reference)},
            eager=self.eager,
        )

    def eager_step(self, model: Any) -> _Step:
        from transformers import DynamicCache

        ids, _, _ = self._inputs(model.device)
        cache = DynamicCache(config=model.config)
        for index, (keys, values) in enumerate(self._history(model.device, model.dtype)):
            cache.update(keys, values, index)

        @torch.no_grad()
        def step(_copy: int) -> Tensor:
            logits: Tensor = model(ids, past_key_values=cache, logits_to_keep=1).logits
            cache.crop(-self.tokens)
            return logits

        return step

    def compiled_step(self, model: Any) -> _Step:
        ids, positions, mask = self._inputs(model.device)
        caches = self._static_caches(model.device, model.dtype)
        lengths = [cache.layer.cumulative_length for cache in caches]
        layers = list(model.model.layers)
        compiled = functools.partial(torch.compile, fullgraph=True, dynamic=False)
        embed, run, predict = compiled(_embed), compiled(_run), compiled(_predict)

        @torch.no_grad()
        def step(_copy: int) -> Tensor:
            hidden, rotation = embed(model.model.embed_tokens, model.model.rotary_emb, ids, positions)
            for first in range(0, len(layers), _LAYERS_COMPILED_TOGETHER):
                some = slice(first, first + _LAYERS_COMPILED_TOGETHER)
                hidden = run(layers[some], caches[some], hidden, rotation, mask)
            torch._foreach_sub_(lengths, self.tokens)
            logits: Tensor = predict(model.model.norm, model.lm_head, hidden)
            return logits

        return step

    @torch.no_grad()
    def _exact(self, model: Any) -> Tensor:
        def widened(module: torch.nn.Module) -> torch.nn.Module:
            return copy.deepcopy(module).double()

        ids, positions, mask = self._inputs(model.device)
        hidden, rotation = _embed(widened(model.model.embed_tokens), model.model.rotary_emb, ids, positions)
        for layer, cache in zip(model.model.layers, self._static_caches(model.device, torch.float64), strict=True):
            hidden = _run([widened(layer)], [cache], hidden, rotation, mask)
        return _predict(widened(model.model.norm), widened(model.lm_head), hidden)

    def _inputs(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor | None]:
        """The tokens, their positions, and the mask that transformers makes for a static cache."""
        ids = torch.randint(self.shape.vocab_size, (1, self.tokens), generator=torch.Generator().manual_seed(0))
        positions = torch.arange(self.context - self.tokens, self.context, device=device)
        if self.tokens == self.context:
            return ids.to(device), positions[None], None
        mask = torch.arange(self.context, device=device) <= positions[:, None]
        return ids.to(device), positions[None], mask[None, None]

    def _history(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """Each layer's earlier keys and values."""
        shape = self.shape
        heads = (shape.num_key_value_heads, self.context - self.tokens, shape.hidden_size // shape.num_attention_heads)
        history = torch.randn(shape.num_hidden_layers, 2, 1, *heads, generator=torch.Generator().manual_seed(0))
        return history.bfloat16().to(device, dtype)

    def _static_caches(self, device: torch.device, dtype: torch.dtype) -> list["_LayerCache"]:
        from transformers.cache_utils import StaticLayer

        caches = [_LayerCache(StaticLayer(self.context)) for _ in range(self.shape.num_hidden_layers)]
        for cache, (keys, values) in zip(caches, self._history(device, dtype), strict=True):
            cache.layer.update(keys, values)
        return caches


@dataclass
class _LayerCache:
    """Ignores the layer's index, which would tie compiled code to one layer."""

    layer: Any

    def update(self, keys: Tensor, values: Tensor, _index: int, **_: Any) -> Any:
        return self.layer.update(keys, values)


def _embed(embedding: Any, rotary: Any, ids: Tensor, positions: Tensor) -> tuple[Tensor, Any]:
    hidden = embedding(ids)
    return hidden, rotary(hidden, positions)


def _run(
    layers: Sequence[Any], caches: Sequence[_LayerCache], hidden: Tensor, rotation: Any, mask: Tensor | None
) -> Tensor:
    for layer, cache in zip(layers, caches, strict=True):
        hidden = layer(hidden, attention_mask=mask, position_embeddings=rotation, past_key_values=cache)
    return hidden


def _predict(norm: Any, head: Any, hidden: Tensor) -> Tensor:
    logits: Tensor = head(norm(hidden[:, -1:]))
    return logits


DECODE, PREFILL, EAGER_DECODE = ModelCase(1, 256), ModelCase(4096, 4096), ModelCase(1, 256, eager=True)
