"""What the CPU back end promises: its threads, its memory, and that its microkernels agree."""

import math
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

import gemm8
from gemm8._ops import planner
from gemm8.training._cast import quantize_both_ways
from support import calls, reference
from support.activity import check_each
from support.compare import assert_quantized, assert_same_bits, assert_within, locate
from support.formats import ACTIVATIONS, BF16, E4M3, EIGHT_BIT, FP16, FP32, GATED, INT8, SCALINGS, name_of
from support.invariance import check_product
from support.processes import python
from support.products import Case, Product
from support.tensors import normal, ones, weight

CPU = torch.device("cpu")


def needs(path):
    return pytest.mark.skipif(not Path(path).exists(), reason=f"needs {path}")


@contextmanager
def threads(count):
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


@pytest.fixture(params=planner.kernel_names(CPU))
def microkernel(request):
    planner.restrict_kernels(request.param)
    assert request.param in str(gemm8.explain(*ones(1, 1, 16, CPU)))
    yield request.param
    planner.restrict_kernels(request.config.getoption("--kernels"))


COUNTS_THREADS = """
import os, torch, gemm8

torch.set_num_threads(1)
x, w = torch.ones(64, 2048), gemm8.Quantized(torch.ones(2048, 2048).to(torch.int8), torch.ones(1, 1))
a = gemm8.quantize(x[:1], dtype=torch.int8)
for count, call in enumerate(
    [lambda: gemm8.linear(x, w), lambda: gemm8.quantize(x), lambda: gemm8.linear(a, w), lambda: gemm8.linear(x, w)], 1
):
    torch.set_num_threads(count)
    before = set(os.listdir("/proc/self/task"))
    call()
    print(len(set(os.listdir("/proc/self/task")) - before))
"""


@needs("/proc/self/task")
@pytest.mark.slow
def test_follows_set_num_threads():
    """OpenMP keeps its pool, so each call that is allowed one thread more starts exactly one."""
    assert python("-c", COUNTS_THREADS, OMP_NUM_THREADS="7").split() == ["0", "1", "1", "1"]


def test_releases_the_gil():
    """Another Python thread sees the output half written, which it could not if the call held the GIL."""
    a, b = ones(512, 2048, 1024, CPU)
    out = torch.empty(512, 2048)
    corners, seen, over = out[::511, ::2047], threading.Event(), threading.Event()

    def watch():
        while not over.is_set():
            # `tolist` keeps the GIL, so a whole call cannot pass between two of its reads.
            if {value for row in corners.tolist() for value in row} == {0, 1024}:
                return seen.set()

    for _ in range(50):  # A busy machine may not run the watcher during one call.
        out.zero_()
        over.clear()
        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            with threads(1):
                gemm8.scaled_mm(a, b, out=out)
        finally:
            over.set()
            watcher.join()
        if seen.is_set():
            break
    assert seen.is_set()


class Layers(torch.utils.data.Dataset):
    def __init__(self):
        self.inputs, self.weight = [normal((m, 1024), BF16, CPU) for m in (1, 130)], weight(1024, 1024, CPU)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return gemm8.linear(self.inputs[index], self.weight, activation="gelu")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_in_a_forked_data_loader_worker():
    """OpenMP's pool does not survive a fork, and a child that enters it waits for ever."""
    layers = Layers()
    with threads(2):
        wanted = [layers[index] for index in range(len(layers))]
        loader = torch.utils.data.DataLoader(layers, None, num_workers=1, multiprocessing_context="fork", timeout=120)
        calls.assert_same_results(list(loader), wanted)


def assert_any_thread_count_agrees(run):
    with threads(1):
        wanted = run()
    for count in (2, 5):
        with threads(count):
            calls.assert_same_results(run(), wanted)


@pytest.mark.parametrize("name", calls.NAMES)
def test_the_number_of_threads_changes_no_bit_of_any_function(name):
    """Small calls stay on one thread, so these have tokens enough for five."""
    assert_any_thread_count_agrees(calls.make(name, CPU, m=9 if name.endswith("long_rows") else 701).run_alone)


@pytest.mark.parametrize("m", [1, 7])
@pytest.mark.parametrize(("scaling", "dtype"), [("row", E4M3), ("row", INT8), ("block", E4M3)], ids=name_of)
@pytest.mark.parametrize("input_scaling", ["auto", None])
def test_the_number_of_threads_changes_no_bit_of_few_tokens(microkernel, input_scaling, scaling, dtype, m):
    up, down = weight(2 * 700, 1100, CPU, scaling, dtype), weight(1100, 700, CPU, scaling, dtype)
    x = normal((m, 1100), BF16, CPU)
    assert_any_thread_count_agrees(lambda: [gemm8.mlp(x, up, down, input_scaling=input_scaling, out_dtype=FP32)])


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("scalings", [("row", "row"), ("group", "block")], ids=name_of)
def test_every_microkernel_can_be_batch_invariant(microkernel, scalings, count):
    with gemm8.configure(batch_invariant=True), threads(count):
        check_product(Product(Case(300, 70, 4400, scalings=scalings, activation="swiglu", bias=FP32), CPU))


@pytest.mark.parametrize("scaling", [*SCALINGS, "static"])
def test_the_number_of_threads_changes_no_bit_of_the_two_way_cast(scaling):
    x = normal((701, 650), FP32, CPU)

    def cast():
        amax = torch.zeros(1)
        options = {"scale": torch.full((1, 1), 0.01), "amax": amax} if scaling == "static" else {"scaling": scaling}
        return [*tree_leaves(quantize_both_ways(x, column_sums=True, **options)), amax]

    assert_any_thread_count_agrees(cast)


MEASURES_SCRATCH = """
import re, torch, gemm8

def status(name):
    with open("/proc/self/status") as file:
        return int(re.search(name + r":\\s*(\\d+) kB", file.read())[1]) * 1024

torch.set_num_threads(2)
# In each, an operand widened to fp32 or the sums would pass the limit. A gate doubles the sums.
for m, n, k, activation in [(1, 2**22, 16, None), (8, 16, 2**22, None), (256, 16, 2**16, None),
                            (16, 4096, 4096, None), (4096, 8192, 128, "swiglu")]:
    a, b = (torch.ones(rows, k, dtype=torch.uint8).view(torch.float8_e4m3fn) for rows in (m, n))
    out = torch.ones(m, n // 2 if activation else n, dtype=torch.bfloat16)
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # resets the peak
    before = status("VmRSS")
    gemm8.scaled_mm(a, b.mT, activation=activation, out=out)
    print(status("VmHWM") - before)
"""


@needs("/proc/self/clear_refs")
@pytest.mark.slow
def test_scratch_memory_is_under_16_mb_a_thread():
    # With a fixed threshold, malloc gives each large block back, so that no call hides in an earlier one's memory.
    growth = [int(line) for line in python("-c", MEASURES_SCRATCH, MALLOC_MMAP_THRESHOLD_="65536").split()]
    assert len(growth) == 5
    assert 0 < max(growth) < 2 * 16e6, growth


@pytest.mark.parametrize("dtype", EIGHT_BIT, ids=name_of)
@pytest.mark.parametrize("source", [BF16, FP16], ids=name_of)
def test_every_microkernel_quantises_every_16_bit_value_to_the_same_bytes(microkernel, source, dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(source).reshape(256, 256)

    def check(how):
        computed = how in SCALINGS
        scale = reference.dynamic_scale(x, how, dtype) if computed else torch.full((1, 1), how)
        options = {"scaling": how} if computed else {"scale": scale}
        planner.restrict_kernels("cpu_portable")
        portable = gemm8.quantize(x, dtype=dtype, **options)
        planner.restrict_kernels(microkernel)
        q = gemm8.quantize(x, dtype=dtype, **options)
        assert_quantized(q, x, scale, dtype)
        assert_same_bits(q.data, portable.data)  # the reference leaves open which NaN

    check_each([*SCALINGS, 1.0, 13 / 448, 1 - 2**-24, 2.0**-20, 1e-40, 3e38, -0.3], check)


def activated(x, activation):
    """The activation's result and its float64 bounds. A product of zero has no error, so `x` goes in as the bias."""
    bias = torch.cat([x, torch.ones_like(x)]) if activation in GATED else x
    options = {"bias": bias, "activation": activation, "accumulate": "exact", "out_dtype": FP32}
    expected = reference.Expected.within(bias[None].double()).activated(activation, "exact")
    return gemm8.scaled_mm(*ones(1, len(bias), 16, CPU), 0.0, **options), expected


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_match_float64_on_every_microkernel(microkernel, activation):
    """Every 4099th fp32 from 0 to the largest, and a fine grid as far as exp overflows."""
    spread = torch.arange(0x7F7FFFFF, -1, -4099, dtype=torch.int32).view(FP32)
    x = torch.cat([spread, torch.linspace(0, 110, 100_001)])
    x = x[x < 2.0**64] if activation == "relu2" else x  # whose square is finite
    out, expected = activated(torch.cat([x, -x]), activation)
    assert_within(out, expected.stored_as(FP32))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_of_infinity_and_nan_on_every_microkernel(microkernel, activation):
    """Each visits every lane of a vector. The smooth ones make NaN of -inf, as they do in float64: it is -inf * 0."""
    x = torch.tensor([math.inf, -math.inf, math.nan, -math.nan, 0]).repeat(67)
    out, expected = activated(x, activation)
    wanted = expected.value.where((x != math.inf) | ~expected.value.isnan(), math.inf)  # PyTorch's GELU can give NaN
    same = torch.isclose(out.double(), wanted, rtol=1e-6, atol=0, equal_nan=True)
    assert same.all(), locate(~same, x=x[None], got=out, wanted=wanted)
