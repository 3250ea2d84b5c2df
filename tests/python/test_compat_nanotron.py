"""gemm8.compat.nanotron"""

import copy
import io
import math
import random
import sys
from fractions import Fraction
from types import SimpleNamespace

import pytest
import torch

from gemm8.compat.nanotron import (
    DType,
    DTypes,
    FP8Linear,
    FP8Meta,
    FP8Parameter,
    FP8Tensor,
    _te,
    convert_tensor_from_fp8,
    convert_tensor_to_fp8,
    fp8_matmul_kernel,
    update_scaling_factor,
)
from support.compare import assert_equals, assert_same_bits
from support.drop_ins import assert_product, refused
from support.formats import BF16, E4M3, E5M2, FLOATS, FP32, name_of
from support.tensors import normal

FORMATS = {DTypes.FP8E4M3: E4M3, DTypes.FP8E5M2: E5M2}
LARGEST = {DTypes.FP8E4M3: 448, DTypes.FP8E5M2: 57344, DTypes.KFLOAT16: 65504}


def scale_for(amax, dtype):
    """The largest power of two that keeps `amax` within the format, in exact arithmetic."""
    return float(max(s for e in range(-126, 127) if (s := Fraction(2) ** e) * Fraction(amax) <= LARGEST[dtype]))


def rounded(tensor, dtype=DTypes.FP8E4M3):
    """The float64 values that an FP8Tensor of it should stand for."""
    scale = scale_for(tensor.abs().max().item(), dtype)
    return (tensor.detach().float() * scale).to(FORMATS[dtype]).double() / scale


@pytest.mark.parametrize("dtype", DTypes)
def test_scaling_factor(device, dtype):
    edges = torch.tensor([LARGEST[dtype] * 2.0**e for e in (-30, -1, 0, 9)])
    rng = random.Random(0)
    others = torch.tensor([1e-45, 3e38, *(2 ** rng.uniform(-60, 60) for _ in range(30))])
    amax = torch.cat([edges, edges.nextafter(2 * edges), edges.nextafter(0 * edges), others]).to(device)
    old = torch.tensor(3.0, device=device)
    assert_equals(update_scaling_factor(amax, old, dtype), [scale_for(each, dtype) for each in amax.tolist()])
    assert_equals(update_scaling_factor(amax[2], old, dtype, margin=2), 0.25)
    assert_equals(update_scaling_factor(torch.tensor([0, math.nan, math.inf], device=device), old, dtype), 3)
    assert FP8Meta(amax, old, dtype).fp8_max == LARGEST[dtype]


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("source", FLOATS, ids=name_of)
@pytest.mark.parametrize("shape", [(), (7,), (64, 64), (3, 5, 17)], ids=str)
def test_tensor_round_trip(device, dtype, source, shape):
    x = normal(shape, source, device, 30).requires_grad_()
    tensor = FP8Tensor(x, dtype)
    meta = tensor.fp8_meta
    assert (type(tensor), tensor.dtype, tensor.shape, tensor.device) == (FP8Tensor, torch.uint8, shape, device)
    assert (meta.amax, meta.scale * meta.inverse_scale, meta.dtype) == (x.abs().max(), 1, dtype)
    assert_equals(tensor.view(FORMATS[dtype]), rounded(x, dtype) * meta.scale)
    back = convert_tensor_from_fp8(tensor, meta, FP32)
    assert (type(back), back.dtype) == (torch.Tensor, FP32)
    assert_equals(back, rounded(x, dtype))


def test_a_given_scale_multiplies_and_saturates(device):
    meta = FP8Meta(torch.tensor(1.0), torch.tensor(4.0), DTypes.FP8E4M3)
    stored = convert_tensor_to_fp8(torch.tensor([[1, -2.5, 1000]], device=device), meta)
    assert_equals(stored.view(E4M3), [4, -10, 448])
    assert_equals(convert_tensor_from_fp8(stored.clone(), meta, BF16), [1, -2.5, 112])
    convert_tensor_to_fp8(torch.ones(1, device=device), meta)
    assert_equals(meta.amax, 1000)


@pytest.mark.parametrize("extension", [None, "transformer_engine_extensions", "transformer_engine_torch"])
def test_te_dtype_is_transformer_engines_if_that_is_installed(monkeypatch, request, extension):
    names = {DTypes.FP8E4M3: "kFloat8E4M3", DTypes.FP8E5M2: "kFloat8E5M2", DTypes.KFLOAT16: "kFloat16"}
    wanted = SimpleNamespace(**{name: object() for name in names.values()}) if extension else DType
    for module in ("transformer_engine", "transformer_engine_extensions", "transformer_engine_torch"):
        installed = extension and module in ("transformer_engine", extension)
        monkeypatch.setitem(sys.modules, module, SimpleNamespace(DType=wanted) if installed else None)
    _te.dtypes.cache_clear()
    request.addfinalizer(_te.dtypes.cache_clear)
    meta = FP8Tensor(torch.ones(4), DTypes.FP8E4M3).fp8_meta
    for meta.dtype, name in names.items():
        assert meta.te_dtype is getattr(wanted, name)
    assert (DType.kFloat16, DType.kFloat8E4M3, DType.kFloat8E5M2) == (5, 7, 8)


@pytest.mark.parametrize("shape", [(4, 4), (0, 4)], ids=str)
def test_zeros_have_scale_1(device, shape):
    tensor = FP8Tensor(torch.zeros(shape, device=device), DTypes.FP8E4M3)
    assert (tensor.fp8_meta.scale, tensor.shape, tensor.any()) == (1, shape, False)


@pytest.mark.parametrize("transpose_a", [True, False])
@pytest.mark.parametrize("transpose_b", [True, False])
@pytest.mark.parametrize("split", [True, False])
def test_all_four_transposes(device, transpose_a, transpose_b, split):
    for (m, n, k), (of_a, of_b) in zip(
        [(16, 16, 16), (48, 80, 272), (130, 7, 39), (5, 300, 144)],
        [(a, b) for a in FORMATS for b in FORMATS],
        strict=True,
    ):
        a, b = (
            normal((n, k) if transpose_a else (k, n), FP32, device),
            normal((k, m) if transpose_b else (m, k), FP32, device, 0.01),
        )
        out = fp8_matmul_kernel(FP8Tensor(a, of_a), transpose_a, FP8Tensor(b, of_b), transpose_b, split)
        a, b = rounded(a, of_a), rounded(b, of_b)
        wanted = (b.T if transpose_b else b, a.T if transpose_a else a)
        assert_product(out, FP32, *wanted, accumulate="precise" if split else "fast")


@pytest.mark.parametrize("shape", [(48,), (16, 48), (3, 13, 48)], ids=str)
@pytest.mark.parametrize("bias", [True, False])
def test_linear_forward_and_backward(device, shape, bias):
    layer, x = FP8Linear(48, 80, bias, device), normal(shape, FP32, device).requires_grad_()
    with torch.autocast(device.type, BF16):
        out = layer(x)
    grad = torch.randn_like(out) * 1e-6
    out.backward(grad)
    assert isinstance(layer, torch.nn.Linear)
    assert out.shape == (*shape[:-1], 80)
    rows, w, g = rounded(x).view(-1, 48), rounded(layer.weight), rounded(grad, DTypes.FP8E5M2).view(-1, 80)
    with torch.no_grad():
        assert_product(out.view(-1, 80), FP32, rows, w.T, bias=layer.bias, accumulate="fast")
        assert_same_bits(layer(FP8Tensor(x, DTypes.FP8E4M3)), out)
    assert_product(x.grad.view(-1, 48), FP32, g, w)
    assert_product(layer.weight.grad, FP32, g.T, rows)
    if bias:
        assert_equals(layer.bias.grad, grad.double().view(-1, 80).sum(0), 1e-11)


def test_linear_takes_no_tokens_and_bf16(device):
    layer = FP8Linear(16, 8, device=device)
    x = torch.zeros(2, 0, 16, dtype=BF16, device=device, requires_grad=True)
    layer(x).sum().backward()
    assert (x.grad.shape, x.grad.dtype) == (x.shape, BF16)
    assert_equals(layer.weight.grad, 0)


def test_linear_learns(device):
    x = normal((256, 32), FP32, device)
    target = x @ normal((32, 8), FP32, device) + 1
    model = torch.nn.Sequential(FP8Linear(32, 64), torch.nn.ReLU(inplace=True), FP8Linear(64, 8)).to(device)
    first_bytes, optimizer = model[0].weight.data.clone(), torch.optim.Adam(model.parameters(), 2e-2)
    for _ in range(150):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x), target)
        loss.backward()
        optimizer.step()
    assert loss < 0.01 * target.var()
    assert not torch.equal(model[0].weight.data, first_bytes)


def test_a_parameters_data_follows_its_value(device):
    x = normal((8, 16), FP32, device)
    parameter = FP8Parameter(x.clone(), DTypes.FP8E5M2)
    assert (type(parameter.data), parameter.requires_grad) == (FP8Tensor, True)
    with torch.no_grad():
        parameter.mul_(64)
    assert_equals(convert_tensor_from_fp8(parameter.data, parameter.fp8_meta, FP32), rounded(64 * x, DTypes.FP8E5M2))
    parameter.data = FP8Tensor(x, DTypes.FP8E4M3)
    assert parameter.fp8_meta.dtype == DTypes.FP8E4M3
    assert_equals(parameter, rounded(x))
    assert_product(fp8_matmul_kernel(parameter, True, parameter.data, False, True), FP32, rounded(x), rounded(x).T)
    with pytest.raises(RuntimeError, match="Inplace update"):
        parameter.data.zero_()


def pickled(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_copies(device, duplicate):
    layer, x = FP8Linear(16, 8, device=device), FP8Tensor(normal((4, 16), FP32, device), DTypes.FP8E4M3)
    twin, loaded = duplicate(layer), FP8Linear(16, 8, device=device)
    loaded.load_state_dict(duplicate(layer.state_dict()))
    assert type(twin.weight) is type(loaded.weight) is FP8Parameter
    assert twin.weight.data_ptr() != layer.weight.data_ptr()
    assert "FP8E4M3" in repr(twin.weight)
    for other in (twin, loaded):
        assert_same_bits(other(duplicate(x)), layer(x))


def test_refusals(device):
    x = normal((4, 16), FP32, device)
    tensor = FP8Tensor(x, DTypes.FP8E4M3)
    for maker in (FP8Tensor, FP8Parameter):
        for eight_bits in (tensor, x.to(torch.int8), x.to(E4M3)):
            with refused("Use a float32, bfloat16 or float16 tensor"):
                maker(eight_bits, DTypes.FP8E4M3)
        with refused("dtype is DTypes.KFLOAT16"):
            maker(x, DTypes.KFLOAT16)
    with refused("mat_b has type Tensor"):
        fp8_matmul_kernel(tensor, True, tensor[:2], False, True)
    with refused(r"\[4, 16\]"):
        fp8_matmul_kernel(tensor, False, tensor, False, True)
    with refused("the tensor is torch.float32"):
        convert_tensor_from_fp8(x, tensor.fp8_meta, FP32)
    with refused(r"input has shape \[4, 16\], but weight is \[8, 32\]"):
        FP8Linear(32, 8, device=device)(x)
