"""What the wheel put in a fresh environment. scripts/test-packages runs this there."""

import os
import re
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

SOURCES = Path(__file__).parents[2] / "python"
WHEEL = distribution("gemm8")
BINARIES = {"gemm8/_core.abi3.so", "gemm8/libgemm8.so"}


def test_it_holds_the_sources_their_types_and_two_binaries():
    sources = {str(path.relative_to(SOURCES)) for path in SOURCES.glob("gemm8/**/*.py")}
    held = {str(file) for file in WHEEL.files if file.hash and not re.search(r"\.dist-info/|bin/gemm8$", str(file))}
    assert held == sources | BINARIES | {"gemm8/py.typed", "gemm8/_core.pyi"}


def test_it_is_under_30_mb_even_unpacked():
    assert sum(file.size or 0 for file in WHEEL.files) < 30e6


def test_it_is_for_every_python_that_the_project_claims():
    oldest = WHEEL.metadata["Requires-Python"].removeprefix(">=").replace(".", "")
    assert f"Tag: cp{oldest}-abi3-" in WHEEL.read_text("WHEEL")


def test_it_links_only_the_compilers_runtime():
    headers = subprocess.check_output(["objdump", "-p", *map(WHEEL.locate_file, BINARIES)], text=True)
    needed = set(re.findall(r"NEEDED\s+lib(\S+)\.so", headers))
    assert needed - {"c", "dl", "m", "pthread", "rt", "gcc_s", "gomp", "stdc++"} == {"gemm8"}
    assert re.findall(r"R(?:UN)?PATH\s+(\S+)", headers) == ["$ORIGIN"]


def test_another_libgemm8_on_the_library_path_is_ignored(tmp_path):
    (tmp_path / "libgemm8.so").write_text("another build")
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    assert subprocess.run([sys.executable, "-c", "import gemm8"], env=environment).returncode == 0
