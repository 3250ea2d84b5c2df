"""Gradients through the frozen weights of `linear`, `mlp` and `moe`, against autograd in float64."""

import math
import random
from dataclasses import replace

import pytest
import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

import gemm8
from gemm8._ops.activate import activate, activate_backward
from support import reference, streams
from support.activity import check_each
from support.compare import assert_same_bits
from support.formats import ACTIVATIONS, BF16, CLAMPED_SWIGLU, E4M3, FLOATS, FP32, GATED, INT8, SCALINGS
from support.tensors import LAYOUTS, normal, place, real, uneven

EXPERTS = 5


def activated(x, activation):
    if activation not in GATED:
        return x if activation is None else reference.FUNCTIONS[activation](x)
    gate, up = x.chunk(2, -1)
    if activation == CLAMPED_SWIGLU:
        limit = reference.CLAMP_LIMIT
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + reference.UP_OFFSET
    return reference.FUNCTIONS[reference.GATE_CURVES[activation]](gate) * up


def assert_close(actual, wanted, tolerance):
    assert actual.shape == wanted.shape
    error = (actual.double() - wanted).norm()
    assert error <= tolerance * wanted.norm() + 1e-6, f"{float(error / wanted.norm())} off, in {list(wanted.shape)}"


def check_pass(device, activation, dtype, shape, layout, joining):
    (m, n), gated = shape, activation in GATED
    x, grad = normal((m, 2 * n if gated else n), dtype, device, 2), place(normal(shape, dtype, device), layout)
    factors = uneven((m, 2), device)[:, 0]
    wide = x.double().requires_grad_(), factors.double().requires_grad_()
    out = activated(wide[0], activation) * wide[1][:, None]
    wanted, wanted_factors = torch.autograd.grad(out, wide, grad.double())
    interleaved, up = gated and joining == "interleaved", None
    if interleaved:
        x, wanted = (torch.stack(each.chunk(2, 1), 2).flatten(1) for each in (x, wanted))
    x, tolerance = place(x, layout), max(torch.finfo(dtype).eps / 2, 1e-5)
    assert_close(activate(x, activation, factors, interleaved=interleaved), out.detach(), tolerance)
    if gated and joining == "apart":
        x, up = x.chunk(2, 1)
    grad_x, grad_factors = activate_backward(grad, x, activation, factors, up=up, interleaved=interleaved)
    assert_close(grad_x, wanted, tolerance)
    assert_close(grad_factors, wanted_factors, 1e-4)


def test_the_activations_pass(device, case_numbers):
    def check(number):
        draw = random.Random(number)
        torch.manual_seed(number)
        shape = draw.randint(3, 40), draw.choice([1, 8, 264, draw.randint(1, 600)])
        layout, joining = draw.choice([*LAYOUTS.values()]), draw.choice(["halves", "interleaved", "apart"])
        check_pass(device, draw.choice([None, *ACTIVATIONS]), draw.choice(FLOATS), shape, layout, joining)

    check_each(case_numbers[::2], check)


@pytest.mark.sanitizer
@pytest.mark.parametrize("joining", ["halves", "interleaved"])
def test_a_pass_that_ends_where_its_memory_does(device, joining):
    for width in 267, 264:
        check_pass(device, "swiglu", BF16, (5, width), replace(LAYOUTS["dense"], guard_bytes=0), joining)


def draw_call(draw, function, device, dtype):
    """The function's arguments. Every float tensor among them can have a gradient."""
    k, hidden, n = (draw.choice([24, 128, draw.randint(8, 200)]) for _ in range(3))
    tokens, stack = draw.choice([(9,), (2, 20)]), (EXPERTS,) if function is gemm8.moe else ()
    activation, scaling = draw.choice([None, *ACTIVATIONS]), draw.choice(SCALINGS)
    stored = draw.choice([E4M3, E4M3, INT8])

    def floats(*shape):
        return normal(shape, dtype, device)

    def frozen(rows, columns):
        return gemm8.quantize(floats(*stack, rows, columns) / math.sqrt(columns), scaling, stored)

    width = 2 * hidden if activation in GATED else hidden
    paired = activation in GATED and draw.random() < 0.5
    up = (frozen(hidden, k), frozen(hidden, k)) if paired else frozen(width, k)
    biases = [None, floats(*stack, width)] + [(floats(*stack, hidden), floats(*stack, hidden))] * paired
    call = {"x": floats(*tokens, k), "activation": activation}
    if function is gemm8.linear:
        call, n = call | {"weight": up, "bias": draw.choice(biases)}, hidden
    else:
        call |= {"up": up, "up_bias": draw.choice(biases), "down": frozen(n, hidden)}
        call["down_bias"] = draw.choice([None, floats(*stack, n)])
    call["residual"] = draw.choice([None, floats(*tokens, n), floats(n)])
    if function is gemm8.moe:
        call["expert_ids"] = torch.randint(-1, EXPERTS + 1, (*tokens, 3), device=device)
        known = (call["expert_ids"] >= 0) & (call["expert_ids"] < EXPERTS)
        call["expert_weights"] = floats(*tokens, 3).where(known, math.nan)
    else:
        norms = gemm8.RmsNorm(floats(k)), gemm8.RmsNorm(None), gemm8.LayerNorm(floats(k), floats(k))
        call["norm"] = draw.choice([None, None, *norms])
    return call


def exact(x, activation, residual, weight=None, bias=None, norm=None, expert_ids=None, expert_weights=None, **two):
    """On float64 tensors, with the weights' real values."""

    def product(x, weight, bias, expert):
        weight = torch.cat([real(each)[expert] for each in (weight if isinstance(weight, tuple) else [weight])])
        bias = torch.cat(bias, -1) if isinstance(bias, tuple) else bias
        return functional.linear(x, weight, None if bias is None else bias[expert])

    def both(expert):
        hidden = activated(product(x, two["up"], two["up_bias"], expert), activation)
        return product(hidden, two["down"], two["down_bias"], expert)

    if isinstance(norm, gemm8.RmsNorm):
        x = functional.rms_norm(x, x.shape[-1:], *norm)
    elif norm is not None:
        x = functional.layer_norm(x, x.shape[-1:], *norm)
    if expert_ids is not None:
        out = sum(expert_weights.where(expert_ids == e, 0).sum(-1, keepdim=True) * both(e) for e in range(EXPERTS))
    else:
        out = both(...) if two else activated(product(x, weight, bias, ...), activation)
    return out if residual is None else out + residual


def trainable(call):
    others = {name: value for name, value in call.items() if name not in ("weight", "up", "down")}
    return [each for each in tree_leaves(others) if torch.is_tensor(each) and each.is_floating_point()]


def widened(call):
    def widen(tensor):
        return tensor.detach().double().requires_grad_(tensor.requires_grad) if tensor.is_floating_point() else tensor

    frozen = ("weight", "up", "down")
    return {
        name: value if name in frozen else tree_map_only(torch.Tensor, widen, value) for name, value in call.items()
    }


def gradients(function, call, grad):
    leaves = [each for each in trainable(call) if each.requires_grad]
    return torch.autograd.grad(function(**call), leaves, grad)


every_function = pytest.mark.parametrize("function", [gemm8.linear, gemm8.mlp, gemm8.moe], ids=lambda f: f.__name__)


@every_function
def test_random_cases(device, function, case_numbers):
    def check(number):
        draw = random.Random(number)
        torch.manual_seed(number)
        dtype = draw.choice([FP32, *FLOATS])
        call = draw_call(draw, function, device, dtype)
        plain, leaves = function(**call), trainable(call)
        for leaf in draw.sample(leaves, draw.randint(1, len(leaves))):
            leaf.requires_grad_()
        assert_same_bits(function(**call).detach(), plain)
        grad = torch.randn_like(plain)
        # In 16 bits, a value that rounding takes across a kink gets the other side's slope.
        kinked = call["activation"] in ("relu", CLAMPED_SWIGLU)
        tolerance = 1e-4 if dtype == FP32 else 0.15 if kinked else 3 * torch.finfo(dtype).eps
        for pair in zip(gradients(function, call, grad), gradients(exact, widened(call), grad.double()), strict=True):
            assert pair[0].dtype == dtype
            assert_close(*pair, tolerance)

    check_each(case_numbers[::4], check)


def test_an_input_of_8_bits_a_plain_weight_and_an_output_scale(device):
    x, weight = gemm8.quantize(normal((9, 72), FP32, device)), normal((40, 72), BF16, device)
    bias, grad = normal((40,), FP32, device).requires_grad_(), normal((9, 40), FP32, device)
    wide = bias.detach().double().requires_grad_()
    plain, scaled = normal((9, 72), BF16, device), gemm8.Quantized(weight, uneven((40, 1), device))
    for first, second in (x, gemm8.quantize(weight)), (plain, weight), (plain, scaled):
        out = gemm8.linear(first, second, bias, activation="gelu", out_dtype=FP32, out_scale=4.0)
        wanted = functional.gelu(real(first) @ real(second).mT + wide) / 4
        assert_close(*torch.autograd.grad(out, bias, grad), *torch.autograd.grad(wanted, wide, grad.double()), 1e-4)


def test_a_plain_linear_keeps_no_input(device):
    x, weight = normal((9, 72), FP32, device).requires_grad_(), gemm8.quantize(normal((72, 72), FP32, device))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.data_ptr()), id):
        gemm8.linear(x, weight, residual=x)
    assert kept == [weight.data.data_ptr(), weight.scale.data_ptr()]


def test_refusals():
    x, weight = torch.ones(4, 32, requires_grad=True), gemm8.quantize(torch.ones(32, 32))
    with pytest.raises(gemm8.Error, match=r"gemm8\.linear: weight requires a gradient, but weights.* are frozen"):
        gemm8.linear(x, torch.ones(8, 32, requires_grad=True))
    with pytest.raises(gemm8.Error, match=r"x requires a gradient, but out_dtype is torch\.float8"):
        gemm8.linear(x, weight, out_dtype=E4M3)
    with pytest.raises(gemm8.Error, match=r"gemm8\.mlp: backward was called with create_graph=True"):
        torch.autograd.grad(gemm8.mlp(x, (weight, weight), weight).sum(), x, create_graph=True)


def whole_call(function, device):
    """A case that has every optional tensor."""
    calls = (draw_call(random.Random(seed), function, device, BF16) for seed in range(1000))
    call = next(each for each in calls if None not in [*each.values()] and each["activation"] in GATED)
    for leaf in trainable(call):
        leaf.requires_grad_()
    return call, torch.randn_like(function(**call))


def test_one_graph_serves_every_routing(device):
    call, grad = whole_call(gemm8.moe, device)
    call["expert_weights"].data.nan_to_num_(0.5)
    twin = tree_map_only(torch.Tensor, lambda each: each.detach().requires_grad_(each.requires_grad), call)
    gradients(gemm8.moe, call, grad)  # starts autograd's thread
    replay, ids = streams.captured(lambda: gradients(gemm8.moe, twin, grad), device), call["expert_ids"]
    for routing in ids.flip(-2), torch.full_like(ids, 2), torch.full_like(ids, -1):
        ids.copy_(routing)
        for pair in zip(replay(), gradients(gemm8.moe, call, grad), strict=True):
            assert_same_bits(*pair)


@pytest.mark.slow
@every_function
def test_they_compile_whole(device, function):
    call, grad = whole_call(function, device)
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for pair in zip(gradients(compiled, call, grad), gradients(function, call, grad), strict=True):
        assert_same_bits(*pair)


@pytest.mark.slow
def test_one_tensor_as_input_and_residual_compiles(device):
    x, weight = normal((9, 72), FP32, device).requires_grad_(), gemm8.quantize(normal((72, 72), FP32, device))
    torch.compiler.reset()
    compiled = torch.compile(lambda x: gemm8.linear(x, weight, residual=x), fullgraph=True, backend="aot_eager")
    assert_close(*torch.autograd.grad(compiled(x).sum(), x), (real(weight).sum(0) + 1).expand(9, 72), 1e-5)
