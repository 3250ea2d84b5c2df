"""The tuning table on disk."""

import json
import os
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import gemm8
from gemm8 import _core
from gemm8._ops import planner
from support.compare import assert_equals
from support.processes import python
from support.tensors import ones
from support.tuning import case_of, enter_runner_up

pytestmark = pytest.mark.usefixtures("tuning_folder")
FIXTURES = Path(__file__).parent / "fixtures"


class Table:
    """A saved table whose one entry is not the default plan."""

    def __init__(self, device):
        self.device, self.operands = device, ones(16, 512, 256, device)
        if len(planner.candidates(*self.operands)) < 2:
            pytest.skip("needs two plans")
        self.default = gemm8.explain(*self.operands)
        enter_runner_up(*self.operands)
        self.tuned = gemm8.explain(*self.operands)
        self.path = Path(_core.tuning_path(planner.cuda_index(device)))
        self.document = json.loads(self.path.read_bytes())

    def plan_with(self, document):
        """The plan of a process that starts with this in the file."""
        self.path.write_bytes(document if isinstance(document, bytes) else json.dumps(document).encode())
        _core.forget_tuning()
        assert_equals(gemm8.scaled_mm(*self.operands), 256)
        return gemm8.explain(*self.operands)


@pytest.fixture
def table(device, tuning_folder):
    return Table(device)


@contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


def tune_two_products(device):
    with gemm8.autotune():
        for k in (32, 48):
            assert_equals(gemm8.scaled_mm(*ones(4, 16, k, device)), k)


def test_a_missing_folder_is_made_with_no_warning(device, tuning_folder, monkeypatch):
    monkeypatch.setenv("GEMM8_TUNING_DIR", str(tuning_folder / "two" / "modèles deep"))
    with no_warning():
        tune_two_products(device)
    (path,) = tuning_folder.glob("*/*/*")
    assert [entry["k"] for entry in json.loads(path.read_bytes())["entries"]] == [32, 48]


def test_the_folder_follows_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HOME", str(tmp_path))
    for variable, folder in {
        "GEMM8_TUNING_DIR": "tuning",
        "XDG_CACHE_HOME": "cache/gemm8",
        "HOME": ".cache/gemm8",
    }.items():
        assert Path(_core.tuning_path(None)).parent == tmp_path / folder
        monkeypatch.delenv(variable)


def open_sample(table, version):
    """Makes the sample the device's table. Returns a plan under it, and its entries with the fields of today."""
    sample = json.loads((FIXTURES / f"tuning-table-{version}.json").read_bytes())
    with no_warning():
        plan = table.plan_with(sample | {"device": table.document["device"]})
    return plan, [{"activated": False, "addend": False} | entry for entry in sample["entries"]]


@pytest.mark.parametrize("version", [1, 2])
def test_every_version_opens_whole(table, version):
    plan, entries = open_sample(table, version)
    assert all(_core.is_tuned(planner.cuda_index(table.device), entry) for entry in entries)
    assert table.device.type == "cuda" or (plan.startswith("cpu_portable") and "tuned" in plan)


def test_version_1_serves_only_what_it_was_timed_on(table):
    _, entries = open_sample(table, 1)
    others = [entry | {field: True} for entry in entries for field in ("activated", "addend")]
    assert not any(_core.is_tuned(planner.cuda_index(table.device), entry) for entry in others)
    assert "tuned" not in gemm8.explain(*table.operands, activation="gelu")


@pytest.mark.parametrize("version", [1, 2])
def test_new_entries_join_all_those_of_a_stored_table(table, version):
    _, old = open_sample(table, version)
    with no_warning(), gemm8.autotune():
        assert_equals(gemm8.scaled_mm(*table.operands, activation="relu"), 256)
    merged = json.loads(table.path.read_bytes())
    (new,) = [entry for entry in merged["entries"] if entry not in old]
    assert (merged["version"], len(merged["entries"])) == (2, len(old) + 1)
    assert new | {"plan": old[0]["plan"]} == old[0] | {"activated": True}


def test_a_writer_keeps_what_others_wrote_meanwhile(table):
    (entry,) = table.document["entries"]
    table.path.write_text(json.dumps(table.document | {"entries": [entry, entry | {"k": 999}]}))
    tune_two_products(table.device)
    assert sorted(entry["k"] for entry in json.loads(table.path.read_bytes())["entries"]) == [32, 48, 256, 999]


@pytest.mark.usefixtures("free_planner")
def test_a_table_that_an_editor_saved_is_read(table):
    text = json.dumps(table.document, indent="\t", sort_keys=True).replace("\n", "\r\n")
    assert table.plan_with(text.encode("utf-8-sig")) == table.tuned != table.default


UNUSABLE = {
    "empty": lambda good: b"",
    "cut_off": lambda good: json.dumps(good).encode()[:-30],
    "binary": lambda good: bytes(range(256)),
    "utf_16": lambda good: json.dumps(good).encode("utf-16"),
    "a_list": lambda good: [good],
    "another_programs": lambda good: {"version": 1, "entries": []},
    "another_devices": lambda good: good | {"device": "NVIDIA A100"},
    "another_kernel_set": lambda good: good | {"kernel_set": 2},
    "newer": lambda good: good | {"version": 3},
    "version_0": lambda good: good | {"version": 0},
    "a_field_is_missing": lambda good: good | {"entries": [*good["entries"], {"m": 8}]},
    "a_field_is_text": lambda good: good | {"entries": [good["entries"][0] | {"n": "512"}]},
}


@pytest.mark.parametrize("kind", UNUSABLE)
def test_an_unusable_table_warns_once_and_is_kept(table, kind):
    with pytest.warns(RuntimeWarning) as caught:  # noqa: PT031 (one warning across all the steps)
        assert table.plan_with(UNUSABLE[kind](table.document)) == table.default
        contents = table.path.read_bytes()
        tune_two_products(table.device)
    assert [(each.category, str(table.path) in str(each.message)) for each in caught] == [(RuntimeWarning, True)]
    assert table.path.read_bytes() == contents
    assert list(table.path.parent.iterdir()) == [table.path]


@pytest.mark.parametrize("kind", ["read_only", "a_file"])
def test_an_unwritable_folder_warns_once(device, tuning_folder, kind):
    if kind == "a_file":
        tuning_folder.touch()
    else:
        tuning_folder.mkdir(mode=0o555)
        if os.access(tuning_folder, os.W_OK):
            pytest.skip("this user may write anywhere")
    with pytest.warns(RuntimeWarning) as caught:
        tune_two_products(device)
    assert [str(tuning_folder) in str(each.message) for each in caught] == [True]


def test_a_read_only_table_warns_once_and_is_kept(table):
    path = table.path
    table.plan_with(table.document | {"entries": []})
    path.chmod(0o444)
    before = path.read_bytes()
    with pytest.warns(RuntimeWarning) as caught:
        tune_two_products(table.device)
    assert [str(path) in str(each.message) for each in caught] == [True]
    assert path.read_bytes() == before


def test_a_link_to_a_shared_table_stays_a_link(table, tmp_path):
    path = table.path
    table.plan_with(table.document | {"entries": []})
    shared = path.rename(tmp_path / "shared.json")
    path.symlink_to(shared)
    tune_two_products(table.device)
    assert path.is_symlink()
    assert len(json.loads(shared.read_bytes())["entries"]) == 2


@pytest.mark.parametrize(
    "change", [{"kernel": "gone"}, {"kernel": "cublaslt"}, {"tile_n": 4096}, {"splits": -1}, {"share": "all"}], ids=str
)
def test_an_illegal_plan_is_never_launched(table, change):
    table.document["entries"][0]["plan"] |= change
    assert table.plan_with(table.document) == table.default


@pytest.mark.parametrize("blocks", [-1, 2**31 - 1])
def test_a_wild_grid_becomes_the_nearest_legal_one(table, blocks):
    table.document["entries"][0]["plan"]["blocks"] = blocks
    plan = table.plan_with(table.document)
    assert plan.split(" (")[0] in [str(each.config) for each in planner.candidates(*table.operands)]


def test_the_switch_ignores_every_table(table, monkeypatch):
    monkeypatch.setenv("GEMM8_IGNORE_TUNING", "1")
    with no_warning():
        assert table.plan_with(table.document) == table.plan_with(b"damaged") == table.default
    assert case_of(*table.operands) is None


# The limit on a file's size ends the first process in the middle of its write.
SIXTEEN_PROCESSES = """
import os, resource, signal, torch, gemm8
torch.set_num_threads(1)
gemm8._timing.data.ROTATION_BYTES = 1

def work(index):
    signal.alarm(100)
    if index == 0:
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    a = torch.ones(64, 16 + index).to(torch.float8_e4m3fn)
    os.read(gate, 1)
    with gemm8.autotune():
        return all(gemm8.scaled_mm(a[:m], a.mT).eq(16 + index).all() for m in (1, 16, 32, 64))

gate, opener = os.pipe()
children = []
for index in range(16):
    children.append(os.fork() or os._exit(0 if work(index) else 1))
os.write(opener, bytes(16))
print([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children] == [-signal.SIGXFSZ] + [0] * 15)
"""


@pytest.mark.slow
def test_16_processes_tune_at_once_and_one_is_killed_while_it_writes(tuning_folder):
    assert python("-W", "error::RuntimeWarning", "-c", SIXTEEN_PROCESSES, CUDA_VISIBLE_DEVICES="") == "True\n"
    assert [path.stat().st_size for path in tuning_folder.glob("*.tmp")] == [100]
    entries = json.loads(Path(_core.tuning_path(None)).read_bytes())["entries"]
    assert len(entries) >= 4  # With no lock, a writer may lose a race, but the last one's entries are all there.
    with no_warning():
        assert all(_core.is_tuned(None, entry) for entry in entries)
        tune_two_products(torch.device("cpu"))
