from torch import Tensor


def as_vector(scale: Tensor, length: int) -> Tensor:
    """CUTLASS's wrappers count a scale's elements, so one for each row or column may lie along either axis."""
    if isinstance(scale, Tensor) and scale.shape in ((length, 1), (1, length)):
        return scale.flatten()
    return scale
