"""Random cases. Each follows from its number alone, so `--case NUMBER` repeats it."""

import math
import random
from dataclasses import replace

import torch

from support import four_bits
from support.activity import check_each
from support.formats import ACTIVATIONS, E4M3, FLOATS, FP8, MODES, OPERAND_PAIRS, SPANS
from support.products import Case
from support.tensors import ALIGNED, Layout

EDGES = (1, 2, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257, 384)


def for_each(case_numbers, check):
    def check_number(label):
        number = int(label.split()[-1])
        torch.manual_seed(number)
        check(random.Random(number))

    check_each([f"--case {number}" for number in case_numbers], check_number)


def maybe(rng, chance, choices):
    return rng.choice(choices) if rng.random() < chance else None


def size(rng, most):
    if rng.random() < 0.02:
        return 0
    return rng.choice([rng.choice(EDGES), rng.randint(1, 150), rng.randint(1, most)])


def layout(rng):
    if rng.random() < 0.5:
        return ALIGNED
    return Layout(
        transposed=rng.random() < 0.4,
        step=maybe(rng, 0.2, [2, 3]) or 1,
        aligned=rng.random() < 0.5,
        gap=maybe(rng, 0.4, [1, 3, 4, 8, 16, 48]) or 0,
        offset=maybe(rng, 0.4, [1, 2, 4, 8, 16]) or 0,
        batch_inside=rng.random() < 0.3,
    )


def batches(rng):
    """Two batch shapes that broadcast."""
    full = [
        rng.choice([1, 2, 2, 3, 3, 4]) if rng.random() < 0.98 else 0 for _ in range(rng.choice([0, 0, 0, 1, 1, 2, 3]))
    ]
    return tuple(tuple(rng.choice([extent, extent, 1]) for extent in full[rng.choice([0, 0, 1, 3]) :]) for _ in "ab")


def case(rng, activations=ACTIVATIONS):
    shapes = batches(rng)
    most = 200 if math.prod(shapes[0] + shapes[1]) > 4 else 600
    out_type = rng.choice(FLOATS * 2 + FP8)
    return Case(
        m=size(rng, most),
        n=size(rng, most),
        k=size(rng, 5 * most),
        types=maybe(rng, 0.7, OPERAND_PAIRS) or (E4M3, E4M3),
        scalings=tuple(rng.choice([*SPANS, "row", "group", "number", None]) for _ in "ab"),
        batches=shapes,
        out_type=out_type,
        bias=maybe(rng, 0.4, FLOATS),
        activation=maybe(rng, 0.3, activations),
        addend=maybe(rng, 0.3, FLOATS + (() if out_type in FP8 else ("out",))),
        out_scale=maybe(rng, 0.7 if out_type in FP8 else 0.1, [0.25, 0.7, 3.0]),
        amax=rng.random() < 0.2,
        accumulate=rng.choice([*MODES, "precise"]),
        constant_b=rng.random() < 0.2,
        layouts=(layout(rng), layout(rng)),
        scale_layouts=(layout(rng), layout(rng)),
        out_layout=layout(rng),
        term_layout=layout(rng),
    )


def four_bit_case(rng):
    """Most have the layouts that fast kernels read."""
    drawn = case(rng)
    drawn = replace(
        drawn,
        types=(rng.choice(four_bits.TOKEN_TYPES), rng.choice(four_bits.FORMATS)),
        scalings=(rng.choice(["row", "tensor", "number", None]), None),
        scale_layouts=(layout(rng), four_bits.BY_GROUPS if rng.random() < 0.8 else layout(rng)),
    )
    if rng.random() < 0.5:
        return drawn
    return replace(drawn, m=rng.randint(1, 40), k=8 * rng.randint(1, 400), batches=((), ()), amax=False)


def rephrased(rng, case, inputs):
    """Other forms that the same arguments may take: narrower, shared along an axis, or of a lower rank."""
    changes = {}
    for name, row_axis in (("scale_a", -2), ("scale_b", -1)):
        scale, data = inputs[name], inputs[name[-1]]
        if scale is None or isinstance(scale, float):
            continue
        form = rng.choice(["as it is", "as it is", "bf16", "shared by the batch", "expanded", "flat"])
        if form == "bf16":
            changes[name] = scale.bfloat16()
        elif form == "shared by the batch":
            changes[name] = scale[(slice(1),) * (scale.dim() - 2)]
        elif form == "expanded":
            changes[name] = scale[..., :1, :].expand_as(scale)
        elif form == "flat" and scale.numel() == 1:
            changes[name] = scale.reshape(rng.choice([(), (1,)]))
        elif form == "flat" and data.dim() == 2 and scale.numel() == scale.shape[row_axis] == data.shape[row_axis]:
            changes[name] = scale.flatten()
    if case.addend not in (None, "out") and rng.random() < 0.4:
        changes["addend"] = inputs["addend"][tuple(slice(rng.choice([1, None])) for _ in case.out_shape)]
    if case.bias and case.out_shape[:-2] and rng.random() < 0.5:
        shape = (*case.out_shape[:-2], 1, case.b_width)
        changes["bias"] = inputs["bias"].new_empty(shape).normal_()
    return changes
