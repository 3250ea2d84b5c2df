"""Loads a checkpoint one layer at a time."""

import importlib.util
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from gemm8._error import Error
from gemm8._models import experts, scheme
from gemm8._models.classes import is_plain_experts
from gemm8._models.convert import choose, finish, quantize_experts, quantize_layer
from gemm8._models.files import find_folder, list_tensors, read_json
from gemm8._models.formats import find_format
from gemm8._ops.layers import InputScaling
from gemm8._ops.quantize import Scaling
from gemm8._skip import Skip


def from_pretrained(
    path_or_id: str | os.PathLike[str],
    scaling: Scaling = "row",
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    weight_dtype: torch.dtype = torch.float8_e4m3fn,
    input_scaling: InputScaling = "auto",
    skip: Skip = (),
    head: bool = False,
    fuse: bool = True,
    revision: str | None = None,
    attn_implementation: str | None = None,
) -> Any:
    """A transformers model with `gemm8.nn.Linear` layers, from a folder or the Hugging Face hub.

    A quantised checkpoint keeps its own bytes, scales and choice of layers. Any other is quantised as it loads, by
    `scaling`, `weight_dtype`, `input_scaling`, `skip` and `head`, which are those of `convert`.

    Args:
        device: By default the current CUDA device, else the CPU.
        dtype: Of activations, and the tensors that are not quantised. By default the checkpoint's, else bfloat16.
        fuse: As in `convert`.
        revision: A branch, tag or commit on the hub.
        attn_implementation: As in transformers.
    """
    scheme.check_options("from_pretrained", scaling, weight_dtype, input_scaling)
    scheme.check_choice("from_pretrained", "dtype", dtype, (*scheme.WIDE_DTYPES, None))
    device = _resolve(device)
    if importlib.util.find_spec("transformers") is None:
        raise Error("gemm8.from_pretrained: transformers is not installed. Install gemm8[transformers].")
    from tqdm.auto import tqdm

    from gemm8._models.contents import Contents
    from gemm8._models.skeleton import Skeleton

    folder = find_folder(path_or_id, revision)
    published = find_format(folder, read_json(folder / "config.json"))
    tensors = list_tensors(folder)
    skeleton = Skeleton(folder, tensors)
    contents = Contents(folder, skeleton, tensors, published)
    stored = contents.quantized
    names = list(stored or choose("from_pretrained", skeleton.model, skip, head)[0])
    if dtype is None:
        dtype = skeleton.config.dtype if skeleton.config.dtype in scheme.WIDE_DTYPES else torch.bfloat16

    def read(name: str, attribute: str) -> Tensor:
        source = skeleton.sources.get(f"{name}.{attribute}")  # A tied or split weight has none of its own.
        weight: Tensor = model.get_parameter(f"{name}.{attribute}").detach() if source is None else source.read(device)
        return weight.to(device, dtype)

    def read_experts(name: str) -> Mapping[str, Iterable[Tensor]]:
        if name not in contents.wide_experts:
            return experts.split(read(name, "gate_up_proj"), read(name, "down_proj"))
        return {
            part: (each.read(device).to(dtype) for each in files) for part, files in contents.wide_experts[name].items()
        }

    left_out = {f"{name}.{each}" for name in names for each in ("weight", "gate_up_proj", "down_proj")}
    left_out &= skeleton.sources.keys() | {key for key in skeleton.reshaped if not key.endswith(".weight")}
    options = scaling, weight_dtype, scheme.Inputs(input_scaling)
    with torch.inference_mode(False), torch.device("cpu"):
        model = skeleton.load(left_out, dtype, attn_implementation)
        for name in tqdm(names, desc="Loading layers" if stored else "Quantising layers", unit="layer"):
            module = model.get_submodule(name)
            if name in stored:
                stored[name].read_into(module, device)
            elif is_plain_experts(module):
                quantize_experts(module, read_experts(name), *options)
            else:
                quantize_layer(module, read(name, "weight"), *options)
        model.to(device)
    model.name_or_path = model.config.name_or_path = os.fspath(path_or_id)
    finish(model, fuse)
    return model


def _resolve(device: torch.device | str | int | None) -> torch.device:
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError):
        resolved = torch.device("meta")
    if resolved.type == "cpu" or (resolved.type == "cuda" and (resolved.index or 0) < torch.cuda.device_count()):
        return resolved
    raise Error(f"gemm8.from_pretrained: device is {device!r}. Use 'cpu', or a CUDA device that PyTorch finds.")
