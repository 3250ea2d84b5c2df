"""Each drop-in beside what its upstream calls."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import gemm8
from gemm8 import Quantized
from gemm8._bench.contest import Contender, Contest
from gemm8._bench.layers import GeluMlp
from gemm8._bench.operands import TOLERANCE, Operands, Product
from gemm8._bench.products import cublaslt
from gemm8._bench.reference import Reference, real, sample
from gemm8._ops.operands import Accumulate
from gemm8._ops.quantize import Scaling
from gemm8._timing import data
from gemm8.compat import deep_gemm, deepspeed, flashinfer, flashrt, nanotron, trtllm, vllm
from gemm8.compat.torch import _scaled_mm

_BF16 = torch.bfloat16


@dataclass(frozen=True)
class Interface:
    call: Callable[[Quantized, Quantized], Tensor]
    scalings: tuple[Scaling, Scaling] = ("tensor", "tensor")
    upstreams_mode: Accumulate = "precise"


def _deep_gemm(a: Quantized, b: Quantized) -> Tensor:
    d = a.data.new_empty((a.shape[0], b.shape[1]), dtype=_BF16)
    deep_gemm.fp8_gemm_nt((a.data, a.scale), (b.data.mT, b.scale.mT), d)
    return d


FLASHINFER = Interface(lambda a, b: flashinfer.bmm_fp8(a.data, b.data, a.scale, b.scale, _BF16), upstreams_mode="fast")
TRTLLM = Interface(
    lambda a, b: trtllm.cutlass_scaled_mm(a.data, b.data, a.scale, b.scale, None, _BF16), upstreams_mode="fast"
)
TORCH = Interface(lambda a, b: _scaled_mm(a.data, b.data, a.scale, b.scale, out_dtype=_BF16))
VLLM = Interface(lambda a, b: vllm.cutlass_scaled_mm(a.data, b.data, a.scale, b.scale, _BF16), ("row", "row"))
DEEP_GEMM = Interface(_deep_gemm, ("group", "block"))


@dataclass(frozen=True)
class DropInCase:
    product: Product
    interface: Interface

    @property
    def name(self) -> str:
        return self.product.name

    def contest(self, device: torch.device) -> Contest:
        p, (of_a, of_b) = self.product, self.interface.scalings
        a = gemm8.quantize(data.normal(*p.batch_axes, p.m, p.k, device=device), of_a)
        b = gemm8.quantize(data.normal_weight(*p.batch_axes, p.n, p.k, device=device), of_b).mT
        weights = data.rotation(b, data.capped_copies(b))
        operands = Operands(a, weights)
        return Contest(
            {"default": Contender(lambda copy: self.interface.call(a, weights[copy]), operands.reference)},
            lambda: cublaslt(p, operands, accumulate=self.interface.upstreams_mode),
            copies=len(weights),
            floor_us=p.floor_us,
        )


@dataclass(frozen=True)
class NanotronCase:
    """The one layout that upstream need not transpose. Both sides invert their two scales on every call."""

    product: Product
    split: bool

    @property
    def name(self) -> str:
        return self.product.name + (" split" if self.split else "")

    def contest(self, device: torch.device) -> Contest:
        p, e4m3 = self.product, nanotron.DTypes.FP8E4M3
        x = nanotron.FP8Tensor(data.normal(p.m, p.k, device=device), e4m3)
        values = data.normal_weight(p.n, p.k, device=device)
        weight = nanotron.FP8Tensor(values, e4m3)
        weights = [nanotron.convert_tensor_to_fp8(values, weight.fp8_meta) for _ in range(data.capped_copies(weight))]

        def quantized(tensor: nanotron.FP8Tensor) -> Quantized:
            return Quantized(tensor.view(torch.float8_e4m3fn), tensor.fp8_meta.inverse_scale.reshape(1, 1))

        operands = Operands(quantized(x), [quantized(each).mT for each in weights])

        def ours(copy: int) -> Tensor:
            return nanotron.fp8_matmul_kernel(weights[copy], True, x, False, self.split)

        def after_inverting(product: Contender, copy: int) -> Any:
            _ = x.fp8_meta.inverse_scale, weight.fp8_meta.inverse_scale
            return product.call(copy)

        def peers() -> dict[str, Contender]:
            found = cublaslt(p, operands, out_dtype=torch.float32, accumulate="precise" if self.split else "fast")
            return {name: Contender(functools.partial(after_inverting, c), c.reference) for name, c in found.items()}

        return Contest({"default": Contender(ours, operands.reference)}, peers, copies=len(weights))


class FlashRtMlp(GeluMlp):
    """With every buffer given, as in upstream's benchmark."""

    def variants(
        self, x: Quantized, weights: list[tuple[Quantized, ...]], up_bias: Tensor, down_bias: Tensor, scale: Tensor
    ) -> dict[str, Callable[[int], Tensor]]:
        hidden = x.data.new_empty((self.m, self.hidden), dtype=_BF16)
        buffers = hidden, torch.empty_like(hidden, dtype=x.data.dtype), hidden.new_empty(x.shape)

        def call(mlp: Callable[..., Tensor], copy: int) -> Tensor:
            up, down = weights[copy]
            return mlp(x.data, up.data, up_bias, down.data, down_bias, x.scale, up.scale, scale, down.scale, *buffers)

        return {
            "default": functools.partial(call, flashrt.fp8_gelu_mlp_bf16),
            "v2": functools.partial(call, flashrt.fp8_gelu_mlp_v2_bf16),
        }


@dataclass(frozen=True)
class DeepSpeedCase:
    product: Product
    dtype: torch.dtype
    transposed_mode: bool

    @property
    def name(self) -> str:
        layout = "[N, K]" if self.transposed_mode else "[K, N]"
        return f"{self.product.name} {str(self.dtype).removeprefix('torch.')} {layout}"

    def contest(self, device: torch.device) -> Contest:
        p, is_int8 = self.product, self.dtype == torch.int8
        x = data.normal(1, p.m, p.k, device=device).to(torch.float16 if is_int8 else self.dtype)
        values = data.normal_weight(p.n, p.k, device=device).to(x.dtype)
        if is_int8:
            weight: Any = gemm8.quantize(values, "row", torch.int8)
        else:
            weight = values if self.transposed_mode else values.mT.contiguous()
        weights = data.rotation(weight, data.capped_copies(weight))
        config: Any = SimpleNamespace(dtype=self.dtype, transposed_mode=self.transposed_mode, use_triton=False)
        operator = deepspeed.VectorMatMulOp(config)
        for each in weights if is_int8 else ():
            each.data.scale = each.scale

        def as_b(matrix: Tensor) -> Tensor:
            return matrix.mT if self.transposed_mode else matrix

        def peer(copy: int) -> Tensor:
            return torch.mm(x[0], as_b(gemm8.dequantize(weights[copy], x.dtype) if is_int8 else weights[copy]))

        reference = Reference(sample(x[0]) @ as_b(real(weight)), TOLERANCE)
        return Contest(
            {"default": Contender(lambda copy: operator(x, weights[copy].data)[0], reference)},
            lambda: {"dequantise, then torch.mm" if is_int8 else "torch.mm": Contender(peer, reference)},
            copies=len(weights),
        )
