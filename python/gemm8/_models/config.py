"""The `quantization_config` that makes transformers' own `from_pretrained` quantise with gemm8."""

import importlib.util
from dataclasses import dataclass
from typing import Any, ClassVar

from gemm8._error import Error
from gemm8._models.options import Options


@dataclass(frozen=True)
class Gemm8Config(Options):
    """Pass it as `quantization_config` to any `from_pretrained` of transformers. The arguments are those of `convert`.

    Making one registers gemm8's quantiser, so `import gemm8` need not import transformers.
    """

    __module__ = "gemm8"

    quant_method: ClassVar[str] = "gemm8"
    _function: ClassVar[str] = "Gemm8Config"  # that errors name
    # `gemm8.from_pretrained` sets these.
    _needs_every_tensor: ClassVar[bool] = False
    _device: ClassVar[Any] = "cpu"  # if there is no device_map
    _files: ClassVar[Any] = ()  # if transformers is given their tensors, and not their folder

    def __post_init__(self) -> None:
        self._check(self._function)
        if importlib.util.find_spec("transformers") is None:
            raise Error(f"gemm8.{self._function}: transformers is not installed. Install gemm8[transformers].")
        from gemm8._models.quantizer import register

        register(self.quant_method)

    def to_dict(self) -> dict[str, Any]:
        """The settings that JSON can hold, for transformers to print."""
        names = ("quant_method", "group_size", "input_scaling", "head", "fuse")
        plain = {name: getattr(self, name) for name in names}
        return {**plain, "scaling": self._weight_scaling, "weight_dtype": str(self.weight_dtype).removeprefix("torch.")}

    def __deepcopy__(self, memo: object) -> "Gemm8Config":
        """transformers copies its arguments, but samples may be a generator, and a report goes to the caller's own."""
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()  # Another process has not registered the quantiser.
