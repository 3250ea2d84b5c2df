"""The manual's reference has every public name, argument and flag."""

import inspect
import re

import pytest
import torch

from support import manual, public

OWN = {name: value for name, value in public.names().items() if ".compat." not in name}
DROP_INS = {name: value for name, value in public.names().items() if name not in OWN}


def code_words(text):
    """The words in backticks."""
    return set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`]*)`", text))))


def flowed(text):
    return " ".join(text.replace('"', "'").split())


def own_members(name, value):
    """Their names, less those that every module has."""
    members = (member.partition("(")[0] for member in public.members(name, value))
    return {member for member in members if not hasattr(torch.nn.Module, member)}


@pytest.mark.parametrize("name", OWN)
def test_python_name(name):
    value, section = OWN[name], manual.sections("docs/python.md")[name.removeprefix("gemm8.")]
    signature = public.signature(name, value)
    assert signature in flowed(section)
    wanted = set(inspect.signature(value).parameters) if "(" in signature else set()
    if isinstance(value, type):
        wanted |= own_members(name, value)
    assert wanted - code_words(section) == set()
    strings = {string for choices in public.choices(value).values() for string in choices}
    assert strings - code_words(manual.text("docs/python.md")) == set()


@pytest.mark.parametrize("name", public.RESULTS)
def test_python_result(name):
    section = manual.sections("docs/python.md")[name.rpartition(".")[2]]
    assert own_members(name, public.RESULTS[name]()) - code_words(section) == set()


@pytest.mark.parametrize("name", DROP_INS)
def test_drop_in(name):
    """Some share their arguments, which the page lists once."""
    (module, _, short), page = name.rpartition("."), manual.prose("docs/migration.md")
    wanted = {short, *(own_members(name, DROP_INS[name]) if isinstance(DROP_INS[name], type) else ())}
    assert wanted - set(re.findall(r"\w+", page)) == set()
    assert module.rpartition(".")[2] in code_words(page)
    assert public.signature("", DROP_INS[name]) in flowed(page)


@pytest.mark.parametrize("command", public.commands())
def test_command(command):
    section = manual.sections("docs/command-line.md")[command.removeprefix("gemm8").strip() or "Command line"]
    wanted = {word for action in public.commands()[command] for word in (public.flag(action), *(action.choices or ()))}
    assert wanted - code_words(section) == set()


def cpp_declarations():
    """The words that each public type declares, by its name, and those of the functions."""
    source = "".join(path.read_text("utf-8") for path in sorted((manual.ROOT / "include/gemm8").glob("*.h")))
    for noise in (r"//.*|^#.*", r"(?s)namespace detail \{.*?\}", r"(?s)^ private:.*?(?=^\};)", "GEMM8_API "):
        source = re.sub(noise, "", source, flags=re.MULTILINE)
    kind = re.compile(r"^(?:struct|class|enum class) +(\w+)[^{;]*\{([^\n]*|.*?^)\};$", re.DOTALL | re.MULTILINE)
    functions = " ".join(re.findall(r"^.*\w\(.*\);$", kind.sub("", source), re.MULTILINE))
    return {name: cpp_names(body) for name, body in [*kind.findall(source), ("Functions", functions)]}


def cpp_names(body):
    """Fields, enumerators, functions and parameters, in their order: not their types, defaults or bodies."""
    body = re.sub(r"const (\w+)& \w+", r"\1", body)  # an operation's parameter is named after its type
    body = re.sub(r"(?s)\)\s*(?:const\s*)?(?::.*?)?\{(?:\}|.*?;\s*\})|(?<= )= [^,;)]*(?:\(\))?|\w*::\w+", ",", body)
    words = re.findall(r"\b[a-z]\w*(?=\s*(?:[,;({)]|$))", body)
    return [word for word in dict.fromkeys(words) if word not in ("const", "noexcept", "operator", "state")]


def listed_fields(section):
    """The names in the first column of its table of fields, if it has one."""
    tables = re.findall(r"^\| Field \|.*\n((?:\|.*\n)+)", section, re.MULTILINE)
    return [name for row in "".join(tables).splitlines() for name in re.findall(r"`(\w+)`", row.split("|")[1])]


@pytest.mark.parametrize("name", cpp_declarations())
def test_cpp_name(name):
    declared = cpp_declarations()[name]
    sections = manual.sections("docs/cpp.md")
    (section,) = [text for heading, text in sections.items() if name in heading.split(", ")]
    assert declared
    assert set(declared) - code_words(section) == set()
    fields = listed_fields(section)
    assert fields == [word for word in declared if word in fields]  # Designated initialisers must keep that order.
