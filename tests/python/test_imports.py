"""The package's folders import only those before them, with no circle, and transformers is optional."""

import ast
import graphlib
from pathlib import Path

import pytest

import gemm8
from support.processes import python

ROOT = Path(gemm8.__file__).parent
ORDER = ["_ops", "_modules", "_checkpoints", "training", "_models", "_timing", "_tuning", "compat", "_vllm", "_bench"]


def imports():
    """Each module's, with those inside functions."""
    files = {".".join(file.relative_to(ROOT.parent).with_suffix("").parts): file for file in ROOT.rglob("*.py")}
    files = {name.removesuffix(".__init__"): file for name, file in files.items()}
    graph = {name: set() for name in files}
    for name, file in files.items():
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                graph[name] |= {each.name for each in node.names} & files.keys()
            elif isinstance(node, ast.ImportFrom) and node.module in files:
                inner = {f"{node.module}.{each.name}" for each in node.names} - {"gemm8._core"}
                graph[name] |= {each if each in files else node.module for each in inner}
    return graph


def test_there_is_no_circle():
    assert "gemm8._models.convert" in graphlib.TopologicalSorter(imports()).static_order()


def test_a_folder_imports_only_those_before_it():
    def rank(module):
        folder = module.partition(".")[2].partition(".")[0]
        return ORDER.index(folder) if folder in ORDER else None

    pairs = [(name, other) for name, others in imports().items() for other in others]
    ranked = [(name, other) for name, other in pairs if None not in (rank(name), rank(other))]
    assert [(name, other) for name, other in ranked if rank(other) > rank(name)] == []


WITHOUT_TRANSFORMERS = """
import sys, torch, gemm8
assert not {"transformers", "accelerate", "peft", "huggingface_hub"} & sys.modules.keys()
sys.modules["transformers"] = None
from gemm8 import *
print(convert(torch.nn.Linear(4, 4), report=None)(torch.ones(4)).shape)
for call in (Gemm8Config, lambda: from_pretrained(".")):
    try:
        call()
    except Error as error:
        print(error)
"""


@pytest.mark.slow
def test_transformers_is_neither_imported_nor_needed():
    output = python("-c", WITHOUT_TRANSFORMERS)
    assert "torch.Size([4])" in output
    assert output.count("transformers is not installed") == 2
