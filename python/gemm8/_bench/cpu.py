"""Products on the CPU, against PyTorch on the same threads.

One call can take seconds, so a turn cannot pass over all the copies of a weight. Each call takes the next copy instead.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

import gemm8
from gemm8._bench.contest import Contender, Contest
from gemm8._bench.operands import DTYPES, TOLERANCE
from gemm8._bench.reference import Reference, activate, real, sample
from gemm8._ops.operands import Operand
from gemm8._timing import data, timing

_TYPE_PAIRS = (("e4m3", "e4m3"), ("int8", "int8"), ("bf16", "int8"), ("bf16", "e4m3"))
_PEER_TYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
# Float64 over a whole weight would take longer than the timing. A prime meets every place in a kernel's tile.
_CHECKED = slice(None, None, 31)
_HEAT_SHAPE = (512, 1024)
_HOPELESS = 2  # times the faster type's time in the heat
_ONE_TOKEN_CALLS_PER_TURN = 8
_SUMMED_ROW = 1024


class _ColumnReference(Reference):
    def check(self, name: str, result: Operand) -> None:
        assert isinstance(result, Tensor)
        super().check(name, result[:, _CHECKED])


class _ColdWeight:
    """A weight [N, K] that comes from memory in every call."""

    def __init__(self, weight: Operand) -> None:
        self._copies = _endless_rotation(weight)
        if isinstance(weight, Tensor):
            self._checked = real(weight[_CHECKED])
        else:
            self._checked = real(gemm8.Quantized(weight.data[_CHECKED], weight.scale[_CHECKED]))

    def take(self) -> Operand:
        return next(self._copies)

    def checked_product(self, x: Operand) -> Tensor:
        return sample(x) @ self._checked.mT

    def contender(self, multiply: Callable[..., Tensor], x: Operand) -> Contender:
        reference = _ColumnReference(self.checked_product(x), TOLERANCE)
        return Contender(lambda _: multiply(x, self.take()), reference)


def _endless_rotation(operand: Operand) -> Iterator[Operand]:
    return itertools.cycle(data.rotation(operand, data.copies_needed(operand)))


def _scaled_mm(a: Operand, weight: Operand) -> Tensor:
    return gemm8.scaled_mm(a, weight.mT)


def _kernel(a: Operand, weight: _ColdWeight) -> str:
    return str(gemm8.explain(a, weight.take().mT)).split()[0]


@dataclass(frozen=True)
class CpuCase:
    """Each pair of types is a variant, and the peer is the faster of PyTorch's bf16 and fp32."""

    m: int
    n: int
    k: int

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    def contest(self, device: torch.device) -> Contest:
        x, weight = self._inputs(device)
        weights = {name: _ColdWeight(gemm8.quantize(weight, dtype=DTYPES[name])) for name in ("e4m3", "int8")}
        inputs: dict[str, Operand] = {name: gemm8.quantize(x, dtype=DTYPES[name]) for name in weights}
        inputs["bf16"] = x
        ours = {f"{a}*{b}": weights[b].contender(_scaled_mm, inputs[a]) for a, b in _TYPE_PAIRS}
        kernels = dict.fromkeys(_kernel(inputs[a], weights[b]) for a, b in _TYPE_PAIRS)
        return Contest(ours, lambda: self._peers(x, weight), self._calls_per_turn, kernel=", ".join(kernels))

    @property
    def _calls_per_turn(self) -> int:
        return _ONE_TOKEN_CALLS_PER_TURN if self.m == 1 else 1

    def _inputs(self, device: torch.device) -> tuple[Tensor, Tensor]:
        # PyTorch draws fp32 several times as fast as bf16.
        weight = torch.randn(self.n, self.k, device=device).mul_(self.k**-0.5)
        return data.normal(self.m, self.k, device=device), weight

    def _peers(self, x: Tensor, weight: Tensor) -> dict[str, Contender]:
        peers = {}
        for name, dtype in _hopeful_types(x, weight).items():
            cold = _ColdWeight(weight.to(dtype))
            peers[f"PyTorch {name}"] = cold.contender(functional.linear, x.to(dtype))
            if self.m > 1:  # BLAS may prefer the operands the other way round
                peers[f"PyTorch {name}, swapped"] = cold.contender(lambda a, w: (w @ a.mT).mT, x.to(dtype))
        return peers


def _hopeful_types(x: Tensor, weight: Tensor) -> dict[str, torch.dtype]:
    """Without instructions for bf16, PyTorch takes minutes over these products. A heat on a corner of one shows it."""
    if len(x) == 1:  # memory decides, and the corner would stay in cache
        return _PEER_TYPES
    n, k = _HEAT_SHAPE

    def corner(dtype: torch.dtype) -> timing.Call:
        operands = [each.to(dtype).contiguous() for each in (x[:, :k], weight[:n, :k])]
        return lambda _: functional.linear(*operands)

    times = timing.compare({name: corner(dtype) for name, dtype in _PEER_TYPES.items()}, x.device, rounds=3)
    return {name: dtype for name, dtype in _PEER_TYPES.items() if times[name] < _HOPELESS * min(times.values())}


class CpuStreamCase(CpuCase):
    """The peer reads as many bytes as the weight has, so that the ratio of times is that of rates."""

    def _peers(self, x: Tensor, weight: Tensor) -> dict[str, Contender]:
        buffer = torch.rand(weight.numel() // torch.float32.itemsize // _SUMMED_ROW, _SUMMED_ROW, device=x.device)
        copies, ones = _endless_rotation(buffer), buffer.new_ones(_SUMMED_ROW)

        def contender(read: Callable[..., Tensor], wanted: Tensor) -> Contender:
            return Contender(lambda _: read(next(copies)).view(1, 1), Reference(wanted.view(1, 1), tolerance=1e-5))

        exact = buffer.double()
        return {
            "torch.sum": contender(torch.sum, exact.sum()),
            "sum by BLAS": contender(lambda copy: copy.mv(ones).sum(), exact.sum()),
            # It has less to do than a sum. Positive floats order as their bits do.
            "integer maximum": contender(lambda copy: copy.view(torch.int32).amax().view(torch.float32), exact.amax()),
        }


@dataclass(frozen=True)
class CpuLinearCase(CpuCase):
    """A layer that quantises its input, multiplies, and adds a bias and GELU. The peer is its product alone."""

    type_name: str

    @property
    def name(self) -> str:
        return f"{super().name} {self.type_name}"

    def contest(self, device: torch.device) -> Contest:
        x, values = self._inputs(device)
        quantize = functools.partial(gemm8.quantize, dtype=DTYPES[self.type_name])
        a, weight, bias = quantize(x), _ColdWeight(quantize(values)), data.normal(self.n, device=device)
        reference = _ColumnReference(activate(weight.checked_product(a) + bias[_CHECKED], "gelu"), TOLERANCE)
        layer = Contender(lambda _: gemm8.linear(x, weight.take(), bias, activation="gelu"), reference)
        peers = {"gemm8.scaled_mm": weight.contender(_scaled_mm, a)}
        return Contest({"default": layer}, lambda: peers, self._calls_per_turn, kernel=_kernel(a, weight))
