"""Comparisons whose failures say where a result is wrong. One that passes waits for the device only once."""

import torch

from support import reference
from support.formats import INT8, bits


def _runs(indices, limit=8):
    """[0, 1, 2, 7] reads "0-2, 7"."""
    members = set(indices)
    firsts = [index for index in indices if index - 1 not in members]
    lasts = [index for index in indices if index + 1 not in members]
    runs = [str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True)]
    return ", ".join(runs[:limit]) + (f", ... up to {indices[-1]}" if len(runs) > limit else "")


def locate(wrong, **tensors):
    """Where a mask is set, with the tensors' values at the first few places."""
    places = wrong.nonzero()
    lines = [f"{len(places)} of {wrong.numel()} elements of {list(wrong.shape)} are wrong"]
    for axis in range(wrong.dim()):
        name = {1: "columns", 2: "rows"}.get(wrong.dim() - axis, f"entries of axis {axis}")
        indices = places[:, axis].unique().tolist()
        lines.append(f"  {name} ({len(indices)}): {_runs(indices)}")
    for place in places[:5].tolist():
        values = (f"{name} {tensor[tuple(place)].item():.9g}" for name, tensor in tensors.items())
        lines.append(f"  at {place}: {', '.join(values)}")
    return "\n".join(lines)


def _assert_same_shape(actual, wanted):
    assert actual.shape == wanted.shape, f"the shape is {list(actual.shape)}, not {list(wanted.shape)}"
    assert actual.device == wanted.device, f"the result is on {actual.device}, not {wanted.device}"


def assert_within(actual, expected):
    """`actual` meets the bounds of a `reference.Expected`."""
    _assert_same_shape(actual, expected.value)
    actual = actual.double()
    error = actual - expected.value
    excess = (error.abs() - expected.rounding).clamp(min=0)
    fits = excess <= expected.worst
    good = fits.all()
    if actual.shape[-2:].numel() >= reference.ENOUGH_FOR_A_NORM:
        good &= excess.norm() <= expected.typical.norm()
    if good:
        return
    typical = expected.typical.square().mean().sqrt()
    stands_out = ~fits | (excess > 4 * torch.maximum(expected.typical, typical))
    raise AssertionError(
        f"relative error {error.nan_to_num(0, 0, 0).norm() / expected.value.norm():.3g}; beyond rounding it is "
        f"{excess.nan_to_num(0, 0, 0).norm() / expected.typical.norm():.3g} times the norm-wise bound; "
        f"{int((~actual.isfinite()).sum())} elements are not finite (unwritten, or made from poison)\n"
        + locate(
            stands_out if stands_out.any() else excess > typical,
            got=actual,
            wanted=expected.value,
            bound=expected.worst + expected.rounding,
        )
    )


def assert_equals(actual, wanted, tolerance=0.0):
    """`wanted` is anything that broadcasts to `actual`."""
    actual = actual.double()
    wanted = torch.as_tensor(wanted, dtype=torch.float64, device=actual.device).expand_as(actual)
    fits = (actual - wanted).abs() <= tolerance
    assert fits.all(), locate(~fits, got=actual, wanted=wanted)


def assert_same_bits(actual, wanted):
    _assert_same_shape(actual, wanted)
    assert actual.dtype == wanted.dtype, f"the type is {actual.dtype}, not {wanted.dtype}"
    same = bits(actual) == bits(wanted)
    assert same.all(), locate(~same, got=actual.double(), wanted=wanted.double())


def assert_quantized(q, x, scale, dtype):
    """`q` has exactly this scale and the reference's bytes, of which any non-finite one stands for NaN."""
    assert q.data.dtype == dtype, f"the type is {q.data.dtype}, not {dtype}"
    try:
        assert_same_bits(q.scale, scale)
    except AssertionError as error:
        raise AssertionError(f"the scales differ: {error}") from None
    wanted = reference.quantize(x, scale, dtype)
    _assert_same_shape(q.data, wanted)
    same = bits(q.data) == bits(wanted)
    if dtype != INT8:
        same |= ~x.isfinite() & ~q.data.float().isfinite()
    assert same.all(), locate(~same, x=x.double(), got=q.data.double(), wanted=wanted.double())
