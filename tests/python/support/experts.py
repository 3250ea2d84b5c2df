"""Grouped products and expert layers described by plain values, with their float64 results."""

from dataclasses import dataclass, fields
from itertools import accumulate, pairwise

import torch

import gemm8
from gemm8 import _core
from gemm8._ops.experts import ask_grouped_planner
from support import reference
from support.activity import doing
from support.compare import assert_within
from support.formats import BF16, E4M3, FP32, GATED, GROUP, INT8, largest
from support.products import Case, forcing
from support.reference import Expected
from support.tensors import ALIGNED, Brief, Layout, assert_guards_intact, blank, normal, operand, place, poisoned, real

_ARGUMENTS = ("a", "b", "scale_a", "scale_b", "bias", "activation", "accumulate")


def _parts(expected):
    return [getattr(expected, field.name) for field in fields(expected)]


def _stacked(results):
    return Expected(*map(torch.cat, zip(*map(_parts, results), strict=True)))


def _groups(ends):
    return [(index, slice(*rows)) for index, rows in enumerate(pairwise([0, *ends]))]


@dataclass(frozen=True)
class GroupedCase(Case):
    """Make one with `grouped`."""

    sizes: tuple = ()
    bias_axes: tuple = ()  # those before N
    index_type: torch.dtype = torch.int32

    @property
    def out_shape(self):
        return self.m, self.n

    def inputs(self, device):
        inputs = super().inputs(device)
        inputs["bias"] = self.bias and place(
            normal((*self.bias_axes, self.b_width), self.bias, device), self.term_layout
        )
        offsets = torch.tensor(list(accumulate(self.sizes)), dtype=self.index_type, device=device)
        return {name: inputs[name] for name in _ARGUMENTS} | {"offsets": place(offsets, self.term_layout)}

    def configs(self, device, prefix=""):
        blanks = self.blank_arguments(device)
        arguments = {name: blanks[name] for name in (*_ARGUMENTS, "out")}
        offsets = blank((len(self.sizes),), self.index_type, device, self.term_layout)
        candidates = ask_grouped_planner(_core.grouped_candidates, **arguments, offsets=offsets)
        configs = (each.config for each in sorted(candidates, key=lambda each: each.microseconds))
        return [config for config in configs if config.kernel.startswith(prefix)]


def grouped(sizes, n, k, spare_rows=0, **options):
    options |= {"m": sum(sizes) + spare_rows, "n": n, "k": k, "batches": ((), (len(sizes),))}
    return GroupedCase(**options, sizes=tuple(sizes))


class GroupedProduct:
    """A case's inputs on a device, of which `change` may replace some, and the float64 result."""

    def __init__(self, case, device, change=lambda inputs: {}):
        self.case, self.device = case, device
        self.inputs = case.inputs(device)
        self.inputs |= change(self.inputs)
        self.expected = self._expected(**self.inputs).stored_as(case.out_type)

    def _expected(self, a, b, scale_a, scale_b, bias, activation, accumulate, offsets):
        ends = offsets.clamp(0, len(a)).cummax(0).values.tolist()
        mode = "exact" if a.dtype in (INT8, FP32) else accumulate
        a = reference.real(a, scale_a[:, None] if torch.is_tensor(scale_a) and scale_a.dim() == 1 else scale_a)
        b = reference.real(b, scale_b)
        sums = _stacked([reference.product(a[rows], b[index], mode) for index, rows in _groups(ends)])
        if bias is not None and bias.dim() > 1:
            bias = torch.cat([bias[index].expand(len(a[rows]), -1) for index, rows in _groups(ends)])
        zeros = Expected.within(a.new_zeros(len(a) - ends[-1], self.case.n))
        return _stacked([sums.plus(bias).activated(activation, accumulate), zeros])

    def arguments(self):
        """grouped_mm's arguments, with a fresh output."""
        case = self.case
        return self.inputs | {"out": poisoned(case.out_shape, case.out_type, self.device, case.out_layout)}

    def check(self, config=None):
        """Runs the product, with the planner's choice unless there is a config, and returns the checked output."""
        arguments = self.arguments()
        with doing(self.case), forcing(config), doing(gemm8.explain(**arguments)):
            result = gemm8.grouped_mm(**arguments)
            assert result is arguments["out"], "grouped_mm did not return `out`"
            assert_within(result, self.expected)
            assert_guards_intact(result)
        return result


def expert_weight(experts, rows, k, device, scaling="row", dtype=E4M3, layout=ALIGNED):
    """[E, rows, K] that keeps its input's size. It is a plain tensor if `scaling` is None."""
    data, scale = operand((experts, rows, k), dtype, scaling, device, max(k, 1) ** -0.5)
    return place(data, layout) if scale is None else gemm8.Quantized(place(data, layout), place(scale, layout))


def routed(kind, tokens, experts, top_k, device):
    """[tokens, top_k] ids. Only "random" never gives a token the same expert twice."""
    shape = (tokens, top_k)
    match kind:
        case "random":
            return torch.rand(tokens, experts, device=device).topk(top_k).indices
        case "even":
            return torch.arange(tokens * top_k, device=device).view(shape) % experts
        case "skewed":
            return (torch.rand(shape, device=device) ** 4 * experts).long()
        case "empty":  # every other expert is idle, the first among them
            return torch.randint(experts, shape, device=device).bitwise_or(1).clamp(max=experts - 1)
        case "one":
            return torch.full(shape, experts // 2, device=device)
        case "dropped":
            return torch.randint(-experts, 2 * experts, shape, device=device)


def _rows_of(bias, ids):
    """The bias of each choice's expert."""
    return None if bias is None else (torch.cat(bias, 1) if isinstance(bias, tuple) else bias)[ids]


ROUTINGS = ("random", "even", "skewed", "empty", "one", "dropped")


@dataclass(frozen=True)
class Layer(Brief):
    tokens: int
    experts: int = 6
    top_k: int = 2
    k: int = 272
    hidden: int = 144
    n: int = 136
    routing: str = "random"
    x_type: torch.dtype = BF16
    weight_type: torch.dtype = E4M3
    scaling: str | None = "row"  # of the weights
    pair: bool = False
    activation: str | None = "swiglu"
    input_scaling: str | None = "auto"
    static: bool = False
    residual: torch.dtype | None = None
    biases: torch.dtype | None = None
    out_type: torch.dtype = BF16
    choice_types: tuple = (torch.int64, FP32)
    layout: Layout = ALIGNED

    def arguments(self, device):
        def weight(rows, k):
            return expert_weight(self.experts, rows, k, device, self.scaling, self.weight_type, self.layout)

        def tensor(columns, dtype):
            return place(normal((self.tokens, columns), dtype, device), self.layout)

        ids = routed(self.routing, self.tokens, self.experts, self.top_k, device).to(self.choice_types[0])
        if self.pair:
            up = weight(self.hidden, self.k), weight(self.hidden, self.k)
        else:
            up = weight(self.hidden * (2 if self.activation in GATED else 1), self.k)
        static_scale = torch.full((1,), 8 / largest(self.weight_type), device=device) if self.static else None
        return self._biases(device) | {
            "x": tensor(self.k, self.x_type),
            "up": up,
            "down": weight(self.n, self.hidden),
            "expert_ids": place(ids, self.layout),
            "expert_weights": tensor(self.top_k, self.choice_types[1]),
            "activation": self.activation,
            "input_scaling": self.input_scaling,
            "input_scale": static_scale,
            "hidden_scale": static_scale,
            "residual": self.residual and tensor(self.n, self.residual),
            "out_dtype": self.out_type,
        }

    def _biases(self, device):
        def bias(columns):
            return place(normal((self.experts, columns), self.biases, device), self.layout)

        if self.biases is None:
            return {}
        width = self.hidden * (2 if self.activation in GATED else 1)
        up_bias = (bias(self.hidden), bias(self.hidden)) if self.pair else bias(width)
        return {"up_bias": up_bias, "down_bias": bias(self.n)}

    def check(self, device, change=lambda arguments: {}):
        arguments = self.arguments(device)
        arguments |= change(arguments)
        with doing(self):
            out = gemm8.moe(**arguments)
            assert out.dtype == self.out_type
            assert_within(out, self.expected(**arguments))
        return out

    def expected(self, x, up, down, expert_ids, expert_weights, input_scale, hidden_scale, residual, **others):
        ids, choices = expert_ids.flatten().sort(stable=True)
        known = (ids >= 0) & (ids < self.experts)
        ids, choices = ids[known], choices[known]
        tokens = choices // max(self.top_k, 1)
        groups = _groups(ids.bincount(minlength=self.experts).cumsum(0).tolist())
        groups = [(index, rows) for index, rows in groups if rows.stop > rows.start or index == 0]

        x = self._as_multiplied(x, input_scale)
        up, down = torch.cat([real(half) for half in (up if self.pair else [up])], 1), real(down)
        hidden = _stacked([reference.product(x[tokens[rows]], up[index].mT) for index, rows in groups])
        up_bias, down_bias = (_rows_of(others.get(name), ids) for name in ("up_bias", "down_bias"))
        hidden = self._as_stored(hidden.plus(up_bias).activated(self.activation), hidden_scale)
        terms = _stacked([hidden[rows].times(down[index].mT) for index, rows in groups]).plus(down_bias)
        terms = terms.stored_as(self.out_type).scaled(expert_weights.flatten()[choices, None].double())
        sums = (x.new_zeros(len(x), self.n).index_add_(0, tokens, part) for part in _parts(terms))
        return Expected(*sums).plus(residual).stored_as(self.out_type)

    def _scaling_for(self, k):
        """How the input of a product over `k` is quantised, if it is."""
        if self.scaling is None or self.input_scaling != "auto":
            return self.scaling and self.input_scaling
        return "group" if self.scaling in ("group", "block") and k > GROUP else "row"

    def _as_multiplied(self, x, scale):
        scaling, dtype = self._scaling_for(self.k), INT8 if self.weight_type == INT8 else E4M3
        if scaling is None or not torch.is_tensor(x):
            return real(x)
        scale = reference.dynamic_scale(x, scaling, dtype) if scale is None else scale
        return reference.real(reference.quantize(x, scale, dtype), scale)

    def _as_stored(self, hidden, scale):
        scaling, integers = self._scaling_for(self.hidden), self.weight_type == INT8
        if integers or not (scaling == "group" or self.static):
            hidden = hidden.stored_as(self.x_type)
        if scaling is None:
            return hidden
        if scale is not None:
            return hidden.requantized(INT8 if integers else E4M3, scale.double())
        if not integers:
            return hidden.requantized_by(scaling)
        reach = hidden.value.abs() + hidden.worst + hidden.rounding
        return hidden.requantized(
            INT8, reference.each_scale(reference.dynamic_scale(reach, scaling, INT8), reach.shape)
        )
