"""Where the plugin speaks. A child of vLLM's logger has its format and level."""

import logging

LOG = logging.getLogger("vllm.gemm8")
