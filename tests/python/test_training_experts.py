"""Training a grouped product, and transformers' experts."""

import copy
import io
import math
import pickle
import random
import re
import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gemm8
import tiny_models as tiny
from gemm8 import training
from support import streams
from support.activity import check_each, doing
from support.compare import assert_equals, assert_same_bits
from support.formats import BF16, FLOATS, FP8, FP32
from support.tensors import normal
from support.training import assert_same_tensors, assert_step, expected_products, relative_error, step
from test_expert_layouts import LAYOUTS, arguments, last_experts, make

both_recipes = pytest.mark.parametrize("recipe", ["row", "block"])


def grouped_step(leaves, offsets, grad, **options):
    out = training.grouped_mm(leaves["x"], leaves["weight"], offsets, bias=leaves.get("bias"), **options)
    wanted = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    return {"out": out.detach()} | dict(zip(wanted, torch.autograd.grad(out, [*wanted.values()], grad), strict=True))


def operands(device, rows, experts, n, k, dtype=BF16):
    shapes = {"x": (rows, k), "weight": (experts, n, k), "bias": (experts, n)}
    return {name: normal(shape, dtype, device).requires_grad_() for name, shape in shapes.items()}


def test_each_group_is_a_linear_layer_of_its_own(device, case_numbers):
    def check(number):
        draw = random.Random(number)
        torch.manual_seed(number)
        sizes = [draw.choice([0, 1, 128, draw.randint(1, 300)]) for _ in range(draw.randint(1, 4))]
        n, k = (draw.choice([1, 128, draw.randint(1, 300)]) for _ in range(2))
        live, dtype = sum(sizes), draw.choice(FLOATS)
        leaves = operands(device, live + draw.choice([0, 9]), len(sizes), n, k, dtype)
        grad = normal((len(leaves["x"]), n), dtype, device)
        leaves["x"].data[live:], grad[live:] = math.nan, math.nan
        if draw.random() < 0.3:
            leaves["weight"].data = leaves["weight"].data.mT.contiguous().mT
        if draw.random() < 0.3:
            del leaves["bias"]
        for leaf in draw.sample([*leaves.values()], draw.randrange(len(leaves))):
            leaf.requires_grad_(False)
        options = {"recipe": draw.choice(["row", "block"]), "gradient_dtype": draw.choice([None, *FP8])}
        offsets = torch.tensor(sizes, device=device).cumsum(0, dtype=draw.choice([torch.int32, torch.int64]))
        results = grouped_step(leaves, offsets, grad, **options)
        for name in results.keys() & {"out", "x"}:
            assert_equals(results[name][live:], 0)
        for entry, size in enumerate(sizes):
            rows = slice(sum(sizes[:entry]), sum(sizes[:entry]) + size)
            bias = leaves["bias"][entry] if "bias" in leaves else None
            expected = expected_products(leaves["x"][rows], leaves["weight"][entry], bias, grad[rows], **options)
            with doing(f"in group {entry}"):
                assert_step(
                    {name: each[rows if name in ("out", "x") else entry] for name, each in results.items()}, expected
                )

    check_each(case_numbers[::4], check)


@both_recipes
def test_one_experts_tokens_change_no_bit_of_anothers(device, recipe):
    leaves, offsets = operands(device, 200, 3, 136, 72), torch.tensor([70, 130, 200], device=device)
    grad = normal((200, 136), BF16, device)
    before = grouped_step(leaves, offsets, grad, recipe=recipe)
    leaves["x"].data[70:130] *= 1e6
    grad[70:130] = math.inf
    for name, result in grouped_step(leaves, offsets, grad, recipe=recipe).items():
        others = [0, 2] if name in ("weight", "bias") else [*range(70), *range(130, 200)]
        assert_same_bits(result[others], before[name][others])


@pytest.mark.sanitizer
@both_recipes
def test_bad_offsets_are_refused_or_clamped(device, recipe):
    leaves, grad = operands(device, 200, 4, 136, 72), normal((200, 136), BF16, device)
    bad, clamped = torch.tensor([[-5, 150, 20, 2**40], [0, 150, 150, 200]], device=device)
    if device.type == "cpu":
        with pytest.raises(gemm8.Error, match=re.escape("gemm8.training.grouped_mm: offsets[0] is -5")):
            grouped_step(leaves, bad, grad, recipe=recipe)
    else:
        assert_same_tensors(*(grouped_step(leaves, each, grad, recipe=recipe) for each in (bad, clamped)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"recipe": "tensor"}, "recipe is 'tensor', under which groups would share a scale"),
        ({"weight": torch.ones(16, 32)}, "the weight has shape [16, 32]. Use [E, N, K]."),
        ({"x": torch.ones(2, 2, 32)}, "the input has shape [2, 2, 32]. Use a matrix"),
        ({"x": torch.ones(4, 31)}, "the input has shape [4, 31], but the weight is [2, 16, 32]"),
        ({"bias": torch.ones(16)}, "the bias has shape [16], but the weight is [2, 16, 32]. Use [2, 16]."),
        ({"offsets": [1, 4]}, "offsets has type list"),
        ({"offsets": torch.tensor([4])}, "offsets has shape [1], but the weight is [2, 16, 32]. Use [2]"),
        ({"offsets": torch.ones(2)}, "offsets has dtype torch.float32"),
    ],
)
def test_refusals(changes, message):
    usual = {"x": torch.ones(4, 32), "weight": torch.ones(2, 16, 32), "offsets": torch.tensor([1, 4])}
    with pytest.raises(gemm8.Error, match=re.escape(f"gemm8.training.grouped_mm: {message}")):
        training.grouped_mm(**usual | changes)


def experts_of(family, device, dtype=FP32):
    model = make(family, dtype).to(device)
    model.set_experts_implementation("eager")
    return model.get_submodule(last_experts(model)).train()


def experts_step(module, inputs, grad, forward=None):
    inputs = [each.detach().requires_grad_(each.is_floating_point()) for each in inputs]
    leaves = {f"input {index}": each for index, each in enumerate(inputs) if each.requires_grad}
    leaves |= dict(module.named_parameters())
    out = (module if forward is None else forward)(*inputs)
    return {"out": out.detach()} | dict(zip(leaves, torch.autograd.grad(out, [*leaves.values()], grad), strict=True))


@both_recipes
@pytest.mark.parametrize("family", ["Mixtral", *LAYOUTS])
def test_every_layout_is_close_to_its_original(device, family, recipe):
    original, inputs = experts_of(family, device), arguments(family, device, FP32)
    experts, grad = training.convert(copy.deepcopy(original), recipe), torch.randn_like(inputs[0])
    assert ("in PyTorch" in repr(experts)) == (family == "mish")
    assert experts.state_dict().keys() == original.state_dict().keys()
    results, wanted = (experts_step(each, inputs, grad) for each in (experts, original))
    errors = {name: relative_error(results[name], wanted[name]) for name in wanted}
    assert errors["out"] > 0.01, "it did not run in FP8"
    assert max(errors.values()) < 0.1, errors
    assert all(results[name].stride() == each.stride() for name, each in experts.named_parameters())
    assert_same_tensors(experts_step(pickle.loads(pickle.dumps(experts)), inputs, grad), results)


@pytest.mark.parametrize("family", ["GptOss", "mish"])
def test_a_choice_that_names_no_expert_adds_nothing(device, family):
    experts = training.convert(experts_of(family, device))
    x, ids, weights = arguments(family, device, FP32)
    grad = torch.randn_like(x)
    wanted = experts_step(experts, (x, ids[:, :1], weights[:, :1]), grad)
    ids[::2, 1], ids[1::2, 1], weights[:, 1] = -1, tiny.EXPERTS, math.nan
    results = experts_step(experts, (x, ids, weights), grad)
    assert_equals(results["input 2"][:, 1], 0)
    results["input 2"] = results["input 2"][:, :1]
    assert max(relative_error(results[name], wanted[name]) for name in wanted) < 1e-3
    for name, result in experts_step(experts, (x[:0], ids[:0], weights[:0]), grad[:0]).items():
        assert not result.any(), name


@both_recipes
@pytest.mark.parametrize("family", ["Mixtral", "GptOss"])
def test_one_graph_serves_every_routing(device, family, recipe):
    experts = training.convert(experts_of(family, device, BF16), recipe)
    x, grad = normal((2, 300, 128), BF16, device)
    weights, ids = torch.rand(300, tiny.EXPERTS, device=device).topk(2)
    experts_step(copy.deepcopy(experts), (x, ids, weights), grad)  # starts autograd's thread
    twin = copy.deepcopy(experts)
    replay = streams.captured(lambda: experts_step(twin, (x, ids, weights), grad), device)
    for routing in ids.flip(0), torch.full_like(ids, 2), ids - 2, torch.full_like(ids, -1):
        ids.copy_(routing)
        assert_same_tensors(replay(), experts_step(experts, (x, ids, weights), grad))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "recipe"), [("Mixtral", "row"), ("GptOss", "block")])
def test_it_compiles_whole(device, family, recipe):
    experts, inputs = training.convert(experts_of(family, device), recipe), arguments(family, device, FP32)
    torch.compiler.reset()
    compiled, grad = torch.compile(experts, fullgraph=True, backend="aot_eager"), torch.randn_like(inputs[0])
    assert_same_tensors(experts_step(experts, inputs, grad, compiled), experts_step(experts, inputs, grad))


def test_checkpointing_and_autocast(device):
    experts = training.convert(experts_of("Mixtral", device))
    x, ids, weights = arguments("Mixtral", device, FP32)

    def forward(x):
        with torch.autocast(device.type, BF16):
            return experts(x, ids, weights)

    grad = torch.randn_like(x.requires_grad_(), dtype=BF16)
    wanted = step(experts, x, grad, forward)
    assert [each.dtype for each in wanted.values()] == [BF16, FP32, FP32, FP32]
    for reentrant in False, True:
        results = step(experts, x, grad, lambda x, kind=reentrant: checkpoint(forward, x, use_reentrant=kind))
        assert_same_tensors(results, wanted)


def test_a_model_learns_and_resumes_bit_for_bit(device):
    def run(model, optimizer, steps):
        for _ in range(steps):
            loss = model(tiny.ids(model), labels=tiny.ids(model)).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.item()

    plain = make("Qwen3Moe", FP32).to(device).train()
    model, resumed = (training.convert(copy.deepcopy(plain), skip="lm_head") for _ in range(2))
    model.gradient_checkpointing_enable()
    optimizers = [torch.optim.AdamW(each.parameters(), 3e-4) for each in (plain, model, resumed)]
    first, file = run(model, optimizers[1], 1), io.BytesIO()
    torch.save([model.state_dict(), optimizers[1].state_dict()], file)
    file.seek(0)
    for each, state in zip((resumed, optimizers[2]), torch.load(file), strict=True):
        each.load_state_dict(state)
    last = run(model, optimizers[1], 5)
    assert run(resumed, optimizers[2], 5) == last < 0.85 * first
    assert_same_tensors(resumed.state_dict(), model.state_dict())
    assert last == pytest.approx(run(plain, optimizers[0], 6), rel=0.02)


def test_a_trained_model_freezes_as_its_original_does():
    original = make("GptOss")
    trained = training.convert(copy.deepcopy(original))
    assert tiny.convert(trained).converted == tiny.convert(original).converted
    with torch.no_grad():
        assert_same_bits(tiny.logits(trained), tiny.logits(original))


@pytest.mark.parametrize(
    ("family", "recipe", "reason"),
    [
        ("Mixtral", "delayed", r"layers.1.mlp.experts: under 'delayed', experts would share a scale"),
        ("JetMoe", "row", r"layers.1.mlp.input_linear: it uses its stacked weights in a way"),
        ("Dbrx", "row", r"blocks.1.ffn.experts.mlp: it uses its stacked weights in a way"),
    ],
)
def test_experts_that_are_not_converted_are_in_the_warning(family, recipe, reason):
    with pytest.warns(UserWarning, match=reason):
        training.convert(make(family), recipe)


def test_skip_takes_experts():
    model = make("Mixtral")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        training.convert(model, "block", skip="*.0.mlp.experts")
    assert ["recipe=" in repr(layer.mlp.experts) for layer in model.model.layers] == [False, True]
