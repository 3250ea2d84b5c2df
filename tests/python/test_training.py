"""The training layer's arithmetic, and converting a model."""

import copy
import math
import random
import re
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import gemm8
from gemm8.training import Linear, convert
from support.activity import check_each
from support.compare import assert_equals, assert_same_bits
from support.formats import BF16, FLOATS, FP8, FP16, FP32
from support.tensors import LAYOUTS, normal, place
from support.training import (
    RECIPES,
    assert_same_tensors,
    assert_step,
    every_recipe,
    expected_step,
    relative_error,
    step,
)


def batch_for(layer, *tokens, dtype=FP32):
    x, grad = (normal((*tokens, width), dtype, layer.weight.device) for width in layer.weight.mT.shape)
    return x.requires_grad_(), grad


def check_step(layer, x, grad, gradient_dtype=None):
    expected = expected_step(layer, x, grad, gradient_dtype)
    results = step(layer, x, grad)
    leaves = {"x": x, **dict(layer.named_parameters())}
    assert results.keys() == {"out"} | {name for name, leaf in leaves.items() if leaf.requires_grad}
    assert (results["out"].shape, results["out"].dtype) == (grad.shape, x.dtype)
    assert_step(results, expected)


@every_recipe
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_gradients_match_float64(device, recipe):
    def check(shape):
        *tokens, n, k = shape
        layer = Linear(k, n, device=device, recipe=recipe)
        for _ in range(2):  # The second step has delayed scales.
            check_step(layer, *batch_for(layer, *tokens))

    shapes = [(3, 13, 32, 64), (300, 139, 267), (1, 50, 130), (50, 130), (0, 16, 32), (5, 0, 32), (5, 16, 0), (9, 1, 1)]
    check_each(shapes, check)


def test_random_cases(device, case_numbers):
    def check(number):
        draw = random.Random(number)
        torch.manual_seed(number)
        m, n, k = (draw.randint(1, draw.choice([20, 300])) for _ in range(3))
        recipe, gradient_dtype, dtype = draw.choice(list(RECIPES)), draw.choice([None, *FP8]), draw.choice(FLOATS)
        layer = Linear(k, n, draw.random() < 0.7, device, dtype, recipe=recipe, gradient_dtype=gradient_dtype)
        x, grad = (
            place(each.detach(), draw.choice(list(LAYOUTS.values()))) for each in batch_for(layer, m, dtype=dtype)
        )
        leaves = [x, *layer.parameters()]
        for leaf in leaves:
            leaf.requires_grad_(draw.random() < 0.7)
        draw.choice(leaves).requires_grad_()
        for _ in range(2):
            check_step(layer, x, grad, gradient_dtype)

    check_each(case_numbers[::4], check)


@every_recipe
def test_it_is_close_to_the_unconverted_layer(device, recipe):
    plain = nn.Linear(300, 200, device=device)
    layer = convert(copy.deepcopy(plain), recipe)
    x, grad = batch_for(plain, 150)
    step(layer, x, grad)
    results, wanted = step(layer, x, grad), step(plain, x, grad)
    assert max(relative_error(results[name], wanted[name]) for name in wanted) < 0.07


@every_recipe
def test_autocast_and_a_gradient_with_stride_zero(device, recipe):
    layer = Linear(200, 72, device=device, recipe=recipe)
    x, grad = batch_for(layer, 39)
    expected = expected_step(layer, x, torch.ones_like(grad))
    with torch.autocast(device.type, BF16):
        out = layer(x)
    out.sum().backward()
    results = {"out": out.detach(), "x": x.grad, "weight": layer.weight.grad, "bias": layer.bias.grad}
    assert [result.dtype for result in results.values()] == [BF16, FP32, FP32, FP32]
    assert_step(results, expected)


@every_recipe
@pytest.mark.parametrize("gradient_dtype", FP8)
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_a_gradient_that_is_not_finite_stays_so(device, recipe, gradient_dtype, value):
    layer = Linear(200, 72, device=device, recipe=recipe, gradient_dtype=gradient_dtype)
    x, grad = batch_for(layer, 39)
    grad[4, 9] = value
    results = step(layer, x, grad)
    for name, index in ("x", 4), ("weight", 9), ("bias", 9):
        assert not results[name][index].isfinite().any()
    check_step(layer, *batch_for(layer, 39), gradient_dtype)


def test_a_gradient_that_overflows_fp16_is_infinite(device):
    layer = Linear(32, 32, device=device, dtype=FP16)
    x = torch.full((16, 32), 100.0, dtype=FP16, device=device)
    assert step(layer, x, x)["weight"].isinf().all()


@every_recipe
def test_backward_keeps_little_more_than_half_of_the_bytes(device, recipe):
    def bytes_kept(layer):
        kept = []
        x, _ = batch_for(layer, 512, dtype=BF16)
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.untyped_storage()), id):
            layer(x)
        return sum(each.nbytes() for each in kept if each.data_ptr() != layer.weight.data_ptr())

    plain = nn.Linear(384, 1024, device=device, dtype=BF16)
    assert 0.5 <= bytes_kept(convert(copy.deepcopy(plain), recipe)) / bytes_kept(plain) <= 0.55
    assert bytes_kept(convert(plain, recipe).requires_grad_(False)) <= 4


@pytest.mark.parametrize("recipe", ["row", "tensor", "block"])
@pytest.mark.parametrize("turned", [False, True])
def test_the_function_is_the_layer(device, recipe, turned):
    layer = Linear(200, 136, device=device, recipe=recipe)
    x, grad = batch_for(layer, 3, 50)
    weight = layer.weight.mT.contiguous().mT if turned else layer.weight
    results = step(layer, x, grad, lambda x: gemm8.training.linear(x, weight, layer.bias, recipe=recipe))
    assert_same_tensors(results, step(layer, x, grad))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"recipe": "delayed"}, "recipe is 'delayed', but a function keeps no history"),
        ({"weight": torch.ones(2, 16, 32)}, "the weight has shape [2, 16, 32]. Use [N, K]."),
        ({"weight": None}, "the weight has type NoneType"),
        ({"bias": torch.ones(15)}, "the bias has shape [15], but the weight is [16, 32]. Use [16]."),
    ],
)
def test_the_function_refuses(changes, message):
    with pytest.raises(gemm8.Error, match=re.escape(f"gemm8.training.linear: {message}")):
        gemm8.training.linear(**{"x": torch.ones(4, 32), "weight": torch.ones(16, 32)} | changes)


class TestSharedInput:
    @pytest.fixture
    def layers(self, device):
        return [Linear(200, 72, device=device) for _ in range(3)]

    @pytest.mark.parametrize("recipe", ["row", "tensor", "block"])
    def test_it_is_cast_and_kept_once_with_no_change_of_bits(self, layers, recipe):
        model = convert(nn.ModuleList(layers), recipe)
        x, grad = batch_for(layers[0], 2, 70)
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda each: each):
            shared = step(model, x, grad, lambda x: sum(layer(x) for layer in layers))
        assert len({each.data_ptr() for each in kept if each.dtype.itemsize == 1}) == 1
        assert_same_tensors(shared, step(model, x, grad, lambda x: sum(layer(x.clone()) for layer in layers)))

    def test_a_change_between_two_layers_is_seen(self, layers):
        x = batch_for(layers[0], 9)[0] * 1
        layers[0](x)
        assert_same_bits(layers[1](x.relu_()).detach(), layers[1](x.clone()).detach())

    def test_a_buffer_may_be_refilled_unseen_between_steps(self, layers):
        x, grad = batch_for(layers[0], 9)
        layers[0](x)
        x.data.mul_(-3)
        out = layers[0](x)
        assert_same_bits(out.detach(), layers[0](x.clone()).detach())
        layers[0](x).backward(grad)
        x.data.mul_(-3)
        assert_same_bits(layers[1](x).detach(), layers[1](x.clone()).detach())

    def test_a_frozen_layer_does_not_leave_its_neighbour_without_columns(self, layers):
        x, grad = batch_for(layers[0], 9)
        layers[0].requires_grad_(False)
        results = step(layers[1], x, grad, lambda x: (layers[0](x), layers[1](x))[1])
        assert_same_tensors(results, step(layers[1], x, grad))

    def test_the_cast_dies_with_its_input(self, layers):
        x, kept = batch_for(layers[0], 9)[0] * 1, []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(weakref.ref(tensor)), id):
            layers[0](x)
        assert kept[0]() is not None
        del x
        assert kept[0]() is None


def test_changing_the_weight_before_backward_is_an_error(device):
    layer = Linear(32, 16, device=device)
    out = layer(batch_for(layer, 5)[0])
    layer.weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_second_derivative_is_an_error():
    layer = Linear(32, 16)
    x, _ = batch_for(layer, 5)
    with pytest.raises(gemm8.Error, match="create_graph=True"):
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(4, 16), "input has shape [4, 16], but the weight is [16, 32]"),
        (torch.ones(()), "input has shape []"),
        (torch.ones(4, 32).double(), "input is torch.float64"),
        (torch.ones(4, 32, device="meta"), "input is on meta"),
        ([1.0] * 32, "input has type list"),
    ],
)
def test_bad_input(x, message):
    with pytest.raises(gemm8.Error, match=re.escape(f"gemm8.training.Linear: the {message}")):
        Linear(32, 16)(x)


def test_the_manual_runs():
    page = (Path(__file__).parents[2] / "docs/training.md").read_text("utf-8")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert isinstance(names["model"][0], Linear)


class TestConvert:
    @pytest.fixture
    def model(self):
        blocks = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.ReLU(inplace=True)) for _ in range(2)))
        model = nn.Sequential()
        model.embedding, model.blocks, model.head = nn.Embedding(50, 32), blocks, nn.Linear(32, 50, bias=False)
        model.head.weight = model.embedding.weight
        return model

    @staticmethod
    def converted(model):
        return [name for name, module in model.named_modules() if isinstance(module, Linear)]

    @every_recipe
    def test_parameters_ties_and_hooks_stay(self, model, recipe):
        before, seen = dict(model.named_parameters()), []
        model.head.register_forward_hook(lambda *_: seen.append("head"))
        assert convert(model, recipe) is model
        assert self.converted(model) == ["blocks.0.0", "blocks.1.0", "head"]
        assert all(parameter is before.pop(name) for name, parameter in model.named_parameters())
        assert not before
        assert model.head.weight is model.embedding.weight
        model(torch.arange(7)).square().sum().backward()
        assert seen == ["head"]
        assert model.embedding.weight.grad.any(dim=1).all()

    @every_recipe
    def test_checkpoints_load_both_ways(self, model, recipe):
        converted = convert(copy.deepcopy(model), recipe)
        nn.init.ones_(converted.head.weight)
        keys = model.load_state_dict(converted.state_dict(), strict=recipe != "delayed")
        assert not keys.missing_keys
        assert all(".delayed_" in key for key in keys.unexpected_keys)
        assert_equals(model.head.weight, 1)
        nn.init.zeros_(model.head.weight)
        converted.load_state_dict(model.state_dict())
        assert_equals(converted.head.weight, 0)

    @pytest.mark.parametrize(
        ("skip", "wanted"),
        [
            ("head", ["blocks.0.0", "blocks.1.0"]),
            (["blocks.*"], ["head"]),
            (lambda name, layer: layer.out_features == 50 or "1" in name, ["blocks.0.0"]),
        ],
    )
    def test_skip(self, model, skip, wanted):
        assert self.converted(convert(model, skip=skip)) == wanted

    def test_a_shared_layer_is_skipped_by_either_name(self):
        layer = nn.Linear(4, 4)
        assert self.converted(convert(nn.Sequential(layer, layer), skip="1")) == []

    def test_a_second_conversion_changes_the_recipe(self, model):
        keys = model.state_dict().keys()
        convert(convert(model, "delayed"), "block")
        assert model.state_dict().keys() == keys
        assert "recipe='block'" in repr(model.head)

    def test_layers_left_alone_are_listed_with_reasons(self):
        layers = {
            "attention": nn.MultiheadAttention(8, 2),
            "wide": nn.Linear(4, 4).double(),
            "lazy": nn.LazyLinear(4),
            "patched": nn.Linear(4, 4),
            "gpt2": type("Conv1D", (nn.Module,), {})(),
            "fine": nn.Linear(4, 4),
        }
        layers["patched"].forward = torch.relu
        reasons = "attention.out_proj: .*never calls", "wide: .*float64", "lazy: LazyLinear", "patched: .*replaced"
        with pytest.warns(UserWarning, match=".*\n  ".join([*reasons, "gpt2: Conv1D"])):
            assert self.converted(convert(nn.ModuleDict(layers))) == ["fine"]

    @every_recipe
    def test_a_parent_that_reads_the_weight_itself(self, device, recipe):
        plain = nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True, device=device)
        model = convert(copy.deepcopy(plain), recipe, skip="*.out_proj")
        x = normal((2, 9, 64), FP32, device)
        assert 0 < relative_error(step(model, x, x)["out"], plain(x).detach()) < 0.03
        with torch.no_grad():
            assert relative_error(model.half().eval()(x.half()), plain(x)) < 0.03

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"recipe": "rowwise"}, "recipe is 'rowwise'. Use one of 'row', 'tensor', 'block', 'delayed'."),
            ({"gradient_dtype": BF16}, "gradient_dtype is torch.bfloat16"),
            ({"skip": ["head", "lm_head"]}, "skip holds 'lm_head', which matches no linear layer"),
            ({"skip": 3}, "skip holds 3"),
        ],
    )
    def test_bad_arguments_change_nothing(self, model, options, message):
        with pytest.raises(gemm8.Error, match=re.escape(f"gemm8.training.convert: {message}")):
            convert(model, **options)
        assert self.converted(model) == []

    def test_a_layer_starts_as_pytorchs_does(self):
        torch.manual_seed(1)
        plain = nn.Linear(32, 16)
        torch.manual_seed(1)
        assert_same_bits(Linear(32, 16, recipe="delayed").weight.detach(), plain.weight.detach())
