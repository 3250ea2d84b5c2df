"""`gemm8 bench --load`, `--against` and `--chart`."""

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


def test_many_token_counts_share_four_labels(draw, tmp_path):
    saved = json.loads(SAVED.read_text())
    gain = saved["tables"][0]["shapes"][0]
    saved["tables"][0]["shapes"] = [{**gain, "shape": f"{m}x256x384"} for m in (1, 2, 3, 5, 8, 13, 100)]
    (tmp_path / "drawn.json").write_text(json.dumps(saved))
    svg = draw("decode", saved=tmp_path / "drawn.json")
    assert len(bars(svg)) == 7
    assert words(svg)[:4] == ["1-2", "3-5", "8-13", "100"]


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("$5 or $6", None),
        ("gpu_$a_b_c$ \\$ $\\frac$", None),
        ("<H100> & #ff0000 \u00e9", None),
        ("\x1b[31mH100\x1b[0m\x00", "\\x1b[31mH100\\x1b[0m\\x00"),
    ],
)
def test_names_are_drawn_as_they_are(draw, tmp_path, name, shown):
    saved = json.loads(SAVED.read_text())
    saved["machine"] = saved["tables"][0]["title"] = name
    (tmp_path / "named.json").write_text(json.dumps(saved))
    texts = words(draw("decode", saved=tmp_path / "named.json"))
    assert any(text.endswith(f"tokens. {shown or name}, gemm8 0.1.0") for text in texts)
    assert (shown or name) in " ".join(text for text in texts if "tokens." not in text)


def test_quick_has_no_chart(capsys, tmp_path):
    status, out, error = bench(capsys, "quick", "--chart", tmp_path / "chart.svg")
    assert (status, out) == (1, "")
    assert "quick times none" in error


def rerun(tmp_path, factor, spread, only=None):
    """The saved run, with the times of `decode`, or `only` one shape's default, longer by `factor`."""
    saved = json.loads(SAVED.read_text())
    for shape in saved["tables"][0]["shapes"]:
        for variant, times in shape["variants"].items():
            if only is None or (shape["shape"], variant) == (only, "default"):
                times |= {"gemm8_us": times["gemm8_us"] * factor, "spread": spread}
    path = tmp_path / "later.json"
    path.write_text(json.dumps(saved))
    return path


@pytest.mark.parametrize(
    ("factor", "spread", "line"),
    [
        (1.09, 0.01, "slower  +9.0% (noise 3.0%)  1x256x384, default: 8.00 -> 8.72 microseconds"),
        (0.9, 0.05, "faster -10.0% (noise 5.0%)  1x256x384, default: 8.00 -> 7.20 microseconds"),
        (1.02, 0, None),
        (1.09, 0.1, None),
    ],
)
def test_says_what_moved_by_more_than_the_noise(capsys, tmp_path, factor, spread, line):
    later = rerun(tmp_path, factor, spread, only="1x256x384")
    status, out, _ = bench(capsys, "decode", "--load", later, "--against", SAVED)
    assert status == 0
    assert "Noise is taken to be 3%" in out
    assert [each.strip() for each in out.splitlines() if " -> " in each] == ([line] if line else [])


def test_a_small_loss_on_every_shape_shows_in_the_mean_and_the_json_stays_whole(capsys, tmp_path):
    _, out, error = bench(capsys, "decode", "--load", rerun(tmp_path, 1.025, 0), "--against", SAVED, "--json")
    assert json.loads(out)["tables"][0]["suite"] == "decode"
    assert re.findall(r"(\w+) +(\S+) \(noise \S+\)  (.*)", error) == [("slower", "+2.5%", "geometric mean")]


def test_says_what_it_could_not_compare(capsys, tmp_path):
    other = tmp_path / "other.json"
    other.write_text(SAVED.read_text().replace("x256x", "x512x").replace("A made-up GPU", "Another"))
    _, out, _ = bench(capsys, "decode", "large", "--load", other, "--against", SAVED)
    for phrase in ("another machine", "FAILED in the earlier run: large", "only one run has them", "no time in common"):
        assert phrase in out


def test_a_file_that_cannot_be_compared_is_refused_before_any_timing(capsys, monkeypatch):
    monkeypatch.setattr(command, "measure", lambda *_, **__: pytest.fail("it timed a shape"))
    status, out, error = bench(capsys, "cpu", "--against", SAVED)
    assert (status, out) == (1, "")
    assert "no results of cpu" in error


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
