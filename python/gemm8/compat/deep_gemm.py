"""DeepGEMM's dense FP8 product."""

from torch import Tensor

from gemm8 import Error, Quantized, scaled_mm

__all__ = ["fp8_gemm_nt"]


def fp8_gemm_nt(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor], d: Tensor, c: Tensor | None = None) -> None:
    """Writes `d = c + a @ b.T`. `a` [M, K] and `b` [N, K] are pairs (data, scale), and `c` may be `d`."""
    scaled_mm(_quantized("a", a), _quantized("b", b).mT, out=d, addend=c)


def _quantized(name: str, pair: tuple[Tensor, Tensor]) -> Quantized:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise Error(f"gemm8.compat.deep_gemm.fp8_gemm_nt: {name} is not a pair. Use (data, scale).")
    return Quantized(*pair)
