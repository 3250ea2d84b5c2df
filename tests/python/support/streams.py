"""Side streams and graphs. On the CPU, where every call has finished when it returns, these are plain calls."""

from contextlib import contextmanager

import torch

DELAY_CYCLES = 500_000  # long enough for the host to queue the calls that follow


def synchronize(device):
    if device.type == "cuda":
        torch.cuda.synchronize()


def delay(device):
    if device.type == "cuda":
        torch.cuda._sleep(DELAY_CYCLES)


def new_stream(device):
    return torch.cuda.Stream() if device.type == "cuda" else None


@contextmanager
def on_side_stream(device):
    synchronize(device)
    with torch.cuda.stream(new_stream(device)):
        yield
    synchronize(device)


def captured(call, device):
    """Records `call` without running it. The function returned runs it, and gives its result."""
    if device.type != "cuda":
        return call
    graph = torch.cuda.CUDAGraph()
    with on_side_stream(device):  # torch.cuda.graph would also empty the allocator's cache, which is slow
        graph.capture_begin()
        try:
            result = call()
        finally:
            graph.capture_end()

    def replay():
        graph.replay()
        torch.cuda.synchronize()
        return result

    return replay
