"""Makes `save_pretrained` write a published format, whole or not at all."""

import functools
import inspect
import uuid
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange
from transformers.quantizers.base import HfQuantizer

from gemm8._checkpoints.files import SAVE_ID
from gemm8._checkpoints.whole_save import replacing
from gemm8._error import Error
from gemm8._models.export import export
from gemm8._models.naming import stacks_experts
from gemm8._modules.frozen import Frozen
from gemm8._modules.linear import Linear

_original_format = ContextVar("original_format", default=False)


class Saver(HfQuantizer):
    """`save_pretrained` asks a model's quantiser for the tensors, and then writes the config. Pickles name it."""

    is_compileable = True
    is_trainable = True

    def __init__(self) -> None:
        super().__init__(None)  # type: ignore[arg-type]

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if not _saves_8_bits(model):
            return None, {}
        transforms = _transforms(model) if _original_format.get() else []
        with torch.device("cpu"):
            state, model.config.quantization_config = export(model, transforms)
        return state, {SAVE_ID: uuid.uuid4().hex}


def _saves_8_bits(model: Any) -> bool:
    """Of a model with an adapter, transformers saves only that."""
    adapted = getattr(model, "_hf_peft_config_loaded", False)
    return not adapted and any(isinstance(module, Frozen) for module in model.modules())


def _transforms(model: Any) -> list[Any]:
    """The rules that the model was loaded by. Experts get their architecture's names even if they came stacked."""
    known = [
        each for each in get_model_conversion_mapping(model, add_legacy=False) if not isinstance(each, PrefixChange)
    ]
    used = getattr(model, "_weight_conversions", None)
    if used is None:
        return known
    has_experts = any(isinstance(module, Frozen) and module.weight_data.dim() == 3 for module in model.modules())
    if has_experts and any(map(stacks_experts, known)) and not any(map(stacks_experts, used)):
        return known
    return list(used)


def make_savable(model: Any) -> None:
    model.hf_quantizer = Saver()
    model.config._is_quantized = True  # Some parents then call a layer, where they would multiply by its weight.
    if isinstance(model.get_output_embeddings(), Linear):
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)


_transformers_save = PreTrainedModel.save_pretrained


@functools.wraps(_transformers_save)
def _save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
    if not (isinstance(getattr(self, "hf_quantizer", None), Saver) and _saves_8_bits(self)):
        return _transformers_save(self, *args, **kwargs)
    given = inspect.signature(_transformers_save).bind(self, *args, **kwargs).arguments
    options = given.pop("kwargs", {}) | {name: value for name, value in given.items() if name != "self"}
    folder = Path(options.pop("save_directory"))
    if folder.is_file():
        raise Error(f"gemm8: save_pretrained was given {folder}, which is a file. Name a folder.")
    if options.get("push_to_hub"):
        options.setdefault("repo_id", folder.name)
    # The tensors that transformers gets have their stored names already.
    token = _original_format.set(options.get("save_original_format", True))
    options["save_original_format"] = False
    try:
        if not self.should_save_on_this_rank(options.get("is_main_process", True)):
            return _transformers_save(self, folder, **options)
        with replacing(folder, options.get("variant")) as staging:
            return _transformers_save(self, staging, **options)
    finally:
        _original_format.reset(token)


# A quantiser is never told the folder. A subclass would change the model's type, and a method on the model itself would
# make a cycle that keeps its memory after `del`. So the base class's is wrapped, and other models pass through it.
PreTrainedModel.save_pretrained = _save_pretrained  # type: ignore[method-assign]
