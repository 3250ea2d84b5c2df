"""Turns a block's `forward` into flat lines, without running it.

The code of its children, and of the methods and functions that it calls, takes the place of each call where it can be
read. An `if` that the block's settings decide leaves only its arm. A loop over anything but a fixed list, a `with`, a
`try`, a closure or an assignment to an attribute makes a function unreadable, and then a call of it stays a call.
"""

import ast
import builtins
import functools
import inspect
import operator
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch.nn import Module, ModuleList, Sequential

from gemm8._models.fusion import hooks, wrappers
from gemm8._models.fusion.facts import UNKNOWN, Facts, Known, is_plain
from gemm8._models.fusion.lines import Branch, Line, Product, Statement, name_of, variable
from gemm8._models.fusion.source import UnreadableError, definition, is_a_primitive
from gemm8._modules import offload
from gemm8._modules.experts import Experts
from gemm8._modules.frozen import Frozen
from gemm8._modules.linear import Linear

_MOST_LINES, _DEEPEST_CALL = 3000, 12
_NONE = ast.Constant(None)
_IN_PLACE = {
    ast.Add: operator.iadd,
    ast.Sub: operator.isub,
    ast.Mult: operator.imul,
    ast.Div: operator.itruediv,
    ast.FloorDiv: operator.ifloordiv,
}
# Expressions that evaluate all their operands, in the order of their fields.
_OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.Subscript, ast.List, ast.Set, ast.JoinedStr)
# Parts of an expression, which cannot stand in a line of their own.
_FRAGMENTS = (ast.Starred, ast.Slice, ast.FormattedValue)

Keywords = list[tuple[str | None, ast.expr]]  # None is for `**`


@dataclass
class _Frame:
    """One function's variables, each of which holds an atom."""

    atoms: dict[str, ast.expr]
    local_names: Collection[str]
    home: ModuleType
    depth: int


class _Atom(ast.expr):
    """Lets an atom stand in source that is yet to be read."""

    _fields = ("atom",)
    atom: ast.expr


class Reader:
    """Reads the block for calls that leave the parameters in `absent` None."""

    def __init__(self, block: Module, absent: Collection[str]) -> None:
        self.facts = Facts()
        self.lines: list[Line] = []
        self.optional: list[str] = []  # the parameters that default to None, and that the code compares with it
        self._block, self._absent = block, absent
        self.function, _, self._deprecated = wrappers.unwrapped(wrappers.unfused_class(block).forward)
        self._extra_keywords: str | None = None  # the name of the block's `**kwargs`

    def read(self) -> None:
        function = self.function
        tree, home = definition(function)
        self.parameters = given = tree.args
        names = [each.arg for each in (*given.posonlyargs, *given.args, *given.kwonlyargs, given.vararg) if each]
        if not (given.posonlyargs or given.args) or any(name.startswith("_") for name in names):
            raise UnreadableError
        self._defaults = {name: each.default for name, each in inspect.signature(function).parameters.items()}
        atoms: dict[str, ast.expr] = {name: _NONE if name in self._absent else variable(name) for name in names}
        atoms[names[0]] = block = self.facts.module(self._block, names[0])
        for name in self._absent:
            self.facts.need(f"{name} is None")
        if given.kwarg:
            self._extra_keywords = given.kwarg.arg
            atoms[given.kwarg.arg] = ast.Dict([None], [variable(given.kwarg.arg)])
        elif self._deprecated:
            raise UnreadableError  # Only the decorator would take such a keyword.
        self._forward(block.id, [(None, _NONE)])
        self.facts.need(f"not {self.facts.constant(hooks.has_hub_kernels)}({block.id})")
        self.lines.append(Statement(ast.Return(self._body(function, tree, home, atoms, 0))))

    def _body(self, function: Any, tree: ast.FunctionDef, home: ModuleType, atoms: dict[str, Any], depth: int) -> Any:
        if (extra := tree.args.kwarg) and not _only_passes_on(tree, extra.arg):
            atoms[extra.arg] = self._assign(atoms[extra.arg])  # It may be changed, so it must be a real dictionary.
        frame = _Frame(atoms, function.__code__.co_varnames + function.__code__.co_cellvars, home, depth)
        return self._statements([*tree.body, ast.Return(None)], frame)

    def _statements(self, statements: Sequence[ast.stmt], frame: _Frame) -> ast.expr:
        """What they return, or None as an atom."""
        for index, statement in enumerate(statements):
            rest = statements[index + 1 :]
            match statement:
                case ast.Return(value):
                    return self._atom(value or _NONE, frame)
                case ast.If(test, body, orelse):
                    returns = any(isinstance(each, ast.Return) for each in ast.walk(statement))
                    arms = [[*arm, *rest] if returns else arm for arm in (body, orelse)]
                    yes, no = (functools.partial(self._statements, arm) for arm in arms)
                    result = self._branch(self._atom(test, frame), yes, no, frame)
                    if returns:
                        return result
                case ast.Assert(test, message) if __debug__:
                    error = ast.Call(self._ready(AssertionError), [message] if message else [], [])
                    self._statements([ast.If(test, [], [ast.Raise(error, None)])], frame)
                case ast.For(target, items, body, []):
                    turns = [[ast.Assign([target], _Atom(atom=each)), *body] for each in self._items(items, frame)]  # type: ignore[call-arg]
                    return self._statements([*(each for turn in turns for each in turn), *rest], frame)
                case _:
                    self._simple_statement(statement, frame)
        return _NONE

    def _simple_statement(self, statement: ast.stmt, frame: _Frame) -> None:
        match statement:
            case ast.Pass() | ast.AnnAssign(value=None):
                pass
            case ast.Expr(value):
                self._atom(value, frame)
            case ast.Assign(targets, value):
                atom = self._atom(value, frame)
                for target in targets:
                    self._bind(target, atom, frame)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._bind(target, self._atom(value, frame), frame)
            case ast.AugAssign(ast.Name(name), op, value) if type(op) in _IN_PLACE and name in frame.local_names:
                left, right = self._atom(variable(name), frame), self._atom(value, frame)
                if isinstance(left, ast.Tuple) or is_plain(self.facts.peek(left)):
                    frame.atoms[name] = self._operation(ast.BinOp(left, op, right))
                else:
                    frame.atoms[name] = self._unread(self._held(_IN_PLACE[type(op)]), [left, right], [])
            case ast.Raise(ast.expr() as error, None):
                self.lines.append(Statement(ast.Raise(self._atom(error, frame), None)))
            case ast.Delete(targets) if all(name_of(each) in frame.atoms for each in targets):
                for each in targets:
                    del frame.atoms[name_of(each) or ""]
            case _:
                raise UnreadableError

    def _bind(self, target: ast.expr, atom: ast.expr, frame: _Frame) -> None:
        match target:
            case ast.Name(name) if name in frame.local_names:
                frame.atoms[name] = atom
            case ast.Tuple(parts) | ast.List(parts):
                starred = [isinstance(part, ast.Starred) for part in parts]
                if isinstance(atom, ast.Tuple) and len(atom.elts) == len(parts) and not any(starred):
                    values = atom.elts
                else:
                    names = [self.facts.new_name() for _ in parts]
                    places: list[ast.expr] = [ast.Name(name, ast.Store()) for name in names]
                    places = [ast.Starred(each) if star else each for each, star in zip(places, starred, strict=True)]
                    self.lines.append(Statement(ast.Assign([ast.Tuple(places, ast.Store())], atom, lineno=0)))
                    values = [variable(name) for name in names]
                for part, value in zip(parts, values, strict=True):
                    self._bind(part.value if isinstance(part, ast.Starred) else part, value, frame)
            case ast.Subscript():
                item = self._with_atoms(target, frame)
                self.facts.hand_over(item)
                self.lines.append(Statement(ast.Assign([item], atom, lineno=0)))
            case _:
                raise UnreadableError

    def _branch(
        self, test: ast.expr, yes: Callable[[_Frame], ast.expr], no: Callable[[_Frame], ast.expr], frame: _Frame
    ) -> ast.expr:
        if (decided := self.facts.settle(test)) is not UNKNOWN:
            return (yes if decided else no)(frame)
        return self._both_arms(test, yes, no, frame)

    def _both_arms(
        self, test: ast.expr, yes: Callable[[_Frame], ast.expr], no: Callable[[_Frame], ast.expr], frame: _Frame
    ) -> ast.expr:
        outside, branch = self.lines, Branch(test, ([], []))
        frames, results = [replace(frame, atoms=dict(frame.atoms)) for _ in branch.arms], []
        for arm, read, own in zip(branch.arms, (yes, no), frames, strict=True):
            self.lines = arm
            results.append(read(own))
        self.lines = outside
        outside.append(branch)
        for name in {**frames[0].atoms, **frames[1].atoms}:
            frame.atoms[name] = self._handed_on(branch, *(each.atoms.get(name, _NONE) for each in frames))
        return self._handed_on(branch, *results)

    def _handed_on(self, branch: Branch, first: ast.expr, second: ast.expr) -> ast.expr:
        """An atom for whichever the arm that ran has left."""
        if first is second or (name_of(first) and name_of(first) == name_of(second)):
            return first
        if isinstance(first, ast.Tuple) and isinstance(second, ast.Tuple) and len(first.elts) == len(second.elts):
            pairs = zip(first.elts, second.elts, strict=True)
            return ast.Tuple([self._handed_on(branch, *pair) for pair in pairs], ast.Load())
        name = self.facts.new_name()
        for arm, atom in zip(branch.arms, (first, second), strict=True):
            self.facts.hand_over(atom)  # Later lines cannot tell which object they have.
            arm.append(Statement.assigning(name, atom))
        return variable(name)

    def _items(self, node: ast.expr, frame: _Frame) -> list[ast.expr]:
        atom = self._atom(node, frame)
        items = atom.elts if isinstance(atom, ast.Tuple) else self._children(atom)
        if items is None:
            raise UnreadableError
        return items

    def _children(self, atom: ast.expr) -> list[ast.expr] | None:
        """Of a module that is a list."""
        container, name = self.facts.peek(atom), name_of(atom) or ""
        ways = [(kind.__iter__, kind.__getitem__) for kind in (Sequential, ModuleList)]
        if not isinstance(container, (Sequential, ModuleList)) or name not in self.facts.modules:
            return None
        if (type(container).__iter__, type(container).__getitem__) not in ways or None in container._modules.values():
            return None
        self.facts.check(f"[*{name}._modules] == {list(container._modules)!r}")
        children = [self.facts.child(name, key) for key in container._modules]
        return [each for each in children if each] if all(children) else None

    def _atom(self, node: ast.expr, frame: _Frame) -> ast.expr:
        """Adds the lines that compute an expression."""
        match node:
            case _Atom(atom=atom):
                return atom
            case ast.Constant():
                return node
            case ast.Name(name):
                return self._variable(name, frame)
            case ast.Attribute(owner, name):
                return self._attribute(self._atom(owner, frame), name)
            case ast.Call():
                return self._call(node, frame)
            case ast.IfExp(test, body, orelse):
                atom = self._atom(test, frame)
                yes, no = (functools.partial(self._atom, each) for each in (body, orelse))
                # A choice between two settings hides no pattern, so it is not worth a check.
                settings = all(isinstance(each, (ast.Constant, ast.Attribute)) for each in (body, orelse))
                return (self._both_arms if settings else self._branch)(atom, yes, no, frame)
            case ast.BoolOp(op, [first, *others]):
                atom = self._atom(first, frame)
                later = functools.partial(self._atom, ast.BoolOp(op, others) if len(others) > 1 else others[0])
                if isinstance(op, ast.And):
                    return self._branch(atom, later, lambda _: atom, frame)
                return self._branch(atom, lambda _: atom, later, frame)
            case ast.Compare(left, [ast.In() | ast.NotIn() as op], [ast.List(options)]):
                return self._atom(ast.Compare(left, [op], [ast.Tuple(options, ast.Load())]), frame)
            case ast.Compare(_, [_, _, *_]):
                raise UnreadableError
            case ast.Tuple():
                whole = self._with_atoms(node, frame)
                return self._assign(whole) if any(isinstance(each, ast.Starred) for each in whole.elts) else whole
            case ast.Dict(keys, values):
                pairs = zip(keys, values, strict=True)
                items = [(key and self._atom(key, frame), self._atom(value, frame)) for key, value in pairs]
                return self._operation(ast.Dict([key for key, _ in items], [value for _, value in items]))
            case _ if isinstance(node, _OPERATIONS):
                return self._operation(self._with_atoms(node, frame))
        raise UnreadableError

    def _with_atoms(self, node: Any, frame: _Frame) -> Any:
        """A copy of one operation, with atoms for its operands."""
        fields = ast.iter_fields(node)
        return type(node)(**{name: self._operand(child, name == "format_spec", frame) for name, child in fields})

    def _operand(self, child: Any, is_fragment: bool, frame: _Frame) -> Any:
        if isinstance(child, list):
            return [self._operand(each, is_fragment, frame) for each in child]
        if isinstance(child, _FRAGMENTS) or (is_fragment and child):
            return self._with_atoms(child, frame)
        return self._atom(child, frame) if isinstance(child, ast.expr) else child

    def _operation(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.BinOp(ast.Tuple(left), ast.Add(), ast.Tuple(right)):
                return ast.Tuple([*left, *right], ast.Load())
            case ast.Subscript(whole, ast.Constant(int(index))):
                items = whole.elts if isinstance(whole, ast.Tuple) else self._children(whole)
                if items is not None and -len(items) <= index < len(items):
                    return items[index]
            case ast.Subscript(ast.Tuple(items), ast.Slice(ast.Constant(int(start)), None, None)):
                return ast.Tuple(items[start:], ast.Load())
            case ast.Compare(ast.Name(name), [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
                if self._defaults.get(name, UNKNOWN) is None and name not in self.optional:
                    self.optional.append(name)
        known = self.facts.result(node)
        if known and isinstance(known.value, bool) and not any(map(name_of, ast.walk(node))):
            return ast.Constant(known.value)
        if known is None and isinstance(node, (ast.Subscript, ast.List, ast.Dict, ast.Set)):
            self.facts.hand_over(node)
        return self._assign(node, known)

    def _assign(self, node: ast.expr, known: Known | None = None) -> ast.Name:
        name = self.facts.new_name()
        if int(name[2:]) > _MOST_LINES:
            raise UnreadableError
        self.lines.append(Statement.assigning(name, node))
        if known is not None:
            self.facts.known[name] = known
        return variable(name)

    def _held(self, value: Any) -> ast.expr:
        return ast.Constant(value) if value is None or isinstance(value, bool) else variable(self.facts.constant(value))

    def _ready(self, value: Any) -> ast.expr:
        return _Atom(atom=self._held(value))  # type: ignore[call-arg]

    def _variable(self, name: str, frame: _Frame) -> ast.expr:
        if name in frame.local_names:
            if name not in frame.atoms:
                raise UnreadableError
            return frame.atoms[name]
        home = frame.home if name in vars(frame.home) else builtins
        if name not in vars(home):
            raise UnreadableError
        return self._attribute(self._held(home), name)

    def _attribute(self, owner: ast.expr, name: str) -> ast.expr:
        return self._known_attribute(owner, name) or self._assign(ast.Attribute(owner, name, ast.Load()))

    def _known_attribute(self, owner: ast.expr, name: str) -> ast.expr | None:
        if name.startswith("__") and not name.endswith("__"):  # Python renames these by their class.
            raise UnreadableError
        parent = name_of(owner) or ""
        unlisted = inspect.getattr_static(self.facts.peek(owner), name, UNKNOWN) is UNKNOWN
        if parent in self.facts.modules and unlisted and (child := self.facts.child(parent, name)):
            return child
        known = self.facts.attribute(owner, name)
        if known is None:
            return None
        stored = known.source.endswith("]")  # A parameter is found sooner in its dictionary.
        return self._assign(variable(known.source) if stored else ast.Attribute(owner, name, ast.Load()), known)

    def _call(self, node: ast.Call, frame: _Frame) -> ast.expr:
        owner = None
        if isinstance(node.func, ast.Attribute):
            owner, name = self._atom(node.func.value, frame), node.func.attr
            callee = self._known_attribute(owner, name) or ast.Attribute(owner, name, ast.Load())
        else:
            callee = self._atom(node.func, frame)
        arguments: list[ast.expr] = []
        for each in node.args:
            atom = self._atom(each.value if isinstance(each, ast.Starred) else each, frame)
            if not isinstance(each, ast.Starred):
                arguments.append(atom)
            else:
                arguments += atom.elts if isinstance(atom, ast.Tuple) else [ast.Starred(atom, ast.Load())]
        keywords: Keywords = []
        for keyword in node.keywords:
            atom = self._atom(keyword.value, frame)
            if keyword.arg is None and isinstance(atom, ast.Dict):
                keywords += [(key and key.value, value) for key, value in zip(atom.keys, atom.values, strict=True)]  # type: ignore[attr-defined, misc]
            else:
                keywords.append((keyword.arg, atom))
        if max(Counter(name for name, _ in keywords if name).values(), default=1) > 1:
            raise UnreadableError  # The call fails, and must do so as it was written.
        if self.facts.of(callee) is not None:
            snapshot, lines, count = self.facts.snapshot(), self.lines, len(self.lines)
            try:
                return self._known_call(callee, owner, arguments, keywords, frame.depth + 1)
            except UnreadableError:
                self.facts.roll_back(snapshot)
                self.lines = lines
                del lines[count:]
        return self._unread(callee, arguments, keywords)

    def _unread(self, callee: ast.expr, arguments: list[ast.expr], keywords: Keywords) -> ast.expr:
        call = ast.Call(callee, arguments, [ast.keyword(name, value) for name, value in keywords])
        known = self.facts.result(call)
        if known is None and not any(self.facts.peek(callee) is each for each in (getattr, hasattr, isinstance)):
            self.facts.hand_over(call)
        return self._assign(call, known)

    def _known_call(
        self, callee: ast.expr, owner: ast.expr | None, arguments: list[ast.expr], keywords: Keywords, depth: int
    ) -> ast.expr:
        value, source = self.facts.known[name_of(callee) or ""][:2] if name_of(callee) else (None, "")
        if source in self.facts.modules:
            return self._module_call(source, arguments, keywords, depth)
        if self.facts.function(callee, [torch.nn.functional.dropout]) is value:
            given = self._bound(value, arguments, keywords)
            for name in ("p", "training"):
                if self.facts.peek(given[name]) == 0 and self.facts.settle(given[name]) == 0:
                    return given["input"]
        elif isinstance(value, functools.partial) and not value.args and is_plain(tuple(value.keywords.values())):
            if not keywords and isinstance(value.func, BuiltinFunctionType):  # one of PyTorch's, with its settings
                held, settings = self.facts.constant(value.func), self.facts.constant(dict(value.keywords))
                self.facts.check(f"{self.facts.constant(isinstance)}({source}, {self.facts.constant(type(value))})")
                self.facts.check(f"{source}.func is {held} and {source}.keywords == {settings}")
                self.facts.check(f"not {source}.args")
                return self._unread(variable(held), arguments, [(k, self._held(v)) for k, v in value.keywords.items()])
        elif isinstance(value, MethodType) and owner and value.__self__ is self.facts.peek(owner):
            parent, name = source.rsplit(".", 1)
            if parent in self.facts.modules and name not in vars(value.__self__):
                kind = f"{self.facts.constant(type)}({parent})"
                self.facts.check(f"{name!r} not in {parent}.__dict__")
                self.facts.check(f"{kind}.{name} is {self.facts.constant(value.__func__)}")
                return self._inline(value.__func__, [owner, *arguments], keywords, depth)
        # A function's attributes are marks for other tools, such as PyTorch's compiler.
        elif isinstance(value, FunctionType) and not (is_a_primitive(value) or vars(value)):
            self.facts.settle(callee)
            return self._inline(value, arguments, keywords, depth)
        raise UnreadableError

    def _module_call(self, name: str, arguments: list[ast.expr], keywords: Keywords, depth: int) -> ast.expr:
        module = self.facts.known[name].value
        if type(module).__call__ is not Module.__call__ or type(module)._call_impl is not Module._call_impl:
            raise UnreadableError
        self.facts.need(f"not {self.facts.constant(hooks.is_watched)}({name})")
        if type(module) is Linear:
            x = name_of(self._bound(Linear.forward, [variable(name), *arguments], keywords)["input"])
            if x is None:
                raise UnreadableError
            self._keeps_forward(Linear)
            self.lines.append(Product([result := self.facts.new_name()], [name], x))
            return variable(result)
        if isinstance(module, (Frozen, Experts)) or any(each.dim() > 1 for each in module.parameters(recurse=False)):
            raise UnreadableError  # It is a product of some other kind, which no pattern takes.
        if wrappers.is_patched(type(module)):
            raise UnreadableError
        self._keeps_forward(type(module))
        function = self._forward(name, keywords)
        return self._inline(function, [variable(name), *arguments], keywords, depth)

    def _keeps_forward(self, kind: type[Module]) -> None:
        self.facts.check(f"{self.facts.constant(kind)}.forward is {self.facts.constant(kind.forward)}")

    def _forward(self, name: str, keywords: Keywords) -> Any:
        kind = wrappers.unfused_class(self.facts.known[name].value)
        function, children, deprecated = wrappers.unwrapped(kind.forward)
        if not isinstance(inspect.getattr_static(kind, "forward"), FunctionType):
            raise UnreadableError
        self._keeps_forward(kind)
        for child in children:
            self.facts.need(f"{offload.HOOK!r} not in {name}.{child}.__dict__")
        for old in deprecated:
            if old in dict(keywords) or old in inspect.signature(function).parameters:
                raise UnreadableError
            if None in dict(keywords) and self._extra_keywords:
                self.facts.need(f"{old!r} not in {self._extra_keywords}")
        return function

    def _inline(self, function: Any, arguments: list[ast.expr], keywords: Keywords, depth: int) -> ast.expr:
        if depth > _DEEPEST_CALL:
            raise UnreadableError
        tree, home = definition(function)
        result: ast.expr = self._body(function, tree, home, self._bound(function, arguments, keywords), depth)
        return result

    def _bound(self, function: Any, arguments: list[ast.expr], keywords: Keywords) -> dict[str, ast.expr]:
        """An atom for each parameter. The block's own `**kwargs` are taken to name none of them."""
        named = {name: atom for name, atom in keywords if name is not None}
        spread = [atom for name, atom in keywords if name is None]
        if any(isinstance(each, ast.Starred) for each in arguments):
            raise UnreadableError
        if [name_of(each) for each in spread] not in ([], [self._extra_keywords]):
            raise UnreadableError
        signature = inspect.signature(function, follow_wrapped=False)
        try:
            given = signature.bind(*arguments, **named).arguments
        except TypeError:
            raise UnreadableError from None
        atoms: dict[str, ast.expr] = {}
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                atoms[name] = ast.Tuple(list(given.get(name, ())), ast.Load())
            elif parameter.kind is parameter.VAR_KEYWORD:
                extra = given.get(name, {})
                atoms[name] = ast.Dict([*map(ast.Constant, extra), *[None] * len(spread)], [*extra.values(), *spread])
            else:
                atoms[name] = given[name] if name in given else self._held(parameter.default)
        if spread and not any(isinstance(atom, ast.Dict) for atom in atoms.values()):
            self.facts.need(f"not {self._extra_keywords}")
        elif spread:
            for name in {**signature.parameters, **named}:
                if name not in self._defaults:  # or the block's own parameter would have taken it
                    self.facts.need(f"{name!r} not in {self._extra_keywords}")
        return atoms


def _only_passes_on(tree: ast.FunctionDef, name: str) -> bool:
    """Whether each use of a variable is `**name` in a call."""
    nodes = list(ast.walk(tree))
    passed = [each for each in nodes if isinstance(each, ast.keyword) and not each.arg and name_of(each.value) == name]
    return len(passed) == sum(name_of(each) == name for each in nodes)
