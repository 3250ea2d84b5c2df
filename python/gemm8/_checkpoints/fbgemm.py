"""`quant_method: fbgemm_fp8`: row scales, with a cap on the magnitude that an input's scale is computed from."""

import math

import torch

from gemm8._checkpoints.recipe import Kinds, Reader, Recipe, Settings, UnsupportedError


def reader(settings: Settings) -> Reader:
    limit = settings.get("activation_scale_ub", 1200.0)
    if limit is not None and not (isinstance(limit, (int, float)) and 0 < limit < math.inf):
        raise UnsupportedError(f"activation_scale_ub is {limit!r}. Use a finite number above 0.")
    return lambda names: Recipe("row", "row", amax_limit=None if limit is None else float(limit))


def describe(kinds: Kinds, others: list[str]) -> Settings | None:
    match list(kinds):
        case [(torch.float8_e4m3fn, Recipe("row", "row", power_of_two=False, amax_limit=limit))] if limit is not None:
            return {"quant_method": "fbgemm_fp8", "activation_scale_ub": limit, "modules_to_not_convert": others}
    return None
