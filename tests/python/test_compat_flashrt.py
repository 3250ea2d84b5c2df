"""gemm8.compat.flashrt, and the folder that Hugging Face `kernels` loads."""

import inspect
import json
import runpy
from pathlib import Path

import pytest
import torch

from gemm8.compat import flashrt
from support import reference, streams
from support.compare import assert_equals, assert_same_bits, assert_within
from support.drop_ins import assert_product, refused
from support.formats import BF16, E4M3, FP16, name_of
from support.tensors import POISON, assert_guards_intact, memory_of, normal, operand, poisoned
from support.walk import is_hopper

FOLDER = Path(__file__).parents[2] / "integrations" / "flashrt-fp8-ffn"
MLPS = [name for name in flashrt.__all__ if "mlp" in name]
# (M, K, H, N): upstream's own, of which the CPU takes the first three, and one with nothing aligned.
SHAPES = [
    (16, 128, 256, 128),
    (10, 1024, 4096, 1024),
    (17, 100, 203, 51),
    (512, 1152, 4304, 1152),
    (41, 1536, 6144, 1536),
]


class Block:
    """An MLP's arguments under upstream's names, with poisoned buffers."""

    def __init__(self, device, shape=SHAPES[0], name=MLPS[0], pad_to=None):
        m, k, hidden, n = shape
        self.m, self.mode = m, "exact" if (pad_to or m) <= 16 else "precise"
        x, input_scale = operand((m, k), E4M3, "tensor", device)
        self.arguments = {"input": x, "input_scale": input_scale.view(1)}
        if name.startswith("bf16"):
            self.arguments |= {"input": normal((m, k), BF16, device), "pad_to": pad_to}
        for prefix, rows, depth in (("up", hidden, k), ("down", n, hidden)):
            weight, scale = operand((rows, depth), E4M3, "tensor", device, depth**-0.5)
            self.arguments |= {f"{prefix}_weight": weight, f"{prefix}_weight_scale": scale.view(1)}
            self.arguments[f"{prefix}_bias"] = normal((rows,), BF16, device)
        self.arguments["hidden_scale"] = torch.tensor([0.03], device=device)
        kinds = {"input_fp8": (k, E4M3), "hidden_bf16": (hidden, BF16), "hidden_fp8": (hidden, E4M3), "out": (n, BF16)}
        self.buffers = {key: poisoned((pad_to or m, width), dtype, device) for key, (width, dtype) in kinds.items()}
        self.function = getattr(flashrt, name)

    def __getitem__(self, key):
        return (self.arguments | self.buffers)[key]

    def call(self, buffers=True, **changes):
        """The functions of one layer get the up projection."""
        known = self.arguments | (self.buffers if buffers else {})
        parameters = inspect.signature(self.function).parameters
        if "weight" in parameters:
            known |= {key.removeprefix("up_"): value for key, value in known.items()}
            known |= {"output_scale": known["hidden_scale"], "out_fp8": known.get("hidden_fp8")}
            known["out"] = known.get("hidden_bf16")
        return self.function(**{key: value for key, value in (known | changes).items() if key in parameters})

    def stored_input(self):
        if self["input"].dtype == E4M3:
            return self["input"]
        assert_same_bits(self["input_fp8"][: self.m], reference.quantize(self["input"], self["input_scale"], E4M3))
        assert_equals(self["input_fp8"][self.m :], 0)
        return self["input_fp8"]

    def factors(self, prefix):
        x, scale = (self.stored_input(), "input_scale") if prefix == "up" else (self["hidden_fp8"], "hidden_scale")
        return x, self[f"{prefix}_weight"].mT, self[scale], self[f"{prefix}_weight_scale"]

    def check_hidden(self):
        assert_product(self["hidden_bf16"], BF16, *self.factors("up"), accumulate=self.mode)
        wanted = reference.Expected.within(self["hidden_bf16"].double()).plus(self["up_bias"])
        wanted = wanted.activated("gelu_tanh", self.mode).scaled(1 / self["hidden_scale"].double())
        assert_within(self["hidden_fp8"], wanted.stored_as(E4M3))


@pytest.fixture(params=SHAPES, ids=name_of)
def shape(request, device):
    if device.type == "cpu" and request.param in SHAPES[3:]:
        pytest.skip("too large for the CPU's share of the time")
    return request.param


@pytest.mark.parametrize("name", ["fp8_gemm_bf16", "fp8_linear_bias_bf16", "bf16_fp8_linear_bias_bf16"])
def test_linear_functions_round_once(device, shape, name):
    block = Block(device, shape, name, pad_to=shape[0] + 3 if name.startswith("bf16") else None)
    out = block.call()
    assert out.data_ptr() == block["hidden_bf16"].data_ptr()
    assert len(out) == block.m
    bias = block["up_bias"] if "bias" in name else None
    assert_product(block["hidden_bf16"], BF16, *block.factors("up"), bias, accumulate=block.mode)
    assert_guards_intact(block["hidden_bf16"])
    assert_same_bits(block.call(buffers=False), out)


def test_gelu_quant(device, shape):
    block = Block(device, shape, "fp8_linear_bias_gelu_quant_bf16")
    results = block.call()
    assert results[0] is block.buffers["hidden_bf16"]
    assert results[1] is block.buffers["hidden_fp8"]
    block.check_hidden()
    for pair in zip(block.call(buffers=False), results, strict=True):
        assert_same_bits(*pair)


@pytest.mark.parametrize("name", MLPS)
def test_mlps(device, shape, name):
    block = Block(device, shape, name, pad_to=shape[0] + 5 if name.startswith("bf16") else None)
    out = block.call()
    assert (out.data_ptr(), len(out)) == (block["out"].data_ptr(), block.m)
    block.check_hidden()
    x, weight, *scales = block.factors("down")
    if "v2" in name:
        assert_product(block["out"], BF16, x, weight, *scales, block["down_bias"], accumulate=block.mode)
    else:
        rounded = flashrt.fp8_gemm_bf16(x, weight.mT, *scales)
        assert_product(rounded, BF16, x, weight, *scales, accumulate=block.mode)
        wanted = (rounded.float() + block["down_bias"]).to(BF16)
        if device.type == "cpu" or is_hopper(device):
            assert_same_bits(block["out"], wanted)
        else:  # cuBLASLt may sum the plain product in another order. A single rounding would move a quarter of them.
            assert (block["out"] != wanted).float().mean() < 1e-3
            assert_equals(block["out"], wanted, 2.0**-7 * (rounded.abs() + wanted.abs()).double())
    for key in ("hidden_bf16", "hidden_fp8", "out"):
        assert_guards_intact(block[key])
    assert_same_bits(block.call(buffers=False), out)


def test_padding_is_zeros_that_the_fp8_function_takes_alike(device):
    block = Block(device, (51, 128, 256, 128), "bf16_fp8_gelu_mlp_bf16", pad_to=64)
    input_fp8 = torch.full((64, 128), torch.nan, device=device).to(E4M3)
    out = block.call(buffers=False, input_fp8=input_fp8)
    assert_equals(input_fp8[51:], 0)
    block.function = flashrt.fp8_gelu_mlp_bf16
    assert_same_bits(block.call(buffers=False, input=input_fp8)[:51], out)


def test_in_a_graph_and_compiled(device):
    block = Block(device, name="bf16_fp8_gelu_mlp_bf16", pad_to=64)
    wanted = block.call(buffers=False)
    assert_same_bits(streams.captured(block.call, device)(), wanted)
    for buffer in block.buffers.values():
        memory_of(buffer).fill_(POISON)
    compiled = torch.compile(block.function, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(**block.arguments, **block.buffers), wanted)
    block.check_hidden()


FAULTS = {
    "input": (lambda good: good.to(E4M3), "input is torch.float8_e4m3fn. Use torch.bfloat16"),
    "pad_to": (lambda good: 15, r"pad_to is 15, but input is \[16, 128\]"),
    "up_weight": (lambda good: good[:, :64], r"up_weight has shape \[256, 64\]. Use \[256, 128\]"),
    "down_weight": (lambda good: good.to(BF16), "down_weight is torch.bfloat16"),
    "down_bias": (lambda good: good[1:], r"down_bias has shape \[127\]. Use \[128\]"),
    "hidden_scale": (lambda good: good.repeat(2), r"hidden_scale has shape \[2\]. Use one element"),
    "down_weight_scale": (lambda good: good.to("meta"), "down_weight_scale is on meta"),
    "input_scale": (lambda good: 0.5, "input_scale has type float"),
    "hidden_fp8": (lambda good: good[:16], r"hidden_fp8 has shape \[16, 256\]. Use \[20, 256\]"),
    "out": (lambda good: good.to(FP16), "out is torch.float16"),
}


@pytest.mark.parametrize("argument", FAULTS)
def test_a_fault_in_any_step_is_refused_before_the_first_writes(device, argument):
    block, (spoil, message) = Block(device, name="bf16_fp8_gelu_mlp_v2_bf16", pad_to=20), FAULTS[argument]
    with refused(f"^gemm8.compat.flashrt.bf16_fp8_gelu_mlp_v2_bf16: {message}"):
        block.call(**{argument: spoil((block.arguments | block.buffers)[argument])})
    assert all((memory_of(buffer) == POISON).all() for buffer in block.buffers.values())


def test_the_folder_holds_every_function():
    build = FOLDER / "build" / "torch-cuda"
    module = runpy.run_path(str(build / "__init__.py"))
    assert all(module[name] is getattr(flashrt, name) for name in flashrt.__all__)
    metadata = json.loads((build / "metadata.json").read_bytes())
    assert metadata.keys() == {"name", "id", "version", "license", "python-depends", "backend"}


@pytest.mark.skipif(torch.version.cuda is None, reason="the folder is for PyTorch's CUDA builds")
def test_kernels_loads_the_folder():
    kernel = pytest.importorskip("kernels").get_local_kernel(FOLDER)
    assert kernel.fp8_gelu_mlp_bf16 is flashrt.fp8_gelu_mlp_bf16
