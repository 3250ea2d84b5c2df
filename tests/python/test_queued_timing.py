"""The tuner's clock, on a simulated GPU whose kernels are shorter than their launches."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from gemm8._timing import queued

MICROSECOND = 1e-6


class Machine:
    """A host and one stream, each with its own time. Queued work starts once both have got to it."""

    def __init__(self, launch_seconds, stall_seconds=0.0, blocking=False):
        self.launch_seconds, self.stall_seconds, self.blocking = launch_seconds, stall_seconds, blocking
        self.host = self.gpu = self.longest_hold = 0.0
        self.most_calls = 0

    def queue(self, seconds):
        self.host += self.launch_seconds
        self.gpu = max(self.gpu, self.host) + seconds
        if self.blocking:
            self.synchronize()

    def synchronize(self):
        self.host = max(self.host, self.gpu)

    def sleep(self, cycles):
        self.longest_hold = max(self.longest_hold, cycles / 1.7e9)
        self.queue(cycles / 1.7e9)
        self.host += self.stall_seconds  # Another thread has the GIL.

    def kernel(self, microseconds):
        def launch(calls):
            self.most_calls = max(self.most_calls, calls)
            self.host += self.stall_seconds
            for _ in range(calls):
                self.queue(microseconds * MICROSECOND)

        return launch

    def event(self, enable_timing):
        def record():
            self.queue(0)
            event.time = self.gpu

        event = SimpleNamespace(record=record, synchronize=self.synchronize, query=lambda: event.time <= self.host)
        event.elapsed_time = lambda end: (end.time - event.time) * 1e3
        return event

    def compare(self, monkeypatch, **microseconds):
        monkeypatch.setattr(torch.cuda, "_sleep", self.sleep)
        monkeypatch.setattr(torch.cuda, "Event", self.event)
        monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: self)
        monkeypatch.setattr(queued, "_own_stream", lambda device: self)
        kernels = {name: self.kernel(each) for name, each in microseconds.items()}
        return queued.compare(kernels, torch.device("cuda", 0), 5, 0.8e-3)


@pytest.mark.parametrize(("launch", "stall"), [(2, 0), (5, 0), (40, 0), (5, 10_000)])
@pytest.mark.parametrize("microseconds", [3, 50, 5000])
def test_the_times_are_the_kernels_own(monkeypatch, launch, stall, microseconds):
    machine = Machine(launch * MICROSECOND, stall * MICROSECOND)
    wanted = {"default": microseconds, "faster": 0.97 * microseconds, "slower": 1.03 * microseconds}
    assert machine.compare(monkeypatch, **wanted) == pytest.approx(wanted)
    assert machine.most_calls <= 128


def test_it_gives_up_soon_where_nothing_can_be_queued(monkeypatch):
    machine = Machine(5 * MICROSECOND, blocking=True)
    with pytest.raises(queued.DisturbedError):
        machine.compare(monkeypatch, default=3)
    assert machine.longest_hold < 0.05
    assert machine.host < 1
