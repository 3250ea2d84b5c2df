"""DeepSpeed-Inference's `VectorMatMulOp`, and the functions behind it."""

from typing import Protocol

import torch
from torch import Tensor

from gemm8 import Error, _tuning, scaled_mm
from gemm8.compat._calls import check_matrices, check_sizes, drop_in

__all__ = ["VectorMatMulOp", "vector_matmul_bf16", "vector_matmul_fp16", "vector_matmul_fp32", "vector_matmul_int8"]


@drop_in(name="vector_matmul")
def _vector_matmul(
    input: Tensor, weight: Tensor, async_op: bool, q_scale: Tensor | None, q_int8: bool, transposed_mode: bool
) -> Tensor:
    """`input @ weight` in the input's type, on the current stream whatever `async_op` says.

    The weight is [K, N], or [N, K] with `transposed_mode`. With `q_int8` it is int8 and always [N, K]: its rows form
    `q_scale.size(0)` equal groups, whose scales are the first values of `q_scale.flatten()`.
    """
    check_matrices(weight=weight)
    if q_int8:
        check_sizes(input=input, weight=weight)
        return scaled_mm(input, weight.mT, None, _row_scales(q_scale, weight), out_dtype=input.dtype)
    return scaled_mm(input, weight.mT if transposed_mode else weight, out_dtype=input.dtype)


# The tensors say which types they have.
vector_matmul_fp16 = vector_matmul_bf16 = vector_matmul_fp32 = vector_matmul_int8 = _vector_matmul


def _row_scales(q_scale: Tensor | None, weight: Tensor) -> Tensor:
    """A view, if there is one group or one for each row."""
    if q_scale is None:
        raise Error("an int8 weight has no scales. Pass q_scale, or set weight.scale.")
    rows, groups = weight.shape[0], q_scale.shape[0] if q_scale.dim() else 1
    if q_scale.numel() == 0 or rows % groups:
        raise Error(
            f"q_scale has shape {list(q_scale.shape)}, but weight is {list(weight.shape)}. "
            f"Use a number of groups that divides its {rows} rows."
        )
    return q_scale.flatten()[:groups, None].expand(groups, rows // groups).flatten()


class _Config(Protocol):
    """What is read of a `DeepSpeedInferenceConfig`."""

    dtype: torch.dtype
    transposed_mode: bool
    use_triton: bool
    triton_autotune: bool
    layer_id: int
    max_out_tokens: int
    hidden_size: int


class VectorMatMulOp(torch.nn.Module):
    """With `use_triton` and `triton_autotune`, making layer 0's tunes a square weight for up to `max_out_tokens`."""

    def __init__(self, config: _Config) -> None:
        super().__init__()
        self.config = config
        if config.use_triton and config.triton_autotune and config.layer_id == 0:
            x_type = torch.float16 if config.dtype == torch.int8 else config.dtype
            row_major = config.dtype != torch.int8 and not config.transposed_mode
            layer = _tuning.Layer(
                config.hidden_size, config.hidden_size, x_type, config.dtype, x_type, row_major=row_major
            )
            _tuning.tune([layer], [(2, config.max_out_tokens)], _tuning.default_device())

    def forward(self, input: Tensor, weight: Tensor, async_op: bool = False) -> Tensor:
        q_scale, q_int8 = getattr(weight, "scale", None), self.config.dtype == torch.int8
        return _vector_matmul(input, weight, async_op, q_scale, q_int8, self.config.transposed_mode)

    @drop_in(backward="raises")
    def vector_matmul_fallback(
        self, input: Tensor, weight: Tensor, async_op: bool, q_scale: Tensor | None, q_int8: bool, transpose: bool
    ) -> Tensor:
        """The plain product: it ignores `q_scale` and `q_int8`."""
        check_matrices(weight=weight)
        return scaled_mm(input, weight.mT if transpose else weight, out_dtype=input.dtype)
