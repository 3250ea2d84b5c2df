"""`linear` and `mlp` for modules: they promise that the weights are constant, and make it true first.

The check is inside the operators, so that compiled code makes it on every call too.
"""

import torch

from gemm8 import _core
from gemm8._ops.layers import empty_linear, empty_mlp
from gemm8._ops.norms import NORM_PARAMETERS
from gemm8._ops.operator import Operator

settle = _core.settle


def _synchronize(device: torch.device) -> bool:
    if device.type == "cuda":
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                return False
            torch.cuda.synchronize()
    return True


_core.set_synchronizer(_synchronize)

# Their callers leave the promise off the end, or pass None for it before a norm's arguments.
LINEAR = Operator("module_linear", _core.module_linear, "Tensor", empty_linear, ("constant_weight", *NORM_PARAMETERS))
NORMED_LINEAR = Operator("module_normed_linear", _core.module_linear, "Tensor", empty_linear, ("constant_weight",))
MLP = Operator("module_mlp", _core.module_mlp, "Tensor", empty_mlp, ("constant_weights", *NORM_PARAMETERS))
NORMED_MLP = Operator("module_normed_mlp", _core.module_mlp, "Tensor", empty_mlp, ("constant_weights",))
