"""Behaving as PyTorch's own functions do in eager mode."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import gemm8
from support import calls
from support.compare import assert_equals, assert_same_bits
from support.faults import assert_refused
from support.formats import BF16, E4M3, FP16, FP32, name_of
from support.tensors import full, memory_of, normal, ones, weight

every_call = pytest.mark.parametrize("name", calls.NAMES)


class Subclass(torch.Tensor):
    pass


def layouts(tensors):
    """The stride of an axis with one entry means nothing."""
    return [
        (each.shape, each.dtype, [stride for stride, size in zip(each.stride(), each.shape, strict=True) if size > 1])
        for each in tensors
    ]


@every_call
def test_inference_mode(device, name):
    call = calls.make(name, device)
    wanted = call.run_alone()
    call.reset()
    with torch.inference_mode():
        calls.assert_same_results(call.results(tree_map_only(torch.Tensor, torch.clone, call.arguments)), wanted)
        calls.assert_same_results(call.run(), wanted)


@every_call
def test_subclasses_and_parameters(device, name):
    call = calls.make(name, device)
    wanted = call.run_alone()
    for wrap in (
        lambda each: each.as_subclass(Subclass),
        lambda each: torch.nn.Parameter(each, each.is_floating_point()),
    ):
        call.reset()
        with torch.no_grad():
            results = call.results(tree_map_only(torch.Tensor, wrap, call.arguments))
            calls.assert_same_results([result.as_subclass(torch.Tensor) for result in results], wanted)


@pytest.mark.slow
def test_meta_tensors(device):
    for name in calls.NAMES:
        call = calls.make(name, device, m=130)
        results = call.results(tree_map_only(torch.Tensor, lambda each: each.to("meta"), call.arguments))
        assert all(result.is_meta for result in results), name
        assert layouts(results) == layouts(call.run()), name
    a, b = (torch.empty(shape, dtype=E4M3, device="meta") for shape in ((4, 32), (48, 8)))
    assert_refused(lambda: gemm8.scaled_mm(a, b), "scaled_mm", (4, 32), (48, 8))


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=name_of)
def test_autocast_sets_the_default_output_type(device, dtype):
    x, up, down = normal((4, 128), FP32, device), weight(64, 128, device), weight(16, 32, device)
    for product in (
        lambda **options: gemm8.scaled_mm(gemm8.quantize(x), up.mT, **options),
        lambda **options: gemm8.linear(x, up, **options),
        lambda **options: gemm8.mlp(x, up, down, **options),
    ):
        with torch.autocast(device.type, dtype):
            by_default, chosen = product(), product(out_dtype=FP32)
        assert_same_bits(by_default, product(out_dtype=dtype))
        assert_same_bits(chosen, product(out_dtype=FP32))
    with torch.autocast(device.type, dtype):
        assert gemm8.scaled_mm(x, x.mT, out=torch.empty(4, 4, device=device)).dtype == FP32
        assert gemm8.quantize(x).scale.dtype == FP32


@pytest.mark.parametrize(
    ("a", "b", "out"), [(E4M3, E4M3, BF16), (FP16, E4M3, FP16), (BF16, E4M3, BF16), (FP32, FP32, FP32)], ids=name_of
)
def test_the_default_output_type(device, a, b, out):
    assert gemm8.scaled_mm(full((2, 16), 1, device, a), full((16, 2), 1, device, b)).dtype == out


@pytest.mark.parametrize(
    "wrap", [lambda each: each, lambda each: each.as_subclass(Subclass)], ids=["plain", "subclass"]
)
@pytest.mark.parametrize("written", ["out", "amax", "residual"])
def test_writing_a_saved_tensor_makes_backward_raise(device, written, wrap):
    saved = wrap(full((1, 1) if written == "amax" else (4, 8), 1, device, FP32))
    loss = (torch.ones_like(saved, requires_grad=True) * saved).sum()
    if written == "residual":
        gemm8.rms_norm_quantize(torch.ones_like(saved), torch.ones(8, device=device), residual=saved)
    else:
        gemm8.scaled_mm(*ones(4, 8, 32, device), **{written: saved})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_negated_view_as_out(device):
    out = torch._neg_view(full((4, 8), 0, device, FP32))
    assert_equals(gemm8.scaled_mm(*ones(4, 8, 32, device), out=out), 32)


@every_call
def test_no_graph_is_cut_silently(device, name):
    call = calls.make(name, device)
    is_layer = call.function in (gemm8.linear, gemm8.mlp, gemm8.moe)
    public = {"routed_mm": "grouped_mm", "segment_sums": "scaled_mm"}.get(name, call.function.__name__)
    for path, tensor in zip(call.names, call.tensors, strict=True):
        if tensor.is_floating_point():
            tensor.requires_grad_()
            if is_layer and any(word in path for word in ("['x']", "bias", "residual", "norm", "expert_weights")):
                assert torch.autograd.grad(call.run()[0].sum(), tensor)[0].any(), path
            else:
                assert_refused(call.run, public, "gradient")
            tensor.requires_grad_(False)


def misaligned(tensor):
    """As safetensors leaves a tensor when the file's header has an odd length."""
    storage = memory_of(tensor)
    shifted = storage.new_empty(len(storage) + 1).untyped_storage()[1:].copy_(storage.untyped_storage())
    return tensor.new_empty(0).set_(shifted, tensor.storage_offset(), tensor.shape, tensor.stride())


@every_call
def test_tensors_at_odd_addresses(name):
    call = calls.make(name, torch.device("cpu"))
    arguments = tree_map_only(torch.Tensor, misaligned, call.arguments)
    assert any(leaf.data_ptr() % leaf.itemsize for leaf in tree_leaves(arguments) if torch.is_tensor(leaf))
    calls.assert_same_results(call.results(arguments), call.run_alone())
