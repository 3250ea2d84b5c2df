"""The suites: which shapes run against which peer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from gemm8._bench import architectures, drawn, drop_ins
from gemm8._bench.contest import Case
from gemm8._bench.cpu import CpuCase, CpuLinearCase, CpuStreamCase
from gemm8._bench.experts import GroupedCase, MoeCase, drawn_layers
from gemm8._bench.host import ModuleHostCase
from gemm8._bench.layers import DecoderLayer, GeluMlp, LinearCase, SwigluMlp
from gemm8._bench.model import DECODE, EAGER_DECODE, PREFILL
from gemm8._bench.operands import FOUR_BITS, Product
from gemm8._bench.products import HostCase, InvariantCase, ProductCase, plain_twin, torch_mm
from gemm8._bench.quantization import QuantizeCase
from gemm8._bench.training import TrainingCase
from gemm8._bench.training_models import MOE_BLOCKS, StepCase
from gemm8._ops.quantize import Scaling
from gemm8._timing import timing

# Weights as (N, K).
_LLAMA_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
_LLAMA_70B_EIGHTH = ((1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584))
_LLAMA = _LLAMA_8B + _LLAMA_70B_EIGHTH
_DEEPSEEK = ((2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048))
_DECODE_TOKENS = (1, 16, 64)
_DRAWN_SHAPES = 24
_AGAINST_THE_FLOOR = "against the floor, so the ratio is the share of it"


@dataclass(frozen=True)
class Table:
    """Shapes that share a geometric mean."""

    title: str
    cases: Sequence[Case]
    overhead: bool = False  # the ratio is gemm8's time over the peer's, instead of the peer's over gemm8's
    rounds: int = timing.ROUNDS
    alone: bool = False  # no peer runs
    quick: bool = True  # `quick` samples it


@dataclass(frozen=True)
class DrawnTable:
    """A table whose shapes follow from a seed."""

    title: str
    tokens: tuple[int, int]
    cases: Callable[[int, int, tuple[int, int]], Sequence[Case]]  # takes their number, the seed and `tokens`
    subject: str = "MxNxK"
    rounds: int = timing.ROUNDS

    def draw(self, seed: int) -> Table:
        title = f"{self.subject} drawn with seed {seed}, M {self.tokens[0]} to {self.tokens[1]}, {self.title}"
        return Table(title, self.cases(_DRAWN_SHAPES, seed, self.tokens), rounds=self.rounds)


def _drawn_products(
    title: str,
    tokens: tuple[int, int],
    kinds: Sequence[Product] = (drawn.PLAIN,),
    token_step: int = 1,
    case: Callable[[Product], Case] = ProductCase,
) -> DrawnTable:
    def cases(count: int, seed: int, tokens: tuple[int, int]) -> list[Case]:
        return [case(product) for product in drawn.products(count, seed, tokens, kinds, token_step)]

    return DrawnTable(title, tokens, cases)


def _small_linears(count: int, seed: int, tokens: tuple[int, int]) -> list[Case]:
    return [LinearCase(p.m, p.n, p.k) for p in drawn.small_products(count, seed, tokens)]


def _drawn_layers(count: int, seed: int, tokens: tuple[int, int]) -> list[Case]:
    chosen = [(name, m, drawn.MODELS[name]) for name, m in drawn.decoders(count, seed, tokens)]
    return [
        DecoderLayer(name, m, model.width, model.qkv, model.queries, model.hidden, foreign_attention=True)
        for name, m, model in chosen
    ]


def tables_of(suite: str, seed: int) -> list[Table]:
    return [table.draw(seed) if isinstance(table, DrawnTable) else table for table in SUITES[suite]]


def _grid(weights: Sequence[tuple[int, int]], tokens: Sequence[int], **traits: Any) -> list[Product]:
    return [Product(m, n, k, **traits) for n, k in weights for m in tokens]


def _sixteen_bit(title: str, tokens: Sequence[int]) -> Table:
    products = _grid(_LLAMA, tokens, a_type="bf16", b_type="bf16")
    return Table(f"{title}, against torch.mm", [ProductCase(product, torch_mm) for product in products])


def _apart_from_bf16(product: Product) -> Case:
    return ProductCase(product, torch_mm, decoding=product.m <= _DECODE_TOKENS[-1], apart=True)


def _four_bits(tokens: Sequence[int], a_type: str = "bf16") -> Table:
    title = f"Llama 8B, {a_type} x int4, M {' and '.join(map(str, tokens))}, apart, against bf16"
    return Table(title, [_apart_from_bf16(p) for p in _grid(_LLAMA_8B, tokens, a_type=a_type, b_type="int4")])


def _with_bf16_tokens(*b_types: str) -> list[Product]:
    return [Product(0, 0, 0, a_type="bf16", b_type=b_type) for b_type in b_types]


def _layers(model: str, weights: Sequence[tuple[int, int]]) -> list[DecoderLayer]:
    (qkv, width), (_, queries), _, (_, hidden) = weights
    return [DecoderLayer(model, m, width, qkv, queries, hidden) for m in _DECODE_TOKENS]


_BLOCK = _grid(_DEEPSEEK, (16, 64, 128, 512, 4096), block_scales=True)
_BATCHED = (Product(48, 10304, 2688, batch=16), Product(64, 512, 128, batch=128), Product(1024, 1024, 1024, batch=8))
_WEIGHT_ONLY = [p for b_type in ("int8", "e4m3") for p in _grid(_LLAMA, (1, 16), a_type="bf16", b_type=b_type)]
_REPACKED = [p for n in (4096, 14336) for p in (Product(4096, n, 4096, row_major=True), Product(4096, n, 4100))]
_ACTIVATED = [Product(4096, 12288, 3072, bias=True, activation=form) for form in ("gelu", "gelu_tanh")]
_QUANTIZATIONS = (
    QuantizeCase(8192, 8192, "row"),
    QuantizeCase(8192, 8192, "group"),
    QuantizeCase(8192, 8192, "block"),
    QuantizeCase(8192, 8192, "static"),
)
_MLPS: Sequence[Case] = (
    GeluMlp(16, 128, 256),
    GeluMlp(16, 1152, 4304),
    GeluMlp(512, 1152, 4304),
    GeluMlp(2048, 1536, 6144),
    GeluMlp(4096, 3072, 12288),
    *(SwigluMlp(m, 4096, 14336) for m in (1, 16, 256, 4096)),
)
_TRAINING = ((8192, 4096, 4096), (8192, 14336, 4096), (8192, 2048, 2048))
# (experts, top k, N, K)
_DEEPSEEK_SHARD: dict[str, Any] = {"experts": 256, "top_k": 8, "width": 7168, "hidden": 128}
_EXPERT_SCALINGS: tuple[Scaling, ...] = ("row", "block")
_GROUPED = ((128, 8, 1536, 2048), (128, 8, 2048, 768), (32, 1, 4096, 7168))
_QWEN3_30B_A3B = {"experts": 128, "top_k": 8, "width": 2048, "hidden": 768}
_LAYERS = _layers("Llama 8B", _LLAMA_8B) + _layers("Llama 70B / 8", _LLAMA_70B_EIGHTH)


def _drop_in(title: str, interface: drop_ins.Interface, products: Sequence[Product]) -> Table:
    return Table(title, [drop_ins.DropInCase(product, interface) for product in products])


def _deepspeed(title: str, dtypes: Sequence[torch.dtype], layouts: Sequence[bool]) -> Table:
    """The squares that it tunes, at the ends of its token range and in between."""
    products = _grid([(4096, 4096)], (2, 128, 1024))
    cases = [drop_ins.DeepSpeedCase(p, dtype, layout) for dtype in dtypes for layout in layouts for p in products]
    return Table(f"DeepSpeed, {title}, against torch.mm", cases)


_NANOTRON = [drop_ins.NanotronCase(Product(n, n, n), split) for split in (False, True) for n in (16, 128, 4096)]
_FLASHINFER = [p for b in (1, 16) for p in _grid(((64, 64), (80, 256), (10304, 2688)), (1, 48, 128), batch=b)]
_FLASHRT = ((16, 128, 256), (10, 1024, 4096), (41, 1536, 6144), (512, 1152, 4304), (2520, 2048, 8192))
_TRTLLM = _grid(((10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)), (8, 228, 2048))
_SERVED_TOKENS = (16, 512, 4096)
_DROP_INS = [
    Table("nanotron, against cuBLASLt in the same mode", _NANOTRON),
    _drop_in("FlashInfer, against cuBLASLt's fast mode", drop_ins.FLASHINFER, _FLASHINFER),
    Table("FlashRT, MxKxH, against compiled PyTorch FP8", [drop_ins.FlashRtMlp(*shape) for shape in _FLASHRT]),
    _deepspeed("16 bits with transposed_mode", (torch.float16, torch.bfloat16), (True,)),
    _deepspeed("16 bits without transposed_mode", (torch.float16, torch.bfloat16), (False,)),
    _deepspeed("int8", (torch.int8,), (True,)),
    _deepspeed("fp32", (torch.float32,), (True, False)),
    _drop_in("TensorRT-LLM, precise, against cuBLASLt's fast mode", drop_ins.TRTLLM, _TRTLLM),
    _drop_in("torch._scaled_mm, against cuBLASLt", drop_ins.TORCH, _grid(_LLAMA_8B[:1], _SERVED_TOKENS)),
    _drop_in("vLLM, against cuBLASLt", drop_ins.VLLM, _grid(_LLAMA_8B[3:], _SERVED_TOKENS)),
    _drop_in("DeepGEMM, against cuBLASLt", drop_ins.DEEP_GEMM, _grid(_DEEPSEEK[:1], _SERVED_TOKENS, block_scales=True)),
]

_CPU = [
    *(
        Table(f"M {m}, against the faster of PyTorch's bf16 and fp32", [CpuCase(m, n, k) for n, k in _LLAMA_8B])
        for m in (1, 512)
    ),
    Table("M 1, against summing as many bytes as the weight has", [CpuStreamCase(1, n, k) for n, k in _LLAMA_8B]),
    Table(
        "linear with its quantisation, a bias and GELU, over the bare product",
        [CpuLinearCase(m, 4096, 4096, type_name) for m in (1, 512) for type_name in ("e4m3", "int8")],
        overhead=True,
    ),
]

CPU_SUITE = "cpu"  # runs on the CPU even where there is a GPU
SUITES: dict[str, Sequence[Table | DrawnTable]] = {
    "decode": [
        Table(
            "Llama's MxNxK, against cuBLASLt", [ProductCase(p, decoding=True) for p in _grid(_LLAMA, _DECODE_TOKENS)]
        ),
        _drawn_products("apart, against cuBLASLt", (1, 64), case=lambda p: ProductCase(p, decoding=True, apart=True)),
    ],
    "mid": [Table("Llama's MxNxK, against cuBLASLt", [ProductCase(p) for p in _grid(_LLAMA, (128, 256, 512, 1024))])],
    "large": [
        Table("Llama's MxNxK, against cuBLASLt", [ProductCase(p) for p in _grid(_LLAMA, (4096,))]),
        _drawn_products("against cuBLASLt", (2000, 8000)),
    ],
    "block": [
        Table("DeepSeek's MxNxK, against cuBLASLt with block scales", [ProductCase(p) for p in _BLOCK]),
        # With block scales, cuBLASLt takes only multiples of 4 tokens.
        _drawn_products("against cuBLASLt with block scales", (16, 4096), (drawn.BLOCK,), token_step=4),
    ],
    "host": [
        Table("wall time of an eager call, against torch._scaled_mm", [HostCase(Product(16, 128, 256))]),
        Table(
            "wall time of 32 converted layers of 256x256, against torch.nn.Linear",
            [
                ModuleHostCase(tokens, bias, compiled)
                for compiled in (False, True)
                for tokens in (1, 256)
                for bias in (False, True)
            ],
            quick=False,  # it compiles
        ),
    ],
    CPU_SUITE: _CPU,
    "quantize": [Table("against a device copy that moves as many bytes", _QUANTIZATIONS)],
    "batched": [Table("batch x MxNxK, against cuBLASLt's strided batch", [ProductCase(p) for p in _BATCHED])],
    "weight-only": [
        Table("MxNxK, against bf16 torch.mm", [ProductCase(p, torch_mm) for p in _WEIGHT_ONLY]),
        _drawn_products("apart, against bf16", (48, 3000), _with_bf16_tokens("int8", "e4m3"), case=_apart_from_bf16),
    ],
    "four-bits": [
        *map(_four_bits, ((1, 16), (64,), (256,), (4096,))),
        _four_bits((4096,), "e4m3"),
        Table(
            "Llama 8B, linear with its cast to FP8, M 4096, apart, against bf16",
            [LinearCase(4096, n, k, "int4") for n, k in _LLAMA_8B],
        ),
        _drawn_products(
            "every format, apart, against bf16", (1, 3000), _with_bf16_tokens(*FOUR_BITS), case=_apart_from_bf16
        ),
    ],
    "16-bit": [_sixteen_bit("M 1 and 16", (1, 16)), _sixteen_bit("M 4096", (4096,))],
    "repack": [
        Table("MxNxK, over the aligned product", [ProductCase(p, plain_twin) for p in _REPACKED], overhead=True)
    ],
    "mlp": [Table("MxKxH, against compiled PyTorch FP8", _MLPS)],
    "layer": [
        Table(f"a decoder layer without attention, {_AGAINST_THE_FLOOR}", _LAYERS),
        DrawnTable(
            f"a PyTorch kernel for attention, {_AGAINST_THE_FLOOR}", (1, 32), _drawn_layers, "layers of 3B to 8B models"
        ),
    ],
    "layer-torch": [
        Table(
            "a decoder layer without attention, against compiled PyTorch FP8",
            [replace(layer, compiled_peer=True) for layer in _LAYERS],
        )
    ],
    "epilogue": [
        Table("MxNxK, over the plain product", [ProductCase(p, plain_twin) for p in _ACTIVATED], overhead=True),
        _drawn_products(
            "against the plain product", (700, 9000), drawn.COMMON_OUTPUTS, case=lambda p: ProductCase(p, plain_twin)
        ),
    ],
    "invariant": [
        Table(
            "Llama's MxNxK with batch invariance, over the default plan",
            [InvariantCase(p) for p in _grid(_LLAMA, (1, 16, 64, 256, 4096))],
            overhead=True,
            rounds=15,  # it has many shapes
        )
    ],
    "grouped": [
        Table(
            "NxK, precise, against torch._scaled_grouped_mm's fast mode",
            [GroupedCase(tokens, *shape) for shape in _GROUPED for tokens in (8, 256, 4096)],
        )
    ],
    "moe": [
        *(
            Table(
                "a Qwen3-30B-A3B layer, over its two grouped products",
                [MoeCase(tokens, scaling, peer="bare", **_QWEN3_30B_A3B) for tokens in (256, 4096)],
                overhead=True,
            )
            for scaling in _EXPERT_SCALINGS
        ),
        DrawnTable("against torch._scaled_grouped_mm's two products", (1, 6000), drawn_layers, "Layers", rounds=15),
    ],
    "moe-triton": [
        Table(
            "Qwen3-30B-A3B's layer, and a sixteenth of DeepSeek-V3's, against vLLM's Triton kernel",
            [
                MoeCase(tokens, scaling, **layer, peer="triton")
                for scaling, layer in zip(_EXPERT_SCALINGS, (_QWEN3_30B_A3B, _DEEPSEEK_SHARD), strict=True)
                for tokens in (1, 16, 64, 256, 1024, 4096)
            ],
        )
    ],
    "drop-ins": _DROP_INS,
    "model": [
        Table("Llama-3.1-8B's shape, compiled, against bf16", [DECODE]),
        Table("Llama-3.1-8B's shape, compiled, against bf16", [PREFILL]),
        Table("Llama-3.1-8B's shape, eager, against bf16", [EAGER_DECODE]),
    ],
    "encoders": [Table("whole models, uncompiled, against bf16", architectures.ENCODERS, rounds=7)],
    "decoders": [Table("whole models, uncompiled, against bf16", architectures.DECODERS, rounds=7)],
    "train": [
        *(
            Table(
                f"MxNxK, forward and backward with {recipe} scales, against compiled PyTorch FP8",
                [TrainingCase(*shape, (recipe,)) for shape in _TRAINING],
            )
            for recipe in ("tensor", "row")
        ),
        Table("Llama 8B's layers, a whole eager step, against bf16", [StepCase()], rounds=7, quick=False),
    ],
    "moe-train": [
        Table("transformers' blocks, forward and backward, against bf16", MOE_BLOCKS, rounds=11, quick=False)
    ],
    "train-bf16": [
        Table(
            "MxNxK, forward and backward, against bf16",
            [TrainingCase(*shape, ("row", "tensor", "block", "delayed"), against_bf16=True) for shape in _TRAINING],
        )
    ],
    "ragged": [_drawn_products("against cuBLASLt", (65, 1500))],
    # With hundreds of copies of a small weight, one turn takes far longer than in other suites.
    "small": [
        DrawnTable("linear, apart, against bf16", tokens, _small_linears, rounds=15) for tokens in ((1, 12000), (1, 16))
    ],
    "fp32": [
        _drawn_products(
            "against torch.mm",
            (1, 1500),
            [Product(0, 0, 0, a_type="fp32", b_type="fp32", out="fp32")],
            case=lambda p: ProductCase(p, torch_mm),
        )
    ],
    # For GPUs other than Hopper, or one that GEMM8_CAPABILITY makes stand for them.
    "elsewhere": [
        Table(
            f"linear on Llama 8B's shapes, M {tokens[0]} to {tokens[-1]}, apart, against bf16",
            [LinearCase(m, n, k) for n, k in _LLAMA_8B for m in tokens],
            rounds=15,
            quick=False,
        )
        for tokens in ((1, 8, 16, 32, 48), (300, 1000, 3000))
    ],
}
