"""A block's fused `forward`, written out as Python. Blocks of one class and the same settings share it."""

import ast
import copy
import itertools
import linecache
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch.nn import Module

from gemm8._models.fusion import patterns, steps
from gemm8._models.fusion.facts import Facts
from gemm8._models.fusion.lines import FLOAT32, Branch, Line, Product, products_in
from gemm8._models.fusion.reader import Reader
from gemm8._models.fusion.source import UnreadableError
from gemm8._models.fusion.wrappers import unfused_class

_INDENT = "    "
_serial_numbers = itertools.count()


@dataclass(frozen=True)
class Program:
    """`run` takes a group for each product, then the block and the arguments of its `forward`.

    It returns NotImplemented, having done nothing, if the block or the call is not what it was written for.
    """

    run: Callable[..., Any]
    layers_of: Callable[[Module], Any]  # each product's layers, or None if the block does not fit
    joins: tuple[bool, ...]  # for each product, whether its layers each have a result
    savings: int
    description: str
    optional: tuple[str, ...]  # as in `Reader`


# By class, and by the parameters that are taken to be None.
_written: dict[tuple[type, tuple[str, ...]], list[Program]] = {}


def programs_for(block: Module) -> list[Program]:
    """To try in order. Attention that can also attend to another input gets a first one for when it does not."""
    general = best = _program(block, ())
    absent: tuple[str, ...] = ()
    for name in general.optional if general else ():
        trial = _program(block, (*absent, name))
        if trial and best and trial.savings > best.savings:
            best, absent = trial, (*absent, name)
    return [each for each in dict.fromkeys((best, general)) if each and each.savings]


def _program(block: Module, absent: tuple[str, ...]) -> Program | None:
    earlier = _written.setdefault((unfused_class(block), absent), [])
    for program in earlier:
        if program.layers_of(block) is not None:
            return program
    try:
        reader = Reader(block, absent)
        reader.read()
        patterns.apply(reader.lines, reader.facts)
        program = _write(reader, type(block).__name__)
        if program.layers_of(block) is None:  # Some attribute is a new value each time that it is read.
            return None
    except UnreadableError:
        return None
    except Exception as error:  # Looking at a user's objects can raise anything, and the block works without fusion.
        warnings.warn(f"gemm8: {type(block).__name__} is not fused, since reading it raised {error!r}.", stacklevel=2)
        return None
    earlier.append(program)
    return program


def _write(reader: Reader, title: str) -> Program:
    facts, products = reader.facts, products_in(reader.lines)
    parameters = copy.deepcopy(reader.parameters)
    parameters.defaults, parameters.kw_defaults = [], [None] * len(parameters.kwonlyargs)
    for each in ast.walk(parameters):
        if isinstance(each, ast.arg):
            each.annotation = None
    body = list(_Writer(facts, products).block(reader.lines))
    block, _ = next(iter(facts.modules.values()))
    layers = "".join(f"({', '.join(product.layers)},), " for product in products)
    functions = {
        f"run(_groups, {ast.unparse(parameters)})": [*_guard(facts, facts.needs, "NotImplemented"), *body],
        f"layers_of({block})": [*_guard(facts, (), "None"), f"return ({layers})"],
    }
    text = "".join(
        f"def {head}:\n" + "".join(f"{_INDENT}{line}\n" for line in lines) for head, lines in functions.items()
    )
    filename = f"<fused {title} {next(_serial_numbers)}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)  # for tracebacks
    namespace = dict(facts.namespace)
    exec(compile(text, filename, "exec", dont_inherit=True), namespace)
    run: FunctionType = namespace["run"]
    run.__defaults__, run.__kwdefaults__ = reader.function.__defaults__, reader.function.__kwdefaults__
    return Program(
        run,
        namespace["layers_of"],
        tuple(len(product.writes) > 1 for product in products),
        sum(product.savings for product in products),
        "; ".join(product.description for product in products if product.savings),
        tuple(reader.optional),
    )


def _guard(facts: Facts, needs: Collection[str], refusal: str) -> Iterator[str]:
    yield "try:"
    for index, (name, (source, kind)) in enumerate(facts.modules.items()):
        yield f"{_INDENT}{name} = {source}"
        if index:  # The block's own class changes when it is fused.
            yield f"{_INDENT}if {facts.constant(type)}({name}) is not {kind}: return {refusal}"
    for condition in (*needs, *facts.checks):
        yield f"{_INDENT}if not ({condition}): return {refusal}"
    yield f"except (AttributeError, LookupError, TypeError): return {refusal}"


class _Writer:
    def __init__(self, facts: Facts, products: list[Product]) -> None:
        self._facts, self._products = facts, products

    def block(self, lines: list[Line], kept: Collection[str] = ()) -> Iterator[str]:
        """Each variable is deleted after its last use, so that tensors live no longer than in the original."""
        made = {name for line in lines for name in line.writes} - set(kept) - self._facts.known.keys()
        last_use = {name: line for line in lines for name in (*line.writes, *line.reads) if name in made}
        for line in lines:
            if isinstance(line, Branch):
                for head, arm in zip((f"if {ast.unparse(line.test)}:", "else:"), line.arms, strict=True):
                    yield head
                    yield from (_INDENT + each for each in list(self.block(arm, line.writes)) or ["pass"])
            else:
                yield self._product(line) if isinstance(line, Product) else ast.unparse(line.node)
            if line is not lines[-1] and (done := [name for name, user in last_use.items() if user is line]):
                yield f"del {', '.join(done)}"

    def _product(self, product: Product) -> str:
        group = f"_groups[{self._products.index(product)}]"
        constant, x = self._facts.constant, f"{product.x}, {self._norm(product)}"
        if product.gain:
            x = f"*{constant(steps.modulated)}({x}, {product.gain}, {product.shift is not None}, {product.shift})"
        start = f"{group}, ({', '.join(product.layers)},), {x}"
        if len(product.writes) > 1:
            return f"{', '.join(product.writes)} = {constant(steps.several)}({start}, {tuple(product.dense)})"
        total = f"{product.place!r}, {product.residual}"
        end = "None, None" if product.gate else total
        call = f"{constant(steps.chain)}({start}, {product.activation!r}, {product.down}, {end})"
        if product.gate:
            call = f"{constant(steps.gated_sum)}({call}, {product.gate}, {total})"
        return f"{product.writes[0]} = {call}"

    def _norm(self, product: Product) -> str:
        norm = product.norm
        if norm is None:
            return "None"
        types = [self._facts.constant(torch.float32) if each == FLOAT32 else f"{each}.dtype" for each in norm.types]
        fields = f"{norm.kind!r}, {norm.weight}, {norm.bias}, {norm.eps!r}, {norm.adds_one}"
        return f"({fields}, ({', '.join(sorted(types))},))"
