"""gemm8 as the kernel of vLLM's linear layers.

Each 8-bit class goes in front of vLLM's CUTLASS kernel for its format, which prepares the weights. Nothing is derived
from a layer's parameters and kept beside them, so a reload or an offloader may rewrite them.
"""

from typing import Any

import torch
from torch import Tensor

from gemm8._checkpoints.packed import nibbles
from gemm8._ops.quantized import CHUNK, GROUP, pack
from gemm8._vllm import products, report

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
        return _multiply(layer, x, weight, scale, bias, getattr(layer, "input_scale", None))


def _multiply(
    layer: Any, x: Tensor, weight: Tensor, scale: Tensor, bias: Any, input_scale: Any = None, zeros: Any = None
) -> Tensor:
    is_partial = x.shape[-1] < getattr(layer, "input_size", 0)
    call = products.LINEAR if torch.compiler.is_compiling() else products.linear
    out: Tensor = call(x, weight, scale, bias, input_scale, None, None, None, None, is_partial, zeros)
    return out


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


class Int4(Kernel):
    """For GPTQ, AWQ and compressed-tensors, which vLLM brings into one form. The parameters are packed anew."""

    serves = "int4 layers"
    config: Any
    w_q_name: str
    w_s_name: str
    w_zp_name: str

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def why_not(config: Any) -> str | None:
        k, n = config.partition_weight_shape
        if (str(config.weight_type), config.zero_points) not in (("uint4b8", False), ("uint4", True)):
            return f"weights in {config.weight_type}"
        if config.act_type not in (torch.bfloat16, torch.float16) or config.out_type not in (None, config.act_type):
            return "4-bit weights with 8-bit inputs"
        if getattr(config, "has_g_idx", False):
            return "reordered columns (desc_act)"
        if config.group_size not in (-1, 32, 64, 128) or k % max(config.group_size, CHUNK):
            return "groups that are not whole, or not of 32, 64 or 128"
        return _why_not_shape((n,))

    def process_weights_after_loading(self, layer: Any) -> None:
        def by_output(name: str, is_packed: bool = True) -> Tensor:
            """With N first."""
            stored = getattr(layer, name)
            values: Tensor = nibbles(stored.data, stored.packed_dim) if is_packed else stored.data
            return values.mT if stored.output_dim else values

        new = {self.w_q_name: pack(by_output(self.w_q_name))}
        new[self.w_s_name] = by_output(self.w_s_name, is_packed=False).mT.contiguous()  # Kernels read along N.
        if self.config.zero_points:
            new[self.w_zp_name] = by_output(self.w_zp_name).mT.contiguous()
        for name, tensor in new.items():
            layer.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
        zeros = getattr(layer, self.w_zp_name).t() if self.config.zero_points else None
        return _multiply(layer, x, getattr(layer, self.w_q_name), getattr(layer, self.w_s_name).t(), bias, None, zeros)


def why_not_blocks(weight_key: Any, input_key: Any) -> str | None:
    from vllm.config import get_current_vllm_config

    shapes = tuple(weight_key.scale.group_shape), tuple(input_key.scale.group_shape)
    if shapes != ((GROUP, GROUP), (1, GROUP)):
        return f"blocks that are not {GROUP} x {GROUP}"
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
