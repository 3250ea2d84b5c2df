"""One model's way from its files to its quantised layers, while transformers loads it.

The layers keep their own classes and empty weights until transformers has initialised and tied the model, since that
code reads and writes them. Their new weights wait here meanwhile, each on its final device.
"""

import dataclasses
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gemm8._checkpoints.files import list_tensors, read_json, refusal
from gemm8._checkpoints.formats import find_format
from gemm8._models.choice import choose
from gemm8._models.contents import Contents
from gemm8._models.naming import Naming
from gemm8._models.options import Options
from gemm8._models.replace import Parts, parameters_of, quantize_parameter, replace
from gemm8._models.report import some_of
from gemm8._modules import scheme
from gemm8._modules.frozen import buffers_of

_UNUSED_SHOWN = 20


class Loading:
    def __init__(
        self,
        function: str,
        model: Any,
        options: Options,
        files: Sequence[Path],
        transforms: Sequence[Any],
        place: Callable[[str], Any],
    ) -> None:
        """`place` gives the device of a tensor, or "disk"."""
        self._function, self._model, self._options, self._place = function, model, options, place
        self._naming = Naming(model, transforms)
        self.folder = files[0].parent if files else Path(model.name_or_path or "")
        self._tensors = list_tensors(file for file in files if file.suffix == ".safetensors")
        config = self.folder / "config.json"
        published = find_format(self.folder, read_json(config)) if files and config.exists() else None
        self._contents = Contents(model, self._naming, self._tensors, published)
        self._stored = self._contents.quantized

        self.layers, self.skipped = self._choose()
        self.parameters = {f"{name}.{each}" for name, layer in self.layers.items() for each in parameters_of(layer)}
        self._ready: dict[str, dict[str, scheme.FrozenWeight]] = defaultdict(dict)
        self._aliases: dict[Any, list[str]] = defaultdict(list)
        for name, module in model.named_modules(remove_duplicate=False):
            self._aliases[module].append(name)

        # Each stored tensor is claimed for a parameter of the first layer that needs it, and any others are read then.
        self._claims: dict[str, str] = {}
        self._together: dict[str, dict[str, None]] = defaultdict(dict)
        for name, assembly in self._stored.items():
            target = f"{name}.{parameters_of(self.layers[name])[0]}"
            for tensor in (each for matrix in assembly.matrices for each in (matrix.weight, *matrix.beside)):
                self._together[self._claims.setdefault(self._contents.renamed[tensor.name], target)][name] = None

        # With room for the finest scales.
        is_narrow = published is None and scheme.has_four_bits(options.weight_dtype)
        is_narrow |= bool(self._stored) and all(each.matrices[0].recipe.four_bits for each in self._stored.values())
        self.bytes_per_weight = 1 / 2 + 3 / 32 if is_narrow else 1 + 4 / 128

        # A weight that is stored in 8 bits is tied to nothing. One in 16 bits is quantised once it has been tied.
        ties = model.all_tied_weights_keys
        for pair in list(ties.items()):
            if self._stored and self.parameters.intersection(pair):
                del ties[pair[0]]
        self._tied = {name for pair in ties.items() for name in pair}

    def _choose(self) -> tuple[dict[str, Any], dict[str, str]]:
        """A quantised checkpoint has made the choice already."""
        if not self._stored:
            return choose(self._function, self._model, self._options.skip, self._options.head, ("meta",))
        if ignored := self._options._choices_made():
            warnings.warn(
                f"gemm8.{self._function}: {self.folder} is quantised already and keeps its own scheme and choice of "
                f"layers, so gemm8 ignores {', '.join(ignored)}. Leave that unset, or load a 16-bit checkpoint.",
                stacklevel=2,
            )
        possible, skipped = choose(self._function, self._model, (), True, ("meta",))
        skipped |= dict.fromkeys(possible, "the checkpoint has it in 16 bits")
        modules = self._model.named_modules(remove_duplicate=False)
        layers = {name: module for name, module in modules if name in self._stored}
        return layers, {name: reason for name, reason in skipped.items() if name not in layers}

    def claim(self, renamed: str) -> str | None:
        """The parameter under which `take` wants this tensor, if it does."""
        if self._stored:
            return self._claims.get(renamed)
        target = self._naming.route(renamed).target
        return target if target in self.parameters and target not in self._tied else None

    def take(self, target: str, sources: Mapping[str, Any], missing: set[str]) -> dict[str, Tensor]:
        """Makes the quantised weights of some claimed tensors. Returns what is left for transformers to place."""
        left: dict[str, Tensor] = {}
        parts: Parts
        if self._stored:
            for name in self._together[target]:
                if name not in self._ready:
                    parts = self._stored[name].read(self._device(name))
                    left |= self._keep(name, parameters_of(self.layers[name]), parts, missing)
            return left
        for key, value in self._wide(target, sources).items():
            name, _, parameter = key.rpartition(".")
            self._check_shape(key, value)
            value = value.to(self._dtype(key))
            if key in self.parameters:
                parts = quantize_parameter(self.layers[name], parameter, value, self._options, self._device(name))
                left |= self._keep(name, [parameter], parts, missing)
            else:
                left[key] = value.to(self._device(name))
        return left

    def _wide(self, target: str, sources: Mapping[str, Any]) -> dict[str, Tensor]:
        """Reads them on the CPU, so that the device holds one 16-bit matrix at a time."""
        reads = {name: self._tensors[name].read if name in self._tensors else read for name, read in sources.items()}
        routes = {name: self._naming.route(self._naming.renamed(name)) for name in sources}
        first = next(iter(sources))
        if routes[first].converter is None:
            return {target: reads[first]()}
        try:
            return self._naming.converted({name: (routes[name], reads[name]) for name in sources})
        except (IndexError, KeyError, RuntimeError, ValueError) as error:
            raise refusal(self.folder, f"{first} and its kin cannot be made into {target}: {error!r}") from error

    def _keep(self, name: str, parameters: Sequence[str], parts: Parts, missing: set[str]) -> dict[str, Tensor]:
        """Returns the tensors that transformers is to write to disk, under their names in `state_dict`."""
        layer = self.layers[name]
        for parameter in parameters:
            getattr(layer, parameter)._is_hf_initialized = True
            missing.difference_update(f"{alias}.{parameter}" for alias in self._aliases[layer])
        self._ready[name] |= parts
        offloaded: dict[str, Tensor] = {}
        for part, (weight, _, inputs) in parts.items() if self._place(f"{name}.") == "disk" else ():
            prefix = name if part == "weight" else f"{name}.{part}"
            for member, tensor in buffers_of(weight, inputs).items():
                if tensor is not None:
                    offloaded[f"{prefix}.{member.removesuffix('_data')}"] = tensor.contiguous()
            if inputs.scale is not None:
                offloaded[f"{prefix}.input_scale"] = inputs.scale.reshape(1)
            # accelerate refuses a buffer on the meta device until the layer has told its hook about it.
            stand_in = weight.data.new_empty(()).expand(weight.data.shape)
            self._ready[name][part] = parts[part]._replace(weight=dataclasses.replace(weight, data=stand_in))
        return offloaded

    def _device(self, layer: str) -> Any:
        place = self._place(f"{layer}.")
        return "cpu" if place == "disk" else place

    def _dtype(self, key: str) -> torch.dtype:
        """A model may keep some modules in float32."""
        plan = self._model._get_dtype_plan(self._model.config.dtype)
        matches = (dtype for pattern, dtype in plan.items() if re.search(pattern.replace("*", ".*"), key))
        return next(matches, self._naming.state[key].dtype)

    def _check_shape(self, key: str, value: Tensor) -> None:
        """transformers checks none for a quantiser."""
        if value.shape != (expected := self._naming.state[key].shape):
            problem = f"its files make {key} {list(value.shape)}, but config.json makes it {list(expected)}."
            raise refusal(self.folder, problem)

    def replace_layers(self) -> None:
        for key, value in self._model.state_dict().items():
            if key in self._naming.state and isinstance(value, Tensor):
                self._check_shape(key, value)
        for layer, name in {layer: name for name, layer in self.layers.items()}.items():
            parts = self._ready.pop(name, {})
            for parameter in parameters_of(layer):
                key, value = f"{name}.{parameter}", getattr(layer, parameter)
                if not value.is_meta and not self._stored:  # It was tied, split from another, or initialised.
                    parts |= quantize_parameter(layer, parameter, value, self._options, self._device(name))
                elif parts:  # The layer takes the type of its real values from this.
                    value.data = value.data.to(self._dtype(key))
            if parts:
                replace(layer, parts)
            else:
                del self.layers[name]
                self.skipped[name] = "transformers offloaded it to disk before gemm8 saw it"

    def close(self) -> None:
        """Lets go of the files. An adapter that transformers then loads by the same rules is not claimed."""
        self._stored, self._claims, self.parameters = {}, {}, set()
        del self._tensors, self._contents

    def name_unused(self, unexpected: set[str]) -> None:
        if not unexpected:
            return
        stored = {self._naming.route(renamed).target: name for name, renamed in self._contents.renamed.items()}
        names = some_of(sorted(stored.get(key, key) for key in unexpected), _UNUSED_SHOWN)
        model = type(self._model).__name__
        message = f"gemm8.{self._function}: {self.folder} holds tensors that {model} does not use: {names}."
        warnings.warn(message, stacklevel=2)
