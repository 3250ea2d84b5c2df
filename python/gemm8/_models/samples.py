"""Runs a model on real inputs: to calibrate static scales, and to see the error that each layer adds."""

import math
import statistics
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_map_only

from gemm8._error import Error
from gemm8._models.options import Samples, check_samples
from gemm8._modules.experts import Experts
from gemm8._modules.linear import Linear
from gemm8._ops.quantize import quantize

_SCALE_OF_ZEROS = 1e-30  # or less. It would round every later input to nothing.
_FEW_TOKENS = 256

_Observer = Callable[[str, tuple[Any, ...], dict[str, Any], Any], None]


def _observe(model: Module, layers: Mapping[str, Module], samples: Samples, observer: _Observer) -> None:
    """Calls `observer` with each layer's name, arguments and result."""
    names = {layer: name for name, layer in layers.items()}
    modes = {module: module.training for module in model.modules()}
    hooks = [
        layer.register_forward_hook(lambda layer, *call: observer(names[layer], *call), with_kwargs=True)
        for layer in names
    ]
    try:
        model.eval()
        with torch.no_grad():
            if callable(samples):
                samples(model)
                return
            for sample in samples:
                if isinstance(sample, Mapping):
                    model(**sample)
                else:
                    model(*sample if isinstance(sample, (tuple, list)) else (sample,))
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes.items():
            module.training = training


def _dense(tensor: Tensor) -> Tensor:
    return torch.cat(tensor.unbind()) if tensor.is_nested else tensor


def calibrate(
    function: str, model: Module, weight_dtypes: Mapping[str, torch.dtype], samples: Samples, margin: float
) -> dict[str, Tensor]:
    """A static scale for each layer that gets more than zeros: the largest that any input would get, times `margin`."""
    scales: dict[str, Tensor] = {}
    tokens: Counter[str] = Counter()

    def observer(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> None:
        x = _dense((*args, *kwargs.values())[0])
        dtype = torch.int8 if weight_dtypes[name] == torch.int8 else torch.float8_e4m3fn
        scale = quantize(x, "tensor", dtype).scale.reshape(1)
        scales[name] = torch.maximum(scales.get(name, scale), scale)
        tokens[name] += x.shape[:-1].numel()

    _observe(model, {name: model.get_submodule(name) for name in weight_dtypes}, samples, observer)
    scales = {name: scale * margin for name, scale in scales.items() if scale > _SCALE_OF_ZEROS}
    if weight_dtypes and not scales:
        raise Error(f"gemm8.{function}: samples is empty, or gives no layer anything but zeros. Use real inputs.")
    if scales and (typical := statistics.median_high(tokens[name] for name in scales)) < _FEW_TOKENS:
        warnings.warn(
            f"gemm8.{function}: calibration saw only {typical} tokens. Larger inputs than those will saturate the "
            "static scales. Use thousands of tokens of real inputs, and a margin such as 2.",
            stacklevel=3,
        )
    return scales


def compare(original: Module, converted: Module, samples: Samples) -> dict[str, float]:
    """The relative error that each quantised layer adds to its own result, by name, worst first.

    `original` runs on the samples, and each layer of `converted` gets the input that its counterpart got, so that no
    layer is blamed for the error of those before it. A layer that the samples never reach is left out.

    Args:
        original: The model in 16 or 32 bits.
        converted: A copy of it after `convert`, or the same model from `from_pretrained`.
        samples: As in `convert`.
    """
    for argument, model in (("original", original), ("converted", converted)):
        if not isinstance(model, Module):
            raise Error(f"gemm8.compare: {argument} has type {type(model).__name__}. Use a torch.nn.Module.")
    check_samples("compare", samples)
    layers = {name: each for name, each in converted.named_modules() if isinstance(each, (Linear, Experts))}
    if not layers:
        raise Error("gemm8.compare: converted has no quantised layer. Pass the original first, then its conversion.")
    modules = dict(original.named_modules())
    for name in layers:
        if name not in modules or isinstance(modules[name], (Linear, Experts)):
            raise Error(
                f"gemm8.compare: original has no layer {name!r} in 16 or 32 bits. "
                "convert works in place, so give it a copy: gemm8.convert(copy.deepcopy(original))."
            )
    squares: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])  # of the error, and of the result

    def observer(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], out: Tensor) -> None:
        device = next(layers[name].buffers()).device
        inputs = (*args, *kwargs.values()) if isinstance(layers[name], Linear) else args
        if device.type != "meta":  # An offloaded layer moves its own inputs.
            inputs, kwargs = tree_map_only(Tensor, lambda x: _dense(x).to(device), (inputs, kwargs))
        wanted = _dense(out).float()
        actual = layers[name](*inputs, **{} if isinstance(layers[name], Linear) else kwargs).to(wanted)
        squares[name][0] += (actual - wanted).norm().item() ** 2
        squares[name][1] += wanted.norm().item() ** 2

    _observe(original, {name: modules[name] for name in layers}, samples, observer)
    if not squares:
        raise Error("gemm8.compare: samples is empty, or reaches no quantised layer. Use real inputs.")
    errors = {name: math.sqrt(error / size) if size else error and math.inf for name, (error, size) in squares.items()}
    return dict(sorted(errors.items(), key=lambda item: -math.inf if math.isnan(item[1]) else -item[1]))
