"""gemm8.compat.deepspeed"""

import itertools
from types import SimpleNamespace

import pytest
import torch

import gemm8
from gemm8 import _core
from gemm8._ops import planner
from gemm8.compat import deepspeed
from support import tuning
from support.activity import check_each
from support.drop_ins import assert_product, refused
from support.formats import BF16, FLOATS, FP16, INT8, NAMES, name_of
from support.tensors import normal, uneven

# (B, S, K, N)
SHAPES = [(1, 1, 2, 1), (2, 7, 5, 2), (1, 8, 16, 512), (2, 128, 128, 8), (1, 2, 1024, 1024), (3, 100, 768, 384)]
both_layouts = pytest.mark.parametrize("transposed", [False, True])


def operator(dtype, transposed, **changes):
    config = {"use_triton": False, "triton_autotune": False, "layer_id": 0, "max_out_tokens": 20, "hidden_size": 256}
    return deepspeed.VectorMatMulOp(SimpleNamespace(dtype=dtype, transposed_mode=transposed, **config | changes))


@both_layouts
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_float_types(device, dtype, transposed):
    function, layer = getattr(deepspeed, f"vector_matmul_{NAMES[dtype]}"), operator(dtype, transposed)

    def check(shape):
        *tokens, k, n = shape
        x, weight = normal((*tokens, k), dtype, device), normal((n, k) if transposed else (k, n), dtype, device)
        arguments = (x, weight, True, torch.empty(1), False, transposed)
        with torch.autocast(device.type, BF16):
            results = layer(x, weight), layer.forward(x, weight, async_op=True), function(*arguments)
        for out in (*results, layer.vector_matmul_fallback(*arguments)):
            assert_product(out, dtype, x, weight.mT if transposed else weight)

    check_each(SHAPES, check)


@both_layouts
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=name_of)
def test_int8_rows_take_the_first_flat_scales(device, dtype, transposed):
    def check(case):
        tokens, groups = case
        x, weight = normal((2, tokens, 272), dtype, device), normal((96, 272), INT8, device, 40)
        weight = torch.nn.Parameter(weight, requires_grad=False)
        weight.scale = uneven((groups, 3), device, 0.01)
        row_scales = torch.tensor([weight.scale.flatten()[n // (96 // groups)] for n in range(96)], device=device)
        by_function = deepspeed.vector_matmul_int8(x, weight, False, weight.scale, True, transposed)
        for out in (operator(INT8, transposed)(x, weight), by_function):
            assert_product(out, dtype, x, weight.mT, None, row_scales[None])

    check_each(itertools.product((1, 70), (1, 4, 96)), check)


def test_refusals(device):
    x, weight = normal((1, 2, 16), FP16, device), normal((12, 16), INT8, device)
    with refused("an int8 weight has no scales"):
        operator(INT8, True)(x, weight)
    with refused(r"q_scale has shape \[5, 3\], but weight is \[12, 16\]"):
        deepspeed.vector_matmul_int8(x, weight, False, uneven((5, 3), device), True, True)
    with refused(r"weight has shape \[16\]"):
        operator(FP16, False)(x, x[0, 0])


@pytest.mark.parametrize(("dtype", "transposed"), [(FP16, False), (INT8, True)], ids=name_of)
def test_layer_0_tunes_what_forward_will_run(device, monkeypatch, tuning_folder, dtype, transposed):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device.type == "cuda")
    asked = {"use_triton": True, "triton_autotune": True}
    for unasked in ({"layer_id": 1}, {"use_triton": False}, {"triton_autotune": False}):
        operator(dtype, transposed, **asked | unasked)
    assert not tuning_folder.exists()

    layer, weight = operator(dtype, transposed, **asked), normal((256, 256), dtype, device)
    weight.scale, tuned = uneven((256, 3), device), []

    def watched(*arguments, **options):
        tuned.append(_core.is_tuned(planner.cuda_index(device), tuning.case_of(*arguments, **options)))
        return gemm8.scaled_mm(*arguments, **options)

    monkeypatch.setattr(deepspeed, "scaled_mm", watched)
    _core.forget_tuning()
    for tokens in (2, 9, 20, 33):
        layer(normal((1, tokens, 256), FP16, device), weight)
    assert tuned == [True, True, True, False]
