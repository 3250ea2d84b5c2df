"""Streams, threads and repeats: the same call gives the same bits."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gemm8
from support import calls, streams
from support.compare import assert_same_bits
from support.formats import FP32
from support.products import Case, Product
from support.tensors import ALIGNED, LAYOUTS, POISON, memory_of


@pytest.mark.parametrize("b_layout", ["aligned", "transposed"])
def test_two_streams_with_no_synchronisation(device, b_layout):
    rounds = 1000 if device.type == "cuda" else 2
    products = [Product(Case(16, 256, 16_384, layouts=(ALIGNED, LAYOUTS[b_layout])), device) for _ in range(2)]
    serial = torch.stack([product.check() for product in products])
    outs = torch.zeros(rounds, *serial.shape, device=device)
    queues = [streams.new_stream(device) for _ in products]
    streams.synchronize(device)
    for pair in outs:
        for product, queue, out in zip(products, queues, pair, strict=True):
            with torch.cuda.stream(queue):
                gemm8.scaled_mm(**product.inputs, out=out)
    streams.synchronize(device)
    assert_same_bits(outs, serial.expand_as(outs))


@pytest.mark.parametrize(
    "case", [Case(16, 512, 4096), Case(300, 700, 2048, scalings=("group", "block"))], ids=["few", "many"]
)
def test_repeats_while_another_stream_copies(gpu, case):
    product = Product(case, gpu)
    first = product.check()
    outs = torch.zeros(200, *first.shape, device=gpu)
    source, target = torch.zeros(2, 2**22, device=gpu)
    other = torch.cuda.Stream()
    for out in outs:
        with torch.cuda.stream(other):
            target.copy_(source)
        gemm8.scaled_mm(**product.inputs, out=out)
    torch.cuda.synchronize()
    assert_same_bits(outs, first.expand_as(outs))


def test_new_threads(device):
    """A new thread has no CUDA context, and with `out` given PyTorch makes it none."""
    products = [Product(Case(m, 200, 1000), device) for m in (1, 17, 140, 300)]
    arguments = [[product.arguments() for _ in range(10)] for product in products]
    streams.synchronize(device)
    with ThreadPoolExecutor(len(products)) as pool:
        results = list(pool.map(lambda each: [gemm8.scaled_mm(**call) for call in each], arguments))
    for product, outs in zip(products, results, strict=True):
        assert_same_bits(torch.stack(outs), product.check().expand(len(outs), -1, -1))


@pytest.mark.parametrize("m", [1, 140])
def test_the_number_of_cpu_threads_changes_no_bit(m):
    inputs = Case(m, 500, 3000).inputs(torch.device("cpu"))
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(gemm8.scaled_mm(**inputs, out_dtype=FP32))
    finally:
        torch.set_num_threads(threads)
    assert_same_bits(*results)


def test_a_gpu_that_is_not_the_current_one(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    Product(Case(16, 200, 1000), torch.device("cuda", 1)).check()
    assert torch.cuda.current_device() == gpu.index


@pytest.mark.parametrize("name", calls.NAMES)
def test_every_function_on_a_side_stream(device, name):
    call = calls.make(name, device)
    wanted = call.run_alone()
    call.reset()
    first = memory_of(call.tensors[0])
    first.fill_(POISON)
    with streams.on_side_stream(device):
        streams.delay(device)
        call.reset()
        results = call.run()
    calls.assert_same_results(results, wanted)


@pytest.mark.parametrize("name", calls.NAMES)
def test_every_function_in_a_graph(device, name):
    """There is no call to warm up with, so planning must not disturb a capture either."""
    call = calls.make(name, device)
    replay = streams.captured(call.run, device)
    for tensor in call.tensors:
        memory_of(tensor).fill_(POISON)
    if device.type == "cuda":  # the CPU would refuse poisoned offsets
        replay()
    call.reset()
    results = [result.clone() for result in replay()]
    calls.assert_same_results(results, call.run_alone())
