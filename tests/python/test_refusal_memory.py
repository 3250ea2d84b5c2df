"""A refused call gets its own error, not the allocator's: it is checked before anything is allocated or copied.

The inputs are expanded from one element. Their results, temporaries and copies would each take gigabytes.
"""

import pytest
import torch

import gemm8
from gemm8.training._cast import quantize_both_ways
from support.activity import doing
from support.faults import assert_refused
from support.formats import BF16, E4M3, FP32
from support.memory import capped_memory, expanded

TOO_MANY, MANY = 2**31, 2**30


def calls(device, rows):
    """By function: its arguments for this many rows, and the ones that would spoil them late in its checks."""

    def tensor(dtype, *shape):
        return expanded(device, dtype, *shape)

    x, q, w, experts = tensor(BF16, rows, 16), tensor(E4M3, rows, 16), tensor(E4M3, 16, 16), tensor(E4M3, 2, 16, 16)
    wrong = tensor(FP32, 3, 3)
    product = {"a": q, "scale_a": None, "scale_b": None}
    routing = {"expert_ids": tensor(torch.int32, rows, 1), "expert_weights": tensor(FP32, rows, 1)}
    return {
        gemm8.scaled_mm: (product | {"b": w}, {"addend": wrong}),
        gemm8.explain: (product | {"b": w}, {"addend": wrong}),
        gemm8.grouped_mm: (product | {"b": experts, "offsets": tensor(torch.int32, 2)}, {"bias": wrong}),
        gemm8.quantize: ({"x": x}, {"amax_limit": -1.0}),
        gemm8.dequantize: ({"q": gemm8.Quantized(q, tensor(FP32, 1, 1))}, {"q": gemm8.Quantized(q, wrong)}),
        gemm8.rms_norm_quantize: ({"x": x, "weight": tensor(BF16, 16)}, {"eps": -1.0}),
        quantize_both_ways: ({"x": x}, {"scale": wrong}),
        gemm8.linear: ({"x": x, "weight": w}, {"out_scale": wrong}),
        gemm8.mlp: ({"x": x, "up": (w, w), "down": w}, {"down_bias": tensor(E4M3, 16)}),
        gemm8.moe: ({"x": x, "up": (experts, experts), "down": experts, **routing}, {"expert_weights": wrong}),
    }


def assert_refused_at_once(device, function, arguments, *phrases):
    with doing(function.__name__), capped_memory(device):
        assert_refused(lambda: function(**arguments), function.__name__, *phrases)


def test_a_dimension_past_the_limit(device):
    for function, (arguments, _) in calls(device, TOO_MANY).items():
        assert_refused_at_once(device, function, arguments, "2^31")


def test_a_late_fault_in_a_large_call(device):
    for function, (arguments, fault) in calls(device, MANY).items():
        assert_refused_at_once(device, function, arguments | fault)


@pytest.mark.usefixtures("tuning_folder")
def test_the_tuner_times_nothing_of_a_refused_layer(device):
    arguments, fault = calls(device, MANY)[gemm8.mlp]
    with gemm8.autotune():
        assert_refused_at_once(device, gemm8.mlp, arguments | fault, "bias")


def test_an_input_that_would_be_copied(device):
    for function, (arguments, _) in calls(device, TOO_MANY).items():
        if "x" in arguments:
            assert_refused_at_once(device, function, arguments | {"x": arguments["x"]._neg_view()}, "2^31")


def test_tokens_that_moe_would_copy(device):
    arguments, _ = calls(device, TOO_MANY)[gemm8.moe]
    narrow_scale = {"input_scale": expanded(device, BF16, TOO_MANY, 1)}
    assert_refused_at_once(device, gemm8.moe, arguments | narrow_scale, "2^31")
    for name in ("x", "expert_ids", "expert_weights"):
        arguments[name] = arguments[name][:2, None].clone().expand(2, MANY, -1)
    assert_refused_at_once(device, gemm8.moe, arguments, "2^31")


def test_an_overlap_between_the_callers_tensors(device):
    arguments, _ = calls(device, MANY)[gemm8.scaled_mm]
    one = torch.ones(1, device=device)
    assert_refused_at_once(device, gemm8.scaled_mm, arguments | {"scale_a": one, "amax": one}, "overlaps")
