"""Whole models of several kinds with random weights, uncompiled: `gemm8.convert` against the same model in bf16."""

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import gemm8
from gemm8._bench.contest import Contender, Contest
from gemm8._bench.model import import_transformers
from gemm8._bench.reference import Reference, sample

# From the result in bf16, since a model of this size in float64 would take longer than the timing.
_TOLERANCE = 0.15
_CONTEXT = 256  # when decoding
_LAST_OF_A_BRANCH = re.compile(r"(o_proj|out_proj|down_proj|fc2|output\.dense|attention\.dense|dense_4h_to_h)$")
_DIT = "dit"


@dataclass(frozen=True)
class Architecture:
    name: str
    kind: str  # transformers' `model_type`
    width: int
    hidden: int
    depth: int
    heads: int
    settings: Mapping[str, Any] = field(hash=False)  # the rest of its config
    sample_shape: tuple[int, ...] = ()  # of one input of an encoder

    def build(self) -> Any:
        """On the default device."""
        if self.kind == _DIT:
            return _DiffusionTransformer(self).bfloat16()
        transformers = import_transformers()
        if self.kind == "whisper":
            names = ("d_model", "encoder_ffn_dim", "encoder_layers", "encoder_attention_heads")
        else:
            names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
        sizes = dict(zip(names, (self.width, self.hidden, self.depth, self.heads), strict=True))
        config = transformers.AutoConfig.for_model(self.kind, **sizes, **self.settings)
        auto = transformers.AutoModel if self.sample_shape else transformers.AutoModelForCausalLM
        model = auto.from_config(config, dtype=torch.bfloat16)
        return model.encoder if self.kind == "whisper" else model


class _DiffusionBlock(nn.Module):
    """A condition shifts and scales each norm, and gates each branch."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.heads, width = shape.heads, shape.width
        self.modulation = nn.Linear(width, 6 * width)
        self.norm = nn.LayerNorm(width, 1e-6, elementwise_affine=False)
        self.qkv, self.out_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.fc1, self.fc2 = nn.Linear(width, shape.hidden), nn.Linear(shape.hidden, width)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(functional.silu(condition)).chunk(6, -1)
        qkv = self.qkv(self.norm(x) * (1 + scale) + shift).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        x = x + gate * self.out_proj(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        hidden = functional.gelu(self.fc1(self.norm(x) * (1 + mlp_scale) + mlp_shift), approximate="tanh")
        out: Tensor = x + mlp_gate * self.fc2(hidden)
        return out


class _DiffusionTransformer(nn.Module):
    """DiT's blocks, on patches that are embedded already. The first also serves as the condition."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(_DiffusionBlock(shape) for _ in range(shape.depth))

    def forward(self, x: Tensor) -> tuple[Tensor]:
        condition = x[:, :1]
        for block in self.blocks:
            x = block(x, condition)
        return (x,)


_latest: list[tuple[Architecture, torch.device, Any, Any]] = []


def _models(shape: Architecture, device: torch.device) -> tuple[Any, Any]:
    """In bf16, and converted with the defaults. The pair before is freed first."""
    if [each[:2] for each in _latest] != [(shape, device)]:
        _latest.clear()
        with device:
            model = shape.build().eval().requires_grad_(False)
        _draw_weights(model, shape.depth)
        _latest.append((shape, device, model, gemm8.convert(copy.deepcopy(model), report=None)))
    return _latest[0][2:]


def _draw_weights(model: nn.Module, depth: int) -> None:
    """All the branches together are about as large as the embeddings, so that rounding errors do not multiply."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding):
            module.weight.normal_()
        elif isinstance(module, nn.Linear):
            module.weight.normal_(std=(module.in_features * (depth if _LAST_OF_A_BRANCH.search(name) else 1)) ** -0.5)
        elif hasattr(module, "post_feedforward_layernorm"):  # Gemma's branches end in norms, which add 1 to a weight.
            for norm in ("post_attention_layernorm", "post_feedforward_layernorm"):
                module.get_parameter(f"{norm}.weight").fill_(depth**-0.5 - 1)


@dataclass(frozen=True)
class ArchitectureCase:
    """One forward pass. A decoder's is at batch 1, with a dynamic cache, up to the last token's logits."""

    shape: Architecture
    count: int  # an encoder's inputs, or a decoder's new tokens
    eager: bool  # by the wall clock; otherwise replayed from a CUDA graph

    @property
    def name(self) -> str:
        decoding = "decode" if self.count == 1 else f"prefill of {self.count}"
        work = f"batch {self.count}" if self.shape.sample_shape else decoding
        return f"{self.shape.name}, {work}, {'eager' if self.eager else 'graph'}"

    def contest(self, device: torch.device) -> Contest:
        original, converted = _models(self.shape, device)
        step = self._encoder_step if self.shape.sample_shape else self._decoder_step
        peer = step(original, device)
        reference = Reference(sample(step(original, device)(0)), _TOLERANCE, "bf16")
        return Contest(
            {"convert": Contender(step(converted, device), reference)},
            lambda: {"bf16": Contender(peer, reference)},
            eager=self.eager,
        )

    def _encoder_step(self, model: Any, device: torch.device) -> Callable[[int], Tensor]:
        shape, generator = (self.count, *self.shape.sample_shape), torch.Generator(device).manual_seed(0)
        if len(shape) == 2:
            x = torch.randint(model.config.vocab_size, shape, generator=generator, device=device)
        else:
            x = torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)
        return torch.no_grad()(lambda _copy: model(x)[0])

    @torch.no_grad()
    def _decoder_step(self, model: Any, device: torch.device) -> Callable[[int], Tensor]:
        from transformers import DynamicCache

        shape, generator = (1, _CONTEXT if self.count == 1 else self.count), torch.Generator(device).manual_seed(0)
        ids = torch.randint(model.config.vocab_size, shape, generator=generator, device=device)
        if self.count > 1:
            # A new sliding cache copies its window's size from the host, which a graph cannot capture. The prompt is
            # shorter than the window, so a plain cache holds the same.
            slides = "sliding_attention" in (getattr(model.config, "layer_types", None) or ())

            @torch.no_grad()
            def prefill(_copy: int) -> Tensor:
                logits: Tensor = model(
                    ids, past_key_values=DynamicCache() if slides else None, use_cache=True, logits_to_keep=1
                ).logits
                return logits

            return prefill
        cache = model(ids[:, :-1], use_cache=True, logits_to_keep=1).past_key_values
        states = [(vars(layer), dict(vars(layer))) for layer in cache.layers]

        @torch.no_grad()
        def step(_copy: int) -> Tensor:
            logits: Tensor = model(ids[:, -1:], past_key_values=cache, logits_to_keep=1).logits
            for state, before in states:  # Not every kind of layer can be cropped.
                state.update(before)
            return logits

        return step


_WHISPER = {"num_mel_bins": 128, "decoder_layers": 0}
_SIGLIP = {"image_size": 384, "patch_size": 14}
_ENCODERS = (
    Architecture("SigLIP so400m", "siglip_vision_model", 1152, 4304, 27, 16, _SIGLIP, (3, 384, 384)),
    Architecture("ViT-L", "vit", 1024, 4096, 24, 16, {}, (3, 224, 224)),
    Architecture("BERT-large", "bert", 1024, 4096, 24, 16, {}, (512,)),
    Architecture("Whisper large's encoder", "whisper", 1280, 5120, 32, 20, _WHISPER, (128, 3000)),
    Architecture("DiT-XL", _DIT, 1152, 4608, 28, 16, {}, (1024, 1152)),
)
_DECODERS = (
    Architecture("Gemma 3 4B", "gemma3_text", 2560, 10240, 34, 8, {"num_key_value_heads": 4, "sliding_window": 1024}),
    Architecture("Phi-3 mini", "phi3", 3072, 8192, 32, 32, {}),
    Architecture("Qwen3.5 9B", "qwen3_5_text", 4096, 12288, 32, 16, {}),
    Architecture("GPT-NeoX 6.9B", "gpt_neox", 4096, 16384, 32, 32, {}),
)
ENCODERS, DECODERS = (
    [ArchitectureCase(shape, count, eager) for shape in shapes for count in counts for eager in (True, False)]
    for shapes, counts in ((_ENCODERS, (1, 16)), (_DECODERS, (1, 777)))
)
