"""Tensor parallelism: each rank multiplies its own shards, and DTensor does all the communication."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from gemm8._error import Error


def local(state: Tensor | None) -> Tensor | None:
    """Parallelising a module calls its buffers replicated, but each rank's state describes its own shards."""
    return state.to_local() if isinstance(state, DTensor) else state


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, product: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    if not (isinstance(x, DTensor) and isinstance(weight, DTensor)):
        raise Error(
            f"gemm8.training.Linear: the input is a {type(x).__name__}, but the weight is a {type(weight).__name__}. "
            "Make both DTensors, as parallelize_module does, or neither."
        )
    mesh = weight.device_mesh
    axes = [_placements(*pair, x.dim() - 1) for pair in zip(x.placements, weight.placements, strict=True)]
    of_x, of_x_grad, of_weight_grad, of_out = ([axis[role] for axis in axes] for role in range(4))
    shard = product(
        x.redistribute(mesh, of_x).to_local(grad_placements=of_x_grad), weight.to_local(grad_placements=of_weight_grad)
    )
    # Shards may be uneven, so the whole shape cannot be told from one of them.
    whole = torch.empty(*x.shape[:-1], weight.shape[0], device="meta")
    out = DTensor.from_local(shard, mesh, of_out, shape=whole.shape, stride=whole.stride())
    return out if bias is None else out + bias.to(out.dtype)


def _placements(x: Placement, weight: Placement, features: int) -> tuple[Placement, Placement, Placement, Placement]:
    """Along one axis of the mesh: the input as the product needs it, its gradient, the weight's, and the output."""
    if weight == Shard(0):
        return Replicate(), Partial(), weight, Shard(features)
    if weight == Shard(1):
        return Shard(features), Shard(features), weight, Partial()
    if weight != Replicate():
        raise Error(
            f"gemm8.training.Linear: the weight is placed as {weight!r}. Use Shard(0), Shard(1) or Replicate()."
        )
    if isinstance(x, Shard) and x.dim != features:
        return x, x, Partial(), x
    return weight, weight, weight, weight
