"""The operator through which compiled code multiplies by joined layers.

The compiler's guards see neither where a tensor lies nor what it holds. So the operator gets each layer's own tensors
beside the joined ones, and finds out when it runs whether the joined ones still stand for them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemm8 import _core
from gemm8._core import Route
from gemm8._models.fusion.groups import can_join_now, version_of
from gemm8._modules.linear import Linear
from gemm8._ops.operator import go_around_dispatcher

_PARTS = 4  # of each layer, in the order of `parts_of`

_LIBRARY = torch.library.Library("gemm8", "FRAGMENT")
_LIBRARY.define(
    "module_joined_linear(Tensor x, Tensor? input_scale, Tensor weight, Tensor weight_scale, Tensor? bias, "
    "Tensor?[] parts, str? input_scaling, ScalarType out_dtype, str? norm, Tensor? norm_weight, Tensor? norm_bias, "
    "float? norm_eps) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)
linear = torch.ops.gemm8.module_joined_linear.default


def parts_of(layers: Sequence[Linear]) -> list[Tensor | None]:
    parts = []
    for layer in layers:
        stored = layer._buffers
        parts += [stored["input_scale"], stored["weight_data"], stored["weight_scale"], layer._current_bias()]
    return parts


def _run(route: Route, flat: tuple[Any, ...]) -> Any:
    x, input_scale, weight, scale, bias, parts, input_scaling, dtype, *norm = flat
    if route is Route.direct and type(x) is not Tensor:
        return NotImplemented
    options = (None, input_scaling, None, None, dtype, None, None, *norm)
    if _stand_for(weight, scale, bias, parts):
        return _core.module_linear(route, (x, input_scale, weight, scale, None, None, bias, *options))
    results = []
    for start in range(0, len(parts), _PARTS):
        static, weight, scale, bias = parts[start : start + _PARTS]
        own = input_scale if static is None else static
        results.append(_core.module_linear(route, (x, own, weight, scale, None, None, bias, *options)))
    return NotImplemented if any(each is NotImplemented for each in results) else torch.cat(results, -1)


def _stand_for(weight: Tensor, scale: Tensor, bias: Tensor | None, parts: list[Any]) -> bool:
    """The answer stays with `weight` until one of the tensors moves, or a static scale is written."""
    state = [None if each is None else each.data_ptr() for each in (weight, scale, bias, *parts)]
    statics = parts[::_PARTS]
    if statics[0] is not None:
        state += map(version_of, statics)
    judged, answer = getattr(weight, "_gemm8_parts", (None, False))
    if judged != state:
        if statics[0] is not None and not can_join_now():  # Reading the scales would wait for the device.
            return False
        weights, scales, biases = (parts[start::_PARTS] for start in range(1, _PARTS))
        widths = list(map(len, weights))
        answer = (
            _are_slices(weight, weights, widths)
            and _are_slices(scale, scales, list(map(len, scales)))
            and _are_slices(bias, biases, widths)
            and (statics[0] is None or len({each.item() for each in statics}) == 1)
        )
        weight._gemm8_parts = state, answer  # type: ignore[attr-defined]
    return answer


def _are_slices(whole: Tensor | None, parts: list[Tensor | None], lengths: list[int]) -> bool:
    if whole is None or len(whole) != sum(lengths):
        return all(part is None for part in parts)
    return all(
        part is None or (part.data_ptr(), part.stride(), part.dtype) == (own.data_ptr(), own.stride(), own.dtype)
        for part, own in zip(parts, whole.split(lengths), strict=True)
    )


def _empty(x: Tensor, _: Any, weight: Tensor, *others: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], len(weight)), dtype=others[4])


go_around_dispatcher(linear, lambda flat: _run(Route.direct, flat))
_LIBRARY.impl("module_joined_linear", lambda *flat: _run(Route.dispatched, flat), "CompositeExplicitAutograd")
torch.library.register_fake("gemm8::module_joined_linear", _empty, lib=_LIBRARY)
