"""A product described by plain values, and the check of one run of it."""

from contextlib import nullcontext
from dataclasses import dataclass

import torch

import gemm8
from support import four_bits, reference
from support.activity import doing
from support.compare import assert_within
from support.formats import E4M3, FP32, GATED, SPANS, grid_shape
from support.tensors import ALIGNED, Brief, Layout, assert_guards_intact, blank, normal, operand, place, poisoned

FIRST_AMAX = 0.25


@dataclass(frozen=True)
class Case(Brief):
    """`b`, its scale and their layouts are described as a weight is stored: [N, K]."""

    m: int
    n: int  # the output's width
    k: int
    types: tuple = (E4M3, E4M3)  # b's may be a 4-bit `Format`, which ignores b's scaling and layout
    scalings: tuple = ("row", "row")  # each a key of SPANS, "number" or None
    batches: tuple = ((), ())
    out_type: torch.dtype = FP32
    bias: torch.dtype | None = None
    activation: str | None = None
    addend: torch.dtype | str | None = None  # a type, or "out"
    out_scale: float | None = None
    amax: bool = False
    accumulate: str = "precise"
    constant_b: bool = False
    backend: str = "auto"
    layouts: tuple = (ALIGNED, ALIGNED)
    scale_layouts: tuple = (ALIGNED, ALIGNED)
    out_layout: Layout = ALIGNED
    term_layout: Layout = ALIGNED  # of the bias and the addend

    @property
    def has_four_bits(self):
        return isinstance(self.types[1], four_bits.Format)

    @property
    def b_width(self):
        return self.n * (2 if self.activation in GATED else 1)

    @property
    def out_shape(self):
        rank = max(map(len, self.batches))
        of_a, of_b = ((1,) * (rank - len(batch)) + batch for batch in self.batches)
        return (*(b if a == 1 else a for a, b in zip(of_a, of_b, strict=True)), self.m, self.n)

    def _arguments(self, make_operand, make_term):
        """Every argument of scaled_mm that it only reads."""
        arguments = {name: getattr(self, name) for name in ("activation", "accumulate", "constant_b", "backend")}
        for side, (name, rows) in enumerate((("a", self.m), ("b", self.b_width))):
            parts = make_operand(side, (*self.batches[side], rows, self.k))
            arguments[name], arguments[f"scale_{name}"] = (
                part.mT if name == "b" and hasattr(part, "mT") else part for part in parts
            )
        addend = self.out_type if self.addend == "out" else self.addend
        arguments["bias"] = self.bias and make_term((self.b_width,), self.bias)
        arguments["addend"] = addend and make_term(self.out_shape, addend)
        return arguments

    def inputs(self, device):
        def make_operand(side, shape):
            if side == 1 and self.has_four_bits:
                return four_bits.weight(shape, self.types[1], device, self.scale_layouts[1]), None
            deviation = 1 if self.has_four_bits else max(self.k, 1) ** -0.25
            data, scale = operand(shape, self.types[side], self.scalings[side], device, deviation)
            scale = place(scale, self.scale_layouts[side]) if torch.is_tensor(scale) else scale
            return place(data, self.layouts[side]), scale

        inputs = self._arguments(make_operand, lambda *kind: place(normal(*kind, device), self.term_layout))
        return inputs | {"out_scale": self.out_scale and place(torch.full((1,), self.out_scale, device=device))}

    def blank_arguments(self, device):
        """Tensors of the right layout for the planner, made without launching anything."""

        def make_operand(side, shape):
            if side == 1 and self.has_four_bits:
                return four_bits.blank_weight(shape, self.types[1], device, self.scale_layouts[1]), None
            scaling, scale = self.scalings[side], None
            if scaling in SPANS:
                scale = blank(grid_shape(shape, scaling), FP32, device, self.scale_layouts[side])
            return blank(shape, self.types[side], device, self.layouts[side]), scale

        arguments = self._arguments(make_operand, lambda *kind: blank(*kind, device, self.term_layout))
        arguments["out"] = blank(self.out_shape, self.out_type, device, self.out_layout)
        if self.addend == "out":
            arguments["addend"] = arguments["out"]
        return arguments | {name: blank((1,), FP32, device) for name in ("out_scale", "amax") if getattr(self, name)}

    def configs(self, device, prefix=""):
        """The legal ways to run the product, from the one that the cost model likes best."""
        candidates = sorted(_planner().candidates(**self.blank_arguments(device)), key=lambda each: each.microseconds)
        return [candidate.config for candidate in candidates if candidate.config.kernel.startswith(prefix)]


class Product:
    """A case's inputs on a device, of which `change` may replace some, and the float64 result."""

    def __init__(self, case, device, change=lambda inputs: {}):
        self.case, self.device = case, device
        self.inputs = case.inputs(device)
        self.inputs |= change(self.inputs)
        unscaled = {name: self.inputs[name] for name in self.inputs.keys() - {"out_scale", "constant_b", "backend"}}
        if case.has_four_bits:
            unscaled["b"] = four_bits.real(unscaled["b"])
        self._before_out_scale = reference.scaled_mm(**unscaled)
        self.expected = self._before_out_scale.scaled(1 / (case.out_scale or 1)).stored_as(case.out_type)
        if case.constant_b and device.type == "cuda":
            torch.cuda.synchronize()

    def arguments(self):
        """scaled_mm's arguments, with fresh outputs."""
        case = self.case
        arguments = self.inputs | {"out": poisoned(case.out_shape, case.out_type, self.device, case.out_layout)}
        if case.addend == "out":
            arguments["addend"] = arguments["out"].copy_(self.inputs["addend"])
        if case.amax:
            arguments["amax"] = place(torch.full((1,), FIRST_AMAX, device=self.device))
        return arguments

    def check(self, config=None, launch=lambda arguments: gemm8.scaled_mm(**arguments)):
        """Runs the product, with the planner's choice unless there is a config, and returns the checked output."""
        arguments = self.arguments()
        with doing(self.case), forcing(config), doing(gemm8.explain(**arguments)):
            result = launch(arguments)
            assert result is arguments["out"], "scaled_mm did not return `out`"
            assert_within(result, self.expected)
            assert_guards_intact(result)
            if self.case.amax:
                with doing("in amax"):
                    assert_within(arguments["amax"], self._expected_amax())
                    assert_guards_intact(arguments["amax"])
        return result

    def _expected_amax(self):
        seen = self._before_out_scale
        value, error = (
            torch.nn.functional.pad(values.flatten(), (0, 1), value=least).amax(0, keepdim=True)
            for values, least in ((seen.value.abs(), FIRST_AMAX), (seen.worst + seen.rounding, 0))
        )
        return reference.Expected(value, error, error, torch.zeros_like(error))


def forcing(config):
    return nullcontext() if config is None else _planner().force(config)


def _planner():
    """Imported late, so that digests.py can use `Case` with a build whose private modules differ."""
    from gemm8._ops import planner

    return planner
