"""A checkpoint's files and the tensors in them."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from gemm8._error import Error

WIDE_DTYPES = ("F64", "F32", "BF16", "F16")
# The key, in each file's metadata, of a value that all the files of one save share.
SAVE_ID = "gemm8_save"


def refusal(file: Path | str, problem: str) -> Error:
    return Error(f"gemm8.from_pretrained: {file}: {problem}")


@dataclass(frozen=True)
class Stored:
    """A tensor in a file."""

    file: Path
    name: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    opened: Any = field(compare=False, repr=False)  # Opening a file parses its whole header, so it is done once.

    @property
    def is_narrow(self) -> bool:
        return self.dtype.startswith("F8") or self.dtype == "I8"

    def read(self) -> Tensor:
        tensor: Tensor = self.opened.get_tensor(self.name)
        return tensor

    def check_shape(self, shape: Iterable[int]) -> None:
        if self.shape != tuple(shape):
            raise self.refusal(f"has shape {list(self.shape)}, but config.json makes it {list(shape)}.")

    def refusal(self, problem: str) -> Error:
        return refusal(self.file, f"{self.name} {problem}")


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes(), object_hook=_special_float)
    except (OSError, TypeError, ValueError) as error:
        raise refusal(file, f"it cannot be read as JSON: {error}") from error
    if not isinstance(content, dict):
        raise refusal(file, f"it holds a JSON {type(content).__name__}, not an object.")
    return content


def _special_float(value: dict[str, Any]) -> Any:
    """JSON has no infinity or NaN, so transformers writes {"__float__": "Infinity"}."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def weight_names(variant: str | None) -> tuple[str, str]:
    """Of the one file of weights, and of the index that several have."""
    infix = "" if variant is None else f".{variant}"
    return f"model{infix}.safetensors", f"model.safetensors.index{infix}.json"


def weight_files(folder: Path, variant: str | None = None) -> list[Path]:
    """The files of the one whole save that a folder holds."""
    single, index = (folder / name for name in weight_names(variant))
    if not index.exists():
        if not single.exists():
            problem = f"it holds neither {single.name} nor {index.name}. Weights are read from safetensors only."
            raise refusal(folder, problem)
        return [single]
    shards = _read_index(index)
    files = sorted(set(shards.values()))
    if single.exists() and files != [single]:
        if not any(file.exists() for file in files):  # transformers deletes old shards, but not their index.
            return [single]
        raise refusal(folder, f"it holds two saves: {single.name}, and the shards in {index.name}. Delete the older.")
    headers: dict[Path, dict[str, Stored]] = {}
    for name, file in shards.items():
        if file not in headers:
            headers[file] = _open(file, f" The index puts {name} there.")[0]
        if name not in headers[file]:
            raise refusal(file, f"{name} is missing, though the index puts it there.")
    return files


def _read_index(index: Path) -> Mapping[str, Path]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise refusal(index, "it has no weight_map from tensors to files.")
    for name, shard in shards.items():
        if not isinstance(shard, str) or Path(shard).name != shard:
            raise refusal(index, f"it puts {name} in {shard!r}, which is not a file in its folder.")
    paths = {shard: index.with_name(shard) for shard in set(shards.values())}
    return {name: paths[shard] for name, shard in shards.items()}


def list_tensors(files: Iterable[Path]) -> dict[str, Stored]:
    """It reads only the files' headers."""
    tensors: dict[str, Stored] = {}
    saves: dict[str | None, Path] = {}
    for file in files:
        found, save = _open(file, "")
        saves.setdefault(save, file)
        if len(saves) > 1:
            first = next(iter(saves.values()))
            raise refusal(file, f"it and {first.name} are shards of two different saves. Fetch or save it again.")
        tensors |= found
    return tensors


def _open(file: Path, need: str) -> tuple[dict[str, Stored], str | None]:
    if not file.is_file():
        raise refusal(file, f"the file is missing.{need}")
    try:
        # A mapping would keep every page that was read in this process's memory, and need not align its tensors.
        opened = safe_open(file, framework="pt", backend="pread")
        slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118 - it is no dict
    except (SafetensorError, OSError) as error:
        raise refusal(file, f"it is cut off, or not a safetensors file ({error}).{need} Fetch it again.") from error
    tensors = {name: Stored(file, name, s.get_dtype(), tuple(s.get_shape()), opened) for name, s in slices.items()}
    return tensors, (opened.metadata() or {}).get(SAVE_ID)
