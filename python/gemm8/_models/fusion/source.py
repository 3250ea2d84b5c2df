"""The syntax tree of a function, if its source is at hand and is what the function was compiled from."""

import ast
import dis
import functools
import inspect
import linecache
import sys
import warnings
from collections.abc import Collection, Iterator
from types import CodeType, FunctionType, ModuleType

_FRAME_READERS = frozenset({"locals", "globals", "vars", "dir", "eval", "exec", "super", "_getframe", "currentframe"})
_SWITCHES = frozenset({"setattr", "set_grad_enabled"})  # They undo what was checked at the start of the call.


class UnreadableError(Exception):
    """Fusion cannot be sure what some code does, and so leaves it to run as it is."""


def definition(function: object) -> tuple[ast.FunctionDef, ModuleType]:
    """Its `def`, and the Python module that has its globals."""
    if not isinstance(function, FunctionType) or function.__closure__:
        raise UnreadableError
    code, home = function.__code__, sys.modules.get(function.__globals__.get("__name__", ""))
    if home is None or vars(home) is not function.__globals__:
        raise UnreadableError
    found = _definitions("".join(linecache.getlines(code.co_filename, function.__globals__))).get(code)
    if found is None:
        raise UnreadableError
    return found, home


def is_a_primitive(function: FunctionType) -> bool:
    """PyTorch's and gemm8's own functions are never read."""
    return f"{function.__module__}.".startswith(("torch.", "gemm8."))


def assigned_attributes(functions: Collection[FunctionType], classes: Collection[type]) -> set[str]:
    """The attributes that they assign, or that the global functions and the classes' methods which they name do."""
    names: set[str] = set()
    queue = list(functions)
    for function in queue:
        found = [getattr(function, "__wrapped__", None)]
        for code in (function.__code__, *_codes(function.__code__)):
            names |= _assigned_in(code)
            found += [vars(kind).get(name) for kind in classes for name in code.co_names]
            found += [] if is_a_primitive(function) else map(function.__globals__.get, code.co_names)
        queue += {each for each in found if type(each) is FunctionType and each not in queue}
    return names


@functools.lru_cache(maxsize=1024)
def _assigned_in(code: CodeType) -> frozenset[str]:
    spelt = [each for each in code.co_consts if isinstance(each, str)] if "setattr" in code.co_names else []
    return frozenset([*spelt, *(each.argval for each in dis.get_instructions(code) if each.opname == "STORE_ATTR")])


@functools.lru_cache(maxsize=16)
def _definitions(text: str) -> dict[CodeType, ast.FunctionDef]:
    """By their code, which compares by value: a file that was edited since its import has no match."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The import has shown them.
            tree = ast.parse(text)
            compiled = compile(tree, "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}
    nodes = {(node.name, _first_line(node)): node for node in _functions(tree)}
    places = ((code, (code.co_name, code.co_firstlineno)) for code in _codes(compiled))
    return {code: nodes[place] for code, place in places if place in nodes and _is_plain(code)}


def _first_line(node: ast.FunctionDef) -> int:
    return node.decorator_list[0].lineno if node.decorator_list else node.lineno


def _is_plain(code: CodeType) -> bool:
    """A function that looks at its own frame, or yields, would mean something else inside another."""
    return not code.co_flags & inspect.CO_GENERATOR and (_FRAME_READERS | _SWITCHES).isdisjoint(code.co_names)


def _functions(node: ast.AST) -> Iterator[ast.FunctionDef]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef):
            yield child
        if not isinstance(child, ast.expr):
            yield from _functions(child)


def _codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes(constant)
