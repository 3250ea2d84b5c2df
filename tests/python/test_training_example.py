"""Short runs of the training examples on the CPU."""

import json
import math
import re
import runpy
import sys
from pathlib import Path

import pytest

from support.training import RECIPES

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(monkeypatch, script, arguments):
    monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")


@pytest.mark.slow
def test_each_recipe_follows_bf16(monkeypatch, tmp_path):
    sizes = ["--device=cpu", "--steps=80", "--batch=4", "--context=32", "--width=64", "--layers=1"]
    run(monkeypatch, "train_gpt.py", ["bf16", *RECIPES, "--out", tmp_path, *sizes])
    curves = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("*.json")}
    baseline = curves["bf16"]
    assert baseline["held_out_loss"] < 0.7 * baseline["losses"][0]
    for recipe in RECIPES:
        assert curves[recipe]["losses"] != baseline["losses"]
        assert curves[recipe]["held_out_loss"] == pytest.approx(baseline["held_out_loss"], rel=0.02)

    pytest.importorskip("matplotlib")
    run(monkeypatch, "train_plot.py", [tmp_path, "--out", tmp_path / "plot.svg"])
    assert all(f">{name}<" in (tmp_path / "plot.svg").read_text("utf-8") for name in curves)


@pytest.mark.slow
def test_the_mixture_follows_bf16_and_resumes(monkeypatch, capsys):
    pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(EXAMPLES)
    sizes = ["--device=cpu", "--steps=30", "--batch=4", "--context=32", "--width=64", "--layers=1", "--experts=4"]
    run(monkeypatch, "train_moe.py", ["bf16", "row", *sizes])
    baseline, row = map(float, re.findall(r"loss (\S+); resumed with the same bits", capsys.readouterr().out))
    assert row == pytest.approx(baseline, rel=0.02)
    assert row < 0.9 * math.log(256)
