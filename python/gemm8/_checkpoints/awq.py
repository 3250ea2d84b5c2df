"""`quant_method: awq`: words of eight codes along N, out of order. It is read, and never written."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gemm8._checkpoints.packed import FLOAT_SCALES, Codes, Members, Packed, Tensors, named, nibbles
from gemm8._checkpoints.recipe import FourBits, Reader, Settings, expect, integer_recipe
from gemm8._ops.quantized import group_count


def matrices(settings: Settings, tensors: Tensors) -> Iterator[Packed]:
    reader(settings)  # Other versions have other shapes.
    for stem, codes in named(tensors, ".qweight"):
        yield Packed.of(codes, f"{stem}.weight", (8 * codes.shape[1], codes.shape[0]))


def reader(settings: Settings) -> Reader:
    expect(settings, "bits", 4)
    expect({"version": str(settings.get("version") or settings.get("format") or "gemm").lower()}, "version", "gemm")
    expect(settings, "backend", None, "auto", "autoawq")
    recipe = integer_recipe(settings.get("zero_point") is False, settings.get("group_size", 128), _read)
    return lambda names: recipe


def _read(members: Members, kind: FourBits) -> Callable[[Any], Codes]:
    n, k = members.weight.shape
    count = group_count(k, kind.group_size)
    codes = members.checked(members.codes, ("I32",), (k, n // 8))
    scales = members.need("scales", FLOAT_SCALES, (count, n))
    zeros = (members.need if kind.format == "uint4" else members.optional)("qzeros", ("I32",), (count, n // 8))
    return lambda device: Codes(
        _by_output(codes.read().to(device)),
        scales.read().to(device).mT,
        _by_output(zeros.read().to(device)) if zeros and kind.format == "uint4" else None,
    )


def _by_output(words: Tensor) -> Tensor:
    """A word holds outputs 0, 2, 4, 6, 1, 3, 5 and 7."""
    return torch.unflatten(nibbles(words), -1, (-1, 2, 4)).mT.flatten(-3).mT
