"""The tensors of a 4-bit matrix in `compressed-tensors`: codes along K, in words for integers and bytes for floats."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gemm8._checkpoints import packed
from gemm8._checkpoints.packed import FLOAT_SCALES, Codes, Members, Packed, Tensors, from_nibbles, nibbles
from gemm8._checkpoints.recipe import FourBits, Settings, unsavable
from gemm8._ops.quantized import Quantized4, group_count

_ZERO = 8  # of symmetric codes


def matrices(settings: Settings, tensors: Tensors) -> Iterator[Packed]:
    for stem, codes in packed.named(tensors, ".weight_packed"):
        shape, stored = (codes.shape[0], codes.shape[1] * (8 if codes.dtype == "I32" else 2)), f"{stem}.weight_shape"
        if stored in tensors:
            tensors[stored].check_shape((2,))
            shape = tuple(map(int, tensors[stored].read()))  # type: ignore[assignment]
        yield Packed.of(codes, f"{stem}.weight", shape)


def read_integers(members: Members, kind: FourBits) -> Callable[[Any], Codes]:
    """For weights that meet 8-bit inputs, some versions store a signed code in each byte."""
    (n, k), is_packed = members.weight.shape, isinstance(members.weight, Packed)
    count = group_count(k, kind.group_size)
    codes = members.checked(members.codes, *(("I32",), (n, group_count(k, 8))) if is_packed else (("I8",), (n, k)))
    scales = members.need("weight_scale", FLOAT_SCALES, (n, count))
    zeros_header = (("I32",), (group_count(n, 8), count)) if is_packed else (("I8",), (n, count))
    zeros = members.need("weight_zero_point", *zeros_header) if kind.format == "uint4" else None
    groups = members.optional("weight_g_idx", ("I32", "I64"), (k,))
    for unread in ("weight_shape", *(() if zeros else ("weight_zero_point",))):
        members.optional(unread)

    def unsigned(stored: Any, device: Any, axis: int, length: int) -> Tensor:
        values: Tensor = stored.read().to(device)
        if is_packed:
            return nibbles(values, axis).narrow(axis, 0, length)
        if values.min() < -_ZERO or values.max() >= _ZERO:
            raise stored.refusal("holds a value outside -8 to 7, but its settings give it 4 bits.")
        return (values + _ZERO).to(torch.uint8)

    return lambda device: Codes(
        unsigned(codes, device, 1, k),
        scales.read().to(device),
        unsigned(zeros, device, 0, n) if zeros else None,
        groups=groups.read().to(device) if groups else None,
    )


def read_floats(members: Members, kind: FourBits) -> Callable[[Any], Codes]:
    n, k = members.weight.shape
    is_nvfp4 = kind.group_size == 16
    codes = members.checked(members.codes, ("U8",), (n, group_count(k, 2)))
    dtypes = ("F8_E4M3",) if is_nvfp4 else ("U8", "F8_E8M0")
    scales = members.need("weight_scale", dtypes, (n, group_count(k, kind.group_size)))
    divisor = packed.nvfp4_factor(members, "weight_global_scale") if is_nvfp4 else None
    for unread in ("weight_shape", "input_global_scale"):
        members.optional(unread)
    return lambda device: Codes(
        nibbles(codes.read().to(device))[:, :k],
        scales.read().to(device).view(torch.float8_e4m3fn if is_nvfp4 else torch.float8_e8m0fnu),
        factor=1 / divisor(device) if divisor else None,
    )


def to_store(name: str, weight: Quantized4, order: Tensor | None, parts: Sequence[int]) -> dict[str, Tensor]:
    codes, scale, tensors = weight.codes(), weight.scale, {}
    if order is not None:
        places = order.argsort()
        codes, tensors["g_idx"] = codes[:, places], (places // (weight.group_size or weight.k)).int()
    tensors["packed"] = from_nibbles(codes, torch.uint8 if weight.format == "e2m1" else torch.int32)
    if weight.format != "e2m1" or weight.k % 2:
        tensors["shape"] = torch.tensor(weight.shape)
    if weight.zeros is not None:
        tensors["zero_point"] = from_nibbles(weight.zeros, torch.int32, 0)
    if weight.group_size == 16:
        tensors["global_scale"] = 1 / _factors_of_parts(name, weight, parts)
    elif weight.format == "e2m1":
        packed.check_mxfp4(name, weight)
    elif weight.factor is not None:
        scale = scale.float() * weight.factor
    tensors["scale"] = (scale.view(torch.uint8) if scale.dtype == torch.float8_e8m0fnu else scale).contiguous()
    return {f"{name}_{member}": tensor for member, tensor in tensors.items()}


def _factors_of_parts(name: str, weight: Quantized4, parts: Sequence[int]) -> Tensor:
    """As `packed.nvfp4_factor` reads them: one for the matrix, or one for each part, even where two are equal."""
    if weight.factor is None:
        return torch.ones(1)
    by_row = weight.factor.expand(weight.shape[0], 1).flatten()
    for runs in ([by_row], by_row.split(list(parts) or len(by_row))):
        if all((run == run[0]).all() for run in runs):
            return torch.stack([run[0] for run in runs])
    raise unsavable(name, "NVFP4 factors that differ within a projection")
