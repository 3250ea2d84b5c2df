"""The experts of a mixture, in place of transformers' own."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from gemm8._models import classes, scheme
from gemm8._models.frozen import Frozen
from gemm8._ops.experts import moe
from gemm8._ops.operands import default_dtype
from gemm8._ops.quantize import Quantized, Scaling, dequantize

PARTS = ("gate_proj", "up_proj", "down_proj")
_MOST_EXPERTS = 1024


class Stack(Frozen):
    """One projection of every expert, as [E, N, K]. It takes the weights one at a time, to hold no second copy."""

    def __init__(
        self, weights: Iterable[Quantized], count: int, scaling: Scaling, inputs: scheme.Inputs, dtype: torch.dtype
    ) -> None:
        super().__init__()
        scales = []
        with torch.inference_mode(False):
            for index, weight in enumerate(weights):
                if index == 0:
                    data = weight.data.new_empty(count, *weight.shape)
                data[index] = weight.data
                scales.append(weight.scale)
            # Group scales keep K as their slow axis, as the kernels like it.
            scale = torch.stack([each.mT for each in scales]).mT if scaling == "group" else torch.stack(scales)
        self._hold(Quantized(data, scale), scaling, inputs, dtype)

    def _real_values(self, expert: int, dtype: torch.dtype) -> Tensor:
        return dequantize(Quantized(self.weight_data[expert], self.weight_scale[expert]), dtype)

    def extra_repr(self) -> str:
        return f"{list(self.weight_data.shape)}, {self._description()}"


class Experts(Module):
    """The gate and the up projection stay apart, since each has scales of its own and may end in a ragged block."""

    gate_proj: Stack
    up_proj: Stack
    down_proj: Stack
    act_fn: Module
    activation: Any
    stored_names: tuple[str, ...]  # what checkpoints call the three parts

    @classmethod
    def _take_over(cls, module: Any, stacks: Mapping[str, Stack]) -> None:
        module.stored_names = stored_names(module)
        module.activation = classes.activation_of(module.act_fn, gated=True)
        module._parameters.clear()
        module.__class__ = cls
        for part in PARTS:
            module.add_module(part, stacks[part].train(module.training))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if torch.is_grad_enabled() and (hidden_states.requires_grad or top_k_weights.requires_grad):
            out: Tensor = _WithGradient.apply(hidden_states, top_k_index, top_k_weights, self)  # type: ignore[no-untyped-call]
            return out
        return self._run(hidden_states, top_k_index, top_k_weights)

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        gate, down = self.gate_proj, self.down_proj
        data, scale = gate._operand(x)
        return moe(
            data,
            (gate.quantized_weight, self.up_proj.quantized_weight),
            down.quantized_weight,
            ids,
            weights,
            activation=self.activation,
            input_scaling=gate.input_scaling,
            input_scale=scale,
            hidden_scale=down.input_scale,
            out_dtype=default_dtype(x),
        )

    def _description(self) -> str:
        return f"experts, {self.gate_proj._description()}"


class _WithGradient(torch.autograd.Function):
    """Differentiates one expert at a time on its real values, as if no input had been rounded."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts) -> Tensor:
        ctx.experts = experts
        ctx.save_for_backward(x, ids, weights)
        return experts._run(x, ids, weights)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor, None]:
        (x, ids, weights), experts = ctx.saved_tensors, ctx.experts
        grad_x, grad_weights = torch.zeros_like(x, dtype=torch.float32), torch.zeros_like(weights)
        for expert in ids[(ids >= 0) & (ids < len(experts.down_proj.weight_data))].unique().tolist():
            gate, up, down = (experts.get_submodule(part)._real_values(expert, x.dtype) for part in PARTS)
            tokens, slots = torch.where(ids == expert)
            with torch.enable_grad():
                rows, shares = x[tokens].detach().requires_grad_(), weights[tokens, slots].detach().requires_grad_()
                out = (experts.act_fn(rows @ gate.mT) * (rows @ up.mT)) @ down.mT * shares[:, None]
            grad_rows, grad_weights[tokens, slots] = torch.autograd.grad(out, (rows, shares), grad[tokens])
            grad_x.index_add_(0, tokens, grad_rows.float())
        return grad_x, None, grad_weights, None


def stored_names(module: Module) -> tuple[str, ...]:
    return ("w1", "w3", "w2") if type(module).__name__ == "MixtralExperts" else PARTS


def objection(module: Any) -> str | None:
    """Why `moe` cannot serve these experts of transformers'."""
    if classes.activation_of(module.act_fn, gated=True) is None:
        return f"its activation is {type(module.act_fn).__name__}"
    if module.num_experts > _MOST_EXPERTS:
        return f"it has more than {_MOST_EXPERTS} experts"
    return None


def split(gate_up: Tensor, down: Tensor) -> dict[str, Tensor]:
    """transformers' two stacks as the three parts."""
    return dict(zip(PARTS, (*gate_up.detach().chunk(2, dim=1), down.detach()), strict=True))
