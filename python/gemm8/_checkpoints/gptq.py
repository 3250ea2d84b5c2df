"""`quant_method: gptq`: words of eight codes along K. It is read, and never written."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gemm8._checkpoints.packed import FLOAT_SCALES, Codes, Members, Packed, Tensors, named, nibbles
from gemm8._checkpoints.recipe import FourBits, Reader, Recipe, Settings, expect, integer_recipe
from gemm8._ops.quantized import group_count

# Older exports keep their settings in this file alone.
FILE = "quantize_config.json"
_ONES = 0x11111111


def matrices(settings: Settings, tensors: Tensors) -> Iterator[Packed]:
    expect(settings, "bits", 4)
    for stem, codes in named(tensors, ".qweight"):
        groups = tensors.get(f"{stem}.g_idx")  # It tells K even of a layer that `dynamic` gives other bits.
        k = groups.shape[0] if groups and groups.shape else 8 * codes.shape[0]
        yield Packed.of(codes, f"{stem}.weight", (codes.shape[1], k))


def reader(settings: Settings) -> Reader:
    # A pattern with "-:" before it names layers that stay in 16 bits.
    overrides = {key: each for key, each in (settings.get("dynamic") or {}).items() if not key.startswith("-:")}
    layout = settings.get("checkpoint_format") or settings.get("format")
    expect({"checkpoint_format": layout}, "checkpoint_format", None, "gptq", "gptq_v2")
    expect(settings, "is_marlin_format", None, False)

    def recipe(names: Sequence[str]) -> Recipe:
        matches = (each for key, each in overrides.items() if any(re.match(key.removeprefix("+:"), x) for x in names))
        own = settings | next(matches, {})
        expect(own, "bits", 4)
        # Some symmetric files have their zeros under the other version's name, so those are never read.
        unpacker = _read_v2 if layout == "gptq_v2" else _read_v1
        return integer_recipe(expect(own, "sym", None, True, False) is not False, own.get("group_size", -1), unpacker)

    return recipe


def _read_v1(members: Members, kind: FourBits) -> Callable[[Any], Codes]:
    """Each zero is stored less one. A zero of 0 borrows from its neighbour, so the sum is over the whole word."""
    return _read(members, kind, _ONES)


def _read_v2(members: Members, kind: FourBits) -> Callable[[Any], Codes]:
    return _read(members, kind, 0)


def _read(members: Members, kind: FourBits, offset: int) -> Callable[[Any], Codes]:
    n, k = members.weight.shape
    count = group_count(k, kind.group_size)
    codes = members.checked(members.codes, ("I32",), (group_count(k, 8), n))
    scales = members.need("scales", FLOAT_SCALES, (count, n))
    zeros = members.need("qzeros", ("I32",), (count, group_count(n, 8)))
    groups = members.optional("g_idx", ("I32", "I64"), (k,))
    return lambda device: Codes(
        nibbles(codes.read().to(device).mT)[:, :k],
        scales.read().to(device).mT,
        nibbles(zeros.read().to(device) + offset)[:, :n].mT if kind.format == "uint4" else None,
        groups=groups.read().to(device) if groups else None,
    )
