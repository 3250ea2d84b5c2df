"""gemm8 as the kernel of vLLM's FP8 experts. It goes in front of the Triton kernel, whose weights it reads in place."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from gemm8._ops.experts import moe
from gemm8._ops.quantized import GROUP, Quantized
from gemm8._ops.routing import MOST_EXPERTS
from gemm8._vllm import products, report
from gemm8._vllm.linears import why_not_blocks

_ACTIVATIONS: dict[str, Any] = {
    "silu": "swiglu",
    "gelu": "geglu_erf",
    "gelu_tanh": "geglu",
    "silu_no_mul": "silu",
    "gelu_no_mul": "gelu",
    "gelu_tanh_no_mul": "gelu_tanh",
    "relu2_no_mul": "relu2",
}


def why_not(config: Any, weight_key: Any, input_key: Any) -> str | None:
    if config.moe_backend != "auto":
        return "--moe-backend"
    if config.is_lora_enabled:
        return "LoRA on experts"
    if config.moe_parallel_config.use_all2all_kernels:
        return "experts behind an all-to-all"
    if input_key is None or {weight_key.dtype, input_key.dtype} != {torch.float8_e4m3fn}:
        return "experts with 16-bit inputs"
    if config.activation.value not in _ACTIVATIONS:
        return f"the activation {config.activation.value}"
    if config.has_bias or any(each is not None for each in (config.swiglu_limit, config.swiglu_alpha)):
        return "experts with a bias or a clamp"
    if config.num_local_experts > MOST_EXPERTS:
        return f"more than {MOST_EXPERTS} experts"
    if input_key.scale.group_shape.is_per_group():
        if config.intermediate_size_per_partition % GROUP:
            return "shards that split a block"
        return why_not_blocks(weight_key, input_key)
    return None


class Experts:
    serves = "layers of experts"
    quant_config: Any

    @staticmethod
    def why_not_layer(layer: Any) -> None:
        """The config tells all."""

    @staticmethod
    def is_supported_config(kernel: Any, config: Any, weight_key: Any, input_key: Any, _: Any) -> Any:
        return report.verdict(why_not(config, weight_key, input_key))

    @property
    def expects_unquantized_inputs(self) -> bool:
        return True

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any, **__: Any) -> tuple[tuple[int, ...], ...]:  # noqa: N803
        return (1,), (1,), (M, K)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return _HandOver

    def apply(
        self,
        *,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: Any,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        scales = self.quant_config
        result = moe(
            hidden_states,
            _stack(w1, scales.w1_scale),
            _stack(w2, scales.w2_scale),
            topk_ids if expert_map is None else _local_ids(topk_ids, expert_map),
            torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights,
            activation=_ACTIVATIONS[activation.value],
            input_scale=scales.a1_scale,
            hidden_scale=scales.a2_scale,
            out_dtype=output.dtype,
        )
        products.hold_all_reduce(result)
        _HandOver.apply(output, result)


class _HandOver:
    """vLLM makes a new tensor for each stage's output. Pointing that at the result saves a copy, which is a launch."""

    @staticmethod
    def apply(output: Tensor | None, fused_expert_output: Tensor, *_: Any, **__: Any) -> Tensor:
        if output is None or output is fused_expert_output:
            return fused_expert_output
        return output.set_(fused_expert_output)  # type: ignore[call-overload,no-any-return]


def _local_ids(ids: Tensor, expert_map: Tensor) -> Tensor:
    """Another GPU's experts become -1. An id of -1 indexes from the end, where it finds one more -1."""
    return torch.cat([expert_map, _no_expert(expert_map.dtype, expert_map.device)])[ids]


@cache
def _no_expert(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Kept, since filling it is a launch."""
    return torch.full((1,), -1, dtype=dtype, device=device)


def _stack(weights: Tensor, scale: Tensor) -> Quantized:
    return Quantized(weights, scale if scale.dim() == 3 else scale.view(len(weights), -1, 1))
