"""Replaces the save in a folder so that a process which is killed leaves the old one or the new one, never a mixture.

The new files are written into a hidden folder. Renaming that folder is the moment at which the new save takes over.
Its files then move up, and whoever next loads or saves finishes the move if it was cut short.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gemm8._checkpoints.files import weight_names
from gemm8._checkpoints.formats import OWN_FILES

_WRITING, _WRITTEN = ".gemm8-writing", ".gemm8-written"
_OUTDATED = "outdated.json"  # lists the old save's files that no new one overwrites


@contextmanager
def replacing(folder: Path, variant: str | None) -> Iterator[Path]:
    """Yields the folder to write into. Files that belong to no save, such as a tokeniser's, stay."""
    finish_save(folder)
    staging = folder / _WRITING
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        outdated = _outdated(folder, set(os.listdir(staging)), variant)
        (staging / _OUTDATED).write_text(json.dumps(outdated), "utf-8")
        staging.rename(folder / _WRITTEN)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    finish_save(folder)


def _outdated(folder: Path, new: set[str], variant: str | None) -> list[str]:
    single, index = weight_names(variant)
    if not new & {single, index}:  # Only an adapter was saved.
        return []
    shard = re.compile(re.escape(single.removesuffix(".safetensors")) + r"-\d+-of-\d+\.safetensors")
    known = (single, index, *(OWN_FILES if variant is None else []))
    return [name for name in os.listdir(folder) if name not in new and (name in known or shard.fullmatch(name))]


def finish_save(folder: Path) -> None:
    """Every step may be repeated, or taken by another process at the same time."""
    written = folder / _WRITTEN
    if written.is_symlink() or not written.is_dir():  # A link could make it move files from anywhere.
        return
    with suppress(FileNotFoundError):
        for name in json.loads((written / _OUTDATED).read_bytes()):
            (folder / Path(name).name).unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        # Other programs start from the index and the config, so those come last.
        for name in sorted(set(os.listdir(written)) - {_OUTDATED}, key=lambda name: name.endswith(".json")):
            with suppress(FileNotFoundError):
                os.replace(written / name, folder / name)
    shutil.rmtree(written, ignore_errors=True)
