"""One vLLM engine for `gemm8 bench vllm`. It is a program, since vLLM loads its plugins once for a process."""

import importlib
import json
import os
import random
import statistics
import sys
import time
import zlib
from typing import Any

import torch

_PROMPT = 16  # tokens before decoding
_SHORT, _LONG = 8, 56  # new tokens; their difference leaves out the prefill and the requests' own cost
_PREFILLS = 5
_FP8_SPREAD, _INT4_SPREAD = 100.0, 4.6


class Engine:
    def __init__(self, folder: str, options: dict[str, Any]) -> None:
        self._vllm: Any = importlib.import_module("vllm")
        self._llm = self._vllm.LLM(folder, load_format="dummy", skip_tokenizer_init=True, **options)
        self._llm.apply_model(_fill)
        self._vocabulary = self._llm.model_config.get_vocab_size()

    def decode(self, batch: int) -> float:
        """The seconds of one step."""
        prompts = self._prompts(batch, _PROMPT)
        return (self._generate(prompts, _LONG) - self._generate(prompts, _SHORT)) / (_LONG - _SHORT)

    def prefill(self, tokens: int) -> float:
        """The seconds to the first new token."""
        prompts = self._prompts(1, tokens)
        return statistics.median(self._generate(prompts, 1) for _ in range(_PREFILLS))

    def _prompts(self, count: int, length: int) -> list[dict[str, list[int]]]:
        draw = random.Random(0)
        return [{"prompt_token_ids": draw.choices(range(self._vocabulary), k=length)} for _ in range(count)]

    def _generate(self, prompts: list[dict[str, list[int]]], new_tokens: int) -> float:
        sampling = self._vllm.SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        self._llm.generate(prompts, sampling, use_tqdm=False)
        return time.perf_counter() - start


def _fill(model: torch.nn.Module) -> None:
    """vLLM's dummy FP8 weights are nearly all zero, which spares power and sends every token to the same experts."""
    spread = _INT4_SPREAD if any("packed" in name for name, _ in model.named_parameters()) else _FP8_SPREAD
    for name, parameter in model.named_parameters():
        torch.manual_seed(zlib.crc32(name.encode()))
        values = parameter.data
        if "scale" in name:
            values.fill_(1 / spread / 64 if "weight_scale" in name else 1)
        elif values.dim() == 1:
            values.fill_(1)
        elif "packed" in name:
            values.as_strided((values.numel(),), (1,)).view(torch.uint8).random_(256)
        elif values.element_size() == 1:
            values.copy_(torch.randn_like(values, dtype=torch.bfloat16).mul_(_FP8_SPREAD).clamp_(-448, 448))
        else:
            values.normal_(std=1 if "embed" in name else values.shape[-1] ** -0.5)
    torch.accelerator.synchronize()


def main(folder: str, options: str) -> None:
    """Answers each line of the input, such as `decode 8`, with a time."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # vLLM logs to the standard output.
    engine = Engine(folder, json.loads(options))
    for line in sys.stdin:
        work, size = line.split()
        print(getattr(engine, work)(int(size)), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
