"""Finds out whether some lines compute an activation or a norm, however they spell it."""

import ast
import itertools
import operator
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gemm8._models.fusion import algebra
from gemm8._models.fusion.algebra import ACTIVATIONS, GATES, Formula, NoFormulaError
from gemm8._models.fusion.facts import UNKNOWN, Facts
from gemm8._models.fusion.lines import FLOAT32, Flow, Line, Norm, name_of, variable
from gemm8._modules.scheme import WIDE_DTYPES

_MOST_LINES = 24  # of one formula
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}
_ARITHMETIC: dict[str, Callable[..., Formula]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
}
_UNARY: dict[str, Callable[[Formula], Formula]] = {
    "square": lambda x: x**2,
    "sqrt": lambda x: x**0.5,
    "rsqrt": lambda x: x**-0.5,
    **{name: operator.methodcaller("through", name) for name in ("sigmoid", "tanh", "erf")},
}
# The parameters of each operation, by PyTorch's names. A call that passes any other is not understood.
_PARAMETERS = {
    **dict.fromkeys(_ARITHMETIC, ("input", "other")),
    **dict.fromkeys((*_UNARY, "float"), ("input",)),
    **dict.fromkeys(("relu", "silu"), ("input", "inplace")),
    "gelu": ("input", "approximate"),
    "mean": ("input", "dim", "keepdim"),
    "to": ("input", "dtype"),
    "type_as": ("input", "other"),
    "layer_norm": ("input", "normalized_shape", "weight", "bias", "eps"),
    "rms_norm": ("input", "normalized_shape", "weight", "eps"),
}
_FUNCTIONS = {getattr(home, name): name for home in (torch, functional) for name in _PARAMETERS if hasattr(home, name)}
_NONE = ast.Constant(None)


class Operation(NamedTuple):
    name: str
    operands: dict[str, ast.expr]


def operation(node: ast.expr | None, facts: Facts) -> Operation | None:
    """One form for an operator, a method and a function."""
    match node:
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return Operation(_OPERATORS[type(op)], {"input": left, "other": right})
        case ast.Call(ast.Attribute(owner, name), arguments, keywords):
            arguments = [owner, *arguments]
        case ast.Call(callee, arguments, keywords):
            name = _FUNCTIONS.get(facts.function(callee, _FUNCTIONS), "")
        case _:
            return None
    parameters = _PARAMETERS.get(name, ())
    operands = dict(zip(parameters, arguments, strict=False)) | {each.arg or "": each.value for each in keywords}
    if len(operands) < len(arguments) + len(keywords) or "input" not in operands or operands.keys() - set(parameters):
        return None
    return None if any(isinstance(each, ast.Starred) for each in arguments) else Operation(name, operands)


class _Value(NamedTuple):
    formula: Formula
    types: frozenset[str] = frozenset()  # as in `Norm`; a number has none


class _Expansion:
    """The formula of one variable, in terms of `inputs` and of the block's own tensors."""

    def __init__(self, result: str, inputs: Collection[str], flow: Flow, facts: Facts) -> None:
        self._flow, self._facts = flow, facts
        self._values = {name: _Value(algebra.tensor(name), frozenset({name})) for name in inputs}
        self._inputs = inputs
        self.lines: list[Line] = []
        self.weights: dict[str, str] = {}  # a variable for each source
        self.numbers: set[float] = set()
        self.formula, self.types = self._value(variable(result))
        inner = (name for line in self.lines for name in line.writes if name != result)
        if any(reader not in self.lines for name in inner for reader in flow.readers[name]):
            raise NoFormulaError  # Other lines need a part of it.

    def _value(self, atom: ast.expr) -> _Value:
        name = name_of(atom) or ""
        if name in self._values:
            return self._values[name]
        if (known := self._facts.of(atom)) is not None:
            if isinstance(known.value, Tensor):
                name = self.weights.setdefault(known.source, name)
                return _Value(algebra.tensor(name), frozenset({name}))
            return _Value(algebra.formula(self._number(atom)))
        found = operation(self._flow.value(name), self._facts)
        if found is None or len(self.lines) > _MOST_LINES:
            raise NoFormulaError
        self.lines.append(self._flow.writer[name])
        self._values[name] = self._apply(*found)
        return self._values[name]

    def _number(self, atom: ast.expr) -> float:
        value: float = self._facts.settle(atom)
        if type(value) not in (int, float):
            raise NoFormulaError
        self.numbers.add(value)
        return value

    def _apply(self, name: str, operands: dict[str, ast.expr]) -> _Value:
        def setting(key: str, default: Any = None) -> Any:
            return self._facts.settle(operands[key]) if key in operands else default

        x, types = self._value(operands["input"])
        if name in _ARITHMETIC and "other" in operands:
            other = self._value(operands["other"])
            return _Value(_ARITHMETIC[name](x, other.formula), types | other.types)
        if name in _UNARY:
            return _Value(_UNARY[name](x), types)
        match name:
            case "relu" | "silu":
                # In place, it also changes what any other line reads.
                if setting("inplace", False) is False or self._flow.only_reader(name_of(operands["input"]) or ""):
                    return _Value(ACTIVATIONS[name](x), types)
            case "gelu" if (form := setting("approximate", "none")) in ("none", "tanh"):
                return _Value(ACTIVATIONS["gelu" if form == "none" else "gelu_tanh"](x), types)
            case "mean" if setting("dim") in (-1, (-1,)) and setting("keepdim") is True:
                return _Value(x.through("mean"), types)
            case "float":
                return _Value(x, frozenset({FLOAT32}))
            case "type_as" if "other" in operands:
                return _Value(x, self._value(operands["other"]).types)
            case "to" if "dtype" in operands:
                return _Value(x, self._types_named(operands["dtype"]))
            case "layer_norm" | "rms_norm" if self._is_one_axis(operands.get("normalized_shape", _NONE)):
                eps = self._number(operands.get("eps", ast.Constant(1e-5) if name == "layer_norm" else _NONE))
                x = algebra.normalized(name.removesuffix("_norm"), x, eps)
                for key, combine in (("weight", operator.mul), ("bias", operator.add)):
                    if setting(key) is not None:
                        x = combine(x, self._value(operands[key]).formula)
                return _Value(x, types)
        raise NoFormulaError

    def _is_one_axis(self, shape: ast.expr) -> bool:
        sizes = shape.elts if isinstance(shape, ast.Tuple) else self._facts.settle(shape)
        return isinstance(sizes, (list, tuple)) and len(sizes) == 1

    def _types_named(self, dtype: ast.expr) -> frozenset[str]:
        """A cast to a narrower type than the tensors' own would be part of the meaning."""
        match self._flow.value(name_of(dtype)):
            case ast.Attribute(owner, "dtype") if name_of(owner) in self._inputs or self._is_tensor(owner):
                return self._value(owner).types
        if self._facts.settle(dtype) is torch.float32:
            return frozenset({FLOAT32})
        raise NoFormulaError

    def _is_tensor(self, atom: ast.expr) -> bool:
        return isinstance(self._facts.peek(atom), Tensor)


def ancestors(result: str, flow: Flow, facts: Facts) -> Iterator[str]:
    """The variables that elementwise operations lead back to, nearest first."""
    queue = [result]
    for name in queue:
        found = operation(flow.value(name), facts)
        for operand in found.operands.values() if found else ():
            if (each := name_of(operand)) and each not in queue and facts.peek(operand) is UNKNOWN:
                queue.append(each)
                yield each
        if len(queue) > _MOST_LINES:
            return


class Activation(NamedTuple):
    name: str
    inputs: tuple[str, ...]  # the gate first
    lines: list[Line]


def activation_of(result: str, inputs: list[str], flow: Flow, facts: Facts) -> Activation | None:
    """Of one input, or of a gate and what it multiplies. No other line may read them."""
    try:
        found = _Expansion(result, inputs, flow, facts)
    except NoFormulaError:
        return None
    shared = any(reader not in found.lines for name in inputs for reader in flow.readers[name])
    if shared or not found.types <= set(inputs):
        return None
    for order in itertools.permutations(inputs):
        x, *up = map(algebra.tensor, order)
        if up:
            wanted = {name: ACTIVATIONS[plain](x) * up[0] for name, plain in GATES.items()}
        else:
            wanted = {name: function(x) for name, function in ACTIVATIONS.items()}
        for name, each in wanted.items():
            if each.key == found.formula.key:
                return Activation(name, order, found.lines)
    return None


def norm_of(result: str, width: int, flow: Flow, facts: Facts) -> tuple[Norm, str, list[Line]] | None:
    """The norm, its input, and its lines."""
    for x in ancestors(result, flow, facts):
        try:
            found = _Expansion(result, [x], flow, facts)
            norm = next((each for each in _candidates(found) if _formula(each, x).key == found.formula.key), None)
        except NoFormulaError:
            continue
        if norm is not None and all(_is_vector(name, width, facts) for name in found.weights.values()):
            return norm, x, found.lines
    return None


def _candidates(found: _Expansion) -> Iterator[Norm]:
    weights = [*found.weights.values(), None, None][: max(2, len(found.weights))]
    if len(weights) == 2:
        choices = itertools.product(("rms", "layer"), (weights, weights[::-1]), found.numbers, (False, True))
        for kind, (weight, bias), eps, adds_one in choices:
            if eps > 0 and not (kind == "rms" and bias) and (weight or not adds_one):
                yield Norm(kind, weight, bias, float(eps), adds_one, found.types)


def _formula(norm: Norm, x: str) -> Formula:
    result = algebra.normalized(norm.kind, algebra.tensor(x), norm.eps)
    if norm.weight:
        result *= algebra.tensor(norm.weight) + 1 if norm.adds_one else algebra.tensor(norm.weight)
    return result + algebra.tensor(norm.bias) if norm.bias else result


def _is_vector(name: str, width: int, facts: Facts) -> bool:
    value, source, _ = facts.known[name]
    fits = bool(value.shape == (width,) and value.dtype in WIDE_DTYPES)
    facts.check(f"({source}.shape == ({width},) and {source}.dtype in {facts.constant(WIDE_DTYPES)}) is {fits}")
    return fits
