import os
import sys
import tempfile

import pytest
import torch

from gemm8 import _core
from gemm8._ops import planner
from support import activity

CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))
STDERR = pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addoption("--kernels", default="", metavar="PREFIX", help="plan only with kernels whose name starts so")
    parser.addoption("--cases", type=int, default=300, help="how many cases each property test draws")
    parser.addoption("--case", type=int, metavar="NUMBER", help="run only this case of the property tests")
    parser.addoption("--soak-seconds", type=float, default=0, help="keep the test of eight threads going this long")
    parser.addoption("--architectures", default="", metavar="NAMES", help="to sweep: all, or a list with commas")
    parser.addoption("--hang-seconds", type=float, help="end a process whose test runs this long, and say what it ran")


def pytest_configure(config):
    config.addinivalue_line("markers", "sanitizer: tiny problems that reach every kernel, for compute-sanitizer")
    config.addinivalue_line("markers", "slow: takes seconds, so it starts first")
    config.stash[STDERR] = os.dup(sys.__stderr__.fileno())  # a test's own stderr is lost when its process ends
    _keep_off_the_users_tuning_table(config)
    planner.restrict_kernels(config.getoption("--kernels"))
    if hasattr(config, "workerinput"):
        # OpenMP's threads spin while they wait, which is ruinous when there are more of them than cores.
        torch.set_num_threads(max(1, torch.get_num_threads() // config.workerinput["workercount"]))
    elif getattr(config.option, "maxschedchunk", 1) is None:
        config.option.maxschedchunk = 2  # or xdist hands all the slow tests to one worker


def _keep_off_the_users_tuning_table(config):
    """Child processes inherit this. A test that tunes takes `tuning_folder`, so that the others get default plans."""
    folder = tempfile.TemporaryDirectory(prefix="gemm8-tuning-")
    config.add_cleanup(folder.cleanup)
    os.environ["GEMM8_TUNING_DIR"] = folder.name
    os.environ.pop("GEMM8_IGNORE_TUNING", None)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("slow") is None)


def pytest_generate_tests(metafunc):
    """`case_numbers` is a property test's share of the cases."""
    if "case_numbers" not in metafunc.fixturenames:
        return
    count, only = metafunc.config.getoption("--cases"), metafunc.config.getoption("--case")
    chunks = [range(count)[first : first + 50] for first in range(0, count, 50)] if only is None else [[only]]
    metafunc.parametrize("case_numbers", chunks, ids=lambda chunk: f"{chunk[0]}-{chunk[-1]}")


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    return _ready(request)


@pytest.fixture(params=[CUDA])
def gpu(request):
    return _ready(request)


def _ready(request):
    if request.param == "cpu":
        return torch.device("cpu")
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        # A fault is sticky, and would fail every later test. xdist replaces a worker that has ended.
        reason = "An earlier test broke this process's CUDA context."
        if not hasattr(request.config, "workerinput"):
            pytest.exit(reason, returncode=1)
        activity.end_process(request.config.stash[STDERR], reason)
    return torch.device("cuda", 0)


@pytest.fixture
def kernel_prefix(request, device):
    """The limit that --kernels puts on this device."""
    prefix = request.config.getoption("--kernels")
    return prefix if any(name.startswith(prefix) for name in planner.kernel_names(device)) else ""


@pytest.fixture
def free_planner(kernel_prefix):
    """For tests of which plan is chosen."""
    if kernel_prefix:
        pytest.skip("--kernels overrides the planner's choice")


@pytest.fixture(params=["planned", "stream"])
def planned_and_streamed(request):
    """Runs a test as the planner chooses, and again with the streaming kernel wherever that is legal."""
    if request.param == "stream":
        device = request.getfixturevalue("gpu" if "gpu" in request.fixturenames else "device")
        if "stream" not in planner.kernel_names(device):
            pytest.skip("needs the streaming kernel")
        planner.restrict_kernels("stream")
    yield request.param
    planner.restrict_kernels(request.config.getoption("--kernels"))


@pytest.fixture
def tuning_folder(tmp_path, monkeypatch):
    """A cold tuning table of this test's own. The folder does not exist yet."""
    monkeypatch.setenv("GEMM8_TUNING_DIR", str(tmp_path / "tuning"))
    _core.forget_tuning()
    yield tmp_path / "tuning"
    _core.forget_tuning()


@pytest.fixture(autouse=True)
def _seeded_and_watched(request):
    torch.manual_seed(0)
    with activity.watchdog(
        request.node.nodeid, request.config.getoption("--hang-seconds"), request.config.stash[STDERR]
    ):
        yield
