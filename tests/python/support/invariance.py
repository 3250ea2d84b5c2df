"""Checks that a token's result has the same bits whatever else is in the batch."""

import torch
from torch.utils._pytree import tree_leaves

import gemm8
from support.activity import doing
from support.calls import assert_same_results
from support.formats import bits
from support.tensors import place

# Both sides of the counts at which a planner would change its kernel, its tile or its split of K.
COUNTS = (1, 2, 8, 9, 16, 17, 33, 64, 65, 128, 129, 200, 300, 513, 1025, 2500)


def rows_of(value, rows):
    """Those tokens of a tensor. What all tokens share comes back as it is."""
    if not torch.is_tensor(value) or value.dim() < 2 or value.shape[-2] == 1:
        return value
    return bits(value).index_select(-2, rows).view(value.dtype)


def batches(tokens, device):
    """Smaller batches drawn from a whole one, and then all of it in another order."""
    return [torch.randperm(tokens, device=device)[:count] for count in (*COUNTS, tokens) if count <= tokens]


def assert_invariant(run, whole, tokens):
    """`run(rows)` gives those rows of `whole`, the result of all the tokens."""
    whole = tree_leaves(whole)
    for rows in batches(tokens, whole[0].device):
        with doing(f"in a batch of {len(rows)} of the {tokens} tokens"):
            assert_same_results(tree_leaves(run(rows)), [rows_of(part, rows) for part in whole])


def check_product(product):
    """The whole batch of a `Product` matches float64, and smaller ones match the whole."""
    case = product.case

    def run(rows):
        inputs = product.inputs | {name: rows_of(product.inputs[name], rows) for name in ("scale_a", "addend")}
        inputs["a"] = place(rows_of(inputs["a"], rows), case.layouts[0])
        with doing(gemm8.explain(**inputs, out_dtype=case.out_type)):
            return gemm8.scaled_mm(**inputs, out_dtype=case.out_type)

    whole = product.check()
    with doing(case), doing(gemm8.explain(**product.arguments())):
        assert_invariant(run, whole, case.m)
