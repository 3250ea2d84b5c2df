"""Products and layers drawn at random from real models."""

import dataclasses
import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from gemm8._bench.operands import Product

_SPLITS = (1, 2, 4, 8)
_LEAST_PART = 512  # A weight is not worth splitting over GPUs into narrower parts.

_Shape = TypeVar("_Shape")


@dataclass(frozen=True)
class Model:
    width: int
    queries: int  # all heads together
    keys: int  # all heads together; the values are as wide
    hidden: int
    gated: bool = True

    @property
    def qkv(self) -> int:
        return self.queries + 2 * self.keys


def _classic(width: int, hidden: int) -> Model:
    return Model(width, width, width, hidden, gated=False)


MODELS = {
    "Llama 3.2 1B": Model(2048, 2048, 512, 8192),
    "Llama 3.2 3B": Model(3072, 3072, 1024, 8192),
    "Llama 2 7B": Model(4096, 4096, 4096, 11008),
    "Llama 3.1 8B": Model(4096, 4096, 1024, 14336),
    "Llama 2 13B": Model(5120, 5120, 5120, 13824),
    "Llama 3.1 70B": Model(8192, 8192, 1024, 28672),
    "Qwen2.5 0.5B": Model(896, 896, 128, 4864),
    "Qwen2.5 1.5B": Model(1536, 1536, 256, 8960),
    "Qwen2.5 3B": Model(2048, 2048, 256, 11008),
    "Qwen2.5 7B": Model(3584, 3584, 512, 18944),
    "Qwen2.5 32B": Model(5120, 5120, 1024, 27648),
    "Qwen2.5 72B": Model(8192, 8192, 1024, 29568),
    "Qwen3 0.6B": Model(1024, 2048, 1024, 3072),
    "Qwen3 4B": Model(2560, 4096, 1024, 9728),
    "Qwen3 8B": Model(4096, 4096, 1024, 12288),
    "Qwen3 14B": Model(5120, 5120, 1024, 17408),
    "Qwen3 32B": Model(5120, 8192, 1024, 25600),
    "Gemma 2 2B": Model(2304, 2048, 1024, 9216),
    "Gemma 2 9B": Model(3584, 4096, 2048, 14336),
    "Gemma 2 27B": Model(4608, 4096, 2048, 36864),
    "Gemma 3 1B": Model(1152, 1024, 256, 6912),
    "Gemma 3 4B": Model(2560, 2048, 1024, 10240),
    "Gemma 3 12B": Model(3840, 4096, 2048, 15360),
    "Gemma 3 27B": Model(5376, 4096, 2048, 21504),
    "Phi-3 mini": Model(3072, 3072, 3072, 8192),
    "Phi-4": Model(5120, 5120, 1280, 17920),
    "Mistral NeMo": Model(5120, 4096, 1024, 14336),
    "Mistral Small 3": Model(5120, 4096, 1024, 32768),
    "Yi 34B": Model(7168, 7168, 1024, 20480),
    "GLM-4 9B": Model(4096, 4096, 256, 13696),
    "StarCoder2 7B": Model(4608, 4608, 512, 18432, gated=False),
    "Falcon 7B": Model(4544, 4544, 64, 18176, gated=False),
    "GPT-2 XL": _classic(1600, 6400),
    "Phi-2": _classic(2560, 10240),
    "GPT-NeoX 20B": _classic(6144, 24576),
    "ViT-B, BERT-base": _classic(768, 3072),
    "ViT-L, BERT-large": _classic(1024, 4096),
    "ViT-H, Whisper large": _classic(1280, 5120),
    "ViT-g": _classic(1408, 6144),
    "ViT-G": _classic(1664, 8192),
    "SigLIP so400m": _classic(1152, 4304),
    "InternViT 6B": _classic(3200, 12800),
    "DiT-XL": _classic(1152, 4608),
    "FLUX.1": _classic(3072, 12288),
}
_GATED_3B_TO_8B = (
    "Llama 3.2 3B",
    "Llama 2 7B",
    "Llama 3.1 8B",
    "Qwen2.5 3B",
    "Qwen2.5 7B",
    "Qwen3 4B",
    "Qwen3 8B",
    "Gemma 3 4B",
    "Phi-3 mini",
)
_WIDEST_SMALL_MODEL = 2048


# A kind is a product without its size.
PLAIN = Product(0, 0, 0)
BLOCK = Product(0, 0, 0, block_scales=True)
_SWIGLU = Product(0, 0, 0, activation="swiglu")
_RESIDUAL = Product(0, 0, 0, bias=True, addend=True)
COMMON_OUTPUTS = (
    Product(0, 0, 0, bias=True, activation="gelu"),
    Product(0, 0, 0, bias=True, activation="gelu_tanh", out="e4m3"),
    _SWIGLU,
    _RESIDUAL,
    Product(0, 0, 0, bias=True, activation="gelu_tanh"),
    Product(0, 0, 0, bias=True, activation="gelu", out="e4m3"),
    _SWIGLU,
    _RESIDUAL,
)
OTHER_OUTPUTS = (
    Product(0, 0, 0, bias=True),
    Product(0, 0, 0, addend=True),
    Product(0, 0, 0, out="e4m3"),
    Product(0, 0, 0, out="fp32"),
    Product(0, 0, 0, addend=True, out="fp32"),
    Product(0, 0, 0, bias=True, activation="relu"),
    Product(0, 0, 0, activation="silu"),
    Product(0, 0, 0, activation="geglu"),
    Product(0, 0, 0, activation="swiglu", out="e4m3"),
)


def products(
    count: int, seed: int, tokens: tuple[int, int], kinds: Sequence[Product] = (PLAIN,), token_step: int = 1
) -> list[Product]:
    """The kinds take turns. Token counts rise, and are rounded up to a multiple of `token_step`."""
    generator = random.Random(f"{seed} {tokens}")
    drawn: list[Product] = []
    for m, kind in zip(token_counts(generator, count, tokens), itertools.cycle(kinds)):
        choices = [
            dataclasses.replace(kind, m=m + -m % token_step, n=n, k=k)
            for n, k in _weights(generator.choice([model for model in MODELS.values() if _serves(model, kind)]), kind)
        ]
        _add_one(generator, choices, drawn)
    return drawn


def small_products(count: int, seed: int, tokens: tuple[int, int]) -> list[Product]:
    """Whole projections of the models that are 768 to 2048 wide."""
    generator = random.Random(f"{seed} {tokens} small")
    models = [model for model in MODELS.values() if model.width <= _WIDEST_SMALL_MODEL]
    weights = [weight for model in models for weight in _weights(model, PLAIN, splits=(1,))]
    drawn: list[Product] = []
    for m in token_counts(generator, count, tokens):
        _add_one(generator, [Product(m, n, k) for n, k in weights], drawn)
    return drawn


def decoders(count: int, seed: int, tokens: tuple[int, int]) -> list[tuple[str, int]]:
    """The names of models with 3 to 8 billion parameters, each with a token count."""
    generator = random.Random(f"{seed} {tokens} decoders")
    drawn: list[tuple[str, int]] = []
    for m in token_counts(generator, count, tokens):
        _add_one(generator, [(name, m) for name in _GATED_3B_TO_8B], drawn)
    return drawn


def token_counts(generator: random.Random, count: int, tokens: tuple[int, int]) -> Iterator[int]:
    """One from each of `count` parts of the range, which have equal ratios.

    So every seed covers the whole range, and two seeds' means differ less than with independent draws.
    """
    least, most = tokens
    for index in range(count):
        yield int(least * ((most + 1) / least) ** ((index + generator.random()) / count))


def _add_one(generator: random.Random, choices: Sequence[_Shape], drawn: list[_Shape]) -> None:
    drawn.append(generator.choice([choice for choice in choices if choice not in drawn] or choices))


def _serves(model: Model, kind: Product) -> bool:
    return (kind.activation is None or model.gated == kind.gated) and any(_weights(model, kind))


def _weights(model: Model, kind: Product, splits: Sequence[int] = _SPLITS) -> Iterator[tuple[int, int]]:
    """The (N, K) of the model's projections that end as `kind` does, whole and as one GPU's part."""
    # cuBLASLt takes multiples of 16, and models with block scales are split between blocks.
    unit = 128 if kind.block_scales else 16

    def parts(size: int) -> list[int]:
        worthwhile = [ways for ways in splits if ways == 1 or size >= ways * _LEAST_PART]
        return [size // ways for ways in worthwhile if size % (ways * unit) == 0 and model.width % unit == 0]

    if kind.activation or not kind.addend:
        yield from ((part * (2 if model.gated else 1), model.width) for part in parts(model.hidden))
    if not kind.activation:
        yield from ((model.width, part) for part in parts(model.queries) + parts(model.hidden))
    if not kind.activation and not kind.addend:
        yield from ((part, model.width) for part in parts(model.qkv))
