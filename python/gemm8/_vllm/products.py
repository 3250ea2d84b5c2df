"""The operators that stand for linear layers in vLLM's graphs.

A long prefill has no CUDA graph, and waits for the host. So these take only what vLLM needs, and go straight to the
binding. They live in compile caches alone, whose key holds this package's source, so their schemas may change.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from gemm8 import _core
from gemm8._ops.activations import is_gated
from gemm8._ops.quantized import GroupScales

_ROUTE = _core.Route.dispatched


@dataclass
class Promises:
    """What the engine of this process allows."""

    constant_weights: bool = False
    # Whether an all-reduce may start to read as soon as the kernel before it lets it start.
    impatient_all_reduce: bool = False


PROMISES = Promises()


def linear(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    input_scale: Tensor | None,
    norm_weight: Tensor | None,
    eps: float | None,
    activation: str | None,
    residual: Tensor | None,
    is_partial: bool,
    zeros: Tensor | None,
) -> Tensor:
    """`gemm8.linear`, after an RMS norm if there is an `eps`. A partial result is one shard's term of a sum."""
    # fmt: off
    out: Tensor = _core.linear(_ROUTE, (
        x, input_scale, weight, _scale(weight, scale, zeros), None, None, bias, None, "auto", activation, residual,
        x.dtype, None, PROMISES.constant_weights, None if eps is None else "rms", norm_weight, None, eps,
    ))
    # fmt: on
    if is_partial:
        hold_all_reduce(out)
    return out


def mlp(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    input_scale: Tensor | None,
    norm_weight: Tensor | None,
    eps: float | None,
    activation: str | None,
    residual: Tensor | None,
    is_partial: bool,
    zeros: Tensor | None,
    down: Tensor,
    down_scale: Tensor,
    down_bias: Tensor | None,
    hidden_scale: Tensor | None,
    down_zeros: Tensor | None,
) -> Tensor:
    """`gemm8.mlp`, with `linear`'s arguments for the way up."""
    # fmt: off
    out: Tensor = _core.mlp(_ROUTE, (
        x, input_scale, weight, _scale(weight, scale, zeros), None, None, bias, None, down,
        _scale(down, down_scale, down_zeros), down_bias, "auto", activation, hidden_scale, residual, x.dtype,
        PROMISES.constant_weights, None if eps is None else "rms", norm_weight, None, eps,
    ))
    # fmt: on
    if is_partial:
        hold_all_reduce(out)
    return out


def _scale(weight: Tensor, scale: Tensor, zeros: Tensor | None) -> Tensor | GroupScales:
    """Bytes hold 4-bit integers, in whole groups."""
    if weight.dtype is not torch.uint8:
        return scale
    k, groups = 2 * weight.shape[1], scale.shape[1]
    return GroupScales(scale, zeros, None, "int4" if zeros is None else "uint4", k // groups * (groups > 1), k, False)


def hold_all_reduce(result: Tensor) -> None:
    """gemm8's kernels let the next one start early. An ordinary kernel after them does not."""
    if PROMISES.impatient_all_reduce and result.is_cuda:
        torch.cuda._sleep(0)


def _empty_linear(x: Tensor, weight: Tensor, *rest: object) -> Tensor:
    activation = rest[5]
    width = weight.shape[0] // 2 if isinstance(activation, str) and is_gated(activation) else weight.shape[0]
    return x.new_empty((*x.shape[:-1], width))


def _empty_mlp(x: Tensor, *rest: Tensor) -> Tensor:
    down = rest[10]
    return x.new_empty((*x.shape[:-1], down.shape[0]))


_LIBRARY = torch.library.Library("gemm8_vllm", "DEF")
for _function, _fake in ((linear, _empty_linear), (mlp, _empty_mlp)):
    _name = _function.__name__
    _LIBRARY.define(_name + torch.library.infer_schema(_function, mutates_args=()))
    _LIBRARY.impl(_name, _function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gemm8_vllm::{_name}", _fake, lib=_LIBRARY)

LINEAR, MLP = torch.ops.gemm8_vllm.linear.default, torch.ops.gemm8_vllm.mlp.default
