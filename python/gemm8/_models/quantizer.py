"""The quantiser that transformers calls while it loads a model."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import WeightConverter, WeightTransform
from transformers.integrations.accelerate import get_device
from transformers.quantizers import auto
from transformers.quantizers.base import HfQuantizer

from gemm8._checkpoints.files import refusal
from gemm8._error import Error
from gemm8._models.convert import finish
from gemm8._models.loading import Loading
from gemm8._models.report import some_of
from gemm8._models.samples import calibrate
from gemm8._modules.linear import Linear

_PATTERN = "gemm8_claims_this"


class Quantizer(HfQuantizer):
    is_compileable = True
    is_trainable = True

    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        # With `pre_quantized`, transformers would read all tensors at once, and not cast those that it renames.
        super().__init__(quantization_config, pre_quantized=False)
        self._options = quantization_config
        self._device_map: Any = None

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        """It is called again once transformers has worked out a map such as "auto"."""
        self._device_map = device_map

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **kwargs: Any) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise Error(f"gemm8.{self._options._function}: quantised layers cannot be sharded. Use device_map instead.")
        self._model, self._files = model, [Path(file) for file in checkpoint_files or self._options._files]

    def update_weight_conversions(self, weight_conversions: list[Any], *args: Any, **kwargs: Any) -> list[Any]:
        model = vars(self).pop("_model", None)
        if model is None:  # Someone asks for the rules of a model that has been loaded.
            return weight_conversions
        options = self._options
        with torch.device("cpu"):
            self._loading = Loading(options._function, model, options, self._files, weight_conversions, self._place)

        # The layers must change after transformers has tied the weights, and before accelerate hooks them. No hook of
        # a quantiser's is called in between, or told what was missing, but this method of the model is.
        def after_tying(loading_info: Any) -> None:
            del model._adjust_missing_and_unexpected_keys
            model._adjust_missing_and_unexpected_keys(loading_info)
            self._check_and_replace(model, loading_info)

        model._adjust_missing_and_unexpected_keys = after_tying
        return [_Claims(self._loading), *weight_conversions]

    def _place(self, name: str) -> Any:
        return self._options._device if self._device_map is None else get_device(self._device_map, name)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if param_name not in self._loading.parameters:
            return param.element_size()
        return self._loading.bytes_per_weight

    def _check_and_replace(self, model: Any, loading_info: Any) -> None:
        loading = self._loading
        if self._options._needs_every_tensor and loading_info.missing_keys:
            missing = some_of(sorted(loading_info.missing_keys), 1)
            raise refusal(loading.folder, f"its files lack {missing}, which {type(model).__name__} needs.")
        loading.name_unused(loading_info.unexpected_keys)
        loading.replace_layers()

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        options, loading = self._options, vars(self).pop("_loading")
        layers, skipped = loading.layers, loading.skipped
        loading.close()
        # The model is now what `convert` would have made. transformers refuses `.half()` to those that it marks.
        self.remove_quantization_config(model)  # type: ignore[no-untyped-call]
        if self._device_map is None:
            _move(model, options._device)
        if options.samples is not None:
            _calibrate(model, {name: each for name, each in layers.items() if isinstance(each, Linear)}, options)
        finish(model, options, layers, skipped)
        return model


class _Claims(WeightConverter):
    """Goes before the model's own converters, and hands `Loading` the tensors that it claims.

    It must be a converter: for a layer on disk, transformers would otherwise read the original file on each call.
    """

    def __init__(self, loading: Loading) -> None:
        WeightTransform.__init__(self, _PATTERN, _PATTERN)
        self.operations, self.force_cpu = [], False
        self._loading = loading
        self._sources: dict[str, Any] = {}

    def __deepcopy__(self, memo: object) -> "_Claims":
        return _Claims(self._loading)

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        target = self._loading.claim(source_key)
        return (source_key, None) if target is None else (target, _PATTERN)

    def add_tensor(self, target_key: str, source_key: str, source_pattern: str, future: Any) -> None:
        self._sources[source_key] = future

    def convert(self, layer_name: str, *args: Any, loading_info: Any = None, **kwargs: Any) -> Any:
        sources, self._sources = self._sources, {}
        return self._loading.take(layer_name, sources, loading_info.missing_keys)


def _move(model: Any, device: torch.device | str) -> None:
    model.to(device)
    if torch.device(device).type == "cpu":  # transformers maps the files, which may be overwritten or unaligned.
        for tensor in model.parameters():
            tensor.data = tensor.data.clone()


def _calibrate(model: Any, layers: dict[str, Linear], options: Any) -> None:
    """No 16-bit model exists, so the weights are rounded already. The inputs are not, for as long as this takes."""
    scalings = {name: layer.input_scaling for name, layer in layers.items()}
    for layer in layers.values():
        layer.input_scaling = None
    dtypes = {name: layer.weight_data.dtype for name, layer in layers.items()}
    static = calibrate(options._function, model, dtypes, options.samples, options.margin)
    for name, layer in layers.items():
        layer.input_scaling = scalings[name]
        if name in static:
            layer._make_static(static[name])


def register(method: str) -> None:
    if method not in auto.AUTO_QUANTIZER_MAPPING:
        auto.register_quantizer(method)(Quantizer)
