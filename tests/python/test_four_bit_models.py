"""Modules and converted models with 4-bit weights, against their real values in float64."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import gemm8
import pretrained
import tiny_models as tiny
from gemm8._modules.four_bits import joined
from support import four_bits
from support.compare import assert_same_bits
from support.formats import BF16, FP16, FP32
from support.tensors import normal

FIXTURE = Path(__file__).parent / "fixtures" / "four-bits-v1"
OPTIONS = {
    "int4": {"weight_dtype": torch.int4},
    "uint4": {"weight_dtype": torch.uint4, "group_size": 32},
    "rows": {"weight_dtype": torch.int4, "scaling": "row"},
    "mxfp4": {"weight_dtype": four_bits.E2M1},
    "nvfp4": {"weight_dtype": four_bits.E2M1, "group_size": 16},
    "fp8 inputs": {"weight_dtype": torch.int4, "input_scaling": "row"},
}
every_format = pytest.mark.parametrize("format", four_bits.USUAL, ids=str)
every_option = pytest.mark.parametrize("kind", OPTIONS)


def layer_of(format, device, n=72, k=200):
    return gemm8.nn.Linear(four_bits.weight((n, k), format, device), normal((n,), BF16, device))


@every_format
def test_a_layer_and_its_gradient(device, format):
    layer, x = layer_of(format, device), normal((5, 200), BF16, device).requires_grad_()
    real = four_bits.real(layer.quantized_weight)
    out = layer(x)
    out.backward(torch.ones_like(out))
    assert (layer.in_features, layer.weight.shape, layer.input_scaling) == (200, (72, 200), None)
    assert tiny.distance(layer.weight, real) < 2**-8
    assert tiny.distance(out, x.double() @ real.mT + layer.bias) < 2**-8
    assert tiny.distance(x.grad, real.sum(0).expand(5, -1)) < 2**-7


@every_format
def test_casts_copies_and_moves_keep_every_bit_and_the_kernels_layout(device, format):
    layer, x = layer_of(format, device), normal((5, 200), BF16, device)
    loaded = layer_of(format, device)
    loaded.load_state_dict(layer.state_dict(), assign=True)
    moved = copy.deepcopy(layer).cpu().float().to(device, BF16)
    for other in (pickle.loads(pickle.dumps(layer)), moved, loaded):
        assert_same_bits(other(x), layer(x))
        assert "repack b" not in gemm8.explain(x, other.quantized_weight.mT)


def test_a_state_brings_its_own_type_of_scale_and_no_other_layout():
    layer, x = layer_of(four_bits.Format("int4", 64, FP16), "cpu"), normal((5, 200), BF16, "cpu")
    other = layer_of(four_bits.Format("int4", 64, BF16), "cpu")
    other.load_state_dict(layer.state_dict())
    assert_same_bits(other(x), layer(x))
    with pytest.raises(RuntimeError, match="weight_layout"):
        layer_of(four_bits.Format("uint4", 64, FP16), "cpu").load_state_dict(layer.state_dict())


def test_layers_that_were_stored_in_layout_1_still_open():
    stored = load_file(FIXTURE / "states.safetensors")
    pickled = pickle.loads((FIXTURE / "layers.pickle").read_bytes())
    layers = torch.nn.ModuleList(layer_of(format, "cpu", 8, 40) for format in four_bits.USUAL)
    layers.load_state_dict({name: tensor for name, tensor in stored.items() if name != "real"})
    for each in (layers, pickled):
        assert torch.equal(torch.stack([gemm8.dequantize(layer.quantized_weight) for layer in each]), stored["real"])


@every_option
@pytest.mark.parametrize("family", ["Llama", "Qwen2", "GPT2"])
def test_a_converted_model_is_fused_and_matches_its_twin(device, family, kind):
    model = tiny.converted(family, device, **OPTIONS[kind])
    tiny.assert_matches_twin(model)
    assert len(tiny.calls(model)) == 6


class TwoProjections(torch.nn.Module):
    def __init__(self, q, k):
        super().__init__()
        self.q, self.k = q, k
        self.unused = torch.nn.Linear(16, 16)  # so that `convert` has a layer to quantise

    def forward(self, x):
        return self.q(x), self.k(x)


def fused_pair(format, device, change=lambda layers: None):
    layers = [layer_of(format, device, 64, 128) for _ in range(2)]
    change(layers)
    return gemm8.convert(TwoProjections(*layers), report=None)


@torch.no_grad()
def assert_matches_its_layers(pair, products=None):
    x = normal((4, 128), BF16, pair.q.weight_data.device)
    with tiny.GemmCalls() as calls:
        results = pair(x)
    assert products in (None, len(calls.names))
    for result, layer in zip(results, (pair.q, pair.k), strict=True):
        assert tiny.distance(result, layer(x)) < 2**-7


@pytest.mark.parametrize("index", [0, 1])
def test_a_factor_that_only_one_of_two_fused_layers_has_is_kept(device, index):
    def give_factor(layers):
        layers[index].weight_factor = torch.full((64, 1), 0.01, device=device)

    pair = fused_pair(four_bits.INT4, device, give_factor)
    assert_matches_its_layers(pair)
    assert [layer.weight_factor is not None for layer in (pair.q, pair.k)] == [index == 0, index == 1]
    weights = pair.q.quantized_weight, pair.k.quantized_weight
    assert torch.equal(four_bits.real(joined(weights)), four_bits.real(weights))


CHANGES = {
    "attribute": lambda pair, name, value: setattr(pair.k, name, value),
    "data": lambda pair, name, value: setattr(getattr(pair.k, name), "data", value),
    "state": lambda pair, name, value: pair.load_state_dict({f"k.{name}": value}, strict=False, assign=True),
}


@pytest.mark.parametrize("way", CHANGES)
@pytest.mark.parametrize(("format", "name"), [(four_bits.UINT4, "weight_zeros"), (four_bits.NVFP4, "weight_factor")])
def test_a_fused_block_follows_new_zero_points_and_factors(device, format, name, way):
    pair = fused_pair(format, device)
    assert_matches_its_layers(pair, products=1)
    CHANGES[way](pair, name, getattr(pair.k, name).flip(0))
    assert_matches_its_layers(pair, products=1 if way == "state" else 2)


@pytest.mark.parametrize(
    ("name", "value"),
    [("weight_factor", torch.full((64, 1), 0.01)), ("input_order", torch.arange(128, dtype=torch.int32).flip(0))],
)
def test_a_fused_block_follows_a_layer_that_gains_a_tensor(device, name, value):
    pair = fused_pair(four_bits.INT4, device)
    setattr(pair.k, name, value.to(device))
    assert_matches_its_layers(pair)


@pytest.mark.slow
def test_a_compiled_model_matches_the_eager_one(device):
    model = tiny.converted("Qwen2", device, weight_dtype=torch.uint4)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_same_bits(tiny.logits(compiled), tiny.logits(model))


def test_groups_of_128_are_the_default_and_clipping_is_searched():
    plain = torch.nn.Linear(512, 64, dtype=BF16)
    torch.nn.init.normal_(plain.weight)
    layer = gemm8.convert(copy.deepcopy(plain), weight_dtype=torch.int4, report=None)
    rounded = four_bits.real(gemm8.quantize(plain.weight.detach(), "group", torch.int4))
    assert "int4, groups of 128, 16-bit inputs" in repr(layer)
    assert tiny.distance(layer.weight, plain.weight) < 0.97 * tiny.distance(rounded, plain.weight)


@pytest.mark.parametrize(
    ("kind", "calibrated"), [*((kind, False) for kind in OPTIONS), ("int4", True), ("nvfp4", True)]
)
def test_a_state_fills_a_model_that_was_converted_on_the_meta_device(kind, calibrated):
    def build():
        return torch.nn.Sequential(torch.nn.Linear(200, 72), torch.nn.GELU(), torch.nn.Linear(72, 24))

    x = normal((256, 200), FP32, "cpu")
    model = gemm8.convert(build(), report=None, samples=[x] if calibrated else None, **OPTIONS[kind])
    with torch.device("meta"):
        empty = gemm8.convert(build(), report=None, **OPTIONS[kind])
    empty.load_state_dict(model.state_dict(), assign=True)
    assert_same_bits(empty(x), model(x))


@pytest.mark.parametrize("kind", ["uint4", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss"])
def test_experts_and_their_gradients(device, family, kind):
    model = tiny.small(family).to(device)
    wide = copy.deepcopy(model.model.layers[0].mlp.experts).float()
    tiny.convert(model, **OPTIONS[kind])
    experts = model.model.layers[0].mlp.experts
    real = {part: four_bits.real(getattr(experts, part).quantized_weight).float() for part in experts._form.parts}
    first = experts._form.join([real["gate_proj"], real["up_proj"]], 1)
    for name, value in (("gate_up_proj", first), ("down_proj", real["down_proj"])):
        getattr(wide, name).data = (value.mT if family == "GptOss" else value).contiguous()
    wide.config._experts_implementation = "eager"
    weights, ids = torch.rand(9, tiny.EXPERTS, device=device).topk(2)
    x = normal((9, 128), BF16, device).requires_grad_()
    wide_x = x.detach().float().requires_grad_()
    out, wanted = experts(x, ids, weights), wide(wide_x, ids, weights)
    out.sum().backward()
    wanted.sum().backward()
    assert tiny.distance(out, wanted) < 0.01
    assert tiny.distance(x.grad, wide_x.grad) < 0.02


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"scaling": "block"}, "scaling is 'block'"),
        ({"group_size": 48}, "group_size is 48"),
        ({"input_scaling": "group"}, "input_scaling is 'group'"),
        ({"weight_dtype": torch.int8, "group_size": 64}, "group_size is 64"),
    ],
)
def test_bad_options_leave_the_model_alone(options, phrase):
    layer = torch.nn.Linear(128, 16)
    with pytest.raises(gemm8.Error, match=phrase):
        gemm8.convert(layer, **{"weight_dtype": torch.int4} | options)
    assert type(layer) is torch.nn.Linear


@pytest.mark.slow
def test_a_real_model_in_int4_generates_sensible_text():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    pretrained.needs(name)
    model = gemm8.from_pretrained(name, device="cpu", weight_dtype=torch.int4)
    tokenizer = tiny.transformers.AutoTokenizer.from_pretrained(name)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=10, do_sample=False)[0])
