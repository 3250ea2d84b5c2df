"""Moves activations, neighbouring layers, residual sums and norms into products.

A pattern takes a line only if nothing else reads its result, and moves work past other lines only if those cannot
write what it reads.
"""

import ast
import inspect
from collections.abc import Callable, Sequence

import torch
from torch.nn import Module

from gemm8._models.fusion import formulas
from gemm8._models.fusion.facts import UNKNOWN, Facts, is_plain
from gemm8._models.fusion.lines import Branch, Flow, Line, Product, Statement, blocks_in, name_of, variable
from gemm8._modules.linear import Linear

_SHAPE_QUESTIONS = ("shape", "ndim", "device", "size", "dim")
_RESHAPES = ("view", "reshape", "unflatten")
_REORDERINGS = ("transpose", "permute")
_CUTS = ("chunk", "split")
_READING_METHODS = (*_SHAPE_QUESTIONS, *_RESHAPES, *_REORDERINGS, *_CUTS, "contiguous", "unsqueeze", "flatten", "get")
_READING_FUNCTIONS = (isinstance, hasattr, getattr, len)


def apply(lines: list[Line], facts: Facts) -> None:
    _drop_unread(lines, facts)
    for block in list(blocks_in(lines)):
        for pattern in (
            _activation,
            _same_input,
            _mlp,
            _regrouped_sum,
            _residual,
            _gated_residual,
            _norm,
            _modulated_norm,
        ):
            while pattern(_Block(block, facts)):
                pass
    _drop_unread(lines, facts)


def _drop_unread(lines: list[Line], facts: Facts) -> None:
    """Only lines that can have no effect: copies, types, and what was known before the call."""

    def is_idle(line: Line) -> bool:
        if not isinstance(line, Statement) or line.target is None or line.target in read:
            return False
        asks_type = isinstance(line.value, ast.Attribute) and line.value.attr == "dtype"
        return asks_type or line.target in facts.known or isinstance(line.value, (ast.Name, ast.Constant))

    while True:
        read, blocks = {name for line in lines for name in line.reads}, list(blocks_in(lines))
        if not any(is_idle(line) for block in blocks for line in block):
            return
        for block in blocks:
            block[:] = [line for line in block if not is_idle(line)]


class _Block(Flow):
    """Lines that run one after another, and the questions that patterns ask about them."""

    def __init__(self, lines: list[Line], facts: Facts) -> None:
        super().__init__(lines)
        self.lines, self.facts = lines, facts
        self.products = [line for line in lines if isinstance(line, Product)]

    def remove(self, lines: Sequence[Line]) -> None:
        self.lines[:] = [line for line in self.lines if line not in lines]

    def size(self, layer: str, name: str) -> int:
        size: int = getattr(self.facts.known[layer].value, name)
        self.facts.check(f"{layer}.{name} == {size}")
        return size

    def bare_product(self, name: str | None) -> Product | None:
        line = self.writer.get(name or "")
        return line if isinstance(line, Product) and line.is_bare else None

    def calls(self, callee: ast.expr, functions: Sequence[object]) -> bool:
        return self.facts.function(callee, functions) is not UNKNOWN

    def cut(self, line: Line) -> tuple[str, object] | None:
        """The method and its first setting, if the line cuts a tensor along its last axis."""
        call, method = line.value if isinstance(line, Statement) else None, self.method(line)[1]
        if method not in _CUTS or not isinstance(call, ast.Call):
            return None
        given = call.args if isinstance(call.func, ast.Attribute) else call.args[1:]
        given = [*given, *(each.value for each in call.keywords if each.arg == "dim")]
        is_last = len(given) == 2 and self.facts.settle(given[1]) == -1
        return (method, self.facts.settle(given[0])) if is_last else None

    def method(self, line: Line) -> tuple[str | None, str]:
        """The variable and the name of a method that the line calls, or of an attribute that it reads."""
        match line.value if isinstance(line, Statement) else None:
            case ast.Attribute(owner, name) | ast.Call(ast.Attribute(owner, name)):
                return name_of(owner), name
            case ast.Call(callee, [first, *_]) if self.calls(callee, (torch.chunk, torch.split)):
                return name_of(first), self.facts.peek(callee).__name__
        return None, ""

    def asks_shape(self, line: Line, name: str) -> bool:
        owner, method = self.method(line)
        return owner == name and method in _SHAPE_QUESTIONS

    def writes_nothing(self, line: Statement) -> bool:
        if isinstance(line.node, ast.Raise) or line.target in self.facts.known:
            return True
        if not isinstance(line.value, ast.Call):
            return line.value is not None
        if found := formulas.operation(line.value, self.facts):
            return "inplace" not in found.operands or self.facts.settle(found.operands["inplace"]) is False
        return self.method(line)[1] in _READING_METHODS or self.calls(line.value.func, _READING_FUNCTIONS)

    def is_quiet(self, first: Line, last: Line, own: Sequence[str] = ()) -> bool:
        """Whether the lines between can write only tensors that they made themselves, or that are in `own`."""
        start, end = sorted((self.lines.index(first), self.lines.index(last)))
        return self._are_quiet(self.lines[start + 1 : end], set(own))

    def _are_quiet(self, lines: Sequence[Line], own: set[str]) -> bool:
        def is_own(name: str) -> bool:
            value = self.facts.peek(variable(name))
            if isinstance(value, Module):  # Code that holds a layer may change its bias.
                return not any(isinstance(each, Linear) for each in value.modules())
            return name in own or is_plain(value) or (callable(value) and not inspect.ismethod(value))

        for line in lines:
            if isinstance(line, Branch):
                arms = [set(own) for _ in line.arms]
                if not all(map(self._are_quiet, line.arms, arms)):
                    return False
                own |= arms[0] & arms[1]
            elif isinstance(line, Product) or (own.intersection(line.reads) and all(map(is_own, line.reads))):
                own.update(line.writes)
            elif not self.writes_nothing(line):
                return False
            else:
                owner, method = self.method(line)
                if method in _SHAPE_QUESTIONS or (method in _READING_METHODS and owner in own):
                    own.update(line.writes)
        return True


def _activation(block: _Block) -> bool:
    """The last line first, so that the whole of a formula is tried before its parts."""
    for line in reversed(block.lines):
        if not (isinstance(line, Statement) and line.target):
            continue
        sources = list(formulas.ancestors(line.target, block, block.facts))
        inputs = [name for name in sources if formulas.operation(block.value(name), block.facts) is None]
        take = _activated_products(block, inputs)
        found = take and formulas.activation_of(line.target, inputs, block, block.facts)
        if take and found and (product := take(found.inputs)):
            product.activation, product.writes = found.name, [line.target]
            block.remove(found.lines)
            return True
    return False


def _activated_products(block: _Block, inputs: list[str]) -> Callable[[tuple[str, ...]], Product | None] | None:
    """If one product could have these as its results, a function that makes it so, given them with the gate first."""
    products = [each for each in map(block.bare_product, inputs) if each]
    if len(inputs) == len(products) == 1:
        return lambda _: products[0]
    if len(inputs) != 2:
        return None

    def pair(order: tuple[str, ...]) -> Product | None:
        first, second = sorted(products, key=block.lines.index)
        layers = [products[inputs.index(name)].layers[0] for name in order]
        if len({block.size(each, "out_features") for each in layers}) > 1 or not block.is_quiet(first, second):
            return None
        first.layers = layers
        block.remove([second])
        return first

    if len(products) == 2:
        return pair if products[0].x == products[1].x else None
    unpacking = block.writer.get(inputs[0])
    if not isinstance(unpacking, Statement) or sorted(unpacking.writes) != sorted(inputs):
        return None
    halves = name_of(unpacking.value) or ""
    product = block.bare_product(_halved(block, halves))

    def joined(order: tuple[str, ...]) -> Product | None:
        if product is None or list(order) != unpacking.writes or block.size(product.layers[0], "out_features") % 2:
            return None
        block.remove([unpacking, block.writer[halves]])
        return product

    return joined


def _halved(block: _Block, halves: str) -> str | None:
    """The variable that `halves` is `chunk(2, dim=-1)` of, if nothing else reads either."""
    line = block.writer.get(halves)
    if line is None or not block.only_reader(halves) or block.cut(line) != ("chunk", 2):
        return None
    whole, _ = block.method(line)
    return whole if block.only_reader(whole or "") else None


def _same_input(block: _Block) -> bool:
    for index, first in enumerate(block.products):
        for other in block.products[index + 1 :] if first.activation is None else ():
            joins = other.is_bare and other.x == first.x and other.layers[0] not in first.layers
            if joins and block.is_quiet(first, other, first.writes):
                first.dense = first.dense or [_needs_to_be_dense(block, first.writes[0])]
                first.dense.append(_needs_to_be_dense(block, other.writes[0]))
                first.layers += other.layers
                first.writes += other.writes
                block.remove([other])
                return True
    return False


def _needs_to_be_dense(block: _Block, name: str) -> bool:
    """A joined product's results are slices of one tensor. Code that might count on their strides gets a copy."""
    readers = [line for line in block.readers[name] if not block.asks_shape(line, name)]
    return not all(_takes_any_strides(block, line, name, len(readers) == 1) for line in readers)


def _takes_any_strides(block: _Block, line: Line, name: str, is_only_reader: bool) -> bool:
    if not (isinstance(line, Statement) and line.target):
        return isinstance(line, Product)
    if found := formulas.operation(line.value, block.facts):
        is_new = found.name not in ("to", "float", "type_as") and block.writes_nothing(line)
        return is_new or not _needs_to_be_dense(block, line.target)
    owner, method = block.method(line)
    if owner != name:
        return False
    if method in _RESHAPES and is_only_reader and not _needs_to_be_dense(block, line.target):
        return method != "view" or _view_as_reshape(block, line)
    if method == "contiguous":  # In the original it is no copy, so other readers see what is written to it.
        return is_only_reader
    # The result of a transposition or a cut is seldom contiguous in the original either.
    if method in _REORDERINGS:
        return not _is_reordered_and_viewed(block, name)
    return method == "dtype" or block.cut(line) is not None


def _is_reordered_and_viewed(block: _Block, name: str) -> bool:
    """Whether such a `view` works depends on this tensor's strides, which elementwise operations hand on."""
    reached, reordered = {name}, set[str]()
    for line in block.lines:
        if isinstance(line, Statement) and reached.intersection(line.reads):
            owner, method = block.method(line)
            if method == "view" and owner in reordered:
                return True
            if method in (*_REORDERINGS, *_RESHAPES) or formulas.operation(line.value, block.facts):
                reached.update(line.writes)
                if method in _REORDERINGS or reordered.intersection(line.reads):
                    reordered.update(line.writes)
    return False


def _view_as_reshape(block: _Block, line: Statement) -> bool:
    """`reshape` copies where the strides of a slice allow no view. It cannot stand in for a view as another type."""
    match line.value:
        case ast.Call(ast.Attribute() as method, [first, *others], []) if others or _is_shape(block, first):
            method.attr = "reshape"
            return True
    return False


def _is_shape(block: _Block, atom: ast.expr) -> bool:
    return isinstance(block.value(name_of(atom)) or atom, (ast.Tuple, ast.List, ast.Starred, ast.BinOp))


def _mlp(block: _Block) -> bool:
    for up in block.products:
        down = block.only_reader(up.writes[0])
        if up.activation and not up.down and isinstance(down, Product) and down.is_bare and block.is_quiet(up, down):
            up.down, up.writes = down.layers[0], down.writes
            block.remove([down])
            return True
    return False


def _operands(line: Line | None, operator: type[ast.operator]) -> tuple[str, str] | None:
    match line.value if isinstance(line, Statement) and line.target else None:
        case ast.BinOp(ast.Name(left), found, ast.Name(right)) if isinstance(found, operator):
            return left, right
    return None


def _sum(line: Line | None) -> tuple[str, str] | None:
    return _operands(line, ast.Add)


def _both_ways(line: Line | None, operator: type[ast.operator]) -> tuple[tuple[str, str], ...]:
    operands = _operands(line, operator)
    return (operands, (operands[1], operands[0])) if operands else ()


def _takes_a_residual(block: _Block, name: str) -> Product | None:
    product = block.writer.get(name)
    if isinstance(product, Product) and len(product.writes) == 1 and not product.residual and block.only_reader(name):
        return product
    return None


def _regrouped_sum(block: _Block) -> bool:
    """`(a + b) + x` becomes `a + (b + x)` for two products, so that each has a residual."""
    for inner in block.lines:
        terms = _sum(inner)
        if not (terms and all(_takes_a_residual(block, name) for name in terms)):
            continue
        total = inner.writes[0]
        outer = block.only_reader(total)
        if outer and (others := _sum(outer)) and block.is_quiet(inner, outer):
            if _is_reordered_and_viewed(block, total):
                continue  # A sum has the strides of its first term.
            early, late = sorted(terms, key=lambda name: block.lines.index(block.writer[name]))
            x = others[1] if others[0] == total else others[0]
            if _takes_a_residual(block, x):
                continue  # Three products would be regrouped for ever.
            sums = [(total, early, x), (outer.writes[0], late, total)]
            place = block.lines.index(outer)
            block.lines[place : place + 1] = [
                Statement.assigning(name, ast.BinOp(variable(left), ast.Add(), variable(right)))
                for name, left, right in sums
            ]
            block.remove([inner])
            return True
    return False


def _take_sum(block: _Block, product: Product, line: Line, residual: str) -> None:
    block.remove([product])
    block.lines[block.lines.index(line)] = product
    product.residual, product.writes = residual, list(line.writes)
    product.place = "first" if _both_ways(line, ast.Add)[0][0] == residual else "last"


def _residual(block: _Block) -> bool:
    for line in block.lines:
        for result, residual in _both_ways(line, ast.Add):
            product = _takes_a_residual(block, result)
            if product and block.is_quiet(product, line) and not _is_reordered_and_viewed(block, line.writes[0]):
                _take_sum(block, product, line, residual)
                return True
    return False


def _gated_residual(block: _Block) -> bool:
    for line in block.lines:
        for gated, residual in _both_ways(line, ast.Add):
            scaling = block.writer.get(gated)
            for result, gate in _both_ways(scaling, ast.Mult) if block.only_reader(gated) else ():
                product = _takes_a_residual(block, result)
                if product and block.is_quiet(product, line) and not _is_reordered_and_viewed(block, line.writes[0]):
                    block.remove([block.writer[gated]])
                    product.gate = gate
                    _take_sum(block, product, line, residual)
                    return True
    return False


def _norm(block: _Block) -> bool:
    return any(_take_norm(block, product, product.x, []) for product in block.products)


def _modulated_norm(block: _Block) -> bool:
    """`norm(x) * gain + shift`, where the call computes those two, as in a diffusion transformer."""
    for product in block.products:
        last = block.writer.get(product.x) if block.only_reader(product.x) else None
        for scaled, shift in (*_both_ways(last, ast.Add), (product.x, None)):
            scaling = block.writer.get(scaled) if block.only_reader(scaled) else None
            for normed, gain in _both_ways(scaling, ast.Mult):
                modulation = [line for line in (scaling, last) if line]
                if block.only_reader(normed) and _take_norm(block, product, normed, modulation):
                    product.gain, product.shift = gain, shift
                    return True
    return False


def _take_norm(block: _Block, product: Product, normed: str, modulation: list[Line]) -> bool:
    """`modulation` has the lines between the norm and the product, which go into it too."""
    others = [line for line in block.readers[normed] if line is not product and line not in modulation]
    if product.norm or normed in (product.gate, product.residual):
        return False
    if not all(block.asks_shape(line, normed) for line in others):
        return False
    found = formulas.norm_of(normed, block.size(product.layers[0], "in_features"), block, block.facts)
    if found is None:
        return False
    norm, x, lines = found
    start = min(lines, key=block.lines.index)
    if (modulation and (norm.weight or norm.bias)) or not all(
        block.is_quiet(start, each) for each in (product, *others)
    ):
        return False
    product.norm, product.x = norm, x
    for line in others:  # The input has the shape and the device of the result.
        assert isinstance(line, Statement)
        block.lines[block.lines.index(line)] = line.with_operand(normed, x)
    block.remove([*lines, *modulation])
    return True
