"""Fewer launches and Python calls for the blocks of the architectures that gemm8 knows.

A fused block is the same object with a subclass of its own class, so its names, hooks and attributes stay. On each call
it checks that its parts are still the ones it planned for and have no hooks. Otherwise the original `forward` runs.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.modules import module as torch_module

from gemm8._models import classes
from gemm8._modules import offload, promise, scheme
from gemm8._modules.linear import Linear
from gemm8._modules.projections import Projections
from gemm8._ops.operands import default_dtype
from gemm8._ops.quantize import Quantized, rms_norm_quantize

_DENSE = ("Llama", "Mistral", "Qwen2", "Qwen3")


def _take_one_input(*layers: Any) -> bool:
    """Whether they are all quantised, and all would quantise an input in the same way."""
    if not all(type(layer) is Linear and not layer.weight_data.is_meta for layer in layers):
        return False
    ways = {
        (
            layer.weight_data.dtype,
            layer.scaling,
            layer.input_scaling,
            layer.power_of_two,
            layer.amax_limit,
            layer.bias is None,
            None if layer.input_scale is None else layer.input_scale.item(),
        )
        for layer in layers
    }
    return len(ways) == 1


class Fused(torch.nn.Module):
    _PARTS: ClassVar[tuple[str, ...]]  # the children that the fused path does not call as modules, or relies on
    _parts: tuple[Any, ...] = ()  # empty unless they can be fused

    def _can_fuse(self, *parts: Any) -> bool:
        raise NotImplementedError

    def _plan(self) -> None:
        parts = tuple(self._modules.get(name) for name in self._PARTS)
        self._parts = parts if self._can_fuse(*parts) else ()

    def _ready(self) -> bool:
        if not self._parts or torch.is_grad_enabled():
            return False
        if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
            return False
        for name, part in zip(self._PARTS, self._parts, strict=True):
            # accelerate hooks a module by replacing its forward method.
            hooked = part._forward_hooks or part._forward_pre_hooks or "forward" in part.__dict__
            if hooked or self._modules[name] is not part:
                return False
        return True

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Fused":
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._plan()
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self.__getstate__()  # type: ignore[no-untyped-call]
        state["_parts"], state["_joined"] = (), None  # planned again for the copy
        return _restore, (type(self).__bases__[-1],), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._plan()


class _Mlp(Fused):
    """Its parts are the activation, then the down projection, then one or two up projections."""

    _activation: str | None

    def _can_fuse(self, *parts: Any) -> bool:
        activation, down, *ups = parts
        self._activation = classes.activation_of(activation, gated=len(ups) == 2)
        return bool(self._activation) and _take_one_input(*ups) and _take_one_input(down)

    def _run(self, x: Tensor, norm: Any = None, residual: Tensor | None = None) -> Any:
        down, first = self._parts[1:3]
        dtype = default_dtype(x)
        x, x_scale, normed = _operand(first, x, norm)
        linear, mlp = (promise.NORMED_LINEAR, promise.NORMED_MLP) if normed else (promise.LINEAR, promise.MLP)
        up: tuple[Tensor | None, ...] = (first.weight_data, first.weight_scale, None, None, first.bias, None)
        if len(self._parts) == 4:
            second = self._parts[3]
            up = (up[0], up[1], second.weight_data, second.weight_scale, up[4], second.bias)
        if down.input_scaling == first.input_scaling and not down._shapes_input_scales:
            options = (down.input_scaling, self._activation, down.input_scale, residual, dtype)
            return mlp.call(x, x_scale, *up, down.weight_data, down.weight_scale, down.bias, *options, *normed)
        hidden = linear.call(x, x_scale, *up, first.input_scaling, self._activation, None, dtype, None, *normed)
        return _with_residual(down, hidden, residual)


def _operand(layer: Linear, x: Tensor, norm: Any, *, shared: bool = False) -> tuple[Tensor, Any, tuple[Any, ...]]:
    """`x`, its scale, and the last arguments of a product that norms it. Those are empty if it is normed here."""
    if norm is not None:
        narrows = layer.input_scaling is None and x.dtype == torch.float32
        if not (shared or narrows or layer._shapes_input_scales):
            return x, layer.input_scale, (None, "rms", norm.weight, None, norm.variance_epsilon)
        if shared and _takes_a_norm(layer):
            quantized = rms_norm_quantize(x, norm.weight, norm.variance_epsilon, layer.input_scaling)  # type: ignore[arg-type]
            return quantized.data, quantized.scale, ()
        x = norm(x)
    return *layer._operand(x, shared=shared), ()


def _with_residual(layer: Linear, x: Tensor, residual: Tensor | None) -> Any:
    weight = (layer.weight_data, layer.weight_scale, None, None, layer.bias, None)
    return promise.LINEAR.call(*layer._operand(x), *weight, layer.input_scaling, None, residual, default_dtype(x), None)


class _GatedMlp(_Mlp):
    _PARTS = ("act_fn", "down_proj", "gate_proj", "up_proj")

    def forward(self, x: Tensor) -> Any:
        if not self._ready():
            return super().forward(x)
        return self._run(x)


class _Gpt2Mlp(_Mlp):
    _PARTS = ("act", "c_proj", "c_fc")
    dropout: torch.nn.Module

    def forward(self, hidden_states: Tensor) -> Any:
        if not self._ready():
            return super().forward(hidden_states)
        return self.dropout(self._run(hidden_states))


class _Attention(Fused):
    """The query, key and value weights are slices of one, if their scales allow it. Else they only share an input."""

    _PARTS = ("q_proj", "k_proj", "v_proj", "o_proj")
    _joined: tuple[Quantized, list[Quantized]] | None = None  # the whole, and the slices that the layers were given

    def _can_fuse(self, *parts: Any) -> bool:
        return _take_one_input(*parts[:3])

    def _plan(self) -> None:
        super()._plan()
        if not self._parts:
            self._joined = None
        elif self._whole() is None:
            self._joined = _join(self._parts[:3])
        for layer in self._parts[:3]:
            offload.when_offloaded(layer, self._plan)  # or the joined weight would stay on the device

    def _whole(self) -> Quantized | None:
        if self._joined is None:
            return None
        whole, slices = self._joined
        for layer, part in zip(self._parts[:3], slices, strict=True):
            if layer.weight_data is not part.data or layer.weight_scale is not part.scale:
                return None
        return whole

    def _bias(self, dtype: torch.dtype) -> Tensor | None:
        """Biases are parameters, which others may replace or train, so no copy of them is kept."""
        return None if self._parts[0].bias is None else torch.cat([layer.bias.to(dtype) for layer in self._parts[:3]])

    def _project(self, x: Tensor, norm: Any = None) -> Projections:
        layers, whole, dtype = self._parts[:3], self._whole(), default_dtype(x)
        data, scale, normed = _operand(layers[0], x, norm, shared=whole is None)
        if whole is None:
            results = [
                layer._product(data, scale, layer.weight_data, layer.weight_scale, layer.bias, dtype)
                for layer in layers
            ]
        else:
            weight = (whole.data, whole.scale, None, None, self._bias(dtype), None)
            linear = promise.NORMED_LINEAR if normed else promise.LINEAR
            together = linear.call(data, scale, *weight, layers[0].input_scaling, None, None, dtype, None, *normed)
            results = together.split_with_sizes([layer.out_features for layer in layers], -1)
        return Projections(x.shape, layers, results)

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().forward(self._project(hidden_states) if self._ready() else hidden_states, *args, **kwargs)


class _WithoutOutputProjection:
    """Stands for an attention block in its own `forward`, which then returns the input of `o_proj`."""

    def __init__(self, attention: _Attention) -> None:
        self._attention = attention

    def __getattr__(self, name: str) -> Any:
        return getattr(self._attention, name)

    def o_proj(self, x: Tensor) -> Tensor:
        return x


def _join(layers: tuple[Linear, ...]) -> tuple[Quantized, list[Quantized]] | None:
    scaling = "row" if layers[0].scaling == "tensor" else layers[0].scaling
    if scaling == "block" and any(layer.out_features % scheme.GROUP for layer in layers[:-1]):
        return None
    if len({layer.weight_data.device for layer in layers}) > 1:
        return None
    with torch.inference_mode(False):
        scales = [layer.weight_scale.expand(scheme.scale_shape(layer.weight_data.shape, scaling)) for layer in layers]
        # Group scales keep K as their slow axis, as the kernels like it.
        scale = torch.cat([each.mT for each in scales], 1).mT if scaling == "group" else torch.cat(scales)
        data = torch.cat([layer.weight_data.view(torch.uint8) for layer in layers]).view(layers[0].weight_data.dtype)
        rows, scale_rows = [layer.out_features for layer in layers], [len(each) for each in scales]
        pairs = zip(data.split(rows), scale.split(scale_rows), strict=True)
        slices = [Quantized(rows.detach(), scale.detach()) for rows, scale in pairs]
    for layer, part in zip(layers, slices, strict=True):
        layer.weight_data, layer.weight_scale, layer.scaling = part.data, part.scale, scaling
    return Quantized(data, scale), slices


class _DecoderLayer(Fused):
    """Three calls, each of which takes the norm before it and the residual sum after it."""

    _PARTS = ("input_layernorm", "self_attn", "post_attention_layernorm", "mlp")

    def _can_fuse(self, *parts: Any) -> bool:
        first_norm, attention, second_norm, mlp = parts
        norms = classes.paths("RMSNorm", *_DENSE)
        return (
            all(classes.path(type(norm)) in norms for norm in (first_norm, second_norm))
            and isinstance(attention, _Attention)
            and isinstance(mlp, _GatedMlp)
            and bool(attention._parts and mlp._parts)
            and type(attention.o_proj) is Linear
        )

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or not self._ready():
            return super().forward(hidden_states, *args, **kwargs)
        first_norm, attention, second_norm, mlp = self._parts
        dtype = hidden_states.dtype
        if not (attention._ready() and mlp._ready() and default_dtype(hidden_states) == dtype):
            return super().forward(hidden_states, **kwargs)

        projections = attention._project(hidden_states, first_norm)
        attended, _ = attention._original_forward(
            _WithoutOutputProjection(attention), projections, **{"attention_mask": None, **kwargs}
        )
        total = _with_residual(attention._parts[3], attended, hidden_states)
        return mlp._run(total, second_norm, total)


def _takes_a_norm(layer: Any) -> bool:
    """Whether `rms_norm_quantize` quantises as this layer would."""
    return (
        type(layer) is Linear
        and layer.weight_data.dtype != torch.int8
        and layer.input_scaling in ("row", "group")
        and not layer._shapes_input_scales
    )


_FUSIONS: dict[str, type[Fused]] = {
    **dict.fromkeys(classes.paths("MLP", "GPT2"), _Gpt2Mlp),
    **dict.fromkeys(classes.paths("MLP", *_DENSE, "Qwen3Moe", "DeepseekV3"), _GatedMlp),
    **dict.fromkeys(classes.paths("Attention", *_DENSE, "Qwen3Moe", "Mixtral"), _Attention),
    **dict.fromkeys(classes.paths("DecoderLayer", *_DENSE), _DecoderLayer),
}


@functools.cache
def _fused_class(original: type) -> type[Fused]:
    # It keeps the name, by which transformers and accelerate find a model's blocks.
    members = {"_original_forward": staticmethod(original.forward)}  # type: ignore[attr-defined]
    return type(original.__name__, (_FUSIONS[classes.path(original)], original), members)


def _restore(original: type) -> Fused:
    """Pickles name this function and `_replan`."""
    return object.__new__(_fused_class(original))


def _replan(module: Fused, incompatible_keys: object) -> None:
    module._plan()


def fuse(model: torch.nn.Module) -> list[str]:
    """Fuses the blocks that it knows, and returns their names."""
    fused = []
    for name, module in reversed(list(model.named_modules())):  # children first
        if classes.path(type(module)) in _FUSIONS:
            original: type = type(module)
            module.__class__ = _fused_class(original)
            module.register_load_state_dict_post_hook(_replan)
        if isinstance(module, Fused):
            module._plan()
            if module._parts:
                fused.append(name)
    return fused[::-1]
