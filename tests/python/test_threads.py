"""Eight threads on eight streams. `--soak-seconds 30` keeps them going."""

import ctypes
import gc
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gemm8
from support import calls, streams
from support.formats import BF16, FP32, INT8, bits
from support.products import Case

THREADS = 8
WARM_UP_ROUNDS = 3
SLACK_BYTES = 4 * 2**20  # what allocators may keep. A long run makes hundreds of thousands of calls.
LARGEST_PYTHON_BLOCK = 512


def mixed_calls(device):
    """Every function at several token counts. A GPU also gets products long enough to overlap one another."""
    counts = (1, 40, 300) if device.type == "cuda" else (1, 20)
    mixed = {
        f"{name} of {m} tokens": calls.make(name, device, min(m, 9) if "long" in name else m)
        for m in counts
        for name in calls.NAMES
    }
    kinds = [{}, {"scalings": ("group", "block")}, {"types": (BF16, INT8)}, {"activation": "swiglu"}]
    shapes = [(1, 4096, 4096), (16, 256, 16_384), (200, 2048, 4096), (1500, 2048, 1024)]
    for case in [Case(*shape, **kind) for shape in shapes for kind in kinds if device.type == "cuda"]:
        mixed[str(case)] = calls.Call(gemm8.scaled_mm, **case.inputs(device), out_dtype=FP32)
    return mixed


class Worker:
    """One thread's calls and stream. It compares on the device, so the host waits only once a round."""

    def __init__(self, named_calls, device):
        self.names, self.calls = zip(*named_calls, strict=True)
        self.serial = [call.run_alone() for call in self.calls]
        self.differed = torch.zeros(len(self.calls), dtype=torch.bool, device=device)
        self.stream = streams.new_stream(device)

    def run(self, rounds, seconds=0):
        end, done = time.monotonic() + seconds, 0
        while done < rounds or time.monotonic() < end:
            with torch.cuda.stream(self.stream):
                self._round()
            if self.stream is not None:
                self.stream.synchronize()
            done += 1
        return done * len(self.calls)

    def _round(self):
        for call in self.calls:
            if call.written:
                call.reset()
        results = [call.run() for call in self.calls]
        for differed, got, wanted in zip(self.differed, results, self.serial, strict=True):
            for part, wanted_part in zip(got, wanted, strict=True):
                differed |= (bits(part) != bits(wanted_part)).any()

    def failures(self):
        return [name for name, differed in zip(self.names, self.differed.tolist(), strict=True) if differed]


class MallocInfo(ctypes.Structure):
    NAMES = ("arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost")
    _fields_ = tuple((name, ctypes.c_size_t) for name in NAMES)


def malloc_bytes():
    """Unlike the resident size, this leaves out what was freed and is only kept for reuse."""
    ask = ctypes.CDLL(None).mallinfo2
    ask.restype = MallocInfo
    info = ask()
    return info.uordblks + info.hblkhd


def memory_in_use(device, alone):
    gc.collect()
    used = {"malloc": malloc_bytes(), "Python": sys.getallocatedblocks() * LARGEST_PYTHON_BLOCK}
    if device.type == "cuda":
        used |= {"tensors": torch.cuda.memory_allocated(), "PyTorch's cache": torch.cuda.memory_reserved()}
        if alone:  # the driver counts other processes too
            free, total = torch.cuda.mem_get_info()
            used["driver"] = total - free
    return used


@pytest.mark.slow
def test_eight_threads_give_the_serial_bits_in_flat_memory(device, request):
    mixed = list(mixed_calls(device).items())
    workers = [Worker(mixed[index::THREADS], device) for index in range(THREADS)]
    alone = not hasattr(request.config, "workerinput")
    streams.synchronize(device)
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(lambda worker: worker.run(WARM_UP_ROUNDS), workers))
        before = memory_in_use(device, alone)
        count = sum(pool.map(lambda worker: worker.run(5, request.config.getoption("--soak-seconds")), workers))
        growth = {name: used - before[name] for name, used in memory_in_use(device, alone).items()}
    print(f"{count} calls; growth in bytes: {growth}")
    assert [name for worker in workers for name in worker.failures()] == []
    assert max(growth.values()) <= SLACK_BYTES, growth
    assert growth.get("tensors", 0) <= 0, growth
