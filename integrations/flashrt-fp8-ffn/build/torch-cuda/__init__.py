# ruff: noqa: N999 - `kernels` chooses the folder's name
"""gemm8 in place of FlashRT's feed-forward package, for Hugging Face `kernels`. gemm8 must be installed."""

from gemm8.compat.flashrt import *  # noqa: F403
from gemm8.compat.flashrt import __all__ as __all__
