"""A fused block keeps what its code does beside the arithmetic: changes of state, strides and aliases."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gemm8
import tiny_models as tiny
from test_fusion_patterns import (
    MLP,
    NORMED_MLP,
    WIDTH,
    Applying,
    a_gate_written_backwards,
    a_whole_mlp,
    assert_agree,
    fused_and_unfused,
    tokens,
)


class Switching(Applying):
    def __init__(self, function):
        super().__init__(function)
        self.choices, self.activate = nn.ModuleList([nn.Tanh()]), F.relu

    def choose(self, index):
        self.act = self.choices[index]

    def choose_first(self):
        for index in range(1):
            self.choose(index)

    def choose_tanh(self):
        self.activate = torch.tanh

    def choose_by_name(self):
        setattr(self, "act", self.choices[0])  # noqa: B010


def enable_dropout(model):
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.train()


def dropout_that_is_switched_on(self, x):
    self.drop.train()
    return self.b(self.drop(F.relu(self.a(x))))


def dropout_that_a_function_switches_on(self, x):
    enable_dropout(self)
    return self.b(self.drop(F.relu(self.a(x))))


def a_child_that_is_replaced(self, x):
    self.choose_first()
    return self.b(self.act(self.a(x))) + x


def a_child_that_is_replaced_by_name(self, x):
    self.choose_by_name()
    return self.b(self.act(self.a(x))) + x


def a_function_that_is_replaced(self, x):
    self.choose_tanh()
    return self.b(self.activate(self.a(x)))


def gradients_that_are_switched_on(self, x):
    torch.set_grad_enabled(True)
    [gradient] = torch.autograd.grad(self.b(F.silu(self.a(x.requires_grad_()))).sum(), x)
    torch.set_grad_enabled(False)
    return gradient


@pytest.mark.parametrize(
    "function",
    [
        dropout_that_is_switched_on,
        dropout_that_a_function_switches_on,
        a_child_that_is_replaced,
        a_child_that_is_replaced_by_name,
        a_function_that_is_replaced,
        gradients_that_are_switched_on,
    ],
)
def test_what_a_call_changes_takes_effect_in_that_call(device, function):
    assert_agree(*fused_and_unfused(own_class(Switching)(function), device), tokens(device))


def own_class(base):
    """Blocks of one class share programs, so one that is left unfused could hide the next."""
    return type(base.__name__, (base,), {})


def a_sum_with_the_strides_of_its_residual(self, x):
    x = x.transpose(1, 2).contiguous().transpose(1, 2)
    x = x + self.b(F.gelu(self.a(self.norm(x))))
    return (x + self.c(x)).transpose(1, 2).view(3, -1)


def two_branches_with_the_strides_of_their_residual(self, x):
    x = x.transpose(1, 2).contiguous().transpose(1, 2)
    return (x + (self.b(F.relu(self.a(x))) + self.c(x))).permute(0, 2, 1).view(3, -1)


def a_gated_sum_with_the_strides_of_its_product(self, x):
    x = x.transpose(1, 2).contiguous().transpose(1, 2)
    return (self.a(x) * self.weight + x).view(-1, WIDTH)


def the_heads_of_one_token(self, x):
    x = x[:, :1]
    q, k = self.a(x).view(3, 1, 4, 8), self.b(x).view(3, 1, 4, 8)
    return q.transpose(1, 2).view(12, 8) * k.transpose(1, 2).view(12, 8)


def a_write_through_contiguous(self, x):
    q, k = self.a(x), self.b(x)
    q.contiguous().mul_(2)
    return q * k


@pytest.mark.parametrize(
    "function",
    [
        a_sum_with_the_strides_of_its_residual,
        two_branches_with_the_strides_of_their_residual,
        a_gated_sum_with_the_strides_of_its_product,
        the_heads_of_one_token,
        a_write_through_contiguous,
    ],
)
def test_code_that_counts_on_strides_keeps_them(device, function):
    assert_agree(*fused_and_unfused(own_class(Applying)(function), device), tokens(device))


class ViewsItsBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = own_class(Applying)(a_whole_mlp)

    def forward(self, x):
        with torch.no_grad():  # which keeps these lines from being read
            return self.block(x.mT.contiguous().mT).transpose(1, 2).view(3, -1)


@torch.no_grad()
def test_code_outside_a_block_may_count_on_the_strides_of_its_sum(device):
    fused, unfused = fused_and_unfused(ViewsItsBlock(), device)
    for model in (fused, copy.deepcopy(fused)):
        assert assert_agree(model, unfused, tokens(device)) == [NORMED_MLP]


def two_layers(self, x):
    return self.a(x) * self.b(x)


def load_a_static_scale(model):
    model.b.load_state_dict({**model.b.state_dict(), "input_scale": torch.tensor([1e-3])})


def set_data(name, change):
    return lambda model: setattr(getattr(model.b, name), "data", change(getattr(model.b, name)))


CHANGES = {
    "a loaded input scale": load_a_static_scale,
    "a limit": lambda model: setattr(model.b, "amax_limit", 1.0),
    "no bias": lambda model: setattr(model.b, "bias", None),
    "a bias in place": lambda model: model.b.bias.add_(1),
    "a bias's data": set_data("bias", lambda bias: bias + 1),
    "a scale's data": set_data("weight_scale", lambda scale: scale * 2),
    "a weight's data": set_data("weight_data", lambda data: data.view(torch.uint8).flip(0).view(data.dtype)),
}


def as_called(model, x, compiled):
    """It has run once, so a compiled one has its graph."""
    if compiled:
        torch.compiler.reset()
        model = torch.compile(model, fullgraph=True, backend="aot_eager")
    model(x)
    return model


def assert_close(actual, wanted):
    assert (actual - wanted).norm() <= tiny.TWIN_TOLERANCE * wanted.norm()


@pytest.mark.parametrize("function", [two_layers, a_gate_written_backwards])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_a_change_to_one_of_the_layers_that_share_an_input(device, function, change, compiled):
    (fused, unfused), x = fused_and_unfused(own_class(Applying)(function), device), tokens(device)
    call = as_called(fused, x, compiled)
    for model in (fused, unfused):
        CHANGES[change](model)
    assert_close(call(x), unfused(x))
    assert_agree(fused, unfused, x)


@pytest.mark.filterwarnings("ignore:.*calibration saw only")
@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_a_static_scale_that_is_written_in_place(device, compiled):
    x = tokens(device)
    fused, unfused = fused_and_unfused(own_class(Applying)(two_layers), device, samples=[x])
    call = as_called(fused, x, compiled)
    for model in (fused, unfused):
        model.b.input_scale.div_(8)
    assert_close(call(x), unfused(x))
    assert_agree(fused, unfused, x)


@pytest.mark.parametrize("options", ["row", "block"])
@torch.no_grad()
def test_compiled_code_multiplies_joined_layers_at_once(device, monkeypatch, options):
    model = own_class(Applying)(two_layers)
    model.a, model.b = nn.Linear(WIDTH, 128), nn.Linear(WIDTH, 128, bias=False)
    fused, x, calls = next(fused_and_unfused(model, device, scaling=options)), tokens(device), []
    call, multiply = as_called(fused, x, True), gemm8._core.module_linear
    monkeypatch.setattr(gemm8._core, "module_linear", lambda *given: calls.append(given) or multiply(*given))
    assert torch.equal(call(x), fused(x))
    assert len(calls) == 1


@torch.no_grad()
def test_an_exported_program_multiplies_by_the_joined_weight(device):
    fused, x = next(fused_and_unfused(own_class(Applying)(two_layers), device)), tokens(device)
    program = torch.export.export(fused, (x,), strict=True)
    assert [str(node.target) for node in program.graph.nodes if "gemm8" in str(node.target)] == [
        "gemm8.module_linear.default"
    ]
    assert torch.equal(program.module()(x), fused(x))


def test_joined_layers_stay_joined_in_shared_memory():
    fused, unfused = fused_and_unfused(own_class(Applying)(two_layers))
    assert all(each.is_shared() for each in (*fused.share_memory().parameters(), *fused.buffers()))
    assert assert_agree(fused, unfused, tokens()) == ["module_linear"]


def a_norm_in_float64(self, x):
    x = x.double() + 1e9
    centred = x - x.mean(-1, keepdim=True)
    return self.a((centred * torch.rsqrt(centred.pow(2).mean(-1, keepdim=True) + self.eps)).float() * self.weight)


def a_norm_of_integers(self, x):
    x = x.long()
    return self.a(x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + self.eps))


@pytest.mark.parametrize("function", [a_norm_in_float64, a_norm_of_integers])
def test_a_norm_may_take_a_type_that_no_layer_takes(device, function):
    assert_agree(*fused_and_unfused(own_class(Applying)(function), device), tokens(device))


def a_partial_function(self, x):
    return self.softmax(self.b(F.relu(self.a(x))))


def test_a_partial_function_may_hold_a_type():
    model = own_class(Applying)(a_partial_function)
    model.softmax = partial(torch.softmax, dim=-1, dtype=torch.float32)
    assert assert_agree(*fused_and_unfused(model), tokens()) == [MLP]
