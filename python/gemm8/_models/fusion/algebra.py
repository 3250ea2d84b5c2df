"""Elementwise arithmetic in a normal form, so that two ways to write one formula compare equal."""

import math
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass

_DIGITS = 6  # Authors round constants such as sqrt(2 / pi), and float32 holds about this many.
_MOST_TERMS = 32

Monomial = frozenset[tuple[Hashable, int]]  # factors with their powers


class NoFormulaError(Exception):
    """Some lines compute what this algebra cannot state."""


@dataclass(frozen=True, eq=False)
class Formula:
    """A sum of monomials, whose factors are tensors or functions of other formulas.

    Nothing cancels: `x - x` is not 0 where x is infinite, so it keeps a term, and then matches nothing.
    """

    terms: dict[Monomial, float]

    @property
    def key(self) -> Hashable:
        return frozenset((monomial, f"{factor:.{_DIGITS}g}") for monomial, factor in self.terms.items())

    def __add__(self, other: "Formula | float") -> "Formula":
        terms = dict(self.terms)
        for monomial, factor in formula(other).terms.items():
            terms[monomial] = terms.get(monomial, 0) + factor
        if len(terms) > _MOST_TERMS:
            raise NoFormulaError
        return Formula(terms)

    def __sub__(self, other: "Formula | float") -> "Formula":
        return self + formula(other) * -1

    def __mul__(self, other: "Formula | float") -> "Formula":
        total = Formula({})
        for left, a in self.terms.items():
            for right, b in formula(other).terms.items():
                powers = Counter(dict(left))
                powers.update(dict(right))
                total += Formula({frozenset(powers.items()): a * b})
        return total

    def __truediv__(self, other: "Formula | float") -> "Formula":
        terms = formula(other).terms
        if len(terms) != 1 or 0 in terms.values():
            raise NoFormulaError
        [(monomial, factor)] = terms.items()
        return self * Formula({frozenset((each, -power) for each, power in monomial): 1 / factor})

    def __pow__(self, exponent: "Formula | float") -> "Formula":
        terms = formula(exponent).terms
        match terms.get(frozenset()) if len(terms) == 1 else None:
            case 2:
                return self * self
            case 3:
                return self * self * self
            case 0.5:
                return self.through("sqrt")
            case -0.5:
                return formula(1) / self.through("sqrt")
        raise NoFormulaError

    def through(self, function: str) -> "Formula":
        return tensor((function, self.key))


def formula(value: Formula | float) -> Formula:
    return value if isinstance(value, Formula) else Formula({frozenset(): value})


def tensor(name: Hashable) -> Formula:
    return Formula({frozenset({(name, 1)}): 1.0})


def normalized(kind: str, x: Formula, eps: float) -> Formula:
    """ "mean" is over the last axis."""
    centred = x - x.through("mean") if kind == "layer" else x
    return centred * ((centred**2).through("mean") + eps) ** -0.5


# By gemm8's names.
ACTIVATIONS: dict[str, Callable[[Formula], Formula]] = {
    "relu": lambda x: x.through("relu"),
    "relu2": lambda x: x.through("relu") ** 2,
    "silu": lambda x: x * x.through("sigmoid"),
    "quick_gelu": lambda x: x * (x * 1.702).through("sigmoid"),
    "gelu": lambda x: x * 0.5 * ((x / math.sqrt(2)).through("erf") + 1),
    "gelu_tanh": lambda x: x * 0.5 * (((x + x**3 * 0.044715) * math.sqrt(2 / math.pi)).through("tanh") + 1),
}
GATES = {"swiglu": "silu", "geglu": "gelu_tanh", "geglu_erf": "gelu"}
