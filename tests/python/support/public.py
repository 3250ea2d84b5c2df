"""Finds all that gemm8 promises in Python and on the command line. As a program, it prints the listing."""

import argparse
import enum
import importlib
import inspect
import pkgutil
import types
import typing

import torch

import gemm8
from gemm8 import _cli


def _report():
    reports = []
    gemm8.convert(torch.nn.Linear(2, 2), report=reports.append)
    return reports[0]


# Users get these from public calls, and never name them.
RESULTS = {
    "the result of gemm8.explain": lambda: gemm8.explain(torch.ones(1, 1), torch.ones(1, 1)),
    "the report of gemm8.convert": _report,
}
# The attributes that a constructor sets show only on an instance.
_INSTANCES = {
    "gemm8.nn.Linear": lambda: gemm8.nn.Linear(gemm8.quantize(torch.ones(2, 2)), input_scale=1.0),
    "gemm8.training.Linear": lambda: gemm8.training.Linear(2, 2, recipe="delayed"),
}


def modules(package=gemm8):
    yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if not found.name.startswith("_") and found.name != "libgemm8":
            yield from modules(importlib.import_module(f"{package.__name__}.{found.name}"))


def names():
    """The functions and classes, by their full names."""
    return {name: value for name, value in _exports().items() if callable(value)}


def _exports():
    exports = ((module, name) for module in modules() for name in getattr(module, "__all__", ()))
    return {f"{module.__name__}.{name}": getattr(module, name) for module, name in exports}


def signature(name, value):
    """Without annotations."""
    if isinstance(value, type):
        constructors = [vars(value)[each] for each in ("__init__", "__new__") if each in vars(value)]
        if not constructors or issubclass(value, enum.Enum):
            return name
        value = constructors[0]
    parameters = inspect.signature(value).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name not in ("self", "cls", "_cls")]
    return f"{name}{inspect.Signature(plain)}".replace(repr(print), "print")


def choices(value):
    """The strings that each argument takes."""
    hints = typing.get_type_hints(value.__init__ if isinstance(value, type) else inspect.unwrap(value))
    return {name: found for name, hint in hints.items() if (found := _literals(hint))}


def _literals(hint):
    if typing.get_origin(hint) is typing.Literal:
        return list(typing.get_args(hint))
    return [each for part in typing.get_args(hint) for each in _literals(part)]


def members(name, value):
    """What a class adds to its foreign bases, or a result to its class's."""
    instance = _INSTANCES[name]() if name in _INSTANCES else value
    kind = value if isinstance(value, type) else type(value)
    own = [base for base in kind.__mro__ if base.__module__.startswith("gemm8")]
    found = {member for base in own for member in (*vars(base), *inspect.get_annotations(base))}
    if instance is not kind:
        inherited = vars(torch.nn.Linear(1, 1)) if isinstance(instance, torch.nn.Linear) else {}
        found |= (vars(instance).keys() - inherited.keys()) | set(getattr(instance, "_buffers", ()))
    methods = {each: member for each in found if isinstance(member := getattr(kind, each, None), types.FunctionType)}
    return [signature(each, methods[each]) if each in methods else each for each in sorted(found) if each[0] != "_"]


def commands():
    """Each command's arguments."""
    parser = _cli.make_parser()
    (subparsers,) = parser._subparsers._group_actions
    parsers = {"gemm8": parser} | {f"gemm8 {name}": each for name, each in subparsers.choices.items()}
    hidden = (argparse._HelpAction, argparse._SubParsersAction)
    return {name: [a for a in each._actions if not isinstance(a, hidden)] for name, each in parsers.items()}


def flag(action):
    return ", ".join(action.option_strings) or action.metavar


def _usage(action):
    value = "|".join(action.choices) if action.choices else action.option_strings and action.metavar
    count = {"+": "(one or more)", "?": "(optional)"}.get(action.nargs)
    default = action.nargs != 0 and action.default is not None and f"(default: {action.default})"
    return " ".join(filter(None, [flag(action), value, count, default]))


def listing():
    others = {*(module.__name__ for module in modules()), *(_exports().keys() - names().keys())}
    lines = ["# Modules and values", *sorted(others), "", "# Functions and classes"]
    for name, value in names().items():
        lines.append(signature(name, value))
        lines += [f"    {argument}: {' | '.join(strings)}" for argument, strings in choices(value).items()]
        if isinstance(value, type):
            base = next(base for base in value.__mro__ if not base.__module__.startswith("gemm8"))
            if base is not object:
                lines.append(f"    derives from {base.__name__}")
            lines += [f"    .{member}" for member in members(name, value)]
    for name, make in RESULTS.items():
        lines += [name, *(f"    .{member}" for member in members(name, make()))]
    lines += ["", "# Command line"]
    for name, actions in commands().items():
        lines += [name, *(f"    {_usage(action)}" for action in actions)]
    lines += ["", "# Operators, which programs saved by torch.export name"]
    operators = sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith("gemm8::"))
    lines += [str(torch._C._get_schema(name, "")) for name in operators]
    return "\n".join(lines)


if __name__ == "__main__":
    print(listing())
