"""Groups of rows with padding between them."""

import torch
from torch import Tensor


def live_then_skipped(experts: int, beside: Tensor) -> Tensor:
    """0, -1, 1, -1 and so on: each expert's rows, and then padding that meets no matrix."""
    return torch.nn.functional.pad(torch.arange(experts, device=beside.device)[:, None], (0, 1), value=-1).flatten()
