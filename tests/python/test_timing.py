"""How candidates take turns under the benchmarks' clock, and which of them wins."""

import itertools
import types

import pytest
import torch

from gemm8._timing import timing

CPU = torch.device("cpu")


class TestTiming:
    @pytest.fixture
    def calls(self, monkeypatch):
        """A log of (name, copy), and a maker of candidates that advance a simulated clock."""
        log, now = [], [0.0]
        monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))

        def candidate(name, microseconds):
            def call(copy):
                log.append((name, copy))
                now[0] += next(microseconds) / 1e6

            return call

        return log, candidate

    def test_gives_the_median_per_call(self, calls):
        _, candidate = calls
        stalls = itertools.cycle([20] * 1999 + [10**6])
        times = timing.compare({"a": candidate("a", stalls), "b": candidate("b", itertools.repeat(9000))}, CPU)
        assert times == pytest.approx({"a": 20, "b": 9000})

    def test_rotates_the_copies_and_shuffles_turns_of_4_ms(self, calls):
        log, candidate = calls
        timing.compare({name: candidate(name, itertools.repeat(50)) for name in "abc"}, CPU, copies=5)
        assert [copy for _, copy in log] == [0, 1, 2, 3, 4] * (len(log) // 5)
        calls_per_turn = 4000 // 50
        turns = [name for name, _ in log[-40 * 3 * calls_per_turn :: calls_per_turn]]
        rounds = {tuple(turns[start : start + 3]) for start in range(0, len(turns), 3)}
        assert len(rounds) > 1
        assert rounds <= set(itertools.permutations("abc"))

    def test_picks_the_fastest(self, calls):
        _, candidate = calls
        candidates = {f"{us} us": candidate(us, itertools.repeat(us)) for us in (90, 70, 41, 40, 80, 42)}
        assert timing.fastest(candidates, CPU) == "40 us"

    def test_picks_the_fastest_though_one_of_its_rounds_is_disturbed(self, calls):
        _, candidate = calls
        candidates = {f"{us} us": candidate(us, itertools.repeat(us)) for us in (900, 700, 800)}
        # Each call fills a turn. Two of them find the turn's length, and the third is the first round.
        candidates["600 us"] = candidate(600, itertools.chain([600, 600, 5000], itertools.repeat(600)))
        assert timing.fastest(candidates, CPU) == "600 us"

    def test_replays_every_copy_and_survives_a_failed_candidate(self, device):
        counts = torch.zeros(3, device=device)

        def fails_on_the_last_copy(copy):
            return torch.ones(2, device=device) + torch.ones(2 + copy // 2, device=device)

        with pytest.raises(RuntimeError, match="size of tensor"), torch.inference_mode():
            timing.compare({"broken": fails_on_the_last_copy}, device, copies=3)
        times = timing.compare({"count": lambda copy: counts[copy].add_(1)}, device, copies=3, rounds=2)
        assert times["count"] > 0
        assert counts[1] == counts[2] >= 4
