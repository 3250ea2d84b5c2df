"""The experts of a mixture, with frozen 8-bit weights."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from gemm8._modules import offload, scheme
from gemm8._modules.experts_form import Form
from gemm8._modules.frozen import Frozen
from gemm8._ops.experts import grouped_mm, moe
from gemm8._ops.operands import default_dtype
from gemm8._ops.quantize import Quantized, Scaling, dequantize


def stacked(weights: Iterable[Quantized], count: int, scaling: Scaling) -> Quantized:
    """[E, N, K] from each expert's [N, K]. It takes them one at a time, to hold no second copy."""
    scales = []
    with torch.inference_mode(False):
        for index, weight in enumerate(weights):
            if index == 0:
                data = weight.data.new_empty(count, *weight.shape)
            data[index] = weight.data
            scales.append(weight.scale)
        return Quantized(data, scheme.kernel_layout(torch.stack(scales), scaling))


class Stack(Frozen):
    """One projection of every expert, as [E, N, K]."""

    def __init__(self, frozen: scheme.FrozenWeight, dtype: torch.dtype) -> None:
        super().__init__()
        self._hold(*frozen, dtype)

    def forward(self) -> "Stack":
        """A twin that keeps the tensors which an offloading hook lends for the length of this call."""
        twin = object.__new__(Stack)
        vars(twin).update(vars(self), _buffers=dict(self._buffers))
        return twin

    def _on_device(self) -> "Stack":
        return self() if offload.HOOK in self.__dict__ else self

    def _grouped(self, x: Tensor, scale: Tensor | None, ends: Tensor, bias: Tensor | None, dtype: Any) -> Tensor:
        return grouped_mm(x, self.quantized_weight.mT, scale, None, ends, bias, out_dtype=dtype)

    def _real_product(self, x: Tensor, expert: int, bias: Tensor | None) -> Tensor:
        product = x @ dequantize(Quantized(self.weight_data[expert], self.weight_scale[expert]), x.dtype).mT
        return product if bias is None else product + bias[expert].to(x.dtype)

    def extra_repr(self) -> str:
        return f"{list(self.weight_data.shape)}, {self._description()}"


class Experts(Module):
    """The gate and the up projection stay apart, since each has scales of its own and may end in a ragged block."""

    gate_proj: Stack  # if they are gated
    up_proj: Stack
    down_proj: Stack
    activation: Any  # as `moe` takes it, or None if only the original module's code computes it
    _form = Form()

    @classmethod
    def _take_over(cls, module: Any, form: Form, activation: Any, parts: Mapping[str, scheme.FrozenWeight]) -> None:
        dtype = module.down_proj.dtype
        for name in form.parameters:
            del module._parameters[name]
        offload.change_class(module, cls)
        module._form, module.activation = form, activation
        for part in form.parts:
            module.add_module(part, Stack(parts[part], dtype).train(module.training))

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor | None = None, top_k_weights: Tensor | None = None
    ) -> Tensor:
        x, ids, weights = hidden_states, top_k_index, top_k_weights
        if ids is None or weights is None:  # Each expert takes an equal share of the rows.
            x, count = x.flatten(0, -2), self.down_proj.weight_data.shape[0]
            ids = torch.arange(count, device=x.device).repeat_interleave(x.shape[0] // count)[:, None]
            weights = torch.ones_like(ids, dtype=torch.float32)
        if torch.is_grad_enabled():
            trained = [each for each in self.parameters() if each.requires_grad]
            if x.requires_grad or weights.requires_grad or trained:
                out: Tensor = _WithGradient.apply(self, x, ids, weights, *trained)  # type: ignore[no-untyped-call]
                return out
        return self._run(x, ids, weights)

    def _stacks(self) -> list[Stack]:
        stacks: Any = self._modules
        return [stacks[part]._on_device() for part in self._form.parts]

    def _biases(self) -> list[Any]:
        """Of each part, as [E, N]."""
        form = self._form
        if not form.biased:
            return [None] * len(form.parts)
        return [*form.split(form.first, getattr(self, f"{form.first}_bias"), 1).values(), self.down_proj_bias]

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if self.activation is None:
            return self._run_in_steps(x, ids, weights)
        *ups, down = self._stacks()
        first, gated = ups[0], len(ups) == 2
        biases: dict[str, Any] = {}
        if self._form.biased:
            *up_biases, down_bias = self._biases()
            biases = {"up_bias": tuple(up_biases) if gated else up_biases[0], "down_bias": down_bias}
        data, scale = first._operand(x)
        return moe(
            data,
            (first.quantized_weight, ups[1].quantized_weight) if gated else first.quantized_weight,
            down.quantized_weight,
            ids,
            weights,
            activation=self.activation,
            input_scaling=first.input_scaling,
            input_scale=scale,
            hidden_scale=down.input_scale,
            out_dtype=default_dtype(x),
            **biases,
        )

    def _run_in_steps(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """What `moe` does, with the module's own code between and after the grouped products."""
        (*ups, down), (*up_biases, down_bias) = self._stacks(), self._biases()
        count, choices, dtype = down.weight_data.shape[0], ids.shape[-1], default_dtype(x)
        known = (ids >= 0) & (ids < count)
        experts, order = ids.where(known, count).flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(count, device=x.device, dtype=experts.dtype), right=True)

        rows = ups[0]._operand(x.flatten(0, -2)[order // choices], shared=True)
        products = [up._grouped(*rows, ends, bias, dtype) for up, bias in zip(ups, up_biases, strict=True)]
        rows = down._operand(self._form.hidden(self, products), shared=True)
        results = self._form.result(self, down._grouped(*rows, ends, down_bias, dtype), experts.clamp(max=count - 1))

        results = torch.empty_like(results).index_copy(0, order, results).view(*ids.shape, results.shape[-1])
        return (results.float() * weights.float()[..., None]).where(known[..., None], 0).sum(-2).to(dtype)

    def _description(self) -> str:
        steps = "" if self.activation is not None else "; not fused: its own code runs between the grouped products"
        return f"experts, {self.up_proj._description()}{steps}"


class _WithGradient(torch.autograd.Function):
    """Differentiates one expert at a time on its real values, as if no input had been rounded."""

    @staticmethod
    def forward(ctx: Any, experts: Experts, x: Tensor, ids: Tensor, weights: Tensor, *trained: Tensor) -> Tensor:
        ctx.experts, ctx.trained = experts, trained
        ctx.save_for_backward(x, ids, weights)
        return experts._run(x, ids, weights)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, ids, weights), experts = ctx.saved_tensors, ctx.experts
        form, (*ups, down) = experts._form, experts._stacks()
        grad_x, grad_weights = torch.zeros_like(x, dtype=torch.float32), torch.zeros_like(weights)
        totals = [torch.zeros_like(each) for each in ctx.trained]
        for expert in ids[(ids >= 0) & (ids < len(down.weight_data))].unique().tolist():
            tokens, slots = torch.where(ids == expert)
            with torch.enable_grad():
                *up_biases, down_bias = experts._biases()
                rows, shares = x[tokens].detach().requires_grad_(), weights[tokens, slots].detach().requires_grad_()
                products = [up._real_product(rows, expert, bias) for up, bias in zip(ups, up_biases, strict=True)]
                product = down._real_product(form.hidden(experts, products), expert, down_bias)
                out = form.result(experts, product, ids[tokens, slots]) * shares[:, None]
            wanted = rows, shares, *ctx.trained
            grad_rows, grad_weights[tokens, slots], *others = torch.autograd.grad(
                out, wanted, grad[tokens], materialize_grads=True
            )
            grad_x.index_add_(0, tokens, grad_rows.float())
            for total, other in zip(totals, others, strict=True):
                total += other
        return None, grad_x, None, grad_weights, *totals
