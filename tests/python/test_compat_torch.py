"""gemm8.compat.torch"""

import inspect
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.functional import ScalingType, SwizzleType

from gemm8.compat.torch import _scaled_grouped_mm, _scaled_mm, scaled_grouped_mm, scaled_mm
from support.compare import assert_equals, assert_same_bits
from support.drop_ins import assert_product, operands, refused
from support.formats import BF16, E4M3, E5M2, FLOATS, FP32, name_of
from support.tensors import assert_guards_intact, normal, ones, operand, poisoned, uneven

RECIPES = {
    "tensor": ScalingType.TensorWise,
    "row": ScalingType.RowWise,
    "group": ScalingType.BlockWise1x128,
    "block": ScalingType.BlockWise128x128,
}
ENDS = [5, 5, 21, 40]  # An empty group, and three rows, columns or terms that are in none.


@pytest.mark.parametrize("scalings", [("tensor", "tensor"), ("row", "row"), ("group", "block")], ids=name_of)
@pytest.mark.parametrize("types", [(E4M3, E4M3), (E5M2, E4M3)], ids=name_of)
@pytest.mark.parametrize("fast", [False, True])
def test_scalings_and_types(device, scalings, types, fast):
    arguments = (*operands(33, 272, 400, device, scalings, types), normal((272,), BF16, device))
    for dtype in (*FLOATS, None):
        out = _scaled_mm(*arguments, out_dtype=dtype, use_fast_accum=fast)
        assert_product(out, dtype or types[0], *arguments, accumulate="fast" if fast else "precise")


@pytest.mark.parametrize(("dtype", "wanted"), [(None, 8), (E5M2, 8), (BF16, 32)], ids=name_of)
def test_scale_result_multiplies_an_fp8_result(device, dtype, wanted):
    one, quarter = torch.tensor([1, 0.25], device=device)
    assert_equals(_scaled_mm(*ones(16, 16, 32, device), one, one, None, quarter, dtype), wanted)


def test_pytorchs_keywords_and_out(device):
    arguments = a, b, scale_a, scale_b = operands(20, 48, 64, device)
    out, empty = poisoned((20, 48), BF16, device), torch.empty(0, dtype=BF16, device=device)
    assert _scaled_mm(input=a, mat2=b, scale_a=scale_a, scale_b=scale_b, out_dtype=BF16, out=out) is out
    assert_product(out, BF16, *arguments)
    assert_guards_intact(out)
    assert _scaled_mm(a=a, b=b, scale_a=scale_a, scale_b=scale_b, out=empty) is empty
    assert_same_bits(empty, out)
    with refused("input is missing, or given twice"):
        _scaled_mm(*arguments, input=a)


@pytest.mark.parametrize("function", [scaled_mm, scaled_grouped_mm])
def test_the_signatures_are_pytorchs(function):
    ours, theirs = (inspect.signature(each).parameters.values() for each in (function, getattr(F, function.__name__)))
    assert [(each.name, each.default) for each in ours] == [(each.name, each.default) for each in theirs]


def as_pytorch_has_it(grid, scaling):
    """From the grid of a [rows, K] operand. The padding of a block's scales must never be read."""
    return F.pad(grid, (0, -grid.shape[1] % 4), value=torch.nan).mT if scaling == "block" else grid


@pytest.mark.parametrize("scalings", list(itertools.product(RECIPES, RECIPES)), ids=name_of)
def test_recipes(device, scalings):
    """The grids are square where they can be, so that one that lay the wrong way would fit."""
    a, b, scale_a, scale_b = operands(384, 384, 384, device, scalings)
    of_a, of_b = (
        (as_pytorch_has_it(grid, scaling), RECIPES[scaling])
        for grid, scaling in zip((scale_a, scale_b.mT), scalings, strict=True)
    )
    bias = normal((384,), BF16, device)
    out = scaled_mm(a, b, *of_a, *of_b, bias=bias)
    assert_product(out, BF16, a, b, scale_a, scale_b, bias)
    lists = [[each] for each in (*of_a, *of_b, SwizzleType.NO_SWIZZLE)]
    assert_same_bits(scaled_mm(a, b, *lists, SwizzleType.NO_SWIZZLE, bias, BF16, (1, 0)), out)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scale_recipe_a": ScalingType.BlockWise1x32}, "the recipe of scale_a is .*BlockWise1x32"),
        ({"scale_recipe_b": ScalingType.TensorWise}, r"scale_b has shape \[1, 48\]. Its number of elements must be 1"),
        ({"scale_recipe_b": ScalingType.BlockWise1x128}, r"scale_b has shape \[1, 48\]. Use \[48, 1\]"),
        ({"scale_recipe_a": [ScalingType.BlockWise1x16, ScalingType.TensorWise]}, "Use one of each"),
        ({"swizzle_b": SwizzleType.SWIZZLE_32_4_4}, "swizzle_b is"),
        ({"contraction_dim": (0, 0)}, "contraction_dim is"),
    ],
)
def test_recipes_that_do_not_fit(device, change, message):
    names = ("mat_a", "mat_b", "scale_a", "scale_b")
    arguments = dict(zip(names, operands(20, 48, 64, device, ("row", "row")), strict=True))
    with refused(message):
        scaled_mm(**arguments | dict.fromkeys(("scale_recipe_a", "scale_recipe_b"), ScalingType.RowWise) | change)


@pytest.mark.parametrize("ranks", [(2, 3), (3, 2), (2, 2), (3, 3)], ids=name_of)
def test_grouped_layouts(device, ranks):
    """Each group's part of the result is a product of its own, and what is in no group is zeros."""
    groups, size = len(ENDS), 43
    a, b = (operand((groups, size, size)[-rank:], E4M3, None, device)[0] for rank in ranks)
    b, along_k = b.mT, ranks == (2, 2)
    scale_a, scale_b = (
        uneven((groups * size,) if along_k else (groups, size)[1 - rank :], device).contiguous() for rank in ranks
    )
    offs = None if ranks == (3, 3) else torch.tensor(ENDS, dtype=torch.int32, device=device)
    bias = normal((groups, size), FP32, device) if ranks[1] == 3 else None
    out = _scaled_grouped_mm(a, b, scale_a, scale_b, offs, bias)
    assert out.is_contiguous()
    for g, (start, end) in enumerate(itertools.pairwise([0, *ENDS])):
        part = slice(start, end)
        if along_k:
            got, factors = out[g], (a[:, part], b[part], scale_a.view(groups, -1)[g], scale_b.view(groups, -1)[g])
        elif ranks == (2, 3):
            got, factors = out[part], (a[part], b[g], scale_a[part], scale_b[g])
        elif ranks == (3, 2):
            got, factors = out[:, part], (a[g], b[:, part], scale_a[g], scale_b[part])
        else:
            got, factors = out[g], (a[g], b[g], scale_a[g], scale_b[g])
        assert_product(got, BF16, *factors[:3], factors[3][None], None if bias is None else bias[g])
    if ranks[0] != ranks[1]:
        assert_equals(out.narrow(ranks.index(2), ENDS[-1], size - ENDS[-1]), 0)
    row_wise = ScalingType.RowWise
    assert_same_bits(scaled_grouped_mm(a, b, scale_a, row_wise, scale_b, row_wise, bias=bias, offs=offs), out)


def test_grouped_refusals(device):
    a, b = ones(8, 8, 16, device)
    scale, offs = torch.ones(16, device=device), torch.tensor([9, 4], dtype=torch.int32, device=device)
    with refused(r"offs is \[9, 4\]. Use offsets that never decrease"):
        _scaled_grouped_mm(a, b, scale, scale, offs)
    with refused("Pass offs if"):
        _scaled_grouped_mm(a, b, scale, scale)
    with refused("scale_result is given"):
        _scaled_grouped_mm(a, b, scale, scale, offs, scale_result=scale)
    with refused("Use RowWise for both"):
        scaled_grouped_mm(a, b, scale, ScalingType.TensorWise, scale, ScalingType.RowWise, offs=offs)
