"""gemm8.convert on plain PyTorch models."""

import copy
import re

import pytest
import safetensors.torch
import torch
from torch import nn

import gemm8
from support import reference
from support.compare import assert_quantized, assert_same_bits
from support.formats import BF16, E4M3, FP32, INT8, SCALINGS
from support.tensors import normal


def report_of(model, *args, **kwargs):
    reports = []
    assert gemm8.convert(model, *args, report=reports.append, **kwargs) is model
    return reports[0]


def distance(actual, wanted):
    return ((actual.double() - wanted.double()).norm() / wanted.double().norm()).item()


def two_layers(device="cpu"):
    return nn.Sequential(nn.Linear(160, 136), nn.Dropout(), nn.ReLU(), nn.Linear(136, 24)).to(device)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("dtype", [E4M3, INT8])
def test_a_lone_layer_gets_the_reference_bytes(device, scaling, dtype):
    layer = nn.Linear(272, 136, device=device)
    weight, bias = layer.weight.detach(), layer.bias
    report_of(layer, scaling, weight_dtype=dtype)
    assert_quantized(layer.quantized_weight, weight, reference.dynamic_scale(weight, scaling, dtype), dtype)
    assert layer.bias is bias


def test_the_report_gives_every_reason(capsys):
    class Scaled(nn.Linear):
        pass

    names = ["plain", "tied", "unwanted"]
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in names} | {"table": nn.Embedding(8, 8)})
    model.tied.weight = model.table.weight
    model["subclass"] = Scaled(8, 8)
    model["wide"], model["absent"] = nn.Linear(8, 8).double(), nn.Linear(8, 8, device="meta")
    model["normed"], model["lazy"] = nn.utils.spectral_norm(nn.Linear(8, 8)), nn.LazyLinear(8)
    report = report_of(model, skip="unw*")
    assert report.converted == {"plain": "float8_e4m3fn, row scales, row inputs"}
    reasons = {"tied": "tied", "unwanted": "skip", "subclass": "Scaled", "wide": "float64", "absent": "meta"}
    reasons |= {"normed": "not a plain parameter", "lazy": "LazyLinear"}
    assert report.skipped.keys() == reasons.keys()
    assert all(word in report.skipped[name] for name, word in reasons.items())
    assert [name for name, layer in model.items() if isinstance(layer, gemm8.nn.Linear)] == ["plain"]

    gemm8.convert(model, skip=lambda name, layer: name == "unwanted")
    assert "skipped plain: it is quantised already" in capsys.readouterr().out


def test_hooks_and_other_parents_follow_a_layer():
    model, seen = two_layers(), []
    other_parent = nn.ModuleList([model[0]])
    hook = model[0].register_forward_hook(lambda _, args, out: seen.append(out.shape))
    report_of(model)
    model(torch.ones(160))
    hook.remove()
    model(torch.ones(160))
    assert seen == [(136,)]
    assert isinstance(other_parent[0], gemm8.nn.Linear)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,), lambda x: {"input": x}])
def test_samples_give_static_scales(device, wrap):
    model = two_layers(device)
    samples = [normal((9, 160), FP32, device, deviation) for deviation in (1, 3, 2)]
    with torch.no_grad():
        inputs = torch.cat(samples), torch.cat([model[0](x).relu() for x in samples])
    report_of(model, "tensor", samples=(wrap(x) for x in samples))
    for layer, x in zip((model[0], model[3]), inputs, strict=True):
        assert_same_bits(layer.input_scale, reference.dynamic_scale(x, "tensor", E4M3).reshape(1))
        assert not layer._forward_pre_hooks
    assert model[1].training


def test_a_layer_that_the_samples_give_only_zeros_stays_dynamic(device):
    model = two_layers(device)
    report_of(model, samples=[torch.zeros(4, 160, device=device)])
    assert (model[0].input_scale, model[0].input_scaling, model[3].input_scaling) == (None, "row", "tensor")


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_any_model_reloads_with_no_16_bit_copy(device, tmp_path, scaling, static):
    model, x = two_layers(device).eval(), normal((256, 160), FP32, device)
    report_of(model, scaling, samples=[x] if static else None)
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
    with torch.device("meta"):
        loaded = two_layers("meta").eval()
    assert list(report_of(loaded, scaling).converted) == ["0", "3"]
    assert all(tensor.is_meta for tensor in loaded.state_dict().values())
    loaded.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors", str(device)), assign=True)
    assert repr(loaded) == repr(model)
    assert loaded[0].weight_scale.stride(0) == model[0].weight_scale.stride(0)
    assert_same_bits(loaded(x), model(x))


@pytest.mark.parametrize("recipe", ["row", "delayed"])
@torch.no_grad()
def test_a_model_that_was_trained_in_fp8_converts_as_a_plain_one(device, recipe):
    plain, x = two_layers(device).eval(), normal((9, 160), FP32, device)
    trained = gemm8.training.convert(copy.deepcopy(plain), recipe)
    assert report_of(trained) == report_of(plain)
    assert trained.state_dict().keys() == plain.state_dict().keys()
    assert_same_bits(trained(x), plain(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scaling": "channel"}, "scaling is 'channel'"),
        ({"weight_dtype": BF16}, "weight_dtype is torch.bfloat16"),
        ({"input_scaling": "static"}, "input_scaling is 'static'"),
        ({"skip": "head"}, "matches no linear layer"),
        ({"skip": nn.Identity}, "a function of the name and the layer"),
        ({"report": True}, "report is True"),
        ({"margin": 2}, "there are no samples"),
        ({"samples": [torch.ones(160)], "margin": 0}, "margin is 0"),
        ({"samples": []}, "samples is empty"),
        ({"samples": [torch.zeros(160)], "skip": "3"}, "anything but zeros"),
        ({"samples": torch.ones(4, 160)}, "samples has type Tensor"),
        ({"samples": [torch.ones(160)], "input_scaling": None}, "input_scaling is None"),
    ],
)
def test_bad_options_leave_the_model_alone(options, message):
    model = two_layers()
    with pytest.raises(gemm8.Error, match=re.escape(message)):
        gemm8.convert(model, **options)
    assert type(model[0]) is nn.Linear


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("training", [False, True])
@torch.no_grad()
def test_a_transformer_encoder_whose_parents_read_the_weights(device, stacked, training):
    original = nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True, device=device)
    original.linear2.weight[0] = 448e-8
    if stacked:
        original = nn.TransformerEncoder(original, 2)
    model = copy.deepcopy(original.train(training))
    report_of(model)
    x = normal((2, 9, 64), FP32, device)
    padding = torch.arange(9, device=device) >= torch.tensor([[9], [6]], device=device)
    wanted = original(x, src_key_padding_mask=padding)[~padding]
    assert 1e-3 < distance(model(x, src_key_padding_mask=padding)[~padding], wanted) < 0.03

    model.half()
    assert distance(model(x.half(), src_key_padding_mask=padding)[~padding], wanted) < 0.03
    assert (model.layers[0] if stacked else model).linear2.weight_scale[0].item() == pytest.approx(1e-8, rel=1e-6)


def test_an_adapter_learns_in_front_of_frozen_layers(device):
    model = two_layers(device).eval().requires_grad_(False)
    report_of(model)
    x, down = normal((64, 160), FP32, device), normal((160, 4), FP32, device, 0.1)
    up = torch.zeros(4, 160, device=device, requires_grad=True)
    target = model(x + x @ down @ normal((4, 160), FP32, device))
    optimizer, losses = torch.optim.Adam([up], 0.05), []
    for _ in range(60):
        loss = (model(x + x @ down @ up) - target).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 10


@torch.no_grad()
def test_a_timm_model_reloads_with_its_computed_buffers(device):
    timm = pytest.importorskip("timm")

    def build():
        sizes = {"img_size": 56, "embed_dim": 32, "depths": (2, 2), "num_heads": (2, 2), "num_classes": 5}
        return timm.create_model("swin_tiny_patch4_window7_224", **sizes).eval()

    model, x = build().to(device), normal((4, 3, 56, 56), FP32, device)
    assert "task head" in report_of(model, samples=[x]).skipped["head.fc"]
    with torch.device("meta"):
        loaded = gemm8.convert(build(), report=None)
    loaded.to_empty(device=device).load_state_dict(model.state_dict())
    loaded.apply(lambda module: getattr(module, "init_non_persistent_buffers", lambda: None)())
    assert_same_bits(loaded(x), model(x))
