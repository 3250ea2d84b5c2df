"""What holds for every drop-in: its errors, its limits, gradients, empty sums and compilation."""

import inspect
import math
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import ScalingType
from torch.utils._pytree import tree_leaves, tree_map

import gemm8
from gemm8.compat import deep_gemm, deepspeed, flashinfer, flashrt, nanotron, trtllm, vllm
from gemm8.compat import torch as pytorch
from support import public
from support.activity import doing
from support.compare import assert_equals, assert_same_bits
from support.formats import BF16, E4M3, FP32, INT8
from support.memory import capped_memory, expanded

NOT_CALLS = ("register_operator", "cutlass_scaled_mm_supports_fp8", "DType", "DTypes", "FP8Meta")
NOT_CALLS += ("get_mk_alignment_for_contiguous_layout",)
ASSERTING = ("vllm", "nanotron", "deep_gemm")


def calls(device, m=16, n=16, k=16, scale=1.0):
    """Each drop-in, with its arguments. Inputs are expanded from one element, so they may be of any size."""

    def tensor(dtype, *shape):
        return expanded(device, dtype, *shape)

    def scales(*shape):
        return torch.full((1,), scale, device=device).expand(shape)

    def buffer(dtype, *shape):
        return torch.zeros(shape, device=device).to(dtype) if max(m, n, k) < 100 else tensor(dtype, *shape)

    a, w, x, one, bias = tensor(E4M3, m, k), tensor(E4M3, n, k), tensor(BF16, m, k), scales(1), tensor(BF16, n)
    offs, row_wise = torch.tensor([16], dtype=torch.int32, device=device), ScalingType.RowWise
    e4m3 = nanotron.DTypes.FP8E4M3
    meta = nanotron.FP8Meta(one, one.reciprocal(), e4m3)
    fp8 = nanotron.FP8Tensor(tensor(FP32, 1), e4m3).expand(m, k).as_subclass(nanotron.FP8Tensor)
    fp8.fp8_meta = meta
    config = SimpleNamespace(dtype=BF16, transposed_mode=True, use_triton=False)
    mlp = (w, bias, tensor(E4M3, 16, n), tensor(BF16, 16), one, one, one, one)
    int8 = tensor(INT8, m, k), tensor(INT8, n, k).mT
    sums, points = tensor(torch.int32, n), tensor(torch.int32, m, 1)
    layer, by_rows = deepspeed.VectorMatMulOp(config), (scales(1, m), row_wise, scales(n), row_wise)
    mlps = [name for name in flashrt.__all__ if "mlp" in name]
    stack, by_ends = (w[None], one), (None, None, None, "nk", False, True)
    sizes, unread = torch.tensor([[16, min(n, 99), 16]], dtype=torch.int32, device=device), (0, 0, 0, False, False)
    listed = {
        "bmm_fp8": (flashinfer.bmm_fp8, a[None], w.mT[None], one, one, BF16),
        "trtllm": (trtllm.cutlass_scaled_mm, a, w.mT, one, one, None, BF16),
        "cutlass_scaled_mm_out": (trtllm.cutlass_scaled_mm_out, a, w.mT, one, one, bias, None, buffer(BF16, m, n)),
        "cutlass_scaled_mm": (vllm.cutlass_scaled_mm, a.expand(2, m, k), w.mT, one, one, BF16),
        "cutlass_scaled_mm_azp": (vllm.cutlass_scaled_mm_azp, *int8, one, one, BF16, sums, points, bias),
        "scaled_fp8_quant": (vllm.scaled_fp8_quant, x, None, 20, one, True),
        "static_fp8_quant": (vllm.scaled_fp8_quant, x, scales(2, 2)),
        "fp8_gemm_nt": (deep_gemm.fp8_gemm_nt, (a, one), (w, one), buffer(BF16, m, n), *[None] * 4, "nk", True, 2.0),
        "contiguous": (deep_gemm.m_grouped_fp8_gemm_nt_contiguous, (a, one), stack, buffer(BF16, m, n), offs, *by_ends),
        "masked": (deep_gemm.m_grouped_fp8_gemm_nt_masked, (a[None], one), stack, buffer(BF16, 1, m, n), offs, 8),
        "cutlass_moe_mm": (vllm.cutlass_moe_mm, buffer(BF16, m, n), a, w[None], one, one, offs * 0, sizes, *unread),
        "_scaled_mm": (pytorch._scaled_mm, a, w.mT, one, one, None, one, BF16),
        "scaled_mm": (pytorch.scaled_mm, a, w.mT, scales(m, 1), row_wise, scales(1, n), row_wise),
        "_scaled_grouped_mm": (pytorch._scaled_grouped_mm, a, w.mT[None], scales(m), scales(1, n), offs),
        "scaled_grouped_mm": (pytorch.scaled_grouped_mm, a[None], w.mT, *by_rows, *[None] * 3, offs),
        "groups_along_k": (pytorch._scaled_grouped_mm, a, w.mT, scales(m), scales(n), offs.clamp(max=min(k, 16))),
        "VectorMatMulOp": (layer.forward, x, tensor(BF16, n, k)),
        "fallback": (layer.vector_matmul_fallback, x, tensor(BF16, n, k), False, None, False, True),
        "vector_matmul_int8": (deepspeed.vector_matmul_int8, x, tensor(INT8, n, k), False, scales(2), True, True),
        "fp8_gemm_bf16": (flashrt.fp8_gemm_bf16, a, w, one, one),
        "fp8_linear_bias_bf16": (flashrt.fp8_linear_bias_bf16, a, w, bias, one, one),
        "bf16_fp8_linear_bias_bf16": (flashrt.bf16_fp8_linear_bias_bf16, x, w, bias, one, one),
        "fp8_linear_bias_gelu_quant_bf16": (flashrt.fp8_linear_bias_gelu_quant_bf16, a, w, bias, one, one, one),
        **{name: (getattr(flashrt, name), x if name[0] == "b" else a, *mlp) for name in mlps},
        "fp8_matmul_kernel": (nanotron.fp8_matmul_kernel, fp8, True, fp8, False, True),
        "FP8Linear": (nanotron.FP8Linear(16, 16, device=device).forward, x),
        "FP8Tensor": (nanotron.FP8Tensor, x, e4m3),
        "FP8Parameter": (nanotron.FP8Parameter, x, e4m3),
        "convert_tensor_to_fp8": (nanotron.convert_tensor_to_fp8, x, meta),
        "convert_tensor_from_fp8": (nanotron.convert_tensor_from_fp8, fp8, meta, FP32),
        "update_scaling_factor": (nanotron.update_scaling_factor, one, one, e4m3),
    }  # fmt: skip
    return {name: (function, arguments) for name, (function, *arguments) in listed.items()}


CALLS = calls(torch.device("cpu"))
every_call = pytest.mark.parametrize("name", CALLS)


def library_of(name):
    return CALLS[name][0].__module__.split(".")[2]


def test_every_drop_in_is_listed():
    listed = {getattr(function, "__self__", function) for function, _ in CALLS.values()}
    listed |= {type(each) for each in listed}
    missing = [name for name, value in public.names().items() if ".compat." in name and value not in listed]
    assert sorted(name.rpartition(".")[2] for name in missing) == sorted(NOT_CALLS)


def spoilt(value):
    """Bad values for one argument. Some have a meaning there, and then the call may succeed."""
    if isinstance(value, tuple):
        yield from ((bad, value[1]) for bad in spoilt(value[0]))
        yield from ((value[0], bad) for bad in spoilt(value[1]))
    elif isinstance(value, torch.Tensor):
        shapes = (), (3,), (5, 3), (3, 5, 3), (0, 3)
        yield from (value.new_zeros(shape) for shape in shapes)
        yield from (torch.ones_like(value, dtype=torch.complex64), value.to("meta"))
    if isinstance(value, (tuple, torch.Tensor, torch.dtype, nanotron.DTypes, nanotron.FP8Meta, ScalingType)):
        yield from (None, "text")


@every_call
def test_bad_input_raises_both_gemm8s_error_and_upstreams(device, name):
    (function, arguments), refusals = calls(device)[name], 0
    wanted = (gemm8.Error, RuntimeError, *[AssertionError] * (library_of(name) in ASSERTING))
    for position, argument in enumerate(arguments):
        for bad in spoilt(argument):
            with doing(f"argument {position} is {bad!r:.200}"):
                error = error_of(function, *arguments[:position], bad, *arguments[position + 1 :])
                if error is not None:
                    assert all(isinstance(error, kind) for kind in wanted), repr(error)
                    assert str(error).startswith(f"gemm8.compat.{library_of(name)}.")
                    assert type(pickle.loads(pickle.dumps(error))) is type(error)
                    refusals += 1
    assert refusals >= 3
    function(*arguments)


def error_of(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return error
    return None


def test_something_else_for_a_tensor_is_a_type_error_too():
    function, (_, *rest) = CALLS["bmm_fp8"]
    with pytest.raises(TypeError, match="has type list") as caught:
        function([1.0], *rest)
    assert isinstance(caught.value, gemm8.Error)


@pytest.mark.parametrize("size", ["m", "n", "k"])
def test_a_dimension_past_the_limit_allocates_nothing(device, size):
    for name, (function, arguments) in calls(device, **{size: 2**31}).items():
        is_large = any(2**31 in each.shape for each in tree_leaves(arguments) if isinstance(each, torch.Tensor))
        if is_large and name != "FP8Parameter" and (name, size) != ("FP8Linear", "k"):
            with doing(name), capped_memory(device, small_tensors=True), pytest.raises(gemm8.Error, match=r"2\^31"):
                function(*arguments)


EMPTY_SUMS = [
    *("bmm_fp8", "trtllm", "cutlass_scaled_mm", "fp8_gemm_nt", "_scaled_mm", "scaled_mm", "_scaled_grouped_mm"),
    *("scaled_grouped_mm", "groups_along_k", "vector_matmul_int8", "fp8_gemm_bf16", "fp8_matmul_kernel"),
]


@pytest.mark.parametrize("scale", [-math.inf, math.nan])
def test_an_empty_sum_is_zero_whatever_its_scales(device, scale):
    listed = calls(device, 16, 32, 0, scale)
    listed["fp8_gemm_nt"][1][2].fill_(1)
    for name in EMPTY_SUMS:
        function, arguments = listed[name]
        with doing(name):
            out = function(*arguments)
            assert_equals(arguments[2] if out is None else out, 0)


@pytest.mark.parametrize("name", [name for name in CALLS if library_of(name) != "nanotron"])
def test_inputs_may_require_gradients(device, name):
    """As upstream, the result has none, or for PyTorch's own functions a backward pass says that it has none."""
    function, arguments = calls(device)[name]
    wanted = function(*arguments)

    def parameter(value):
        is_input = (
            isinstance(value, torch.Tensor) and value.is_floating_point() and 0 in (*value.stride(), value.numel() - 1)
        )
        return value.detach().requires_grad_() if is_input else value

    results = function(*tree_map(parameter, arguments))
    for result, expected in zip(tree_leaves(results), tree_leaves(wanted), strict=True):
        if result is not None:
            assert_same_bits(result.detach(), expected)
    if library_of(name) == "torch" or name == "fallback":
        with pytest.raises(RuntimeError, match="derivative is not implemented"):
            results.add_(1).sum().backward()
    elif results is not None:
        assert not tree_leaves(results)[0].requires_grad


@pytest.mark.slow
def test_each_compiles_whole(device):
    """One after another in a process, which fails if they share the compiler's limit on graphs for a function."""
    for name, (function, arguments) in calls(device).items():
        if library_of(name) != "nanotron" and name != "groups_along_k" and "v2" not in name:
            compiled = torch.compile(function, fullgraph=True, backend="eager")
            with doing(name):
                for pair in zip(tree_leaves(compiled(*arguments)), tree_leaves(function(*arguments)), strict=True):
                    if pair[0] is not None:
                        assert_same_bits(*pair)


def test_drop_ins_are_pickled_by_name():
    for function, _ in CALLS.values():
        if not inspect.ismethod(function):
            assert pickle.loads(pickle.dumps(function)) is function
