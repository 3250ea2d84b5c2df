"""The plugin that `GEMM8_VLLM=1` turns on. Importing this file imports nothing of vLLM.

| File | Job |
|---|---|
| `hooks` | Every place where vLLM is changed, and what differs between its versions |
| `linears`, `experts` | The kernels that vLLM chooses from, and what they decline |
| `products` | The two operators that the linear kernels call |
| `fusion` | Moves norms, gates and residuals of a traced model into those operators |
| `report`, `log` | The line in the log |
"""

import os

from gemm8._vllm.log import LOG

VARIABLE = "GEMM8_VLLM"


def register() -> None:
    """The entry point, which each of vLLM's processes calls."""
    value = os.environ.get(VARIABLE, "")
    if value == "1":
        from gemm8._vllm import hooks

        hooks.install()
    elif value not in ("", "0"):
        LOG.warning("gemm8 is off: %s is %r. Use 1 or 0.", VARIABLE, value)
