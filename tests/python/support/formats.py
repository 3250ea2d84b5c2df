"""The number formats, and the grids that scales form."""

import torch

E4M3, E5M2, INT8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
NAMES = {E4M3: "e4m3", E5M2: "e5m2", INT8: "int8", BF16: "bf16", FP16: "fp16", FP32: "fp32"}

FP8 = (E4M3, E5M2)
EIGHT_BIT = (*FP8, INT8)
FLOATS = (BF16, FP16, FP32)
OPERAND_PAIRS = (
    *((a, b) for a in FP8 for b in FP8),
    (INT8, INT8),
    *((a, b) for a in (BF16, FP16) for b in EIGHT_BIT),
    *((both, both) for both in FLOATS),
)

GROUP = 128
SCALINGS = ("tensor", "row", "group", "block")
# How many rows, and how many elements of K, share a scale. None is all of them.
SPANS = {
    "tensor": (None, None),
    "row": (1, None),
    "group": (1, GROUP),
    "block": (GROUP, GROUP),
    "band": (GROUP, None),
    "step": (None, GROUP),
}

# `gemm8.clamped_swiglu(1.5, 1.702, 1.0)`, whose limit is low enough for the tests' data to pass it often.
CLAMPED_SWIGLU = "clamped_swiglu(1.5,1.702,1.0)"
GATED = ("swiglu", "geglu", "geglu_erf", CLAMPED_SWIGLU)
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "quick_gelu", "relu2", *GATED)
MODES = ("exact", "precise", "fast")


def name_of(value):
    """A short test id."""
    if isinstance(value, tuple):
        return "x".join(map(name_of, value))
    return NAMES.get(value, str(value)) if isinstance(value, torch.dtype) else str(value)


def largest(dtype):
    return 127 if dtype == INT8 else torch.finfo(dtype).max


def ceil_div(count, size):
    return -(-count // size)


def grid_shape(shape, scaling):
    """The shape of the scales of a tensor whose last axis is K."""
    if scaling == "tensor":
        return (1,) * len(shape)
    matrix = zip(shape[-2:], SPANS[scaling][-len(shape) :], strict=True)
    return (*shape[:-2], *(1 if span is None else ceil_div(extent, span) for extent, span in matrix))


def spread(grid, shape):
    """Repeats a grid's entries until it broadcasts against the tensor that it scales."""
    for axis in range(-min(grid.dim(), 2), 0):
        if grid.shape[axis] not in (1, shape[axis]):
            grid = grid.repeat_interleave(GROUP, axis).narrow(axis, 0, shape[axis])
    return grid


def bits(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])
