"""What the tests of the drop-ins share."""

import pytest

import gemm8
from support import reference
from support.compare import assert_within


def assert_product(out, dtype, *arguments, **options):
    """`out` is `reference.scaled_mm` of the arguments, stored as `dtype`."""
    assert out.dtype == dtype, f"the type is {out.dtype}, not {dtype}"
    assert_within(out, reference.scaled_mm(*arguments, **options).stored_as(dtype))


def refused(pattern):
    return pytest.raises(gemm8.Error, match=pattern)
