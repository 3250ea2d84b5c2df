class Error(ValueError):
    """A call that gemm8 refuses, raised before anything is launched or written; or a failure that CUDA reports."""

    __module__ = "gemm8"
