"""The part of loading that transformers does: the model's class, and every tensor that gemm8 does not quantise."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from gemm8._models.files import Stored, read_json, refusal


class Skeleton:
    """A model without memory, and the stored tensor for each of its own."""

    def __init__(self, folder: Path, tensors: Mapping[str, Stored]) -> None:
        self._folder = folder
        self.config, self._class = _read_config(folder / "config.json")
        try:
            with torch.device("meta"):
                self.model = self._class(self.config)
        except Exception as error:  # An unknown activation is a KeyError, a size of 0 a ZeroDivisionError, and so on.
            problem = f"transformers cannot build a {self._class.__name__} from it: {error!r}"
            raise refusal(folder / "config.json", problem) from error
        self.state: dict[str, Tensor] = self.model.state_dict()
        self.sources: dict[str, Stored] = {}  # by the model's name for it
        self.reshaped: dict[str, list[Stored]] = {}  # those that transformers stacks or splits, such as experts

        transforms = get_model_conversion_mapping(self.model)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        prefix = self.model.base_model_prefix
        for tensor in tensors.values():
            name, converter = rename_source_key(tensor.name, renamings, converters, prefix, self.state)
            if name in self.state and converter is not None:
                self.reshaped.setdefault(name, []).append(tensor)
            elif name in self.state or tensor.name in self.state:
                self.sources[name if name in self.state else tensor.name] = tensor

    def load(self, left_out: set[str], dtype: torch.dtype, attention: str | None) -> Any:
        """The model on the CPU. The tensors that are left out get a stand-in of one element."""
        state = {tensor.name: tensor.read() for name, tensor in self.sources.items() if name not in left_out}
        for name in self.reshaped.keys() - left_out:
            state |= {tensor.name: tensor.read() for tensor in self.reshaped[name]}
        for name in left_out:
            key = self.sources[name].name if name in self.sources else name
            state[key] = torch.zeros((), dtype=dtype).expand(self.state[name].shape)

        model, report = self._class.from_pretrained(
            None,
            config=self.config,
            state_dict=state,
            dtype=dtype,
            attn_implementation=attention,
            output_loading_info=True,
        )
        if missing := sorted(report["missing_keys"]):
            others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise refusal(self._folder, f"its files lack {missing[0]}{others}, which {type(model).__name__} needs.")
        generation = self._folder / "generation_config.json"
        if model.can_generate() and generation.exists():
            model.generation_config = transformers.GenerationConfig.from_dict(read_json(generation))
        return model


def _read_config(file: Path) -> tuple[Any, Any]:
    settings = read_json(file)
    settings.pop("quantization_config", None)  # or transformers would bring its own quantiser
    names = settings.get("architectures")
    name = names[0] if isinstance(names, list) and names else names
    model_class = getattr(transformers, name, None) if isinstance(name, str) else None
    if not (isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)):
        raise refusal(
            file,
            f"architectures is {names!r}, which names no model in transformers {transformers.__version__}. "
            "Code from a checkpoint is never run.",
        )
    try:
        config = model_class.config_class.from_dict(settings)  # type: ignore[union-attr]
    except Exception as error:  # Its validators' failures share no base class.
        raise refusal(file, f"transformers refuses it: {error}") from error
    config._attn_implementation = config._experts_implementation = None  # They could name code to download and run.
    return config, model_class
