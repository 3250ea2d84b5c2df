"""What `convert`, `from_pretrained` and `Gemm8Config` are asked to do."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from gemm8._error import Error
from gemm8._models.report import Report
from gemm8._modules import scheme
from gemm8._modules.skip import Skip
from gemm8._ops.layers import InputScaling
from gemm8._ops.quantize import Scaling

Samples = Iterable[Any] | Callable[[Any], object]

_CHOICES = ("scaling", "weight_dtype", "group_size", "input_scaling", "skip", "head")


@dataclass(frozen=True)
class Options:
    scaling: Scaling | None = None
    _: KW_ONLY
    weight_dtype: torch.dtype = torch.float8_e4m3fn
    input_scaling: InputScaling = "auto"
    samples: Samples | None = None
    margin: float = 1.0
    skip: Skip = ()
    head: bool = False
    fuse: bool = True
    report: Callable[[Report], object] | None = None
    group_size: int | None = None

    @property
    def _weight_scaling(self) -> Scaling:
        if self.scaling is not None:
            return self.scaling
        return "group" if scheme.has_four_bits(self.weight_dtype) else "row"

    def _choices_made(self) -> list[str]:
        """The names of the arguments that say what is quantised and how, unless they have their defaults."""
        values = {name: getattr(self, name) for name in _CHOICES} | {"skip": self.skip or ()}
        return [name for name, value in values.items() if value != getattr(Options, name)]

    def _check(self, function: str) -> None:
        scheme.check_options(function, self._weight_scaling, self.weight_dtype, self.input_scaling, self.group_size)
        if self.report is not None and not callable(self.report):
            raise Error(f"gemm8.{function}: report is {self.report!r}. Use a function that takes the report, or None.")
        if not (isinstance(self.margin, (int, float)) and 0 < self.margin < math.inf):
            raise Error(f"gemm8.{function}: margin is {self.margin!r}. Use a finite number above 0, such as 2.")
        if self.samples is None:
            if self.margin != 1:
                raise Error(f"gemm8.{function}: margin widens static scales, but there are no samples. Pass samples.")
            return
        check_samples(function, self.samples)
        if self.input_scaling not in ("auto", "tensor"):
            raise Error(
                f"gemm8.{function}: samples give each layer one static scale, but input_scaling is "
                f"{self.input_scaling!r}. Leave one of them unset."
            )


def check_samples(function: str, samples: Samples) -> None:
    if isinstance(samples, (Tensor, Mapping, str)) or not (isinstance(samples, Iterable) or callable(samples)):
        raise Error(
            f"gemm8.{function}: samples has type {type(samples).__name__}. "
            "Use a list of the model's inputs, or a function that runs the model."
        )
