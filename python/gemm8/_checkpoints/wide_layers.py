"""Finds the weights of linear layers in safetensors files."""

import re
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from gemm8._checkpoints.files import WIDE_DTYPES
from gemm8._error import Error

# Tables that are looked up, not multiplied.
_EMBEDDING = re.compile(r"embed|(^|\.)(wte|wpe|shared|relative_attention_bias)\.weight$")
# GPT-2 stores the layers with these names as [K, N]. Its descendants keep the names and store [N, K].
_GPT2_LAYER = re.compile(r"(^|\.)(c_attn|c_fc|c_proj|q_attn)\.weight$")
_GPT2_WIDENING_LAYER = re.compile(r"(^|\.)(c_attn|c_fc)\.weight$")


@dataclass(frozen=True)
class Layer:
    file: Path
    name: str
    stored_shape: tuple[int, int]
    transposed: bool

    @property
    def shape(self) -> tuple[int, int]:
        """(N, K)"""
        return self.stored_shape[::-1] if self.transposed else self.stored_shape

    def load(self) -> Tensor:
        """The weight as [N, K]."""
        with safe_open(self.file, framework="pt") as tensors:
            weight: Tensor = tensors.get_tensor(self.name)
        return weight.mT.contiguous() if self.transposed else weight.clone()  # A file need not align it.


def find_layers(path: Path) -> list[Layer]:
    """The layers in a file, or in a folder's files. It reads only their headers."""
    if not path.exists():
        raise Error(f"{path} does not exist. Name a safetensors file, or a folder of them.")
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not files:
        raise Error(f"{path} holds no .safetensors file.")

    matrices = [(file, name, shape) for file in files for name, shape in _matrices(file).items()]
    if not matrices:
        raise Error(f"{path} holds no weight matrix of a linear layer in 16 bits or more.")
    k_first = any(_GPT2_WIDENING_LAYER.search(name) and rows < columns for _, name, (rows, columns) in matrices)
    return [Layer(file, name, shape, k_first and bool(_GPT2_LAYER.search(name))) for file, name, shape in matrices]


def _matrices(file: Path) -> dict[str, tuple[int, int]]:
    try:
        with safe_open(file, framework="pt") as tensors:
            headers = {name: tensors.get_slice(name) for name in tensors.keys()}  # noqa: SIM118 - it is no dict
            shapes = {name: header.get_shape() for name, header in headers.items() if header.get_dtype() in WIDE_DTYPES}
    except (SafetensorError, OSError) as error:
        raise Error(f"cannot read {file}: {error}. It may be cut off, or not a safetensors file.") from error
    return {
        name: (shape[0], shape[1])
        for name, shape in shapes.items()
        if len(shape) == 2 and min(shape) > 1 and not _EMBEDDING.search(name) and "scale" not in name.split(".")[-1]
    }
