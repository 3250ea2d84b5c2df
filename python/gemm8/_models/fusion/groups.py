"""Layers that read one input, and their weights as slices of one tensor."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.compiler import is_compiling

from gemm8._modules import four_bits, offload, scheme
from gemm8._modules.linear import Linear
from gemm8._ops.quantized import GROUP, GroupScales

# Attention kernels want each slice of the result to start on a multiple of 16 bytes.
_ROW_STEP = 8
# A layer that is called alone reads its slice of 4-bit scales in place only if that starts on 16 bytes too.
_GROUP_SCALES_STEP = 16

# By the id of each layer. A group keeps its layers alive, so the id stays theirs.
_joining: WeakValueDictionary[int, "Group"] = WeakValueDictionary()


class Group:
    """What a product must know of its layers that takes too long to find out on each call."""

    def __init__(self, layers: tuple[Linear, ...], joins: bool) -> None:
        self.layers, self._joins = layers, joins
        self._alike = False  # whether they all quantise an input in the same way
        self._away = False  # whether any was offloaded or empty
        self._settings: list[object] = []  # what that was judged by
        self._settings_of = _settings if all(layer._layout is None for layer in layers) else _four_bit_settings
        self._options: list[object] = []
        self.keeps_strides = False  # whether a sum must have those of its residual
        self.widths = [layer.out_features for layer in layers]
        self._weight: tuple[Tensor, Tensor] | None = None
        self._groups: GroupScales | None = None  # the scales of a joined 4-bit weight, as operators take them
        self._slices: list[tuple[Tensor, Tensor]] = []
        self._extras: list[tuple[Linear, str, Tensor | None]] = []  # each layer's slices of zero points and factors
        self._extra_offsets: list[int] = []
        self._bias: Tensor | None = None
        self._offsets: list[tuple[int, int]] = []  # of the slices in the joined tensors
        self._bias_offsets: list[int | None] = []

    @classmethod
    def of(cls, layers: tuple[Linear, ...], joins: bool) -> "Group":
        """A layer's weight can lie in one joined tensor only, so the first group that asks keeps it."""
        group = _joining.get(id(layers[0]))
        if not (joins and group and group.layers == layers):
            joins = joins and len(set(layers)) == len(layers) and not any(id(each) in _joining for each in layers)
            group = cls(layers, joins)
            _joining.update({id(layer): group for layer in layers if joins})
        group.refresh()
        return group

    def refresh(self) -> None:
        """After a move, a cast or a load."""
        layers = self.layers
        if len(layers) == 1:
            return
        self._settings, self._options = list(map(self._settings_of, layers)), list(map(_options, layers))
        self._away = any(layer.weight_data.is_meta for layer in layers)
        self._alike = not self._away and len(set(map(_way, layers))) == 1
        # A product cannot take a bias for only one of a gate and its partner.
        self._alike &= self._joins or len({layer.bias is None for layer in layers}) == 1
        if not (self._joins and self._alike):
            self._forget_weights()
            self._bias, self._bias_offsets = None, []
            return
        with torch.inference_mode(False), torch.no_grad():
            if self.weight() is None:
                self._join_weights()
            if not self._biases_are_joined():
                self._join_biases()
        for layer in layers:
            offload.when_offloaded(layer, self.refresh)  # or the joined weight would stay on the device

    def holds(self, layers: Sequence[Linear]) -> bool:
        """Whether these are its layers, and can share one quantised input."""
        for given, own in zip(layers, self.layers):  # noqa: B905 - faster
            if given is not own:
                return False
        if is_compiling():
            return self._alike and self._options == [_options(layer) for layer in layers]
        # accelerate says when it takes weights away, but not when it brings them back.
        if self._away or self._settings != list(map(self._settings_of, layers)):
            if not can_join_now():
                return False
            self.refresh()
        return self._alike

    def weight(self) -> tuple[Tensor, Any] | None:
        """The joined bytes and scales, unless a layer has been given others since."""
        for layer, (data, scale) in zip(self.layers, self._slices):  # noqa: B905 - there may be no slices
            stored = layer._buffers
            if stored["weight_data"] is not data or stored["weight_scale"] is not scale:
                return None
        # Compiled code cannot ask where a tensor lies.
        if not is_compiling() and self._weight is not None and self._offsets != _offsets(self._weight, self._slices):
            return None
        if self._weight is None or self._groups is None:
            return self._weight
        for layer, name, part in self._extras:
            if layer._buffers[name] is not part:
                return None
        if not is_compiling() and self._extra_offsets != self._offsets_of_extras(self._groups):
            return None
        return self._weight[0], self._groups

    def _offsets_of_extras(self, groups: GroupScales) -> list[int]:
        wholes: Any = dict(zip(four_bits.EXTRAS, (groups.zeros, groups.factor)))  # noqa: B905 - faster
        return [part.data_ptr() - wholes[name].data_ptr() for _, name, part in self._extras if part is not None]

    def bias(self, dtype: torch.dtype) -> Tensor | None:
        """Biases are parameters, which others may write, so they are slices of the joined one too."""
        joined = self._is_checked_later() if is_compiling() else self._biases_are_joined()
        return self._bias if joined else self._concatenated_bias(dtype)

    def _is_checked_later(self) -> bool:
        return self._bias is not None and self._groups is None and checks_when_run()

    def _concatenated_bias(self, dtype: torch.dtype) -> Tensor | None:
        biases = [layer._current_bias() for layer in self.layers]
        if all(bias is None for bias in biases):
            return None
        zeros, pairs = self.layers[0].weight_scale.new_zeros, zip(biases, self.widths, strict=True)
        return torch.cat([zeros(width, dtype=dtype) if bias is None else bias.to(dtype) for bias, width in pairs])

    def _biases_are_joined(self) -> bool:
        start = 0 if self._bias is None else self._bias.data_ptr()
        for layer, offset in zip(self.layers, self._bias_offsets):  # noqa: B905 - there may be none
            bias = layer._current_bias()
            if (None if bias is None else bias.data_ptr() - start) != offset:
                return False
        return bool(self._bias_offsets)

    def _join_biases(self) -> None:
        biases = [layer.bias for layer in self.layers]
        given = [each for each in biases if each is not None]
        self._bias, self._bias_offsets = None, [] if given else [None] * len(biases)
        plain = all(type(each) is torch.nn.Parameter and not (each.is_inference() or each.is_meta) for each in given)
        if self._weight is None or not plain or len({(each.dtype, each.device) for each in given}) != 1:
            return
        self._bias = self._concatenated_bias(given[0].dtype)
        assert self._bias is not None
        for bias, part in zip(biases, self._bias.split(self.widths), strict=True):
            self._bias_offsets.append(None if bias is None else part.data_ptr() - self._bias.data_ptr())
            if bias is not None:
                bias.data = part

    def _forget_weights(self) -> None:
        self._weight, self._groups, self._slices, self._extras = None, None, [], []

    def _join_weights(self) -> None:
        self._forget_weights()
        layers = self.layers
        if layers[0]._layout is not None:
            self._join_four_bits()
            return
        scaling = "row" if layers[0].scaling == "tensor" else layers[0].scaling
        ragged = scaling == "block" and any(width % GROUP for width in self.widths[:-1])
        if ragged or any(width % _ROW_STEP for width in self.widths):
            return
        scales = [layer.weight_scale.expand(scheme.scale_shape(layer.weight_data.shape, scaling)) for layer in layers]
        scale = scheme.kernel_layout(torch.cat(scales), scaling)
        data = torch.cat([layer.weight_data.view(torch.uint8) for layer in layers]).view(layers[0].weight_data.dtype)
        pairs = zip(data.split(self.widths), scale.split([len(each) for each in scales]), strict=True)
        self._weight, self._slices = (data, scale), [(rows.detach(), scales.detach()) for rows, scales in pairs]
        self._offsets = _offsets(self._weight, self._slices)
        for layer, part in zip(layers, self._slices, strict=True):
            (layer.weight_data, layer.weight_scale), layer.scaling = part, scaling

    def _join_four_bits(self) -> None:
        if any(width % _GROUP_SCALES_STEP for width in self.widths):
            return
        weights: Any = [layer.quantized_weight for layer in self.layers]
        whole = four_bits.joined(weights)
        for name, tensor in zip(four_bits.BUFFERS, whole._tensors(), strict=True):
            if tensor is not None:
                for layer, part in zip(self.layers, tensor.split(self.widths), strict=True):
                    layer._buffers[name] = part.detach()
        self._weight, self._groups = (whole.data, whole.scale), whole._groups()
        self._slices = [(layer.weight_data, layer.weight_scale) for layer in self.layers]
        self._extras = [(layer, name, layer._buffers[name]) for layer in self.layers for name in four_bits.EXTRAS]
        self._offsets, self._extra_offsets = _offsets(self._weight, self._slices), self._offsets_of_extras(self._groups)


def can_join_now() -> bool:
    """Whether a copy that is made in the middle of a call would really be made."""
    return not (is_compiling() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()))


def checks_when_run() -> bool:
    """Whether this is compiled code, which leaves some checks to `joined`. An exported program's tensors lie apart."""
    # `is_exporting()` is true under torch.compile too.
    return is_compiling() and not getattr(torch.compiler, "_is_exporting_flag", False)


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _offsets(whole: tuple[Tensor, Tensor], slices: list[tuple[Tensor, Tensor]]) -> list[tuple[int, int]]:
    """An assignment to `.data` changes nothing else. `share_memory` moves the whole and its slices alike."""
    data_start, scale_start = whole[0].data_ptr(), whole[1].data_ptr()
    return [(data.data_ptr() - data_start, scale.data_ptr() - scale_start) for data, scale in slices]


def _options(layer: Linear) -> tuple[object, ...]:
    """The part of `_settings` that compiled code can read."""
    is_dynamic = layer._buffers["input_scale"] is None
    return layer.input_scaling, layer.power_of_two, layer.amax_limit, is_dynamic, layer._current_bias() is None


def _settings(layer: Linear) -> tuple[object, ...]:
    """Changes with `_way`, or when a bias comes or goes, and never waits for the device."""
    scale = layer._buffers["input_scale"]
    return _options(layer), None if scale is None else (scale.data_ptr(), version_of(scale), id(scale))


def _four_bit_settings(layer: Linear) -> tuple[object, ...]:
    """Also changes with the order of the input's columns, which layers of 8 bits need not pay to look for."""
    order = layer._order
    return _settings(layer), None if order is None else (order.data_ptr(), version_of(order), id(order))


def _way(layer: Linear) -> tuple[object, ...]:
    data, static = layer.weight_data, None if layer.input_scale is None else layer.input_scale.item()
    scaling = "row" if layer.scaling == "tensor" else layer.scaling
    inputs = (layer.input_scaling, layer.power_of_two, layer.amax_limit, static)
    order = None if layer._order is None else tuple(layer._order.tolist())
    # To join a layer that has no factor with one that has would add a key to its `state_dict`.
    stored = (layer._layout, layer.weight_scale.dtype, layer._buffers.get("weight_factor") is None)
    return data.dtype, data.device, layer.in_features, scaling, *stored, order, *inputs
