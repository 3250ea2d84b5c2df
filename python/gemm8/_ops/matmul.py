"""The product."""

from functools import partial
from types import SimpleNamespace
from typing import Any, Literal

import torch
from torch import Tensor

from gemm8 import _core
from gemm8._ops.activations import is_gated
from gemm8._ops.experts import ask_grouped_planner
from gemm8._ops.operands import Accumulate, Activation, Operand, Scale, default_dtype, unpack
from gemm8._ops.operator import Operator
from gemm8._ops.quantized import Quantized
from gemm8._ops.questions import ask

Backend = Literal["auto", "native", "cublaslt"]


def scaled_mm(
    a: Operand,
    b: Operand,
    scale_a: Scale = None,
    scale_b: Scale = None,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    activation: Activation | None = None,
    addend: Tensor | None = None,
    out_scale: Scale = None,
    amax: Tensor | None = None,
    accumulate: Accumulate = "precise",
    constant_b: bool = False,
    backend: Backend = "auto",
    out_before_bias: Tensor | None = None,
    round_before_bias: bool = False,
    overlap: float | None = None,
    prefetch: float | None = None,
    counts: Tensor | None = None,
    expected_count: int | None = None,
) -> Tensor:
    """`(activation((a * scale_a) @ (b * scale_b) + bias) + addend) / out_scale`, with any strides.

    The everyday call is `scaled_mm(quantize(x), quantize(w).mT)`.

    Args:
        a: [..., M, K]. Batch axes broadcast as in `torch.matmul`.
        b: [..., K, N]. It may have 4 bits, if `a` is bfloat16, float16 or e4m3. Under a gated activation, the gate's
            columns come first, and the result is N / 2 wide.
        scale_a: A number, or a grid over `a`. Along each matrix axis it has one entry, one for every 128 elements or,
            except along K, one for every element.
        scale_b: The same for `b`.
        bias: [N].
        out_dtype: By default that of `out`, else autocast's, else that of a 16- or 32-bit operand, else bfloat16.
        out: Receives the result. It may be `addend`, and may overlap no other input.
        activation: A name, or a `clamped_swiglu(...)`. Those with "glu" in their name are gated. "geglu" has the tanh
            form.
        addend: Broadcasts to the result.
        out_scale: A number or one element.
        amax: One float32, raised to the largest finite magnitude seen before `out_scale`.
        accumulate: A floor on accuracy. "precise" adds the tensor cores' short sum to float32 every 128 of K, "exact"
            widens the operands to 16 bits first, and "fast" keeps the short sum for all of K.
        constant_b: A promise that the host has synchronised since `b` and `scale_b` were last written, and that no
            queued work writes them. They then stream in while earlier kernels finish.
        backend: "native" is gemm8's own kernels.
        out_before_bias: bfloat16, with the result's shape. Receives the scaled product, before bias and activation.
        round_before_bias: Rounds the scaled product to bfloat16 before the bias is added, as a chain of separate
            kernels does. Neither this nor `out_before_bias` goes with a gated activation.
        overlap: On Hopper, the share of K, up to 1, after which the next kernel may start. By default it may start at
            once. A negative number turns dependent launch off.
        prefetch: On Hopper, the share of `b`, up to 1, that is sent to L2 while the previous kernel ends. By default,
            or if it is negative, the planner chooses.
        counts: [E] in int32 or int64, on the operands' device, for an `a` of [E, R, K]: entry e has counts[e] live
            rows. The others may hold anything, and theirs in the result are not written. A count outside 0..R is an
            error on the CPU, and is clamped on a GPU.
        expected_count: The usual count, which only guides the plan. By default it is R / 2.
    """
    if type(a) is not Tensor or type(b) is not Tensor:  # a small product takes less time than the Python around it
        a, scale_a = unpack("scaled_mm", "a", a, "scale_a", scale_a)
        b, scale_b = unpack("scaled_mm", "b", b, "scale_b", scale_b)
    if counts is not None or expected_count is not None:
        operator = _MASKED_MM_OUT if out is not None else _MASKED_MM
    elif out is not None:
        operator = _SCALED_MM_OUT
    else:
        operator = _SCALED_MM if amax is None and out_before_bias is None else _SCALED_MM_SIDE_OUTPUTS
    if out_dtype is None and out is None:
        out_dtype = default_dtype(a, b)
    result: Tensor = operator.call(
        a, b, scale_a, scale_b, bias, out_dtype, activation, addend, out_scale, accumulate, constant_b, backend,
        amax, out, out_before_bias, round_before_bias, overlap, prefetch, counts, expected_count,
    )  # fmt: skip
    return result if out is None else out


def segment_sums(a: Quantized, b: Quantized, k_offsets: Tensor, out_dtype: torch.dtype) -> Tensor:
    """[E, M, N] from [M, K] and [K, N]: entry e sums from k_offsets[e - 1] up to k_offsets[e], multiples of 128.

    A scale may be one for each entry, with a leading axis of E.
    """

    def for_each_entry(tensor: Tensor) -> Tensor:
        return tensor.expand(k_offsets.shape[0], -1, -1)

    operands = map(for_each_entry, (a.data, b.data, a.scale, b.scale))
    result: Tensor = _SEGMENT_SUMS.call(
        *operands, None, out_dtype, None, None, None, "precise", False, "auto",
        None, None, None, False, None, None, None, None, k_offsets,
    )  # fmt: skip
    return result


class Explanation(str):
    """A plan's steps, a line each."""

    workspace_bytes: int

    def __repr__(self) -> str:
        return str(self)


def explain(*args: Any, **kwargs: Any) -> Explanation:
    """What `scaled_mm` would do with these arguments: any copies, then the kernel. It runs nothing.

    The result is a string. Its `workspace_bytes` is the scratch memory that the call would take.
    With the keyword `offsets`, it says what `grouped_mm` would do.
    """
    if "offsets" in kwargs:
        steps, workspace_bytes = ask_grouped_planner(_core.explain_grouped, *args, **kwargs)
    else:
        steps, workspace_bytes = ask_planner(_core.explain, *args, **kwargs)
    explanation = Explanation(steps)
    explanation.workspace_bytes = workspace_bytes
    return explanation


ask_planner = partial(ask, scaled_mm)


def _empty_product(call: SimpleNamespace) -> Tensor:
    a: Tensor = call.a
    b: Tensor = call.b
    shape = [*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1]]
    if b.dim() > 1:
        shape.append(b.shape[-1] // 2 if is_gated(call.activation) else b.shape[-1])
    return a.new_empty(shape, dtype=call.out_dtype)


# An operator that writes an argument holds the compiler back, so only calls that do so get one.
_WRITTEN, _BOUNDS = ("amax", "out", "out_before_bias"), ("counts", "expected_count", "k_offsets")
_SCALED_MM = Operator("scaled_mm", _core.scaled_mm, "Tensor", _empty_product, without=_WRITTEN + _BOUNDS)
_SCALED_MM_SIDE_OUTPUTS = Operator(
    "scaled_mm_side_outputs", _core.scaled_mm, "Tensor", _empty_product, without=("out", *_BOUNDS)
)
_SCALED_MM_OUT = Operator("scaled_mm_out", _core.scaled_mm, "()", lambda _: None, without=_BOUNDS)
_MASKED_MM = Operator("masked_mm", _core.scaled_mm, "Tensor", _empty_product, without=("out", "k_offsets"))
_MASKED_MM_OUT = Operator("masked_mm_out", _core.scaled_mm, "()", lambda _: None, without=("k_offsets",))
_SEGMENT_SUMS = Operator(
    "segment_sums", _core.scaled_mm, "Tensor", _empty_product, without=(*_WRITTEN, "counts", "expected_count", "4bit")
)
