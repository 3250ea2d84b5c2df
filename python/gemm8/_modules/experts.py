"""The experts of a mixture, with frozen weights of 8 or 4 bits."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from gemm8._modules import four_bits, offload, scheme
from gemm8._modules.experts_form import Form
from gemm8._modules.frozen import Frozen
from gemm8._ops.experts import grouped_mm, moe
from gemm8._ops.gradients import real, real_transpose
from gemm8._ops.operands import default_dtype
from gemm8._ops.quantize import Scaling
from gemm8._ops.quantized import Quantized, Quantized4


def stacked(weights: Iterable[Quantized], count: int, scaling: Scaling) -> Quantized:
    """[E, N, K] from each expert's [N, K]. It takes them one at a time, to hold no second copy."""
    rest: list[Any] = []
    with torch.inference_mode(False):
        for index, weight in enumerate(weights):
            if index == 0:
                data = weight.data.new_empty(count, *weight.data.shape)
            data[index] = weight.data
            rest.append(replace(weight, data=data[index, :, :0]))
        if isinstance(rest[0], Quantized4):
            return replace(four_bits.joined(rest, torch.stack), data=data)
        return Quantized(data, scheme.kernel_layout(torch.stack([each.scale for each in rest]), scaling))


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

    def extra_repr(self) -> str:
        return f"{list(self._shape)}, {self._description()}"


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
        if torch.is_grad_enabled() and not self._leaves_gradients_to_moe():
            trained = [each for each in self.parameters() if each.requires_grad]
            if x.requires_grad or weights.requires_grad or trained:
                out: Tensor = _WithGradient.apply(self, x, ids, weights, *trained)  # type: ignore[no-untyped-call]
                return out
        return self._run(x, ids, weights)

    def _leaves_gradients_to_moe(self) -> bool:
        """Not if the input is rounded before `moe` sees it, or if that would keep offloaded weights on the device."""
        first: Any = self._modules[self._form.parts[0]]
        return self._fits_moe() and not first._prepares_input and offload.HOOK not in vars(first)

    def _fits_moe(self) -> bool:
        """Not if each expert wants its input in an order of its own."""
        stacks: Any = self._modules
        return self.activation is not None and (
            stacks["down_proj"]._layout is None or all(stacks[part]._order is None for part in self._form.parts)
        )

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
        if not self._fits_moe():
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

    def _run_in_steps(self, x: Tensor, ids: Tensor, weights: Tensor, rounds: bool = True) -> Tensor:
        """What `moe` does, with the module's own code between and after the grouped products.

        Unless it `rounds` the products' inputs, it can be differentiated.
        """
        (*ups, down), (*up_biases, down_bias) = self._stacks(), self._biases()
        count, choices, dtype = down.weight_data.shape[0], ids.shape[-1], default_dtype(x)
        known = (ids >= 0) & (ids < count)
        experts, order = ids.where(known, count).flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(count, device=x.device, dtype=experts.dtype), right=True)
        experts = experts.clamp(max=count - 1)

        def multiply(rows: Tensor, stacks: list[Stack], biases: list[Any]) -> list[Tensor]:
            pairs = zip(stacks, biases, strict=True)
            if len(stacks) > 1 and any(stack._order is not None for stack in stacks):
                return [multiply(rows, [stack], [bias])[0] for stack, bias in pairs]
            if stacks[0]._order is not None:
                rows = rows.gather(1, stacks[0]._order[experts].long())
            if rounds:
                operand = stacks[0]._operand(rows, shared=True)
                return [stack._grouped(*operand, ends, bias, dtype) for stack, bias in pairs]
            products = [(_RealProduct.apply(rows.to(dtype), stack, ends), bias) for stack, bias in pairs]  # type: ignore[no-untyped-call]
            return [each if bias is None else each + bias.to(dtype)[experts] for each, bias in products]

        products = multiply(x.flatten(0, -2)[order // choices], ups, up_biases)
        (results,) = multiply(self._form.hidden(self, products), [down], [down_bias])
        results = self._form.result(self, results, experts)

        results = torch.empty_like(results).index_copy(0, order, results).view(*ids.shape, results.shape[-1])
        shares = weights.float().where(known, 0)[..., None]
        return (results.float() * shares).where(known[..., None], 0).sum(-2).to(dtype)

    def _description(self) -> str:
        between = "its own code runs" if self.activation is None else "tokens are gathered"
        steps = "" if self._fits_moe() else f"; not fused: {between} between the grouped products"
        return f"experts, {self.up_proj._description()}{steps}"


class _WithGradient(torch.autograd.Function):
    """Differentiates the steps again on the weights' real values, as if no input had been rounded."""

    @staticmethod
    def forward(ctx: Any, experts: Experts, x: Tensor, ids: Tensor, weights: Tensor, *trained: Tensor) -> Tensor:
        ctx.experts, ctx.trained = experts, trained
        ctx.save_for_backward(x, ids, weights)
        return experts._run(x, ids, weights)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, ids, weights = ctx.saved_tensors
        with torch.enable_grad():
            x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
            out = ctx.experts._run_in_steps(x, ids, weights, rounds=False)
        wanted = x, weights, *ctx.trained
        grad_x, grad_weights, *others = torch.autograd.grad(out, wanted, grad.to(out.dtype), materialize_grads=True)
        return None, grad_x, None, grad_weights, *others


class _RealProduct(torch.autograd.Function):
    """A grouped product in the input's type, with the real values of a stack."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, stack: Stack, ends: Tensor) -> Tensor:
        ctx.save_for_backward(stack.weight_data, stack.weight_scale, ends)
        ctx.groups = None if stack._layout is None else stack._scale()
        return grouped_mm(x, real(stack.weight_data, stack._scale(), x.dtype).mT, None, None, ends, out_dtype=x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        data, scale, ends = ctx.saved_tensors
        weights = real_transpose(data, scale if ctx.groups is None else ctx.groups, grad.dtype)
        return grouped_mm(grad, weights, None, None, ends, out_dtype=grad.dtype), None, None
