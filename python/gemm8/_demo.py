"""`gemm8 demo`: the error and speed of FP8 beside bf16, for each shape of layer in a model."""

from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from gemm8 import Error, explain, linear, quantize
from gemm8._checkpoints.wide_layers import Layer, find_layers
from gemm8._ops import planner
from gemm8._timing import timing

_GPT2 = "openai-community/gpt2"
_TOKENS = {"cpu": (1, 16, 128), "cuda": (1, 16, 256, 4096)}
_ROUNDS = {"cpu": 5, "cuda": 20}
# A GPU's cache would hold one small layer, though never a whole model, so its calls take turns among copies.
_ROTATED_BYTES = {"cpu": 0, "cuda": 256 << 20}
_MOST_COPIES = 512

_COLUMNS = "{:>6}  {:>10}  {:>9}  {:>9}  {:>9}  {:>8}  {}"


def run(model: Path | None) -> int:
    by_shape: dict[tuple[int, int], list[Layer]] = {}
    for layer in find_layers(model or _download_gpt2()):
        by_shape.setdefault(layer.shape, []).append(layer)

    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    backend = next(each for each in planner.backends() if each.name in (str(device), device.type))
    if not backend.available:
        raise Error(
            f"PyTorch has a GPU that gemm8 cannot use: {backend.detail}. Set CUDA_VISIBLE_DEVICES= for the CPU."
        )
    print(f"{model or _GPT2} on {device} ({backend.detail})")
    print("FP8 is gemm8.linear with e4m3 and row scales. Its time includes quantising the input.")
    print("Inputs are random. Errors are relative to float64 on the original weights.")

    torch.manual_seed(0)
    for (n, k), layers in by_shape.items():
        others = f" and {len(layers) - 1} more" if len(layers) > 1 else ""
        print(f"\nN = {n}, K = {k}: {layers[0].name}{others}")
        print(_COLUMNS.format("tokens", "bf16 error", "FP8 error", "bf16 us", "FP8 us", "speed-up", "kernel"))
        for row in _measure(layers[0].load().to(device)):
            print(row, flush=True)
    return 0


def _download_gpt2() -> Path:
    from huggingface_hub import hf_hub_download  # slow to import

    try:
        return Path(hf_hub_download(_GPT2, "model.safetensors"))
    except Exception as error:  # Its failures share no base class, and change with its HTTP client.
        raise Error(f"cannot download {_GPT2}: {error}\nName a local safetensors file instead.") from error


def _measure(original: Tensor) -> Iterator[str]:
    device = original.device
    weight = original.bfloat16()
    copies = min(_MOST_COPIES, _ROTATED_BYTES[device.type] // weight.numel() + 1)
    wide = [weight.clone() for _ in range(copies)]
    narrow = [quantize(weight) for _ in range(copies)]

    def row(tokens: int) -> str:
        x = torch.randn(tokens, weight.shape[1], dtype=torch.bfloat16, device=device)
        calls: dict[str, Callable[[int], Tensor]] = {
            "bf16": lambda copy: torch.nn.functional.linear(x, wide[copy]),
            "fp8": lambda copy: linear(x, narrow[copy]),
        }
        exact = x.double() @ original.double().mT
        errors = [f"{((call(0).double() - exact).norm() / exact.norm()).item():.2%}" for call in calls.values()]
        times = timing.compare(calls, device, copies=copies, rounds=_ROUNDS[device.type])
        plan = explain(quantize(x), narrow[0].mT)
        kernel = max((name for name in planner.kernel_names(device) if name in plan), key=len)
        speed_up = f"{times['bf16'] / times['fp8']:.2f}x"
        return _COLUMNS.format(tokens, *errors, f"{times['bf16']:.1f}", f"{times['fp8']:.1f}", speed_up, kernel)

    return map(row, _TOKENS[device.type])
