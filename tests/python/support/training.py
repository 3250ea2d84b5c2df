"""A training step, and what it should give: float64 products of operands that the reference has quantised."""

import pytest
import torch

from support import reference
from support.activity import doing
from support.compare import assert_same_bits, assert_within
from support.formats import E4M3, E5M2

# The scaling of activations and gradients, that of weights, and the gradient's default format.
RECIPES = {
    "row": ("row", "row", E4M3),
    "tensor": ("tensor", "tensor", E5M2),
    "block": ("group", "block", E4M3),
    "delayed": ("tensor", "tensor", E5M2),
}
every_recipe = pytest.mark.parametrize("recipe", RECIPES)


def _rounded(x, scaling, dtype, scale):
    scale = reference.dynamic_scale(x, scaling, dtype) if scale is None else scale.reshape(1, 1)
    return reference.real(reference.quantize(x, scale, dtype), scale)


def expected_sums(x):
    """Each column's float32 sum, in any order."""
    x = x.double()
    error = x.abs().sum(0) * 2.0**-20
    return reference.Expected(x.sum(0), error, error, torch.zeros_like(error))


@torch.no_grad()
def expected_step(layer, x, grad, gradient_dtype=None):
    """The output, and the gradients of the input, the weight and the bias. Call it before the step."""
    scales = [None] * 3
    if layer.recipe == "delayed" and layer.weight.requires_grad:
        state = zip(layer.delayed_scales, layer.delayed_history, strict=True)
        scales = [scale if history.any() else None for scale, history in state]
    return expected_products(x, layer.weight, layer.bias, grad, layer.recipe, gradient_dtype, scales)


@torch.no_grad()
def expected_products(x, weight, bias, grad, recipe, gradient_dtype=None, scales=(None, None, None)):
    scaling, weight_scaling, default_dtype = RECIPES[recipe]
    x, grad = (tensor.unsqueeze(0).flatten(0, -2) for tensor in (x, grad))

    def both_ways(tensor, *how):
        return _rounded(tensor, *how), _rounded(tensor.mT, *how)

    x_rows, x_columns = both_ways(x, scaling, E4M3, scales[0])
    weight_rows, weight_columns = both_ways(weight, weight_scaling, E4M3, scales[1])
    grad_rows, grad_columns = both_ways(grad, scaling, gradient_dtype or default_dtype, scales[2])
    return {
        "out": reference.product(x_rows, weight_rows.mT).plus(bias),
        "x": reference.product(grad_rows, weight_columns.mT),
        "weight": reference.product(grad_columns, x_columns.mT),
        "bias": expected_sums(grad),
    }


def assert_step(results, expected):
    for name, result in results.items():
        with doing(f"in {name}"):
            assert_within(result.reshape(expected[name].value.shape), expected[name].stored_as(result.dtype))


def step(model, x, grad, forward=None):
    """Forward and backward. Gives the output and each gradient that there is, by name."""
    x = x.detach().requires_grad_(x.requires_grad)
    model.zero_grad()
    out = (forward or model)(x)
    out.backward(grad)
    leaves = {"x": x, **dict(model.named_parameters())}
    return {"out": out.detach()} | {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}


def assert_same_tensors(actual, wanted):
    """Two dicts hold the same bits under the same names."""
    assert actual.keys() == wanted.keys()
    for name in wanted:
        with doing(f"in {name}"):
            if wanted[name].is_floating_point():
                assert_same_bits(actual[name], wanted[name])
            else:
                assert torch.equal(actual[name], wanted[name])


def relative_error(actual, wanted):
    return float((actual.double() - wanted.double()).norm() / wanted.double().norm())
