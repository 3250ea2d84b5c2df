"""The published formats' settings: what each says about a layer that is stored in 8 bits.

Their lists of skipped layers are never read. They come under four names with four matching rules, while a tensor's type
leaves no doubt.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from gemm8._models.files import read_json, refusal
from gemm8._models.scheme import GROUP
from gemm8._ops.quantize import Scaling

_Settings = dict[str, Any]
_Names = tuple[str, str]  # a layer's, in the model and in the files


@dataclass(frozen=True)
class Recipe:
    scaling: Scaling
    inputs: Scaling | Literal["static"] | None
    static_if_stored: bool = False
    power_of_two: bool = False
    amax_limit: float | None = None


class _UnsupportedError(Exception):
    pass


@dataclass(frozen=True)
class Format:
    file: Path
    settings: _Settings

    def recipe(self, layer: str, tensor: str) -> Recipe:
        """For the layer with this name in the model, whose weight has that name in the files."""
        try:
            reader = _READERS[self.settings["quant_method"]]
            return reader(self.settings, (layer, tensor.removesuffix(".weight")))
        except _UnsupportedError as error:
            raise refusal(self.file, f"{tensor} cannot be loaded: {error}") from None
        except (AttributeError, KeyError, TypeError, re.error) as error:
            raise refusal(self.file, f"the settings for {tensor} are malformed: {error!r}.") from error


def find_format(folder: Path, config: _Settings) -> Format | None:
    file, settings = folder / "config.json", config.get("quantization_config")
    if settings is None and (folder / "hf_quant_config.json").exists():
        file = folder / "hf_quant_config.json"
        settings = {**read_json(file), "quant_method": "modelopt"}
    if settings is None:
        return None
    if not isinstance(settings, dict):
        raise refusal(file, f"quantization_config is {settings!r}, not an object.")
    try:
        _expect(settings, "quant_method", *_READERS)
    except _UnsupportedError as error:
        raise refusal(file, str(error)) from None
    return Format(file, settings)


def _expect(settings: _Settings, key: str, *choices: Any) -> Any:
    value = settings.get(key)
    if value not in choices:
        known = ", ".join(repr(choice) for choice in choices if choice is not None) or "only checkpoints without it"
        raise _UnsupportedError(f"{key} is {value!r}, but gemm8 reads {known}.")
    return value


def _option(settings: _Settings, key: str, meanings: dict[Any, Any]) -> Any:
    return meanings[_expect(settings, key, *meanings)]


def _fp8(settings: _Settings, names: _Names) -> Recipe:
    static = _expect(settings, "activation_scheme", None, "dynamic", "static") == "static"
    if _expect(settings, "weight_block_size", None, [GROUP, GROUP]) is None:
        return Recipe("tensor", "static" if static else "row", static_if_stored=True)
    if static:
        return Recipe("block", "static")
    return Recipe("block", "group", power_of_two=_expect(settings, "scale_fmt", None, "float", "ue8m0") == "ue8m0")


def _fbgemm(settings: _Settings, names: _Names) -> Recipe:
    limit = settings.get("activation_scale_ub", 1200.0)
    if limit is not None and not (isinstance(limit, (int, float)) and 0 < limit < math.inf):
        raise _UnsupportedError(f"activation_scale_ub is {limit!r}. Use a finite number above 0.")
    return Recipe("row", "row", amax_limit=None if limit is None else float(limit))


def _modelopt(settings: _Settings, names: _Names) -> Recipe:
    recipes = {
        "FP8": Recipe("tensor", "static"),
        "FP8_PER_CHANNEL_PER_TOKEN": Recipe("row", "row"),
        "FP8_PB_WO": Recipe("block", None),
    }
    algorithm = settings.get("quantization", settings).get("quant_algo")
    recipe: Recipe = _option({"quant_algo": algorithm and algorithm.upper()}, "quant_algo", recipes)
    return recipe


def _compressed_tensors(settings: _Settings, names: _Names) -> Recipe:
    if settings.get("transform_config"):
        raise _UnsupportedError("transform_config rotates the layers' inputs, which gemm8 does not do.")
    _expect(settings.get("sparsity_config") or {}, "format", None, "dense")
    group = _config_group(settings["config_groups"], names)
    weights, inputs = group["weights"], group.get("input_activations")
    scaling = _strategy(weights, {"tensor": "tensor", "channel": "row", "group": "group", "block": "block"})
    _expect(weights, "actorder", None, False, "weight", "static")
    if not inputs:
        return Recipe(scaling, None)
    _expect(inputs, "type", weights.get("type"))
    if not inputs.get("dynamic"):
        _strategy(inputs, {"tensor": "tensor"})
        return Recipe(scaling, "static")
    return Recipe(scaling, _strategy(inputs, {"tensor": "tensor", "token": "row", "group": "group"}))


def _config_group(groups: dict[str, _Settings], names: _Names) -> _Settings:
    """A layer's own name comes first, then a pattern, then its class."""
    rules: list[Callable[[str], object]] = [
        lambda target: target in names,
        lambda target: target.startswith("re:") and any(re.match(target[3:], name) for name in names),
        lambda target: target in ("Linear", "Conv1D"),
    ]
    for matches in rules:
        for group in groups.values():
            if any(map(matches, group["targets"])):
                return group
    raise _UnsupportedError(f"none of the config_groups has {names[0]} among its targets.")


def _strategy(arguments: _Settings, scalings: dict[str, Scaling]) -> Scaling:
    _expect(arguments, "num_bits", 8, None)
    _expect(arguments, "symmetric", True, None)
    scaling: Scaling = _option(arguments, "strategy", scalings)
    if scaling == "group":
        _expect(arguments, "group_size", GROUP)
    if scaling == "block":
        _expect(arguments, "block_structure", [GROUP, GROUP], f"{GROUP}x{GROUP}")
    return scaling


_READERS = {"fp8": _fp8, "compressed-tensors": _compressed_tensors, "fbgemm_fp8": _fbgemm, "modelopt": _modelopt}
