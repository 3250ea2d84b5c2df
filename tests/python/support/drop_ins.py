"""What the tests of the drop-ins share."""

import pytest

import gemm8
from support import reference
from support.compare import assert_within
from support.formats import E4M3
from support.tensors import operand


def operands(m, n, k, device, scalings=("tensor", "tensor"), types=(E4M3, E4M3), batch=()):
    """(a, b, scale_a, scale_b), with `b` column-major."""
    (a, scale_a), (b, scale_b) = (
        operand((*batch, rows, k), dtype, scaling, device, k**-0.25)
        for rows, dtype, scaling in zip((m, n), types, scalings, strict=True)
    )
    return a, b.mT, scale_a, scale_b.mT


def assert_product(out, dtype, *arguments, **options):
    """`out` is `reference.scaled_mm` of the arguments, stored as `dtype`."""
    assert out.dtype == dtype, f"the type is {out.dtype}, not {dtype}"
    assert_within(out, reference.scaled_mm(*arguments, **options).stored_as(dtype))


def refused(pattern):
    """Callers of every upstream catch a RuntimeError."""
    return pytest.raises(gemm8.Error, match=pattern, check=lambda error: isinstance(error, RuntimeError))
