"""Programs that a release exported keep loading and running. Never make these fixtures again with later code."""

from pathlib import Path

import pytest
import torch

import gemm8.training  # noqa: F401 - it defines operators too
from support import calls, every_operator

FIXTURES = Path(__file__).parent / "fixtures"
RELEASED_SCHEMAS = (FIXTURES / "schemas-0.1.0.txt").read_text("utf-8").splitlines()


def test_every_released_schema_is_unchanged():
    assert set(RELEASED_SCHEMAS) - set(every_operator.schemas()) == set()


@pytest.mark.slow
def test_a_program_of_the_first_release_runs():
    program = torch.export.load(FIXTURES / "exported-0.1.0.pt2")
    called = {str(getattr(node.target, "_schema", "")) for node in program.graph.nodes}
    assert set(RELEASED_SCHEMAS) - called == set()
    inputs = every_operator.inputs()
    calls.assert_same_results(program.module()(*inputs), every_operator.EveryOperator()(*inputs))
