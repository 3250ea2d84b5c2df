"""Test data, laid out in poisoned memory: a stray read makes NaN, and a stray write is seen."""

import math
from dataclasses import dataclass, fields

import torch

import gemm8
from support import reference
from support.formats import E4M3, EIGHT_BIT, FP32, INT8, bits, ceil_div, grid_shape, largest, name_of

POISON = 0xFF  # NaN in every floating-point format


def _written(value):
    return f"({', '.join(map(_written, value))})" if isinstance(value, tuple) else name_of(value)


class Brief:
    """Makes a dataclass print only the fields that differ from their defaults."""

    def __str__(self):
        values = ((field, getattr(self, field.name)) for field in fields(self))
        changed = (f"{field.name}={_written(value)}" for field, value in values if value != field.default)
        return f"{type(self).__name__}({', '.join(changed)})"


@dataclass(frozen=True)
class Layout(Brief):
    transposed: bool = False  # the last axis but one is the fastest
    step: int = 1  # the fastest axis's stride
    aligned: bool = True  # rows are padded to 16 bytes
    gap: int = 0  # further elements after each row
    offset: int = 0  # elements past an aligned address
    batch_inside: bool = False  # the batch axes lie between the two matrix axes
    guard_bytes: int = 256

    def strides(self, shape, itemsize):
        axes = list(range(len(shape)))
        matrix, batch = axes[-2:] if self.transposed else axes[:-3:-1], axes[:-2][::-1]
        order = matrix[:1] + batch + matrix[1:] if self.batch_inside else matrix + batch
        strides, stride = [0] * len(shape), self.step
        for axis in order:
            strides[axis] = stride
            stride *= max(shape[axis], 1)
            if axis == order[0]:
                unit = 16 // itemsize if self.aligned else 1
                stride = ceil_div(stride, unit) * unit + self.gap
        return strides


ALIGNED = Layout()
LAYOUTS = {
    "aligned": ALIGNED,
    "dense": Layout(aligned=False),
    "transposed": Layout(transposed=True),
    "dense_transposed": Layout(transposed=True, aligned=False),
    "offset": Layout(offset=1),
    "odd_rows": Layout(gap=3),
    "stepped": Layout(step=2),
    "batch_inside": Layout(batch_inside=True),
}


def blank(shape, dtype, device, layout=ALIGNED):
    strides = layout.strides(shape, dtype.itemsize)
    span = 1 + sum(max(extent - 1, 0) * stride for extent, stride in zip(shape, strides, strict=True))
    size = (layout.offset + span) * dtype.itemsize + 2 * layout.guard_bytes
    memory = torch.empty(size, dtype=torch.uint8, device=device)
    return memory.view(dtype).as_strided(shape, strides, layout.guard_bytes // dtype.itemsize + layout.offset)


def poisoned(shape, dtype, device, layout=ALIGNED):
    tensor = blank(shape, dtype, device, layout)
    memory_of(tensor).fill_(POISON)
    return tensor


def place(values, layout=ALIGNED):
    return poisoned(values.shape, values.dtype, values.device, layout).copy_(values)


def memory_of(tensor):
    """All the bytes of a tensor's storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def assert_guards_intact(tensor):
    """Nothing but the elements of a `poisoned` tensor has been written."""
    touched = bits(memory_of(tensor).view(tensor.dtype)).bitwise_not()
    touched.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).zero_()
    if touched.any():
        offsets = (touched.nonzero().flatten() - tensor.storage_offset()).tolist()
        pitch = max(tensor.stride()[-2:])
        raise AssertionError(
            f"{len(offsets)} elements outside a tensor of shape {list(tensor.shape)} and strides {tensor.stride()} "
            f"were written, from offset {offsets[0]} to {offsets[-1]}; as (row, column), the first are "
            f"{[divmod(offset, pitch) for offset in offsets[:8]]}"
        )


def normal(shape, dtype, device, deviation=1.0):
    values = torch.randn(shape, device=device).mul_(deviation)
    if dtype in EIGHT_BIT:
        values.clamp_(-largest(dtype), largest(dtype))
    return (values.round_() if dtype == INT8 else values).to(dtype)


def uneven(shape, device, around=1.0):
    """Positive values that differ enough for a mix-up to show, but not so much that a few decide a norm."""
    return torch.empty(shape, device=device).uniform_(around / 2, around * 2)


def operand(shape, dtype, scaling, device, deviation=1.0):
    """Stored values that span their format, and their scales, with K last. The real values have about `deviation`."""
    if scaling is None:
        return normal(shape, dtype, device, 2 if dtype == INT8 else deviation), None
    stored = largest(dtype) / 4 if dtype in EIGHT_BIT else 1
    scale = uneven(grid_shape(shape, "tensor" if scaling == "number" else scaling), device, deviation / stored)
    if scaling == "number":
        scale = torch.tensor(0.7 * deviation / stored, dtype=FP32).item()
    return normal(shape, dtype, device, stored), scale


def weight(rows, k, device, scaling="row", dtype=E4M3):
    """A quantised [rows, K] that keeps its input's size."""
    return gemm8.Quantized(*operand((rows, k), dtype, scaling, device, 1 / math.sqrt(max(k, 1))))


def real(value):
    """The float64 values of a tensor or a `Quantized`, or of a (gate, up) pair of them, one above the other."""
    if isinstance(value, tuple):
        return torch.cat([real(half) for half in value])
    return reference.real(value.data, value.scale) if isinstance(value, gemm8.Quantized) else value.double()


def full(shape, value, device, dtype=E4M3):
    return torch.full(shape, float(value), device=device).to(dtype)


def ones(m, n, k, device):
    """e4m3 operands of ones, with K contiguous."""
    return full((m, k), 1, device), full((n, k), 1, device).mT
