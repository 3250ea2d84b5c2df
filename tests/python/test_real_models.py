"""Pretrained models keep their perplexity, and the `model` suite holds a fair contest."""

import runpy
from pathlib import Path

import pytest
import torch

import gemm8
from gemm8._bench import contest
from gemm8._bench.model import Llama, ModelCase
from pretrained import needs

transformers = pytest.importorskip("transformers")

EXAMPLE = Path(__file__).parents[2] / "examples" / "perplexity.py"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_perplexity_stays_within_3_percent(device, name):
    needs(name)
    example = runpy.run_path(EXAMPLE)
    batches = example["windows"](name, 4096)  # One window alone moves by as much as the tolerance.
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    baseline = example["perplexity"](original, batches)
    for scaling in ("row", "block"):
        model = gemm8.from_pretrained(name, scaling, device=device, dtype=torch.float32)
        assert example["perplexity"](model, batches) == pytest.approx(baseline, rel=0.03), scaling


@pytest.mark.parametrize(("tokens", "eager"), [(1, False), (16, False), (1, True)])
def test_the_model_suite_checks_and_times_both_sides(device, tokens, eager):
    case = ModelCase(tokens, 16, eager, Llama(4, 128, 256, 2, 1, 64))
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="eager"):
        result = contest.measure(case, device, rounds=1, twin=False)
        assert (result.error, result.peer, list(result.variants)) == (None, "bf16", ["convert"])
        ours = case.contest(device).ours["convert"]
        assert torch.equal(ours.call(0), ours.call(0))  # The cache is wound back.
