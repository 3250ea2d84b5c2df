"""gemm8.nn.Linear on its own."""

import copy
import io
import pickle
import random
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch

import gemm8
from gemm8._modules import promise
from support import reference, streams
from support.compare import assert_same_bits, assert_within
from support.formats import BF16, E4M3, E5M2, FLOATS, FP16, FP32, INT8, SCALINGS
from support.tensors import normal

FIXTURES = Path(__file__).parent / "fixtures"


def make(device, scaling="row", dtype=E4M3, n=136, k=272, **options):
    weight = gemm8.quantize(normal((n, k), FP32, device, k**-0.5), scaling, dtype)
    return gemm8.nn.Linear(weight, torch.nn.Parameter(normal((n,), BF16, device)), **options)


def assert_same_storage(actual, wanted):
    for name in ("weight_data", "weight_scale", "input_scale"):
        assert_same_bits(getattr(actual, name), getattr(wanted, name).to(actual.weight_data.device))


@pytest.mark.parametrize("seed", range(40))
def test_matches_float64(device, seed):
    draw = random.Random(seed)
    scaling, dtype = draw.choice(SCALINGS), draw.choice([E4M3, E5M2, INT8])
    options = draw.choice(
        [
            {"input_scaling": draw.choice(["tensor", "row", "group"])},
            {"input_scaling": None},
            {"input_scale": 0.02},
            {"input_scaling": "group", "power_of_two": True},
            {"input_scaling": "row", "amax_limit": 1.5},
        ]
    )
    layer = make(device, scaling, dtype, draw.randint(1, 300), draw.randint(1, 300), **options)
    x = normal((draw.randint(1, 40), layer.in_features), draw.choice(FLOATS), device)
    x.requires_grad_(draw.random() < 0.5)

    inputs, scale, narrow = x.detach(), None, INT8 if dtype == INT8 else E4M3
    if "input_scale" in options:
        scale = torch.full((1, 1), 0.02, device=device)
    elif options["input_scaling"] is not None:
        shaping = options.get("power_of_two", False), options.get("amax_limit")
        scale = reference.dynamic_scale(inputs, options["input_scaling"], narrow, *shaping)
    if scale is not None:
        inputs = reference.quantize(inputs, scale, narrow)
    elif x.dtype == FP32:
        inputs = inputs.bfloat16()
    wanted = reference.scaled_mm(inputs, layer.weight_data.mT, scale, layer.weight_scale.mT, layer.bias.detach())
    y = layer(x).detach()
    assert y.dtype == x.dtype
    assert_within(y, wanted.stored_as(x.dtype))


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("autocast", [False, True])
def test_gradients(device, scaling, autocast):
    layer = make(device, scaling).float()
    x, grad = normal((3, 13, 272), FP32, device).requires_grad_(), normal((3, 13, 136), BF16, device)
    with torch.autocast(device.type, BF16, enabled=autocast):
        y = layer(x)
    assert y.dtype == (BF16 if autocast else FP32)
    y.backward(grad.to(y.dtype))
    wanted = grad.double() @ reference.real(layer.weight_data, layer.weight_scale), grad.double().sum((0, 1))
    for actual, exact in zip((x.grad, layer.bias.grad), wanted, strict=True):
        assert actual.dtype == FP32
        assert (actual - exact).norm() / exact.norm() < (2**-7 if autocast else 1e-6)


def test_the_gradient_of_a_sum_over_one_vector(device):
    layer, x = make(device).float(), normal((272,), FP32, device).requires_grad_()
    layer(x).sum().backward()
    torch.testing.assert_close(x.grad, reference.real(layer.weight_data, layer.weight_scale).sum(0).float())
    assert (layer.bias.grad == 1).all()


CASTS = {
    "half": lambda layer: layer.half(),
    "double": lambda layer: layer.double(),
    "to": lambda layer: layer.to(layer.bias.device, FP16),
    "type": lambda layer: layer.type(FP16),
    "parent": lambda layer: torch.nn.Sequential(layer).half()[0],
}


@pytest.mark.parametrize("cast", CASTS)
def test_casts_change_only_the_bias(device, cast):
    layer = make(device, "group", input_scale=1e-8)
    layer.weight_scale.fill_(1e-8)
    result = CASTS[cast](copy.deepcopy(layer))
    assert_same_storage(result, layer)
    assert result.bias.dtype == result.weight.dtype != BF16


def through_torch_save(layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_state(layer, carry=dict, assign=False):
    other = make(layer.bias.device, layer.scaling, input_scale=1.0)
    if assign:
        other.to("meta")
    other.load_state_dict(carry(layer.state_dict()), assign=assign)
    return other


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda layer: pickle.loads(pickle.dumps(layer)),
    "torch.save": through_torch_save,
    "state_dict": through_state,
    "assign": lambda layer: through_state(layer, assign=True),
    "safetensors": lambda layer: through_state(layer, lambda s: safetensors.torch.load(safetensors.torch.save(s))),
    "by the CPU": lambda layer: copy.deepcopy(layer).cpu().to(layer.bias.device),
}


@pytest.mark.parametrize("way", COPIES)
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("inference", [False, True])
def test_copies_keep_every_bit(device, way, scaling, inference):
    layer, x = make(device, scaling, input_scale=0.01), normal((5, 272), BF16, device)
    with torch.inference_mode(inference), torch.no_grad():
        wanted = layer(x)
        result = COPIES[way](layer)
        assert_same_storage(result, layer)
        assert_same_bits(result(x), wanted)
    assert set(result.state_dict()) == {"weight", "weight_scale", "input_scale", "bias"}


def test_a_layer_pickled_by_the_first_release_opens():
    saved = torch.load(FIXTURES / "linear-v1.pt", weights_only=False)
    assert saved["layer"](torch.ones(32)).tolist() == [192.5] * 16
    fresh = gemm8.nn.Linear(gemm8.quantize(torch.zeros(16, 32)), torch.zeros(16), input_scale=1.0)
    fresh.load_state_dict(saved["state"])
    assert_same_storage(fresh, saved["layer"])


def test_a_float_weight_is_not_loaded_over_the_bytes(device):
    layer = make(device)
    before = layer.weight_data.clone()
    with pytest.raises(RuntimeError, match=r"weight is torch\.float32, but the layer stores"):
        layer.load_state_dict(torch.nn.Linear(272, 136).state_dict(), strict=False)
    assert_same_bits(layer.weight_data, before)
    assert layer.load_state_dict({}, strict=False).missing_keys == ["bias", "weight", "weight_scale"]


def test_weight_stands_for_the_real_values(device):
    layer, x = make(device, "block").float(), normal((5, 272), FP32, device)
    real = reference.real(layer.weight_data, layer.weight_scale).float()
    assert (layer.weight.dtype, layer.weight.shape, layer.weight.device) == (FP32, real.shape, real.device)
    for values in (layer.weight + 0, layer.weight.T.T, layer.weight.data.clone(), torch.cat([layer.weight])):
        assert_same_bits(values, real)
    assert_same_bits(copy.deepcopy(layer.weight), real)
    assert layer.weight.tolist() == layer.weight.detach().cpu().numpy().tolist() == real.tolist()
    assert_same_bits(torch.nn.functional.linear(x, layer.weight, layer.bias).detach(), layer(x).detach())


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.zero_(),
        lambda layer: layer.weight.data.add_(1),
        lambda layer: layer.weight[0].zero_(),
        lambda layer: layer.weight.data[:, :3].T.mul_(2),
        lambda layer: layer.weight.view(-1)[3:].__setitem__(0, 1.0),
        lambda layer: layer.weight.chunk(2)[1].detach().fill_(1),
        lambda layer: layer.weight.reshape(-1).contiguous().to("cpu").zero_(),
        lambda layer: torch.nn.init.eye_(layer.weight[:8]),
        lambda layer: layer.weight.__setitem__(0, 1.0),
        lambda layer: torch.neg(torch.ones(136, 272, dtype=BF16), out=layer.weight),
        lambda layer: setattr(layer.weight, "data", torch.zeros(136, 272)),
        lambda layer: setattr(layer, "weight", torch.nn.Parameter(torch.zeros(136, 272))),
    ],
)
@pytest.mark.parametrize("inference", [False, True])
def test_a_write_to_weight_is_refused_not_lost(write, inference):
    layer = make("cpu")
    with pytest.raises(gemm8.Error, match="cannot be written"), torch.inference_mode(inference):
        write(layer)


def test_scaling_the_whole_weight_changes_its_scales(device):
    layer = make(device, "block").float()
    real = layer.weight.clone()
    layer.weight.mul_(8).div_(2)
    assert_same_bits(layer.weight.clone(), real * 4)


@pytest.mark.parametrize("inference", [False, True])
def test_views_of_weight_can_be_read_and_copies_written(device, inference):
    layer = make(device).float()
    real, weight = reference.real(layer.weight_data, layer.weight_scale).float(), layer.weight
    with torch.inference_mode(inference):
        for copied in (weight[3:9].clone(), weight[3:9].double(), weight.T.contiguous().T[3:9]):
            assert torch.equal(copied.neg_().float(), -real[3:9])
        assert torch.equal(pickle.loads(pickle.dumps(weight[3:9])), real[3:9])
        assert torch.equal(safetensors.torch.load(safetensors.torch.save({"x": weight[:9]}))["x"], real[:9].cpu())
        assert_same_bits(gemm8.quantize(weight.T).data, gemm8.quantize(real.T).data)
    if device.type == "cpu":
        with pytest.raises(ValueError, match="read-only"):
            weight.numpy()[0] = 0


WEIGHT = gemm8.quantize(torch.ones(16, 32))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight": torch.ones(16, 32)}, "weight has type Tensor"),
        ({"weight": gemm8.quantize(torch.ones(2, 16, 32))}, "weight has shape [2, 16, 32]"),
        ({"weight": gemm8.Quantized(WEIGHT.data, torch.ones(3, 1))}, "weight.scale has shape [3, 1]"),
        ({"weight": gemm8.Quantized(WEIGHT.data, 2.0)}, "weight.scale has type float"),
        ({"weight": gemm8.Quantized(torch.ones(16, 32), WEIGHT.scale)}, "weight.data is torch.float32"),
        ({"bias": True}, "bias has type bool"),
        ({"bias": torch.ones(32)}, "bias has shape [32]"),
        ({"input_scaling": "token"}, "input_scaling is 'token'"),
        ({"input_scale": torch.ones(2)}, "input_scale has shape [2]"),
        ({"input_scale": 0.0}, "input_scale is 0.0"),
        ({"input_scale": 1.0, "input_scaling": None}, "input_scaling is None"),
        ({"input_scale": 1.0, "power_of_two": True}, "the input has none"),
        ({"amax_limit": -1.0}, "amax_limit is -1.0"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(gemm8.Error, match=re.escape(message)):
        gemm8.nn.Linear(**{"weight": WEIGHT} | arguments)


def test_an_input_without_a_scale_is_refused():
    with pytest.raises(gemm8.Error, match=r"the input has type torch\.float8_e4m3fn"):
        gemm8.nn.Linear(WEIGHT)(WEIGHT.data)


WRITES = {
    "bytes": lambda layer: layer.weight_data.copy_(layer.weight_data.clone()),
    "scale": lambda layer: layer.weight_scale.mul_(2),
    "state_dict": lambda layer: layer.state_dict()["weight_scale"].mul_(2),
    "replacement": lambda layer: setattr(layer, "weight_scale", layer.weight_scale * 2),
}


@pytest.fixture
def waits():
    devices = []
    gemm8._core.set_synchronizer(lambda device: devices.append(device) or promise._synchronize(device))
    yield devices
    gemm8._core.set_synchronizer(promise._synchronize)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_the_host_waits_once_after_each_write(device, waits, write, compiled):
    layer, x = make(device), normal((5, 272), BF16, device)
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    call(x)
    waits.clear()
    call(x)
    assert not waits
    WRITES[write](layer)
    call(x)
    y = call(x)
    assert len(waits) == 1
    assert_same_bits(y, gemm8.linear(x, layer.quantized_weight, layer.bias))


@torch.no_grad()
def test_a_graph_captures_a_new_layer_and_sees_loaded_weights(device):
    layer, other, x = make(device), make(device), normal((5, 272), BF16, device)
    wanted = other(x)
    replay = streams.captured(lambda: layer(x), device)
    layer.load_state_dict(other.state_dict())
    assert_same_bits(replay(), wanted)


def test_compiles_with_a_gradient_and_exports(device):
    layer, x = make(device, "block"), normal((5, 272), BF16, device).requires_grad_()
    y, wanted = torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x)
    assert_same_bits(y.detach(), wanted.detach())
    assert_same_bits(torch.autograd.grad(y.sum(), x)[0], torch.autograd.grad(wanted.sum(), x)[0])
    with torch.no_grad():
        assert_same_bits(torch.export.export(layer, (x.detach(),)).module()(x), wanted.detach())
