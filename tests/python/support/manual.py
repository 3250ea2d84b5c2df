"""Reads the README and the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[3]
PAGES = ["README.md", *(f"docs/{page.name}" for page in sorted((ROOT / "docs").glob("*.md")))]

_FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def text(page):
    return (ROOT / page).read_text("utf-8")


def blocks(page, language):
    return [code for found, code in _FENCED.findall(text(page)) if found == language]


def prose(page):
    return _FENCED.sub("", text(page))


def sections(page):
    """The text under each heading, up to the next of any level."""
    _, *parts = re.split(r"^#+ (.*)\n", prose(page), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))
