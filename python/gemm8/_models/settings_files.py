"""A checkpoint's config.json and generation_config.json. transformers' own errors about them name no file."""

import copy
import re
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers

from gemm8._checkpoints.files import read_json, refusal
from gemm8._checkpoints.formats import without_format

_QUOTED = re.compile(r"[-+]?\d+\.?\d*(e[-+]?\d+)?|true|false", re.IGNORECASE)
_TEXTS = ("transformers_version", "stop_strings")


def read_config(file: Path, options: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """The model's class, its config, and the options that are not settings of that config."""
    settings = without_format(read_json(file))  # or transformers would bring its own quantiser
    names = settings.get("architectures")
    name = names[0] if isinstance(names, list) and names else names
    model_class: Any = getattr(transformers, name, None) if isinstance(name, str) else None
    if not (isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)):
        raise refusal(
            file,
            f"architectures is {names!r}, which names no model in transformers {transformers.__version__}. "
            "Code from a checkpoint is never run.",
        )
    options = dict(options)
    given = options.pop("config", None)
    try:
        if given is not None:
            settings = without_format(given.to_dict())
        config, options = model_class.config_class.from_dict(settings, return_unused_kwargs=True, **options)  # type: ignore[union-attr]
    except Exception as error:  # Its validators' failures share no base class.
        raise refusal(file, f"transformers refuses it: {error}") from error
    config._attn_implementation = config._experts_implementation = None  # They could name code to download and run.
    return model_class, config, options


def check_buildable(file: Path, model_class: Any, config: Any) -> None:
    try:
        with torch.device("meta"):
            model_class(copy.deepcopy(config))
    except Exception as error:  # An unknown activation is a KeyError, a size of 0 a ZeroDivisionError, and so on.
        raise refusal(file, f"transformers cannot build a {model_class.__name__} from it: {error!r}") from error


def read_generation_config(file: Path) -> Any:
    """A model with no generation_config.json keeps such settings in its config.json."""
    settings = read_json(file)
    defaults = transformers.GenerationConfig.from_dict({})
    known = {name: settings[name] for name in vars(defaults) if name in settings}
    quoted = [
        f"{name} is {value!r}"
        for name, value in known.items()
        if name not in _TEXTS and isinstance(value, str) and _QUOTED.fullmatch(value.strip())
    ]
    advice = f"{' and '.join(quoted)}, which is text. Remove the quotes." if quoted else ""
    try:
        if file.name == "config.json":
            config = transformers.GenerationConfig.from_model_config(settings)
        else:
            config = transformers.GenerationConfig.from_dict(settings)
    except Exception as error:  # It compares and iterates over the values as they come.
        raise refusal(file, advice or f"transformers refuses it: {error!r}") from error
    if advice:  # The model itself runs, but `generate` would fail or misread it.
        warnings.warn(f"gemm8.from_pretrained: {file}: {advice}", stacklevel=3)
    return config
