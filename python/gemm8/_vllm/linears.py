"""gemm8 as the kernel of vLLM's linear layers.

Each class goes in front of vLLM's CUTLASS kernel for its format, which prepares the weights. Nothing is derived from
them and kept, so a reload or an offloader may rewrite them.
"""

from typing import Any

import torch
from torch import Tensor

from gemm8._vllm import products, report

BLOCK = 128
_ALIGNMENT = 16  # With other sizes gemm8 would copy the weights in every call, where vLLM pads them once.


class Kernel:
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None  # The hooks are set only on a GPU that gemm8 speeds up.

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        return report.verdict(cls.why_not(config))

    @staticmethod
    def why_not(config: Any) -> str | None:
        raise NotImplementedError

    @staticmethod
    def why_not_layer(layer: Any) -> str | None:
        """What shows only once the weights are loaded. vLLM's kernel then runs under this class's name."""
        return None

    @staticmethod
    def weight_of(layer: Any) -> tuple[Tensor, Tensor]:
        """As [N, K], with its scale."""
        return layer.weight.t(), layer.weight_scale

    def input_quant_key(self) -> None:
        """Inputs arrive in 16 bits, since gemm8 quantises them in the launch of their norm."""

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
        if self.why_not_layer(layer):
            return super().apply_weights(layer, x, bias, **options)  # type: ignore[misc,no-any-return]
        weight, scale = self.weight_of(layer)
        is_partial = weight.shape[1] < getattr(layer, "input_size", 0)
        call = products.LINEAR if torch.compiler.is_compiling() else products.linear
        return call(x, weight, scale, bias, getattr(layer, "input_scale", None), None, None, None, None, is_partial)


class Fp8(Kernel):
    serves = "FP8 layers"

    @staticmethod
    def why_not(config: Any) -> str | None:
        return _why_not_fp8(config)

    @staticmethod
    def why_not_layer(layer: Any) -> str | None:
        return None if getattr(layer, "input_scale_ub", None) is None else "a cap on the inputs' scales"


class Fp8Block(Kernel):
    serves = "block-scaled FP8 layers"

    @staticmethod
    def why_not(config: Any) -> str | None:
        return _why_not_fp8(config) or why_not_blocks(config.weight_quant_key, config.activation_quant_key)

    @staticmethod
    def weight_of(layer: Any) -> tuple[Tensor, Tensor]:
        scale = getattr(layer, "weight_scale_inv", None)
        return layer.weight, layer.weight_scale if scale is None else scale


class Int8(Kernel):
    serves = "int8 layers"

    @staticmethod
    def why_not(config: Any) -> str | None:
        return None if config.input_symmetric else "inputs with zero points"

    @staticmethod
    def why_not_layer(layer: Any) -> str | None:
        return _why_not_shape(layer.weight.shape)


def why_not_blocks(weight_key: Any, input_key: Any) -> str | None:
    from vllm.config import get_current_vllm_config

    shapes = tuple(weight_key.scale.group_shape), tuple(input_key.scale.group_shape)
    if shapes != ((BLOCK, BLOCK), (1, BLOCK)):
        return f"blocks that are not {BLOCK} x {BLOCK}"
    if getattr(get_current_vllm_config().quant_config, "is_scale_e8m0", False):
        return "scales in e8m0"
    return None


def _why_not_fp8(config: Any) -> str | None:
    if config.weight_quant_key.dtype != torch.float8_e4m3fn:
        return f"weights in {config.weight_quant_key.dtype}"
    if config.out_dtype not in (None, config.input_dtype):
        return "an output of another type than the input"
    if getattr(config, "activation_scale_ue8m0", False):
        return "scales in e8m0"
    return _why_not_shape(config.weight_shape)


def _why_not_shape(shape: tuple[int, ...]) -> str | None:
    return f"a size that is no multiple of {_ALIGNMENT}" if any(size % _ALIGNMENT for size in shape) else None
