"""Fusion follows what a module's code computes, in models that no library wrote."""

import copy
import gc
import importlib.util
import math
import pickle
import sys
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

import gemm8
import tiny_models as tiny
from support.compare import assert_same_bits
from support.formats import BF16, FP32

WIDTH = 32
# In float32, a fused and an unfused row differ by far less, unless one of its values tips over to the next of 8 bits.
# A GPU's kernels approximate activations and sum in different orders, so there many values tip over, as in 16 bits.
TOLERANCE = 1e-4
LINEAR, NORMED, MLP, NORMED_MLP = "module_linear", "module_normed_linear", "module_mlp", "module_normed_mlp"


class Parts(nn.Module):
    """Its subclasses differ only in `forward`."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.unbiased, self.double_width = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, 2 * WIDTH)
        self.single = nn.Linear(WIDTH, 1)
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(0.5)
        self.weight, self.bias, self.scalar = (nn.Parameter(torch.ones(size)) for size in (WIDTH, WIDTH, 1))
        self.eps, self.flag, self.act = 0.1, True, nn.SiLU()


class Applying(Parts):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(self, x)


def tokens(device="cpu", dtype=FP32):
    return torch.randn(3, 5, WIDTH, generator=torch.Generator().manual_seed(0)).mul(3).add(1).to(device, dtype)


def fused_and_unfused(model, device="cpu", **options):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter += torch.randn_like(parameter) / 4
    model.to(device).eval()
    return (gemm8.convert(copy.deepcopy(model), fuse=fuse, report=None, **options) for fuse in (True, False))


@torch.no_grad()
def assert_agree(fused, unfused, x, **kwargs):
    """Returns the calls that the fused model made."""
    results = []
    for model in (unfused, fused):
        torch.manual_seed(0)
        with tiny.GemmCalls() as calls:
            results.append(model(x.clone(), **kwargs))
    wanted, actual = results
    assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
    errors = (actual - wanted).double().norm(dim=-1) / wanted.double().norm(dim=-1)
    assert errors.quantile(0.6) <= (TOLERANCE if x.is_cpu and x.dtype == FP32 else tiny.TWIN_TOLERANCE)
    return calls.names


CASES = {}


def makes(*calls):
    def register(function):
        CASES[function.__name__] = function, list(calls)
        return function

    return register


@makes(NORMED_MLP)
def a_whole_mlp(self, x):
    return x + self.drop(self.b(self.drop(F.gelu(self.a(self.norm(x))))))


@makes(MLP)
def a_gate_written_backwards(self, x):
    up, gate = self.b(x), self.a(x)
    return self.c(up * gate * torch.sigmoid(gate))


@makes(MLP)
def a_gate_in_halves(self, x):
    gate, up = torch.chunk(self.double_width(x), 2, -1)
    return self.c(F.gelu(gate, approximate="tanh") * up)


@makes(LINEAR)
def a_gate_in_halves_and_a_residual(self, x):
    gate, up = self.double_width(x).chunk(2, dim=-1)
    return F.gelu(gate) * up + x


@makes(LINEAR, LINEAR)
def a_gate_in_the_second_half(self, x):
    up, gate = self.double_width(x).chunk(2, dim=-1)
    return self.c(F.silu(gate) * up)


@makes(LINEAR, LINEAR)
def halves_of_another_axis(self, x):
    gate, up = self.a(x[:2]).chunk(2, dim=0)
    return self.c(F.silu(gate) * up)


@makes(LINEAR, LINEAR, LINEAR)
def a_gate_that_broadcasts(self, x):
    return self.c(F.silu(self.single(x)) * self.b(x))


@makes(LINEAR, LINEAR, LINEAR)
def a_gate_with_one_bias(self, x):
    return self.c(F.silu(self.a(x)) * self.unbiased(x)) + x


@makes(LINEAR, LINEAR)
def a_clamped_gate(self, x):
    return self.c(self.act(self.a(x).clamp(max=1)) * self.b(x))


@makes(MLP)
def gelu_by_its_formula(self, x):
    h = self.a(x)
    return self.b(h * 0.5 * (1.0 + torch.erf(h / math.sqrt(2.0))))


@makes(MLP)
def squared_relu(self, x):
    return self.b(F.relu(self.a(x), inplace=True).square())


@makes(MLP)
def quick_gelu(self, x):
    h = self.a(x)
    return self.b(h * torch.sigmoid(1.702 * h))


@makes(LINEAR, LINEAR)
def nearly_quick_gelu(self, x):
    h = self.a(x)
    return self.b(h * torch.sigmoid(1.7 * h))


@makes(LINEAR, LINEAR)
def an_activation_in_place_that_is_read_again(self, x):
    h = self.a(x)
    return self.b(F.relu(h, inplace=True) * h)


@makes(LINEAR, LINEAR)
def a_result_that_is_needed_before_its_activation(self, x):
    h = self.a(x)
    return self.b(F.relu(h)) - h


@makes(LINEAR, LINEAR)
def a_branch_on_the_values(self, x):
    h = F.relu(self.a(x))
    if h.max() > 1:
        h = h / 2
    return self.b(h)


@makes(MLP)
def an_early_return(self, x):
    if x.shape[1] > 2:
        return self.b(F.relu(self.a(x))) + x
    return self.c(x)


@makes(NORMED)
def an_rms_norm_by_its_formula(self, x):
    wide = x.float()
    return self.a((wide / torch.sqrt((wide * wide).mean(dim=-1, keepdim=True) + self.eps)).to(x.dtype) * self.weight)


@makes(NORMED)
def a_layer_norm_by_its_formula_about_one(self, x):
    centred = x - x.mean(-1, keepdim=True)
    return self.a(self.bias + (1 + self.weight) * centred * (centred.pow(2).mean(-1, keepdim=True) + self.eps) ** -0.5)


@makes(NORMED)
def a_norm_without_a_weight(self, x):
    return self.a(F.rms_norm(x, (WIDTH,), eps=self.eps))


@makes(LINEAR)
def eps_outside_the_root(self, x):
    return self.a(x / (x.pow(2).mean(-1, keepdim=True).sqrt() + self.eps) * self.weight)


@makes(LINEAR)
def a_norm_over_another_axis(self, x):
    return self.a(x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + self.eps))


@makes(LINEAR)
def a_norm_over_two_axes(self, x):
    return self.a(F.layer_norm(x, (5, WIDTH)))


@makes(LINEAR)
def a_norm_with_one_weight_for_all(self, x):
    return self.a(F.layer_norm(x, (WIDTH,)) * self.scalar)


@makes(LINEAR)
def an_rms_norm_with_a_bias(self, x):
    return self.a(F.rms_norm(x, (WIDTH,), self.weight, self.eps) + self.bias)


@makes(LINEAR)
def a_norm_that_rounds(self, x):
    return self.a(self.norm(x).to(BF16).float())


@makes(LINEAR)
def a_norm_that_is_also_the_residual(self, x):
    h = self.norm(x)
    return h + self.a(h)


@makes(LINEAR)
def an_input_that_changes_after_its_norm(self, x):
    h = self.norm(x)
    x[..., :8] = 0
    return self.a(h)


@makes(NORMED)
def three_layers_on_one_norm(self, x):
    h = self.norm(x)
    q = self.a(h).view(*h.shape[:-1], 4, 8).transpose(1, 2)
    k = self.unbiased(h).view(3, 5 * 4, 8).transpose(1, 2)
    return torch.cat([q.flatten(), k.flatten(), self.c(h).view(-1)]).view(-1, WIDTH)


def halve(x):
    for row in x:
        row /= 2


@makes(LINEAR, LINEAR)
def an_input_that_changes_between_two_layers(self, x):
    alias = x.view(-1, WIDTH)
    first = self.a(x)
    halve(alias)
    return first * self.b(x)


@makes(LINEAR, LINEAR)
def a_bias_that_changes_between_two_layers(self, x):
    first = self.a(x)
    self.b.bias.add_(1)
    return first * self.b(x)


@makes(LINEAR)
def an_input_that_changes_before_the_sum(self, x):
    out = self.a(x)
    x *= 2
    return x + out


@makes(LINEAR)
def a_residual_of_a_wider_type(self, x):
    return self.a(x.bfloat16()) + x


@makes(LINEAR)
def a_residual_of_a_larger_shape(self, x):
    return self.a(x[0]) + x


@makes(LINEAR)
def a_number_for_a_residual(self, x):
    return self.a(x) + self.eps


@makes(LINEAR, MLP)
def two_branches_side_by_side(self, x):
    first = self.c(x.tanh())
    return self.b(F.relu(self.a(x))) + first + x


def modulate(x, shift, scale):
    return x * (1 + scale.unsqueeze(1)) + shift.unsqueeze(1)


@makes(NORMED_MLP)
def one_condition_for_all_tokens(self, x):
    shift, scale, gate = x[0, :3, None].sin()
    return x + gate * self.b(F.gelu(self.a(modulate(F.layer_norm(x, (WIDTH,)), shift, scale))))


@makes(MLP)
def a_condition_for_each_input(self, x):
    shift, scale, gate = x[:, 0].sin(), x[:, 1].cos(), x[:, 2:3].tanh()
    return self.b(F.gelu(self.a(modulate(F.layer_norm(x, (WIDTH,)), shift, scale)))) * gate + x


@makes(NORMED)
def two_layers_on_a_scaled_rms_norm(self, x):
    h = x[0, 0].sin() * F.rms_norm(x, (WIDTH,), eps=self.eps)
    return self.a(h) * self.b(h)


@makes(LINEAR)
def a_shifted_rms_norm(self, x):
    gain, shift = x[0, 0].sin(), x[0, 1].cos()
    return self.a(F.rms_norm(x, (WIDTH,), eps=self.eps) * gain + shift)


@makes(LINEAR)
def a_gain_for_each_token(self, x):
    x = x.repeat(1, 8, 1)[:, :WIDTH]
    gain = x[0, :, :1].sin()
    return self.a(F.layer_norm(x, (WIDTH,)) * gain)


@makes(LINEAR)
def a_gain_that_adds_an_axis(self, x):
    gain = x[None, :1, :1].sin()
    return self.a(F.layer_norm(x, (WIDTH,)) * gain)


@makes(LINEAR)
def a_gain_and_a_gate_of_a_wider_type(self, x):
    gain, narrow = x[0, 0].sin(), x.bfloat16()
    return self.a(F.layer_norm(narrow, (WIDTH,)) * gain).bfloat16() * gain + narrow


@makes(LINEAR)
def numbers_for_a_gain_a_shift_and_a_gate(self, x):
    return x + self.eps * self.a(F.layer_norm(x, (WIDTH,)) * self.eps + self.eps)


@makes(LINEAR)
def a_modulated_norm_with_terms_of_its_own(self, x):
    gain = x[0, 0].sin()
    return self.a(self.norm(x) * gain + gain)


@makes(LINEAR)
def a_gain_that_changes_before_the_layer(self, x):
    gain = x[0, 0].sin()
    h = F.layer_norm(x, (WIDTH,)) * gain
    gain.add_(1)
    return self.a(h)


@makes(LINEAR)
def a_gate_that_changes_before_the_sum(self, x):
    gate = x.sin()
    out = self.a(x) * gate
    gate.add_(1)
    return x + out


@makes(LINEAR)
def a_norm_that_is_also_the_gate(self, x):
    h = self.norm(x)
    return x + h * self.a(h)


def toggle(module):
    module.flag = not module.flag


@makes(LINEAR, LINEAR)
def a_setting_that_the_call_changes(self, x):
    toggle(self)
    h = self.a(x)
    return self.b(F.relu(h) if self.flag else F.silu(h))


@makes(LINEAR, LINEAR)
def a_context_manager(self, x):
    h = F.relu(self.a(x))
    with torch.autocast(x.device.type, BF16):
        return self.b(h)


@pytest.mark.parametrize("case", CASES)
def test_a_block_keeps_its_meaning_in_the_fewest_calls(device, case):
    function, calls = CASES[case]
    assert assert_agree(*fused_and_unfused(Applying(function), device), tokens(device)) == calls


@pytest.mark.parametrize(
    "case",
    [
        "a_whole_mlp",
        "three_layers_on_one_norm",
        "a_layer_norm_by_its_formula_about_one",
        "one_condition_for_all_tokens",
    ],
)
@pytest.mark.parametrize("options", tiny.OPTIONS)
@pytest.mark.parametrize(("weights", "inputs"), [(FP32, FP32), (BF16, BF16), (FP32, BF16)])
def test_every_format_and_type(device, case, options, weights, inputs):
    model = Applying(CASES[case][0]).to(weights)
    model.norm.to(inputs)
    pair = fused_and_unfused(model, device, **tiny.OPTIONS[options])
    assert_agree(*pair, tokens(device, inputs))


class Attention(Parts):
    def forward(self, x, other=None, scale=1.0, **kwargs):
        source = x if other is None else other
        q, k, v = self.a(x), self.unbiased(source), self.b(source)
        return self.c(F.scaled_dot_product_attention(q, k, v, scale=scale)), kwargs


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.norm = Attention(), nn.RMSNorm(WIDTH, 1e-6)
        parts = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.GELU(), nn.Dropout(0.5), nn.Linear(64, WIDTH)
        self.mlp = nn.Sequential(*parts)

    def forward(self, x, **kwargs):
        x = x + self.attention(self.norm(x), **kwargs)[0]
        return x + self.mlp(x)


WHOLE_LAYER = [NORMED, LINEAR, NORMED_MLP]


def test_a_layer_takes_in_its_children_and_honours_every_argument(device):
    pair, x = list(fused_and_unfused(Layer(), device)), tokens(device)
    assert assert_agree(*pair, x) == assert_agree(*pair, x, unused=1) == WHOLE_LAYER
    assert assert_agree(*pair, x, scale=0.01) == [LINEAR, LINEAR, NORMED_MLP]
    assert len(assert_agree(*pair, x, other=x.flip(2))) > 4


CHANGES = {
    "eps": lambda layer, _: setattr(layer.norm, "eps", 10.0),
    "an activation's setting": lambda layer, _: setattr(layer.mlp[2], "approximate", "tanh"),
    "another activation": lambda layer, _: layer.mlp.__setitem__(2, nn.Tanh()),
    "another child": lambda layer, _: layer.mlp.append(nn.Tanh()),
    "a class's forward": lambda _, patch: patch.setattr(nn.GELU, "forward", lambda _, x: x.tanh()),
    "a fused class's forward": lambda layer, patch: patch.setattr(type(layer.mlp), "forward", lambda _, x: x),
    "a function": lambda _, patch: patch.setattr(F, "gelu", lambda x, approximate: x.tanh()),
    "dropout": lambda layer, _: layer.train(),
    "a hook's result": lambda layer, _: layer.norm.register_forward_hook(lambda _, args, out: out * 2),
    "a norm's weight": lambda layer, _: setattr(layer.norm, "weight", nn.Parameter(layer.norm.weight * 2)),
    "a pruned norm": lambda layer, _: prune.l1_unstructured(layer.norm, "weight", 0.5),
    "a pruned bias": lambda layer, _: prune.l1_unstructured(layer.attention.b, "bias", 0.5),
    "a bias, through data": lambda layer, _: layer.attention.b.bias.data.add_(1),
    "a bias's data": lambda layer, _: setattr(layer.attention.b.bias, "data", layer.attention.b.bias + 1),
    "a new bias": lambda layer, _: setattr(layer.attention.unbiased, "bias", nn.Parameter(layer.attention.bias * 2)),
    "no bias": lambda layer, _: setattr(layer.attention.b, "bias", None),
    "another layer": lambda layer, _: setattr(layer.attention, "b", layer.attention.c),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_after_fusion_takes_effect(device, monkeypatch, change):
    (fused, unfused), x = fused_and_unfused(Layer(), device), tokens(device)
    before = fused(x)
    for layer in (fused, unfused):
        CHANGES[change](layer, monkeypatch)
    assert_agree(fused, unfused, x)
    assert not torch.equal(fused(x), before)


def test_a_deprecated_keyword_is_still_renamed():
    class Renaming(Parts):
        @importlib.import_module("transformers.utils.deprecation").deprecate_kwarg("old", "99", new_name="factor")
        def forward(self, x, factor=1, **kwargs):
            return self.b(F.relu(self.a(x))) * factor

    pair = list(fused_and_unfused(Renaming()))
    assert assert_agree(*pair, tokens(), factor=2) == [MLP]
    with pytest.warns(FutureWarning, match="old"):
        assert assert_agree(*pair, tokens(), old=2) == [LINEAR, LINEAR]


def test_a_hook_that_is_removed_or_empty_costs_nothing():
    (fused, unfused), x = fused_and_unfused(Layer()), tokens()
    with fused.norm.register_forward_hook(lambda _, args, out: out):
        assert assert_agree(fused, unfused, x) == [LINEAR, LINEAR, NORMED_MLP]
    fused.norm.register_forward_pre_hook(lambda *_: None)
    assert assert_agree(fused, unfused, x) == WHOLE_LAYER


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@torch.no_grad()
def test_a_copy_is_fused_and_shares_no_bias(copied):
    (fused, unfused), x = fused_and_unfused(Layer()), tokens()
    other = copied(fused)
    assert_same_bits(other(x), fused(x))
    fused.attention.a.bias.add_(1)
    assert assert_agree(other, unfused, x) == WHOLE_LAYER


def test_a_deleted_model_is_freed_at_once():
    class New(Layer):
        """Its code has not been read before."""

    gc.disable()
    try:
        model = gemm8.convert(New(), report=None)
        weights = [weakref.ref(layer.weight_data) for layer in tiny.layers(model).values()]
        del model
        assert [each() for each in weights] == [None] * 8
    finally:
        gc.enable()


def test_a_model_that_is_converted_in_inference_mode():
    with torch.inference_mode():
        assert assert_agree(*fused_and_unfused(Layer()), tokens()) == WHOLE_LAYER


def test_gradients_are_those_of_the_unfused_model():
    gradients = []
    for model in fused_and_unfused(Layer()):
        model(tokens()).sum().backward()
        gradients.append(torch.cat([model.attention.a.bias.grad, model.attention.b.bias.grad, model.norm.weight.grad]))
    assert_same_bits(*gradients)


@torch.no_grad()
def test_compiled_layers_share_one_graph_with_no_norm_activation_or_sum_left(device):
    layers, graphs = [next(fused_and_unfused(Layer(), device)) for _ in range(3)], []
    torch.compiler.reset()
    run = torch.compile(lambda layer, x: layer(x), fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for layer in layers:
        assert_same_bits(run(layer, tokens(device)), layer(tokens(device)))
    [graph] = graphs
    targets = " ".join(str(node.target) for node in graph.graph.nodes if node.op.startswith("call"))
    assert [name for name in ("rms_norm", "layer_norm", "gelu", "function add", "cat") if name in targets] == []
    assert targets.count("gemm8.") == len(WHOLE_LAYER)
    layers[0].norm.eps = 10.0
    assert_same_bits(run(layers[0], tokens(device)), layers[0](tokens(device)))


SOURCE = """
import torch

class Block(torch.nn.Sequential):
    def forward(self, x):
        return self[1](torch.relu(self[0](x)))
"""


@pytest.mark.parametrize(
    ("text", "calls"), [(SOURCE, [MLP]), (SOURCE.replace("relu", "tanh"), [LINEAR] * 2), ("", [LINEAR] * 2)]
)
def test_source_counts_only_if_it_is_what_runs(tmp_path, monkeypatch, text, calls):
    file = tmp_path / "block.py"
    file.write_text(SOURCE)
    spec = importlib.util.spec_from_file_location("block", file)
    monkeypatch.setitem(sys.modules, "block", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    file.write_text(text)
    block = module.Block(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
    assert assert_agree(*fused_and_unfused(block), tokens()) == calls


def test_the_report_says_what_was_fused_and_warns_of_small_layers():
    report = tiny.convert(nn.ModuleList([Layer(), Layer()]))
    assert report.fused == ["0", "0.attention", "0.mlp", "1", "1.attention", "1.mlp"]
    assert "fused 0, 1: norm + 3 layers; layer + residual; norm + MLP + residual\n" in str(report)
    assert "may be no faster" in str(report)
    wide = partial(nn.Linear, 1024, device="meta")
    assert "no faster" not in str(tiny.convert(nn.Sequential(wide(1024), wide(8))))


def test_a_bad_input_gets_the_layers_own_error():
    fused, _ = fused_and_unfused(Applying(a_gate_written_backwards))
    with torch.no_grad(), pytest.raises(gemm8.Error, match=r"gemm8\.nn\.Linear: the input has type torch\.float64"):
        fused(tokens().double())
