"""`gemm8 bench --load` and `--chart`."""

import json
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from gemm8 import _cli
from gemm8._bench import command

SAVED = Path(__file__).parent / "fixtures" / "bench-1.json"
SVG = "{http://www.w3.org/2000/svg}"
BLUE, ORANGE = "fill: #2f81f7", "fill: #e8630a"


def bench(capsys, *argv):
    return _cli.main(["bench", *map(str, argv)]), *capsys.readouterr()


@pytest.fixture
def draw(capsys, tmp_path):
    pytest.importorskip("matplotlib")

    def draw(*suites, saved=SAVED):
        bench(capsys, *suites, "--load", saved, "--chart", tmp_path / "chart.svg")
        return (tmp_path / "chart.svg").read_text("utf-8")

    return draw


def bars(svg):
    """Each bar's colour, the height of its base, and how far it rises."""
    paths = [path for path in ElementTree.fromstring(svg).iter(f"{SVG}path") if path.get("style") in (BLUE, ORANGE)]
    heights = [[-float(y) for y in re.findall(r"[\d.]+", path.get("d"))[1::2]] for path in paths]
    return [(path.get("style"), ys[0], ys[2] - ys[0]) for path, ys in zip(paths, heights, strict=True)]


def words(svg):
    return [text.text for text in ElementTree.fromstring(svg).iter(f"{SVG}text")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_loads_the_first_format(capsys, tmp_path, encoding):
    path = tmp_path / "results.json"
    path.write_text(SAVED.read_text(), encoding, newline="\r\n")
    status, out, _ = bench(capsys, "repack", "decode", "--load", path)
    assert status == 0
    assert out.startswith("A made-up GPU, gemm8 0.1.0\n")
    assert re.findall(r"geometric mean (\S+)", out) == ["1.250", "1.000", "2.000"]


def test_a_saved_failure_still_fails(capsys):
    status, out, _ = bench(capsys, "large", "--load", SAVED)
    assert (status, out.splitlines()[-1]) == (1, "FAILED 4096x256x384: default is 1 off float64")


def test_a_loss_is_as_long_a_bar_as_the_same_gain(draw):
    (gain_colour, gain_base, gain), (loss_colour, loss_base, loss) = bars(draw("decode"))
    assert (gain_colour, loss_colour) == (BLUE, ORANGE)
    assert gain > 0
    assert (loss_base, loss) == pytest.approx((gain_base, -gain))


def test_overheads_and_failures_show_as_losses(draw):
    svg = draw("repack", "large")
    assert [colour for colour, _, rise in bars(svg) if rise < 0] == [ORANGE]
    assert {"mean 0.80, worst 0.80", "4096x256x388", " failed", "no result"} <= set(words(svg))


def test_many_shapes_are_grouped_by_their_tokens(draw, tmp_path):
    saved = json.loads(SAVED.read_text())
    saved["tables"][0]["shapes"] *= 4
    (tmp_path / "many.json").write_text(json.dumps(saved))
    svg = draw("decode", saved=tmp_path / "many.json")
    assert [colour for colour, _, _ in bars(svg)] == [ORANGE] * 4 + [BLUE] * 4
    assert words(svg)[:2] == ["1", "16"]


def test_the_same_results_give_the_same_file(draw):
    assert draw("decode", "repack") == draw("decode", "repack")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("chart.png", "ends in .svg"), ("absent/chart.svg", "there is no folder"), ("chart.svg", "gemm8[charts]")],
)
def test_a_chart_that_cannot_be_drawn_is_refused_before_any_timing(capsys, monkeypatch, tmp_path, name, cause):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setattr(command, "measure", lambda *_, **__: pytest.fail("it timed a shape"))
    status, out, error = bench(capsys, "cpu", "--chart", tmp_path / name)
    assert (status, out, list(tmp_path.iterdir())) == (1, "", [])
    assert cause in error


BAD_FILES = {
    "missing": (None, "No such file"),
    "tables": (lambda _: "decode: MxNxK, against cuBLASLt", "not the whole output"),
    "cut_off": (lambda text: text[:-100], "not the whole output"),
    "other_json": (lambda _: "{}", "it has no 'format'"),
    "newer": (lambda text: text.replace('"format": 1', '"format": 2'), "Upgrade gemm8"),
    "zero_time": (lambda text: text.replace('"gemm8_us": 8', '"gemm8_us": 0'), "1x256x384 has 0"),
    "other_suites": (lambda text: text.replace("decode", "mid"), "no results of decode. It has: mid, repack, large"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_names_what_is_wrong_with_a_file(capsys, tmp_path, kind):
    spoil, cause = BAD_FILES[kind]
    path = tmp_path / "results.json"
    if spoil:
        path.write_text(spoil(SAVED.read_text()))
    status, out, error = bench(capsys, "decode", "--load", path)
    assert (status, out) == (1, "")
    assert str(path) in error
    assert cause in error
