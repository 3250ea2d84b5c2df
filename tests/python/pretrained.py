"""Models from the Hugging Face hub."""

import pytest


def needs(name):
    """Skips the test unless transformers is installed and the model is cached or downloads."""
    transformers = pytest.importorskip("transformers")
    try:
        transformers.AutoConfig.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
