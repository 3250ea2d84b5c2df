"""The tuner shares its process: other threads go on working, and so does a program that it cannot tune."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gemm8
from gemm8 import _core
from gemm8._ops import planner
from gemm8._timing import data, queued
from gemm8._tuning import search, session
from support.compare import assert_equals
from support.formats import BF16
from support.processes import python
from support.tensors import ones, weight
from support.tuning import case_of

pytestmark = pytest.mark.usefixtures("tuning_folder")


@pytest.fixture(autouse=True)
def timings(monkeypatch):
    """Makes every plan a rival, and lists the comparisons that finish."""
    monkeypatch.setattr(search, "REACH", float("inf"))
    monkeypatch.setattr(data, "ROTATION_BYTES", 2**20)
    monkeypatch.setattr(session, "_given_up", set())
    log, compare = [], queued.compare
    monkeypatch.setattr(queued, "compare", lambda *arguments: log.append(compare(*arguments)) or log[-1])
    return log


def sample(device):
    assert torch.multinomial(torch.tensor([0.0, 0, 1, 0], device=device), 1).item() == 2


def synchronize_and_call_a_new_module(device):
    if device.type == "cuda":
        torch.cuda.synchronize()
    with torch.no_grad():
        out = gemm8.nn.Linear(weight(32, 128, device))(torch.zeros(2, 128, dtype=BF16, device=device))
    assert_equals(out, 0)
    sample(device)


def operands_with_rivals(device, m):
    operands = ones(m, *((2048, 2048) if device.type == "cuda" else (64, 64)), device)
    if len(planner.candidates(*operands)) < 2:
        pytest.skip("needs two plans")
    return operands


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("other_work", [sample, synchronize_and_call_a_new_module])
def test_another_thread_works_meanwhile(device, timings, other_work):
    products, done = [operands_with_rivals(device, m) for m in (8, 64)], threading.Event()

    def repeat():
        turns = 0
        while not done.wait(1e-4):
            other_work(device)
            turns += 1
        return turns

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(repeat)
        try:
            with gemm8.autotune():
                for a, b in products:
                    assert_equals(gemm8.scaled_mm(a, b), a.shape[1])
        finally:
            done.set()
        assert other.result() > 0
    assert timings
    assert all(_core.is_tuned(planner.cuda_index(device), case_of(*operands)) for operands in products)
    other_work(device)


def test_it_neither_captures_nor_waits_for_the_whole_device(device, monkeypatch, timings):
    a, b = operands_with_rivals(device, 8)
    with monkeypatch.context() as patch, gemm8.autotune():
        patch.setattr(torch.cuda, "CUDAGraph", None)
        patch.setattr(torch.cuda, "synchronize", None)
        out = gemm8.scaled_mm(a, b)
    assert_equals(out, a.shape[1])
    assert timings
    assert all(microseconds > 0 for times in timings for microseconds in times.values())


# The thread stops at the step that is named, with whatever locks it holds there, until the child has ended.
FORK_WHILE_TUNING = """
import os, signal, threading, torch, gemm8, tqdm
from gemm8._timing import data
from gemm8._tuning import Layer, search, tune
torch.set_num_threads(1)
data.ROTATION_BYTES, parent = 1, os.getpid()

def work(k):
    tune([Layer(16, k)], [(1, 1)], torch.device("cpu"))
    a = torch.ones(4, k).to(torch.float8_e4m3fn)
    with gemm8.autotune():
        return gemm8.scaled_mm(a, a.mT).eq(k).all()

def best_plan(workload, tokens):
    workload.cold_weights(1)

gemm8._tuning.session.best_plan = best_plan
for k, (owner, step) in enumerate([(data, "rotation"), (tqdm.tqdm, "display")], 16):
    original, inside, go_on = getattr(owner, step), threading.Event(), threading.Event()
    def paused(*arguments, **options):
        if os.getpid() == parent:
            inside.set()
            go_on.wait()
        return original(*arguments, **options)
    setattr(owner, step, paused)
    thread = threading.Thread(target=work, args=(k,))
    thread.start()
    inside.wait()
    if not (child := os.fork()):
        signal.alarm(30)
        os._exit(0 if work(k + 16) else 1)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    go_on.set()
    thread.join()
    setattr(owner, step, original)
"""


@pytest.mark.slow
def test_a_worker_that_is_forked_meanwhile_can_tune():
    assert python("-c", FORK_WHILE_TUNING, CUDA_VISIBLE_DEVICES="").split() == ["0", "0"]


def run_out_of_memory(device):
    torch.empty(2**42 if device.type == "cuda" else 2**60, dtype=torch.uint8, device=device)


def be_disturbed(device):
    raise queued.DisturbedError("the host is slow")


@pytest.mark.parametrize(("fail", "cause"), [(run_out_of_memory, "free memory"), (be_disturbed, "the host is slow")])
def test_a_product_that_cannot_be_tuned_runs_and_warns_once(device, monkeypatch, tuning_folder, fail, cause):
    monkeypatch.setattr(session, "best_plan", lambda workload, tokens: fail(device))
    with pytest.warns(RuntimeWarning, match=f"32x64 is not tuned for 3 tokens, because .*{cause}") as caught:  # noqa: PT031
        for m in (3, 4):
            with gemm8.autotune():
                assert_equals(gemm8.scaled_mm(*ones(m, 32, 64, device)), 64)
    assert (len(caught), tuning_folder.exists()) == (1, False)
