"""`quant_method: mxfp4`: gpt-oss's experts, stacked, with their codes in blocks of 32."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gemm8._checkpoints.packed import Codes, Members, Packed, Tensors, check_mxfp4, from_nibbles, named, nibbles
from gemm8._checkpoints.recipe import FourBits, Reader, Recipe, Settings
from gemm8._ops.quantized import Quantized4

BLOCK = 32


def matrices(settings: Settings, tensors: Tensors) -> Iterator[Packed]:
    """The model's own parameters are [E, K, N]."""
    for name, blocks in named(tensors, "_blocks"):
        if len(blocks.shape) != 4:
            raise blocks.refusal(f"has shape {list(blocks.shape)}, but its format has [experts, N, K / 32, 16].")
        experts, n, count, _ = blocks.shape
        yield Packed.of(blocks, name, (experts, count * BLOCK, n))


def reader(settings: Settings) -> Reader:
    return lambda names: Recipe("group", None, four_bits=FourBits("e2m1", BLOCK, _read))


def _read(members: Members, kind: FourBits) -> Callable[[Any], Codes]:
    experts, k, n = members.weight.shape
    blocks = members.checked(members.codes, ("U8",), (experts, n, k // BLOCK, BLOCK // 2))
    scales = members.need("scales", ("U8", "F8_E8M0"), (experts, n, k // BLOCK))
    return lambda device: Codes(
        nibbles(blocks.read().to(device).flatten(-2)), scales.read().to(device).view(torch.float8_e8m0fnu)
    )


def describe(others: list[str]) -> Settings:
    return {"quant_method": "mxfp4", "modules_to_not_convert": others}


def to_store(name: str, weight: Quantized4) -> dict[str, Tensor]:
    check_mxfp4(name, weight)
    blocks = from_nibbles(weight.codes(), torch.uint8).unflatten(-1, (-1, BLOCK // 2))
    return {f"{name}_blocks": blocks, f"{name}_scales": weight.scale.view(torch.uint8).contiguous()}
