import math

from torch import Tensor

from gemm8._error import Error
from gemm8._ops.quantized import GROUP, group_count


def as_vector(scale: Tensor, length: int) -> Tensor:
    """CUTLASS's wrappers count a scale's elements, so one for each row or column may lie along either axis."""
    if isinstance(scale, Tensor) and scale.shape in ((length, 1), (1, length)):
        return scale.flatten()
    return scale


def laid_out(name: str, values: Tensor, *shapes: tuple[int, ...]) -> Tensor:
    """In the first of the shapes that has as many elements."""
    for shape in shapes:
        if values.numel() == math.prod(shape):
            return values.reshape(shape)
    counts = " or ".join(str(math.prod(shape)) for shape in shapes)
    raise Error(f"{name} has shape {list(values.shape)}. Its number of elements must be {counts}.")


def groups_in(length: int) -> int:
    """How many scales cover that many elements, at one for every 128."""
    return group_count(length, GROUP)
