"""Calibration, and `compare`."""

import copy
import re
import warnings

import pytest
import torch
from torch import nn

import gemm8
import rounding_twin
import tiny_models as tiny
from support import reference
from support.compare import assert_same_bits
from support.formats import E4M3, FP32
from support.tensors import normal


def layers(device="cpu"):
    return nn.Sequential(nn.Linear(64, 96), nn.ReLU(inplace=True), nn.Linear(96, 80), nn.Linear(80, 8)).to(device)


def test_a_function_calibrates_and_a_margin_widens_the_scales(device):
    model, x = layers(device), normal((256, 64), FP32, device)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tiny.convert(model, samples=lambda model: model[:3](x), margin=2)
    assert_same_bits(model[0].input_scale, 2 * reference.dynamic_scale(x, "tensor", E4M3).reshape(1))
    assert model[3].input_scale is None


def test_few_tokens_give_a_warning():
    with pytest.warns(UserWarning, match="calibration saw only 6 tokens") as caught:
        gemm8.convert(layers(), samples=[torch.ones(2, 64)] * 3, report=None)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("stored", ["16 bits", "8 bits"])
def test_calibration_while_loading(device, tmp_path, stored):
    wanted = tiny.small("Llama", dtype=FP32).to(device)
    (gemm8.convert(copy.deepcopy(wanted), "block") if stored == "8 bits" else wanted).save_pretrained(tmp_path)
    ids = torch.randint(tiny.VOCABULARY, (8, 1, 32), device=device)
    model = gemm8.from_pretrained(tmp_path, "block", device=device, samples=(each for each in ids), margin=1.5)
    tiny.convert(wanted, "block", samples=list(ids), margin=1.5)
    for name, layer in tiny.layers(wanted).items():
        assert model.get_submodule(name).input_scale.item() == pytest.approx(layer.input_scale.item(), rel=0.15)
    tiny.assert_matches_twin(model)


@pytest.mark.parametrize("as_function", [False, True])
@torch.no_grad()
def test_compare_gives_each_layers_own_error_worst_first(device, as_function):
    original, x = layers(device), normal((2, 150, 64), FP32, device)
    model = gemm8.convert(copy.deepcopy(original), report=None)
    model[2] = gemm8.nn.Linear(model[2].quantized_weight, model[2].bias, input_scale=1e-4)  # clips
    errors = gemm8.compare(original, model, (lambda model: model(x)) if as_function else list(x))
    assert next(iter(errors)) == "2"
    assert list(errors.values()) == sorted(errors.values(), reverse=True)
    twin = rounding_twin.make(original, ["0", "3"])
    for index in (0, 3):
        inputs = original[:index](x)
        assert errors[str(index)] == pytest.approx(
            tiny.distance(twin[index](inputs), original[index](inputs)), rel=0.02
        )
    assert not any(module._forward_hooks for module in original.modules())


def test_compare_sees_fused_layers_and_experts(device):
    original = tiny.small("Qwen3Moe")
    model = copy.deepcopy(original).to(device)
    report = tiny.convert(model)
    errors = gemm8.compare(original, model, [tiny.ids(original)])
    assert errors.keys() == report.converted.keys()
    assert all(0.02 < error < 0.08 for error in errors.values())


def test_compare_refuses_what_it_cannot_compare():
    original, x = layers(), [torch.ones(64)]
    model = gemm8.convert(copy.deepcopy(original), report=None)
    for arguments, message in [
        ((model, model, x), "give it a copy"),
        ((model, original, x), "no quantised layer"),
        ((original, model, []), "samples is empty"),
        ((original, model, x[0]), "samples has type Tensor"),
        (("gpt2", model, x), "original has type str"),
    ]:
        with pytest.raises(gemm8.Error, match=re.escape(message)):
            gemm8.compare(*arguments)
