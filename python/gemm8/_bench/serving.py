"""The suite `vllm`: a stock engine and one with the plugin, which take turns on one GPU."""

import importlib.metadata
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from gemm8._bench.contest import Result, Times
from gemm8._bench.report import Report
from gemm8._error import Error
from gemm8._vllm import VARIABLE

VLLM_SUITE = "vllm"
_PROGRAM = "gemm8._bench.serving_engine"
_ROUNDS = 5
_BATCHES, _PREFILLS = (1, 8, 32, 96, 200), (700, 4000)
_WORK = [*(("decode", batch) for batch in _BATCHES), *(("prefill", tokens) for tokens in _PREFILLS)]

_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_DEEP_GEMM_WARMUP": "skip",  # It compiles for every token count, and the suite warms up those that it times.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
# Only the batches that are timed get CUDA graphs, which shortens the start. By default too, no prefill here gets one.
OPTIONS: dict[str, Any] = {
    "compilation_config": {"cudagraph_capture_sizes": _BATCHES},
    "enable_prefix_caching": False,
    "gpu_memory_utilization": 0.15,
    "kv_cache_memory_bytes": 5 * 2**29,
    "max_model_len": 4096,
    "max_num_batched_tokens": 4096,
    "max_num_seqs": max(_BATCHES),
}


@dataclass(frozen=True)
class Model:
    title: str
    config: dict[str, Any]


_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
_COMMON = {"dtype": "bfloat16", "head_dim": 128, "max_position_embeddings": 8192, "num_attention_heads": 32}


def _llama(layout: str, weights: dict[str, Any], inputs: dict[str, Any] | None) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": {**weights, "dynamic": False}, "input_activations": inputs}
    return {
        **_COMMON,
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "format": layout,
            "ignore": ["lm_head"],
            "config_groups": {"all": group},
        },
    }


MODELS = [
    Model(
        "Llama-3.1-8B's shape in FP8 with row scales",
        _llama("float-quantized", {**_FP8, "strategy": "channel"}, {**_FP8, "strategy": "token", "dynamic": True}),
    ),
    Model("Llama-3.1-8B's shape in int4 with groups of 128", _llama("pack-quantized", _INT4, None)),
    Model(
        "12 of Qwen3-30B-A3B's 48 layers in FP8 with block scales",
        {
            **_COMMON,
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "hidden_size": 2048,
            "moe_intermediate_size": 768,
            "norm_topk_prob": True,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "num_hidden_layers": 12,
            "num_key_value_heads": 4,
            "vocab_size": 151936,
            "quantization_config": {
                "quant_method": "fp8",
                "activation_scheme": "dynamic",
                "weight_block_size": [128, 128],
                "modules_to_not_convert": ["lm_head", *(f"model.layers.{index}.mlp.gate" for index in range(12))],
            },
        },
    ),
]


class Server:
    """A process with an engine. It starts at once, and only a question waits for it."""

    def __init__(self, model: Model, has_plugin: bool, stack: ExitStack) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gemm8-vllm-")))
        (folder / "config.json").write_text(json.dumps(model.config))
        self._name = "the engine with the plugin" if has_plugin else "the stock engine"
        self._log = folder / "log"
        self._process = subprocess.Popen(
            [sys.executable, "-m", _PROGRAM, folder, json.dumps(OPTIONS)],
            env={**os.environ, **_ENVIRONMENT, VARIABLE: str(int(has_plugin))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stack.enter_context(self._log.open("w")),
            bufsize=0,
        )
        stack.enter_context(self._process)
        stack.callback(self._process.kill)

    def ask(self, work: str, size: int) -> None:
        assert self._process.stdin
        try:
            self._process.stdin.write(f"{work} {size}\n".encode())
        except BrokenPipeError:
            self._fail()

    def microseconds(self) -> float:
        assert self._process.stdout
        return 1e6 * float(self._process.stdout.readline() or self._fail())

    def check_plugin(self) -> None:
        line = re.search(r"\] (gemm8 .*)", self._log.read_text())
        if line is None:
            raise Error("vLLM did not load the plugin. Install gemm8 beside it, and leave VLLM_PLUGINS unset.")
        if " took " not in line[1] or "took no layer" in line[1]:
            raise Error(line[1])
        print(line[1], file=sys.stderr)

    def _fail(self) -> Any:
        raise Error(f"{self._name} ended. The end of its log:\n{self._log.read_text()[-6000:]}")


def reports(rounds: int | None, models: Sequence[Model] = MODELS) -> Iterator[Report]:
    try:
        peer = f"vLLM {importlib.metadata.version('vllm')}"
    except importlib.metadata.PackageNotFoundError:
        raise Error("the suite vllm needs vLLM. Install it beside gemm8.") from None
    for model in models:
        with ExitStack() as stack:  # One pair at a time takes about 25 GB of the GPU.
            pair = Server(model, True, stack), Server(model, False, stack)
            failure = _warm_up(*pair)
            results = [Result("start", error=failure)] if failure else _compare(*pair, rounds or _ROUNDS, peer)
        yield Report(VLLM_SUITE, f"{model.title}, against stock vLLM", False, rounds or _ROUNDS, results)


def _warm_up(ours: Server, stock: Server) -> str | None:
    """Returns why it failed, if it did."""
    try:
        for work in _WORK:
            for server in (ours, stock):
                server.ask(*work)
        for server in (ours, stock):
            for _ in _WORK:
                server.microseconds()
        ours.check_plugin()
    except Error as error:
        return str(error)
    return None


def _compare(ours: Server, stock: Server, rounds: int, peer: str) -> list[Result]:
    results = []
    for work, size in tqdm(_WORK, desc=VLLM_SUITE, unit="shape", leave=False):
        times: dict[Server, list[float]] = {ours: [], stock: []}
        for turn in range(rounds):
            for server in (ours, stock) if turn % 2 else (stock, ours):
                server.ask(work, size)
                times[server].append(server.microseconds())
        medians = Times(statistics.median(times[ours]), statistics.median(times[stock]))
        name = f"a step of batch {size}" if work == "decode" else f"a prefill of {size}"
        results.append(Result(name, {"plugin": medians}, peer=peer))
    return results
