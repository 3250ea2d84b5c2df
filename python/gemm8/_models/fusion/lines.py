"""Code in which each line does one thing, and each variable gets one value.

An *atom* is an expression that computes nothing: a variable, a constant, or a tuple of atoms. The operands of every
line are atoms. The only variables that two lines write are those that both arms of a branch hand on.
"""

import ast
import copy
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal


def name_of(node: ast.AST | None) -> str | None:
    return node.id if isinstance(node, ast.Name) else None


def variable(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _names(node: ast.AST, context: type) -> list[str]:
    return [each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, context)]


@dataclass(eq=False)
class Statement:
    """Python, as the block's author meant it."""

    node: ast.stmt

    @classmethod
    def assigning(cls, name: str, value: ast.expr) -> "Statement":
        return cls(ast.Assign([ast.Name(name, ast.Store())], value, lineno=0))

    def with_operand(self, old: str, new: str) -> "Statement":
        node = copy.deepcopy(self.node)
        for each in ast.walk(node):
            if isinstance(each, ast.Name) and each.id == old:
                each.id = new
        return Statement(node)

    @cached_property
    def reads(self) -> list[str]:
        return _names(self.node, ast.Load)

    @cached_property
    def writes(self) -> list[str]:
        return _names(self.node, ast.Store)

    @property
    def value(self) -> ast.expr | None:
        """What it assigns, unless that goes into an item of some container."""
        return self.node.value if isinstance(self.node, ast.Assign) and self.writes else None

    @property
    def target(self) -> str | None:
        return name_of(self.node.targets[0]) if isinstance(self.node, ast.Assign) else None


@dataclass(eq=False)
class Branch:
    """An `if` that only the call decides."""

    test: ast.expr
    arms: tuple[list["Line"], list["Line"]]

    @property
    def reads(self) -> list[str]:
        return _names(self.test, ast.Load) + [name for arm in self.arms for line in arm for name in line.reads]

    @property
    def writes(self) -> list[str]:
        first, second = ({name for line in arm for name in line.writes} for arm in self.arms)
        return sorted(first & second)


@dataclass(frozen=True)
class Norm:
    """Its tensors are variables."""

    kind: str  # "rms" or "layer"
    weight: str | None
    bias: str | None
    eps: float
    adds_one: bool  # to the weight
    types: frozenset[str]  # Its result has the widest type of these tensors, of which FLOAT32 may be one.


FLOAT32 = "float32"
# Of a residual in its sum, which has the strides of its first term.
Place = Literal["first", "last"]


@dataclass(eq=False)
class Product:
    """`down(activation(layers(norm(x) * gain + shift))) * gate + residual`. Several results end at `layers`."""

    writes: list[str]
    layers: list[str]
    x: str
    norm: Norm | None = None
    gain: str | None = None  # only with a norm that has no terms of its own
    shift: str | None = None  # only with a gain
    activation: str | None = None
    down: str | None = None
    gate: str | None = None  # only with a residual
    residual: str | None = None
    place: Place | None = None
    dense: list[bool] = field(default_factory=list)  # for each of several results, whether it must be contiguous

    @property
    def reads(self) -> list[str]:
        norm = (self.norm.weight, self.norm.bias) if self.norm else ()
        return [name for name in (self.x, *norm, self.gain, self.shift, self.gate, self.residual) if name]

    @property
    def is_bare(self) -> bool:
        """Whether its one result is one layer's."""
        return len(self.layers) == 1 and not (self.activation or self.residual)

    @property
    def savings(self) -> int:
        """How many calls it has taken in."""
        parts = (self.norm, self.gain, self.shift, self.activation, self.down, self.residual)
        return len(self.layers) - 1 + sum(map(bool, parts))

    @property
    def description(self) -> str:
        layers = f"{len(self.layers)} layers" if len(self.writes) > 1 else "MLP" if self.down else "layer"
        norm, residual = "modulated norm" if self.gain else "norm", "gated residual" if self.gate else "residual"
        parts = (self.norm and norm, layers, not self.down and self.activation, self.residual and residual)
        return " + ".join(part for part in parts if part)


Line = Statement | Branch | Product


def blocks_in(lines: list[Line]) -> Iterator[list[Line]]:
    """The lines themselves, and each arm at any depth."""
    yield lines
    for line in lines:
        if isinstance(line, Branch):
            for arm in line.arms:
                yield from blocks_in(arm)


def products_in(lines: list[Line]) -> list[Product]:
    return [line for block in blocks_in(lines) for line in block if isinstance(line, Product)]


class Flow:
    """Which of a block's lines writes each variable, and which read it. A branch counts as one line."""

    def __init__(self, lines: list[Line]) -> None:
        self.writer = {name: line for line in lines for name in line.writes}
        self.readers: dict[str, list[Line]] = defaultdict(list)
        for line in lines:
            for name in line.reads:
                self.readers[name].append(line)

    def value(self, name: str | None) -> ast.expr | None:
        line = self.writer.get(name or "")
        return line.value if isinstance(line, Statement) and line.target else None

    def only_reader(self, name: str) -> Line | None:
        readers = self.readers[name]
        return readers[0] if len(readers) == 1 else None
