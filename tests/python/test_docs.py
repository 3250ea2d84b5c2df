"""The examples in the README and the manual run, and their links lead somewhere."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import gemm8
from gemm8 import _cli
from pretrained import needs
from support import manual

# Beside what a page shows in its own `text` blocks.
PRINTED = {
    "README.md": ["France is the"],
    "docs/checkpoints.md": ["block scales"],
    "docs/experts.md": ["workspace"],
    "docs/models.md": ["Converted 210 layers", "times as fast"],
    "docs/products.md": ["workspace"],
}


def pages_with(language):
    return [page for page in manual.PAGES if manual.blocks(page, language)]


def check_output(page, output):
    for expected in (*PRINTED.get(page, ()), *manual.blocks(page, "text")):
        assert expected in output


@pytest.mark.slow
@pytest.mark.usefixtures("tuning_folder")
@pytest.mark.parametrize("page", pages_with("python"))
def test_python_examples_run(page, capsys):
    program = "\n".join(manual.blocks(page, "python"))
    for model in re.findall(r'from_pretrained\("(.*?)"', program):
        needs(model)
    with gemm8.configure(batch_invariant=False, max_sms=0):  # puts back what a failed example leaves
        exec(compile(program, page, "exec"), {})
    check_output(page, capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("c++") is None, reason="needs a C++ compiler")
@pytest.mark.parametrize("page", pages_with("cpp"))
def test_cpp_examples_run(page, tmp_path):
    library, program, output = Path(gemm8.__file__).with_name("libgemm8.so"), tmp_path / "example", ""
    flags = ["-std=c++20", "-Wall", "-Wextra", "-Werror", f"-I{manual.ROOT / 'include'}"]
    for source in manual.blocks(page, "cpp"):
        command = ["c++", *flags, "-xc++", "-", "-xnone", library, f"-Wl,-rpath,{library.parent}", "-o", program]
        subprocess.run(command, input=source, text=True, check=True)
        output += subprocess.run([program], stdout=subprocess.PIPE, text=True, check=True).stdout
    check_output(page, output)


def test_commands_are_valid():
    lines = [line for page in manual.PAGES for block in manual.blocks(page, "sh") for line in block.splitlines()]
    commands = [shlex.split(line.partition(">")[0], comments=True) for line in lines if line.startswith("gemm8 ")]
    assert {_cli.make_parser().parse_args(words[1:]).command for words in commands} >= {"bench", "demo", "tune"}


@pytest.mark.parametrize("page", manual.PAGES)
def test_links_lead_somewhere(page):
    def anchors(target):
        return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in manual.sections(target)]

    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", manual.prose(page)):
        target = (manual.ROOT / page).parent / path if path else manual.ROOT / page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page for page in manual.PAGES[1:] if f"]({page})" not in manual.sections("README.md")["Manual"]] == []
