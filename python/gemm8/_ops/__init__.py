"""The functions, and their operators in `torch.ops.gemm8`."""
