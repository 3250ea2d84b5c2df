"""Other libraries' interfaces over gemm8. None needs its library to be installed.

The modules are `nanotron`, `flashinfer`, `flashrt`, `deepspeed`, `trtllm`, `torch`, `vllm` and `deep_gemm`.
"""
