"""`from_pretrained`: transformers' own, for the class that a checkpoint names and with gemm8's quantiser."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from gemm8._checkpoints import formats
from gemm8._checkpoints.files import list_tensors, read_json, refusal, weight_files, weight_names
from gemm8._checkpoints.whole_save import finish_save
from gemm8._error import Error
from gemm8._models.config import Gemm8Config
from gemm8._models.options import Samples
from gemm8._models.report import Report
from gemm8._modules import scheme
from gemm8._modules.skip import Skip
from gemm8._ops.layers import InputScaling
from gemm8._ops.quantize import Scaling

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


class _Request(Gemm8Config):
    _function = "from_pretrained"
    _needs_every_tensor = True


def from_pretrained(
    path_or_id: str | os.PathLike[str],
    scaling: Scaling | None = None,
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    weight_dtype: torch.dtype = torch.float8_e4m3fn,
    input_scaling: InputScaling = "auto",
    skip: Skip = (),
    head: bool = False,
    fuse: bool = True,
    revision: str | None = None,
    attn_implementation: str | None = None,
    samples: Samples | None = None,
    margin: float = 1.0,
    report: Callable[[Report], object] | None = None,
    group_size: int | None = None,
    **options: Any,
) -> Any:
    """A transformers model with `gemm8.nn.Linear` layers, from a folder or the Hugging Face hub.

    A quantised checkpoint keeps its own bytes, scales and choice of layers. Any other is quantised as it loads, by
    `scaling`, `weight_dtype`, `group_size`, `input_scaling`, `skip` and `head`, which are those of `convert`. A
    warning names those that are set for a quantised checkpoint.

    Args:
        device: By default the current CUDA device, else the CPU.
        dtype: Of activations, and the tensors that are not quantised. By default, or with "auto", the checkpoint's,
            else bfloat16.
        fuse, samples, margin, report: As in `convert`.
        revision: A branch, tag or commit on the hub.
        attn_implementation: As in transformers.
        options: For transformers' `from_pretrained`, such as `device_map`, `token`, `subfolder` and `cache_dir`.
    """
    request = _Request(
        scaling,
        weight_dtype=weight_dtype,
        input_scaling=input_scaling,
        samples=samples,
        margin=margin,
        skip=skip,
        head=head,
        fuse=fuse,
        report=report,
        group_size=group_size,
    )
    from gemm8._models import settings_files  # It imports transformers.

    dtype = options.pop("torch_dtype", dtype)
    dtype = None if dtype == "auto" else getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    scheme.check_choice("from_pretrained", "dtype", dtype, (*scheme.WIDE_DTYPES, None))
    if "quantization_config" in options:
        raise Error("gemm8.from_pretrained: quantization_config is given. Pass its settings as arguments instead.")
    if device is not None and options.get("device_map") is not None:
        raise Error("gemm8.from_pretrained: device and device_map are both given. Leave one of them unset.")
    vars(request)["_device"] = _resolve(device)

    options |= {} if revision is None else {"revision": revision}
    hub = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
    source, folder = _find(path_or_id, hub, options.get("variant"))
    implementations = {"attn_implementation": attn_implementation}
    implementations["experts_implementation"] = options.pop("experts_implementation", None)
    model_class, config, options = settings_files.read_config(folder / "config.json", options)
    settings_files.check_buildable(folder / "config.json", model_class, config)
    if model_class.can_generate() and options.get("generation_config") is None:
        name = "generation_config.json" if (folder / "generation_config.json").exists() else "config.json"
        options["generation_config"] = settings_files.read_generation_config(folder / name)
    if isinstance(source, Path):
        files = weight_files(folder, options.get("variant"))
        if not _transformers_finds(files, options.get("variant")):
            tensors = list_tensors(files).values()
            source, options["state_dict"] = None, {each.name: each.opened.get_slice(each.name) for each in tensors}
            vars(request)["_files"] = files

    options |= {"dtype": dtype or (config.dtype if config.dtype in scheme.WIDE_DTYPES else torch.bfloat16)}
    options |= {"config": config, "quantization_config": request, "use_safetensors": True}
    with torch.inference_mode(False), torch.device("cpu"):
        result = model_class.from_pretrained(source, **options | hub | implementations)
    model = result[0] if options.get("output_loading_info") else result
    model.name_or_path = model.config.name_or_path = os.fspath(path_or_id)
    return result


def _find(path_or_id: str | os.PathLike[str], hub: dict[str, Any], variant: str | None) -> tuple[Any, Path]:
    """A local path or else a name on the hub, and the folder that holds the model's settings."""
    from transformers.utils.hub import cached_file

    path = Path(path_or_id).expanduser()
    if path.is_dir():
        folder = path / (hub.get("subfolder") or "")
        try:
            finish_save(folder)
        except (OSError, TypeError, ValueError) as error:
            raise refusal(folder, f"a save into it was cut short, and cannot be finished: {error}") from error
        return path, folder
    if path.exists():
        raise refusal(path, "this is a file. Name the folder that holds config.json and the weights.")
    if not isinstance(path_or_id, str) or path_or_id.startswith((".", "/", "~")):
        raise refusal(path, "there is no such folder.")

    def fetch(name: str) -> str | None:
        return cached_file(path_or_id, name, _raise_exceptions_for_missing_entries=False, **hub)

    try:
        config = cached_file(path_or_id, "config.json", **hub)
        fetch("generation_config.json")
        for name in formats.OWN_FILES:
            fetch(name)
        found = any(map(fetch, weight_names(variant)))
    except Exception as error:  # Its failures share no base class, and change with its HTTP client.
        raise refusal(path_or_id, f"there is no such folder, and it cannot be downloaded: {error}") from error
    if config is None or not found:
        raise refusal(path_or_id, "it holds no model.safetensors or shards. Weights are read from safetensors only.")
    return path_or_id, Path(config).parent


def _transformers_finds(files: list[Path], variant: str | None) -> bool:
    """It needs an index to have a `metadata` and no byte-order mark, which an exporter or an editor may not see to."""
    single, index = (files[0].with_name(name) for name in weight_names(variant))
    return files == [single] or (index.read_bytes().startswith(b"{") and "metadata" in read_json(index))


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
