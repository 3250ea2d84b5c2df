"""A checkpoint's folder and the tensors in it."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gemm8._error import Error

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def refusal(file: Path | str, problem: str) -> Error:
    return Error(f"gemm8.from_pretrained: {file}: {problem}")


@dataclass(frozen=True)
class Stored:
    """A tensor in a file."""

    file: Path
    name: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]

    @property
    def is_fp8(self) -> bool:
        return self.dtype.startswith("F8")

    def read(self, device: torch.device | str = "cpu") -> Tensor:
        """A copy, since a file may be overwritten, and need not align its tensors."""
        with safe_open(self.file, framework="pt") as tensors:
            tensor: Tensor = tensors.get_tensor(self.name)
        return tensor.to(device, copy=True)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if self.shape != tuple(shape):
            raise self.refusal(f"has shape {list(self.shape)}, but config.json makes it {list(shape)}.")

    def refusal(self, problem: str) -> Error:
        return refusal(self.file, f"{self.name} {problem}")


def find_folder(path_or_id: str | os.PathLike[str], revision: str | None) -> Path:
    """A local folder, or else the hub's copy of a model's settings and weights."""
    from huggingface_hub import snapshot_download  # slow to import

    path = Path(path_or_id).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise refusal(path, "this is a file. Name the folder that holds config.json and the weights.")
    if not isinstance(path_or_id, str) or path_or_id.startswith((".", "/", "~")):
        raise refusal(path, "there is no such folder.")
    patterns = ["config.json", "generation_config.json", "hf_quant_config.json", _INDEX, "model*.safetensors"]
    try:
        return Path(snapshot_download(path_or_id, revision=revision, allow_patterns=patterns))
    except Exception as error:  # Its failures share no base class, and change with its HTTP client.
        raise refusal(path_or_id, f"there is no such folder, and it cannot be downloaded: {error}") from error


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise refusal(file, f"it cannot be read as JSON: {error}") from error
    if not isinstance(content, dict):
        raise refusal(file, f"it holds a JSON {type(content).__name__}, not an object.")
    return content


def list_tensors(folder: Path) -> dict[str, Stored]:
    """It reads only the files' headers."""
    if (folder / _SINGLE).exists():
        return _headers(folder / _SINGLE, "")
    if not (folder / _INDEX).exists():
        raise refusal(folder, f"it holds neither {_SINGLE} nor {_INDEX}. Weights are read from safetensors only.")
    shards = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(shards, dict):
        raise refusal(folder / _INDEX, "it has no weight_map from tensors to files.")
    headers: dict[str, dict[str, Stored]] = {}
    for name, shard in shards.items():
        if not isinstance(shard, str) or Path(shard).name != shard:
            raise refusal(folder / _INDEX, f"it puts {name} in {shard!r}, which is not a file in its folder.")
        if shard not in headers:
            headers[shard] = _headers(folder / shard, f" The index puts {name} there.")
        if name not in headers[shard]:
            raise refusal(folder / shard, f"{name} is missing, though the index puts it there.")
    return {name: headers[shard][name] for name, shard in shards.items()}


def _headers(file: Path, need: str) -> dict[str, Stored]:
    if not file.is_file():
        raise refusal(file, f"the file is missing.{need}")
    try:
        with safe_open(file, framework="pt") as tensors:
            slices = {name: tensors.get_slice(name) for name in tensors.keys()}  # noqa: SIM118 - it is no dict
            return {name: Stored(file, name, s.get_dtype(), tuple(s.get_shape())) for name, s in slices.items()}
    except (SafetensorError, OSError) as error:
        raise refusal(file, f"it is cut off, or not a safetensors file ({error}).{need} Fetch it again.") from error
