"""Loads a checkpoint one layer at a time."""

import importlib.util
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from gemm8._error import Error
from gemm8._layers import InputScaling
from gemm8._models import scheme
from gemm8._models.convert import choose, finish, is_conv1d, is_plain_layer, quantize_layer
from gemm8._models.files import Stored, find_folder, list_tensors, read_json, refusal
from gemm8._models.formats import Format, find_format
from gemm8._models.stored_layer import StoredLayer, find_stored_layer, is_narrow
from gemm8._quantize import Scaling
from gemm8._skip import Skip
from gemm8.nn import Linear

if TYPE_CHECKING:
    from gemm8._models.skeleton import Skeleton

_WIDE = ("F64", "F32", "BF16", "F16")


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

    from gemm8._models.skeleton import Skeleton

    folder = find_folder(path_or_id, revision)
    published = find_format(folder, read_json(folder / "config.json"))
    tensors = list_tensors(folder)
    skeleton = Skeleton(folder, tensors)
    stored = _stored_layers(skeleton, tensors, published)
    names = list(stored or choose("from_pretrained", skeleton.model, skip, head)[0])
    if dtype is None:
        dtype = skeleton.config.dtype if skeleton.config.dtype in scheme.WIDE_DTYPES else torch.bfloat16

    with torch.inference_mode(False), torch.device("cpu"):
        model = skeleton.load({f"{name}.weight" for name in names}, dtype, attn_implementation)
        for name in tqdm(names, desc="Loading layers" if stored else "Quantising layers", unit="layer"):
            layer = model.get_submodule(name)
            if name in stored:
                Linear._take_over(layer, stored[name].read(device), stored[name].scaling, stored[name].inputs)
            else:
                source = skeleton.sources.get(f"{name}.weight")  # A tied or split weight has none of its own.
                weight = (layer.weight.detach() if source is None else source.read(device)).to(device, dtype)
                quantize_layer(layer, weight, scaling, weight_dtype, scheme.Inputs(input_scaling))
                del weight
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


def _stored_layers(
    skeleton: "Skeleton", tensors: Mapping[str, Stored], published: Format | None
) -> dict[str, StoredLayer]:
    """The layers that the files hold in 8 bits. It checks every tensor that the model takes."""
    for tensor in skeleton.reshaped:
        if is_narrow(tensor):
            raise tensor.refusal("is an 8-bit expert, or part of another stacked weight, which gemm8 does not load.")
    stored = {}
    for key, tensor in skeleton.sources.items():
        name, _, attribute = key.rpartition(".")
        module, expected = skeleton.model.get_submodule(name), skeleton.state[key]
        shape = tuple(expected.shape)
        if expected.is_floating_point() and tensor.dtype not in _WIDE:
            if not (is_narrow(tensor) and attribute == "weight" and is_plain_layer(module)):
                raise tensor.refusal(f"has type {tensor.dtype}. Only a linear layer's weight may be FP8 or int8.")
            if published is None:
                raise tensor.refusal(f"has type {tensor.dtype}, but config.json has no quantization_config.")
            _check_shape(tensor, shape[::-1] if is_conv1d(module) else shape)
            recipe = published.recipe(name, tensor.name)
            stored[name] = find_stored_layer(tensor, tensors, recipe, skeleton.config.get_text_config())
        else:
            _check_shape(tensor, shape)
    if published is not None and not stored:
        raise refusal(published.file, "it describes a quantised model, but no linear layer has an FP8 or int8 weight.")
    return stored


def _check_shape(tensor: Stored, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise tensor.refusal(f"has shape {list(tensor.shape)}, but config.json makes it {list(shape)}.")
