"""What the benchmarks' layers call, and what they are held against. Nothing here depends on how fast anything runs."""

import pytest
import torch

import gemm8
from gemm8._bench.contest import measure
from gemm8._bench.layers import DecoderLayer, ModelLayer
from gemm8._bench.report import Report
from gemm8._timing import data, timing

SIZES = {"m": 3, "width": 256, "qkv": 192, "queries": 128, "hidden": 384}


@pytest.fixture(autouse=True)
def _one_copy_and_no_clock(monkeypatch):
    monkeypatch.setattr(data, "ROTATION_BYTES", 1)
    monkeypatch.setattr(timing, "time_rounds", lambda calls, *_: {name: [0.5] for name in calls})


def test_a_layers_ratio_is_its_share_of_the_floor(monkeypatch, device):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: pytest.fail("it compiled"))
    result = measure(DecoderLayer("toy", **SIZES), device, rounds=1, twin=False)
    share = 256 * (192 + 128 + 3 * 384) / 3.15e6 / 0.5
    assert (result.error, result.peer) == (None, "the floor")
    assert f"constant_weights: geometric mean {share:.3f} " in Report("layer", "", False, 1, [result]).text()


@pytest.mark.parametrize(
    ("function", "argument"), [("linear", "norm"), ("linear", "residual"), ("mlp", "norm"), ("mlp", "residual")]
)
def test_a_layer_that_skips_a_norm_or_a_residual_is_not_timed(monkeypatch, device, function, argument):
    layer, whole = ModelLayer("toy", **SIZES), getattr(gemm8, function)
    assert list(measure(layer, device, rounds=1, twin=False).variants) == ["norm=", "gemm8's norms", "PyTorch's norms"]
    monkeypatch.setattr(gemm8, function, lambda *args, **options: whole(*args, **options | {argument: None}))
    assert measure(layer, device, rounds=1, twin=False).error.startswith("norm= is ")
