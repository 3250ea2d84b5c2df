"""These tests need vLLM, which scripts/test-vllm installs. They run its engine on a GPU if there is one."""

import multiprocessing
import os
import re
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}


def pytest_addoption(parser):
    parser.addoption("--real-model", type=Path, help="a folder with a bf16 model and a prompt in tokens.json")


@pytest.fixture(scope="session")
def processes(tmp_path_factory):
    """Makes the entry points visible, gemm8's as pyproject.toml declares it, whether or not that is installed."""
    here, site = Path(__file__).parent, tmp_path_factory.mktemp("site")
    project = (here.parents[1] / "pyproject.toml").read_text()
    entry = re.search(r'entry-points."vllm.general_plugins"]\n(.*)', project)[1].replace('"', "")
    (info := site / "gemm8_tests-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: gemm8-tests\nVersion: 0\n")
    (info / "entry_points.txt").write_text(
        f"[vllm.general_plugins]\n{entry}\nwithout_gpu = without_gpu:kernels\n"
        "[vllm.platform_plugins]\nwithout_gpu = without_gpu:platform\n"
    )
    sys.path.append(str(site))
    os.environ.update(ENVIRONMENT, PYTHONPATH=os.pathsep.join(sys.path))
    if torch.cuda.is_available():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")  # imports vLLM once
    context.set_forkserver_preload(["vllm.entrypoints.llm", "vllm.v1.worker.cpu_worker"])
    return context


@pytest.fixture
def run(processes, tmp_path):
    """Calls a function in a new process. Returns its result and gemm8's lines in the log."""

    def call(function, *args, environment=None, **kwargs):
        log = tmp_path / f"{len(list(tmp_path.glob('*.log')))}.log"
        log.touch()
        variables = {"GEMM8_VLLM": "1", "VLLM_CACHE_ROOT": str(tmp_path / "cache")} | (environment or {})
        try:
            with ProcessPoolExecutor(1, processes) as pool:
                result = pool.submit(_logged, log, variables, function, args, kwargs).result()
        finally:
            print(log.read_text())
        return result, re.findall(r"(?:^|\] )(gemm8 .*)", log.read_text(), re.MULTILINE)

    return call


def _logged(log, variables, function, args, kwargs):
    os.environ.update(variables)
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    try:
        return function(*args, **kwargs)
    except Exception:
        raise RuntimeError(traceback.format_exc()) from None  # The compiler's errors cannot be pickled.
    finally:
        for child in multiprocessing.active_children():
            child.terminate()
        sys.stdout.flush()
