"""Finds a checkpoint's format among the published ones, and chooses one to save in.

Their lists of skipped layers are never read. They come under four names with four matching rules, while a tensor's type
leaves no doubt.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gemm8._checkpoints import awq, compressed_packing, compressed_tensors, fbgemm, fp8, gptq, modelopt, mxfp4
from gemm8._checkpoints.files import read_json, refusal
from gemm8._checkpoints.packed import Packed, Tensors
from gemm8._checkpoints.recipe import Kinds, Reader, Recipe, Settings, UnsupportedError, expect

__all__ = ["OWN_FILES", "Format", "Recipe", "describe", "find_format", "without_format"]

_KEY = "quantization_config"
_READERS = {
    "fp8": fp8.reader,
    "compressed-tensors": compressed_tensors.reader,
    "fbgemm_fp8": fbgemm.reader,
    "modelopt": modelopt.reader,
    "gptq": gptq.reader,
    "awq": awq.reader,
    "mxfp4": mxfp4.reader,
}
# Of the formats that have 4 bits, what finds such matrices among the tensors.
_FINDERS = {
    "compressed-tensors": compressed_packing.matrices,
    "modelopt": modelopt.matrices,
    "gptq": gptq.matrices,
    "awq": awq.matrices,
    "mxfp4": mxfp4.matrices,
}
# Where older exports keep their settings, and of which format each file is.
OWN_FILES = {modelopt.FILE: "modelopt", gptq.FILE: "gptq"}


@dataclass(frozen=True)
class Format:
    file: Path
    settings: Settings

    @cached_property
    def _reader(self) -> Reader:
        return _READERS[self.settings["quant_method"]](self.settings)

    def packed(self, tensors: Tensors) -> list[Packed]:
        find = _FINDERS.get(self.settings["quant_method"])
        try:
            return list(find(self.settings, tensors)) if find else []
        except UnsupportedError as error:
            raise refusal(self.file, str(error)) from None

    def recipe(self, layer: str, tensor: str) -> Recipe:
        """For the layer with this name in the model, whose weight has that name in the files."""
        try:
            return self._reader((layer, tensor.removesuffix(".weight")))
        except UnsupportedError as error:
            raise refusal(self.file, f"{tensor} cannot be loaded: {error}") from None
        except (AttributeError, KeyError, TypeError, re.error) as error:
            raise refusal(self.file, f"the settings for {tensor} are malformed: {error!r}.") from error


def find_format(folder: Path, config: Settings) -> Format | None:
    """A model of several parts may keep the settings in the config of the part that is quantised."""
    parts = [config, *(part for part in config.values() if isinstance(part, dict))]
    file, settings = folder / "config.json", next((part[_KEY] for part in parts if part.get(_KEY) is not None), None)
    for name, method in OWN_FILES.items():
        if settings is None and (folder / name).exists():
            file = folder / name
            settings = {**read_json(file), "quant_method": method}
    if settings is None:
        return None
    if not isinstance(settings, dict):
        raise refusal(file, f"{_KEY} is {settings!r}, not an object.")
    settings = {**settings, "quant_method": settings.get("quant_method") or settings.get("quant_library")}
    try:
        expect(settings, "quant_method", *_READERS)
    except UnsupportedError as error:
        raise refusal(file, str(error)) from None
    return Format(file, settings)


def without_format(config: Settings) -> Settings:
    kept = {key: value for key, value in config.items() if key != _KEY}
    return {key: without_format(value) if isinstance(value, dict) else value for key, value in kept.items()}


def describe(kinds: Kinds, others: list[str]) -> Settings:
    """The `quantization_config` of the format that holds these layers, and leaves the others in 16 bits."""
    return fp8.describe(kinds, others) or fbgemm.describe(kinds, others) or compressed_tensors.describe(kinds, others)
