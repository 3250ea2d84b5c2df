"""A layer's checks, plan and steps are remembered. A call must never get those of one that differs from it."""

import random
import threading

import pytest
import torch
from torch.overrides import TorchFunctionMode

import gemm8
from support.activity import doing
from support.compare import assert_same_bits
from support.formats import BF16, FP32
from support.tensors import normal, weight

WIDTH = 144


def shifted(tensor, elements):
    """The same values and strides, at an address that is so many elements past an aligned one."""
    bits = tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])
    room = bits.new_empty(bits.numel() + elements)[elements:]
    return room.as_strided(bits.shape, bits.stride()).copy_(bits).view(tensor.dtype)


def choices(device):
    """For each argument of `mlp`, values that differ in as little as they can."""

    def vector(size=WIDTH, dtype=BF16):
        return normal((size,), dtype, device)

    def tokens():
        return normal((3, WIDTH), BF16, device)

    def moved(matrix):
        return gemm8.Quantized(shifted(matrix.data, 1), shifted(matrix.scale, 1))

    up, down, gain = weight(2 * WIDTH, WIDTH, device), weight(WIDTH, WIDTH, device), vector()
    return {
        "x": [tokens(), tokens(), shifted(tokens(), 1), tokens().half(), tokens().mT.contiguous().mT, tokens()[None]],
        "up": [up, weight(2 * WIDTH, WIDTH, device), moved(up), (down, moved(down))],
        "down": [down, moved(down), weight(WIDTH, WIDTH, device, "block")],
        "up_bias": [None, vector(2 * WIDTH), shifted(vector(2 * WIDTH), 3), vector(2 * WIDTH, FP32)],
        "down_bias": [None, vector(), vector(), vector(1).expand(WIDTH)],
        "activation": ["swiglu", "geglu", gemm8.clamped_swiglu(0.5), gemm8.clamped_swiglu(0.25)],
        "input_scaling": ["row", "tensor", "group"],
        "input_scale": [None, 0.01, 0.02, torch.tensor(0.03, device=device), torch.tensor(0.04, device=device)],
        "hidden_scale": [None, 0.01, 0.02],
        "residual": [None, tokens(), shifted(tokens(), 1), vector()],
        "out_dtype": [BF16, FP32],
        "norm": [
            None,
            gemm8.RmsNorm(None),
            gemm8.RmsNorm(gain),
            gemm8.RmsNorm(gain, 1.0),
            gemm8.LayerNorm(gain, None, 1.0),
            gemm8.LayerNorm(None, gain, 1.0),
        ],
    }


def in_a_new_thread(function):
    """It remembers nothing."""
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


@pytest.mark.parametrize("seed", range(3))
def test_a_call_gives_the_same_bits_whatever_came_before(device, seed):
    options, draw = choices(device), random.Random(seed)
    start = {name: draw.choice(values) for name, values in options.items()}
    for name, values in options.items():
        for index, value in enumerate(values):
            arguments = start | {name: value}
            with doing(f"{name} {index}"):
                assert_same_bits(gemm8.mlp(**arguments), in_a_new_thread(lambda: gemm8.mlp(**arguments)))  # noqa: B023


def test_where_the_tensors_lie_changes_nothing(device):
    x, gate, bias = normal((3, WIDTH), BF16, device), weight(WIDTH, WIDTH, device), normal((2 * WIDTH,), BF16, device)
    wanted = gemm8.linear(x, (gate, gate), bias, activation="swiglu")
    for elements in (1, 3, 8, 9, 16):
        other = gemm8.Quantized(shifted(gate.data, elements), shifted(gate.scale, elements))
        assert_same_bits(gemm8.linear(x, (gate, other), shifted(bias, elements), activation="swiglu"), wanted)


def test_a_setting_reaches_a_layer_that_has_run(device):
    x, w = normal((3, WIDTH), BF16, device), weight(8, WIDTH, device)
    gemm8.linear(x, w, input_scaling="tensor")
    with gemm8.configure(batch_invariant=True), pytest.raises(gemm8.Error, match="batch_invariant"):
        gemm8.linear(x, w, input_scaling="tensor")


def test_more_layouts_than_are_remembered(device):
    x, w = normal((600, 16), BF16, device), weight(8, 16, device)
    with gemm8.configure(batch_invariant=True):
        wanted = gemm8.linear(x, w)
        for tokens in [*range(1, 600)] * 2:
            assert torch.equal(gemm8.linear(x[:tokens], w), wanted[:tokens])


@torch.no_grad()
def test_modes_and_the_profiler_still_see_an_operator_that_is_called_by_name(device):
    class Seen(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            functions.append(function)
            return function(*args, **kwargs or {})

    x, w, functions = normal((3, WIDTH), BF16, device), weight(8, WIDTH, device), []
    operator = torch.ops.gemm8.module_linear.default
    arguments = (x, None, 0.02, w.data, w.scale, None, None, None, None, "auto", None, None, BF16, None, None)
    wanted = gemm8.linear(x, w, input_scale=0.02)
    assert_same_bits(operator(*arguments), wanted)
    assert_same_bits(operator(*arguments[:-1], out_scale_value=None), wanted)
    with Seen():
        operator(*arguments)
    assert operator in functions
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        operator(*arguments)
    assert "gemm8::module_linear" in [event.name for event in profile.events()]
