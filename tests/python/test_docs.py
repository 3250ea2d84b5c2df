"""The examples in the README and the manual run."""

import re
from pathlib import Path

import pytest

from pretrained import needs

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("page", "model", "printed"),
    [
        ("README.md", "HuggingFaceTB/SmolLM2-135M", ["Converted 210 layers", "France is the", "workspace"]),
        ("docs/models.md", "openai-community/gpt2", ["block scales"]),
        ("docs/experts.md", None, ["workspace"]),
        ("docs/python.md", None, ["workspace"]),
    ],
)
def test_examples_run(page, model, printed, capsys):
    if model:
        needs(model)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    exec("\n".join(examples), {})
    output = capsys.readouterr().out
    assert all(words in output for words in printed), output
