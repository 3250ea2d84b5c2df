"""A mixture's choices, sorted by expert, for the passes that training and gradients make one by one."""

from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from gemm8 import _core
from gemm8._ops.operator import Operator

MOST_EXPERTS = 1024


class Routing(NamedTuple):
    """There is room for a row for each choice. One that names no expert gets none."""

    offsets: Tensor  # [E]: the row at which each expert ends
    tokens: Tensor  # [T * C]: each row's token, and anything past the last offset
    slots: Tensor  # [T, C]: each choice's row, or -1


def route(expert_ids: Tensor, count: int) -> Routing:
    return Routing(*_SORT_BY_EXPERT.call(expert_ids, count))


def row_weights(expert_weights: Tensor, routing: Routing) -> Tensor:
    """In float32, with zeros past the last offset. A slot of -1 lands in a spare element at the end."""
    room = expert_weights.new_zeros(routing.tokens.shape[0] + 1, dtype=torch.float32)
    return room.index_put((routing.slots,), expert_weights.float())[:-1]


def weights_by_expert(expert_ids: Tensor, expert_weights: Tensor, count: int) -> Tensor:
    """[T, E]: the weight that each token gives each expert."""
    chosen = expert_ids[..., None] == torch.arange(count, device=expert_ids.device)
    return expert_weights[..., None].where(chosen, 0).sum(1)


def sum_rows(rows: Tensor, slots: Tensor, dtype: torch.dtype) -> Tensor:
    """For each token, the sum of its choices' rows, in float32 and in their order."""
    ones = rows.new_ones((), dtype=torch.float32).expand(slots.shape)
    out: Tensor = _SUM_EXPERTS.call(rows, slots, ones, dtype)
    return out


def _empty_routing(call: SimpleNamespace) -> tuple[Tensor, ...]:
    ids: Tensor = call.expert_ids
    return tuple(ids.new_empty(shape, dtype=torch.int32) for shape in (call.experts, ids.numel(), ids.shape))


_SORT_BY_EXPERT = Operator("sort_by_expert", _core.sort_by_expert, "(Tensor, Tensor, Tensor)", _empty_routing)
_SUM_EXPERTS = Operator(
    "sum_experts",
    _core.sum_experts,
    "Tensor",
    lambda call: call.sorted.new_empty((call.slots.shape[0], call.sorted.shape[1]), dtype=call.out_dtype),
)
