"""Quantisation against a device copy that moves as many bytes, so that the ratio of times is that of bandwidths."""

from dataclasses import dataclass
from typing import Literal

import torch

import gemm8
from gemm8._bench.contest import Contender, Contest, h100_floor
from gemm8._bench.reference import Reference, sample
from gemm8._timing import data

_E4M3_TOLERANCE = 2**-5  # Rounding normal data to e4m3 costs 0.027.
_STATIC_SCALE = 8 / 448  # Normal data stays below 8.


@dataclass(frozen=True)
class QuantizeCase:
    rows: int
    columns: int
    scaling: Literal["row", "group", "block", "static"]

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.columns} bf16 {self.scaling}"

    def contest(self, device: torch.device) -> Contest:
        x = data.normal(self.rows, self.columns, device=device)
        inputs = data.rotation(x, data.copies_needed(x))
        static_scale = torch.full((1, 1), _STATIC_SCALE, device=device)

        def quantize(copy: int) -> gemm8.Quantized:
            if self.scaling == "static":
                return gemm8.quantize(inputs[copy], "tensor", scale=static_scale)
            return gemm8.quantize(inputs[copy], self.scaling)

        result = quantize(0)
        moved = x.nbytes + result.data.nbytes + result.scale.nbytes
        copied_rows = round(moved / 2 / x[0].nbytes)
        sources = [each[:copied_rows] for each in inputs]
        copied = Reference(sample(sources[0]), tolerance=0)
        peers = {
            "memcpy": Contender(lambda copy: sources[copy].clone(), copied),
            "copy kernel": Contender(lambda copy: sources[copy] * 1, copied),
        }
        ours = {"default": Contender(quantize, Reference(sample(x), _E4M3_TOLERANCE))}
        return Contest(ours, lambda: peers, copies=len(inputs), floor_us=h100_floor(moved))
