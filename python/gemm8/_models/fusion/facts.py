"""What is known of a block before it is called. Whatever a reading relies on becomes a check that each call makes."""

import ast
import copy
import inspect
import itertools
import math
import sys
from collections.abc import Collection
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from gemm8._models.fusion.lines import name_of, variable
from gemm8._models.fusion.source import assigned_attributes, is_a_primitive

UNKNOWN: Any = object()

_SCALARS = (type(None), bool, int, float, str, torch.dtype)
_FUNCTIONS = (FunctionType, BuiltinFunctionType)
_TENSOR_TRAITS = ("dtype", "shape")
_TYPE_QUESTIONS = (isinstance, hasattr)


class Known(NamedTuple):
    """A value, and an expression that finds it again at the start of a call."""

    value: Any
    source: str
    needs: tuple[str, ...] = ()  # conditions on the call, under which it has that value


def is_plain(value: Any) -> bool:
    """Whether it can neither change nor take time to compare."""
    if type(value) in (tuple, torch.Size):
        return all(map(is_plain, value))
    return type(value) in _SCALARS and not (isinstance(value, float) and not math.isfinite(value))


class Facts:
    """`checks` are about the block, in an order in which each is safe to evaluate. `needs` are about one call."""

    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {}  # the globals of the code that is written
        self.modules: dict[str, tuple[str, str]] = {}  # by variable, parents first: its expression, and its class
        self.checks: dict[str, None] = {}
        self.needs: dict[str, None] = {}
        self.known: dict[str, Known] = {}  # by variable
        self._changing: set[int] = set()  # the objects that unread code has had its hands on
        self._assigned: set[str] = set()  # the attributes that such code is seen to assign
        self._numbers = itertools.count()

    def snapshot(self) -> dict[str, Any]:
        return {name: copy.copy(value) for name, value in vars(self).items() if name != "_numbers"}

    def roll_back(self, snapshot: dict[str, Any]) -> None:
        vars(self).update(snapshot)

    def new_name(self, kind: str = "v") -> str:
        return f"_{kind}{next(self._numbers)}"

    def constant(self, value: Any) -> str:
        """A global name for any object."""
        name = next((name for name, held in self.namespace.items() if held is value), None) or self.new_name("c")
        self.namespace[name], self.known[name] = value, Known(value, name)
        return name

    def module(self, module: Module, source: str) -> ast.Name:
        name = next((name for name, held in self.modules.items() if held[0] == source), None)
        if name is None:
            name = self.new_name("m")
            self.modules[name], self.known[name] = (source, self.constant(type(module))), Known(module, name)
        return variable(name)

    def child(self, parent: str, key: str) -> ast.Name | None:
        owner = self.known[parent].value
        child = None if self._is_reassigned(owner, key) else owner._modules.get(key)
        return None if child is None else self.module(child, f"{parent}._modules.get({key!r})")

    def _is_reassigned(self, owner: object, name: str) -> bool:
        """Children, functions and `training` are taken to outlast unread code, unless it is seen to assign them."""
        return name in self._assigned and id(owner) in self._changing

    def check(self, condition: str) -> None:
        self.checks[condition] = None

    def need(self, condition: str) -> None:
        self.needs[condition] = None

    def of(self, atom: ast.expr) -> Known | None:
        if isinstance(atom, ast.Constant):
            return Known(atom.value, ast.unparse(atom))
        if isinstance(atom, ast.Tuple):
            return self._evaluated(atom, atom.elts)
        return self.known.get(name_of(atom) or "")

    def peek(self, atom: ast.expr) -> Any:
        """Its value today. Nothing checks that it stays."""
        known = self.of(atom)
        return UNKNOWN if known is None else known.value

    def settle(self, atom: ast.expr) -> Any:
        """Its value if that is plain or a function, which it must then keep."""
        known = self.of(atom)
        if known is None or not (is_plain(known.value) or isinstance(known.value, _FUNCTIONS)):
            return UNKNOWN
        if known.value is None or isinstance(known.value, bool):
            condition = f"{known.source} is {known.value}"
        elif type(known.value) in (int, float, str):
            condition = f"{known.source} == {known.value!r}"
        else:
            condition = f"{known.source} {'==' if is_plain(known.value) else 'is'} {self.constant(known.value)}"
        if "_" in known.source and not isinstance(atom, ast.Constant):  # Else it names no variable.
            self.check(condition)
        self.needs.update(dict.fromkeys(known.needs))
        return known.value

    def function(self, atom: ast.expr, wanted: Collection[object]) -> Any:
        """The function that an atom holds and must then keep, if it is one of those wanted."""
        value = self.peek(atom)
        return self.settle(atom) if isinstance(value, _FUNCTIONS) and value in wanted else UNKNOWN

    def hand_over(self, atom: ast.expr) -> None:
        """Unread code gets this value, and may change its attributes before the lines after it read them."""
        functions: list[Any] = []
        classes: set[type] = set()
        for node in ast.walk(atom):
            value = self.peek(node) if isinstance(node, ast.Name) else UNKNOWN
            function, value = (value.__func__, value.__self__) if inspect.ismethod(value) else (value, value)
            functions.append(type(function).forward if isinstance(function, Module) else function)
            classes.update(type(value).__mro__ if isinstance(value, Module) else ())
            if isinstance(value, FunctionType) and not is_a_primitive(value):  # It may set its own globals.
                self._changing.add(id(sys.modules.get(value.__module__)))
            elif value is not UNKNOWN and not is_plain(value) and not isinstance(value, (ModuleType, Tensor)):
                self._changing.update(map(id, value.modules() if isinstance(value, Module) else [value]))
        self._assigned |= assigned_attributes([each for each in functions if type(each) is FunctionType], classes)

    def attribute(self, atom: ast.expr, name: str) -> Known | None:
        """Only what is stored. A property may compute anything."""
        known = self.of(atom)
        if known is None or is_plain(known.value) or self._is_reassigned(known.value, name):
            return None
        owner, source = known.value, f"{known.source}.{name}"
        if isinstance(owner, Tensor):
            return Known(getattr(owner, name), source) if name in _TENSOR_TRAITS else None
        if isinstance(owner, Module):
            if name == "training":  # A model is often converted before `eval()`.
                return Known(False, "False", (f"not {source}",))
            for store in ("_parameters", "_buffers"):
                if name in getattr(owner, store) and id(owner) not in self._changing:
                    self.check(f"{name!r} in {known.source}.{store}")
                    return Known(getattr(owner, store)[name], f"{known.source}.{store}[{name!r}]")
        stored = inspect.getattr_static(owner, name, UNKNOWN)
        if stored is UNKNOWN or (id(owner) in self._changing and not isinstance(stored, (*_FUNCTIONS, ModuleType))):
            return None
        computed = hasattr(type(stored), "__get__") and not isinstance(stored, (FunctionType, staticmethod))
        if computed and getattr(owner, "__dict__", {}).get(name) is not stored:
            return None
        return Known(getattr(owner, name), source)

    def result(self, node: ast.expr) -> Known | None:
        """Of an operation on atoms, if it cannot change during a call."""
        match node:
            case ast.Compare(left, [ast.Is() | ast.IsNot()], [ast.Constant(None) as right]):
                return self._evaluated(node, [left, right], any_values=True)
            case ast.Compare(left, _, [right]) | ast.BinOp(left, _, right) | ast.Subscript(left, right):
                return self._evaluated(node, [left, right])
            case ast.UnaryOp(_, operand):
                return self._evaluated(node, [operand])
            case ast.Call(function, arguments, []):
                value = self.peek(function)
                if any(value is each for each in _TYPE_QUESTIONS) and arguments:
                    if id(self.peek(arguments[0])) not in self._changing:
                        return self._evaluated(node, [function, *arguments], any_values=True)
                elif value is math.sqrt and all(is_plain(self.peek(each)) for each in arguments):
                    return self._evaluated(node, [function, *arguments], any_values=True)
        return None

    def _evaluated(self, node: ast.expr, operands: list[ast.expr], *, any_values: bool = False) -> Known | None:
        found = [self.of(each) for each in operands]
        known = [each for each in found if each is not None and (any_values or is_plain(each.value))]
        if len(known) < len(found):
            return None
        names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
        try:
            value = eval(ast.unparse(node), {name: self.known[name].value for name in names})
        except Exception:  # The line may be in an arm that never runs.
            return None
        source = ast.unparse(_Sources(self.known).visit(copy.deepcopy(node)))
        return Known(value, f"({source})", tuple(need for each in known for need in each.needs))


class _Sources(ast.NodeTransformer):
    def __init__(self, known: dict[str, Known]) -> None:
        self._known = known

    def visit_Name(self, node: ast.Name) -> ast.Name:
        return variable(self._known[node.id].source)
