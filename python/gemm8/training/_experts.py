"""The experts of a mixture, whose weights stay ordinary parameters."""

from typing import Any

import torch
from torch import Tensor, nn

from gemm8._error import Error
from gemm8._modules.experts_form import Form
from gemm8._modules.experts_probe import activation_of
from gemm8._ops.activate import activate, activate_backward
from gemm8._ops.routing import route, row_weights, weights_by_expert
from gemm8.training import _grouped
from gemm8.training._checks import check_grouped
from gemm8.training._products import refuse_second_derivative
from gemm8.training._recipe import RecipeName, find_recipe


class Experts(nn.Module):
    """What `convert` turns a module of experts into. It keeps the module's parameters, attributes and hooks."""

    recipe: RecipeName
    gradient_dtype: torch.dtype
    _form: Form
    _activation: Any  # as `activate` takes it, or None if only the original module's code computes it

    @classmethod
    def _take_over(cls, module: Any, form: Form, recipe: RecipeName, gradient_dtype: torch.dtype) -> None:
        module._form, module._activation = form, activation_of(module, form)
        module.recipe, module.gradient_dtype = recipe, gradient_dtype
        module.__class__ = cls

    def _forget_recipe(self) -> None:
        del self.recipe, self.gradient_dtype, self._form, self._activation

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor | None = None, top_k_weights: Tensor | None = None
    ) -> Tensor:
        recipe = find_recipe("convert", self.recipe, self.gradient_dtype)
        (up, up_bias), (down, down_bias) = (self._projection(name) for name in self._form.parameters)
        x, count = hidden_states.flatten(0, -2), up.shape[0]
        check_grouped("convert", x, up)
        if top_k_index is None or top_k_weights is None:  # Each expert takes an equal share of the rows.
            offsets = torch.arange(1, count + 1, device=x.device) * (x.shape[0] // count)
            hidden = self._hidden(_grouped.product(x, up, up_bias, offsets, recipe), None)
            return _grouped.product(hidden, down, down_bias, offsets, recipe)

        ids, weights = top_k_index.flatten(0, -2), top_k_weights.flatten(0, -2)
        if ids.shape != weights.shape or ids.shape[0] != x.shape[0]:
            raise Error(
                f"gemm8.training.convert: the experts got {x.shape[0]} tokens, ids of {list(top_k_index.shape)} and "
                f"weights of {list(top_k_weights.shape)}. Give both a row for each token, and the same shape."
            )
        routing = route(ids, count)
        # The router's weights go into the hidden layer, which the activation writes anyway. So the down product's rows
        # need only be added up, and backward does not need them at all.
        products = _grouped.routed_product(x, up, up_bias, routing, recipe, "input")
        hidden = self._hidden(products, row_weights(weights, routing))
        out = _grouped.routed_product(hidden, down, None, routing, recipe, "output")
        if down_bias is not None:
            out = torch.addmm(out, weights_by_expert(ids, weights, count).to(out.dtype), down_bias.to(out.dtype))
        return out.view(*hidden_states.shape[:-1], down.shape[1])

    def _projection(self, name: str) -> tuple[Tensor, Tensor | None]:
        """A weight as [E, N, K], and its bias."""
        form, weight = self._form, getattr(self, name)
        return weight.mT if form.transposed else weight, getattr(self, f"{name}_bias") if form.biased else None

    def _hidden(self, products: Tensor, factors: Tensor | None) -> Tensor:
        form = self._form
        if self._activation is not None:
            hidden: Tensor = _Activation.apply(products, factors, self._activation, form.interleaved)  # type: ignore[no-untyped-call]
            return hidden
        hidden = form.hidden(self, [*form.split(form.first, products, 1).values()])
        return (hidden if factors is None else hidden * factors[:, None]).to(products.dtype)

    def extra_repr(self) -> str:
        steps = "" if self._activation is not None else ", its own activation in PyTorch"
        return f"recipe={self.recipe!r}, gradient_dtype={self.gradient_dtype}{steps}"


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factors: Tensor | None, activation: Any, interleaved: bool) -> Tensor:
        ctx.save_for_backward(x, factors)
        ctx.activation, ctx.interleaved = activation, interleaved
        return activate(x, activation, factors, interleaved=interleaved)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("convert")
        x, factors = ctx.saved_tensors
        grad_x, grad_factors = activate_backward(grad, x, ctx.activation, factors, interleaved=ctx.interleaved)
        return grad_x, None if factors is None else grad_factors, None, None
