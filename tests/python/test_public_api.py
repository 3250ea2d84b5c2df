"""What is public is a promise, so it changes only on purpose."""

import pickle
from pathlib import Path

import pytest

import gemm8
from support import public
from support.processes import python

LISTING = Path(__file__).parent / "fixtures" / "public-api.txt"


@pytest.mark.slow
def test_nothing_public_has_changed():
    """After an addition, run support/public.py and save its output as the listing. Never remove or reorder anything."""
    assert python(public.__file__).splitlines() == LISTING.read_text("utf-8").splitlines()


@pytest.mark.parametrize("module", [*public.modules()], ids=lambda module: module.__name__)
def test_a_module_defines_no_public_name_that_it_does_not_export(module):
    defined = {name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__}
    assert {name for name in defined if not name.startswith("_")} <= set(getattr(module, "__all__", ()))


def test_the_package_shows_only_its_exports():
    assert {name for name in vars(gemm8) if not name.startswith("_")} <= {*gemm8.__all__, "compat", "training"}


@pytest.mark.parametrize("kind", [gemm8.RmsNorm, gemm8.LayerNorm])
def test_a_pickle_names_the_public_path_and_the_private_one_still_loads(kind):
    stored = pickle.dumps(kind(None), protocol=0)
    assert f"cgemm8\n{kind.__name__}\n".encode() in stored
    for each in (stored, stored.replace(b"cgemm8\n", b"cgemm8._ops.norms\n")):
        norm = pickle.loads(each)
        assert (type(norm), norm) == (kind, kind(None))
