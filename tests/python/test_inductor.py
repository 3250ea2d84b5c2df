"""What Inductor launches round converted layers: nothing where a block is fused, or one kernel between products."""

import re

import pytest
import torch
from torch._inductor import config
from torch._inductor.utils import run_and_get_code
from torch.nn import functional as F

import tiny_models as tiny
from gemm8._modules import promise
from support.formats import BF16
from test_fusion_effects import own_class
from test_fusion_patterns import WIDTH, Applying, a_whole_mlp, fused_and_unfused, tokens

pytestmark = pytest.mark.slow


def joined_layers_with_biases(self, x):
    h = self.norm(x)
    q, k = self.a(h), self.b(h)
    return self.c(q) + k


def a_norm_after_its_branch(self, x):
    return self.norm(x + self.b(F.gelu(self.a(x))))


def a_condition_for_each_input(self, x):
    scale, shift = self.double_width(x[:, :1]).chunk(2, -1)
    return x + scale * self.b(F.gelu(self.a(F.layer_norm(x, (WIDTH,)) * (1 + scale) + shift)))


# The block, whether it is fused, its products, and the kernels that Inductor may add.
CASES = {
    "a fused MLP": (a_whole_mlp, True, 1, 0),
    "joined layers": (joined_layers_with_biases, True, 2, 0),
    "a norm after its branch": (a_norm_after_its_branch, True, 1, 1),
    "a condition for each input": (a_condition_for_each_input, True, 2, 2),
    "an unfused MLP": (a_whole_mlp, False, 2, 3),
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    with torch.no_grad(), config.patch(fx_graph_cache=False, compile_threads=1):
        yield


def block(function, fuse, device):
    fused, unfused = fused_and_unfused(own_class(Applying)(function).to(BF16), device)
    return fused if fuse else unfused


def assert_close(actual, wanted):
    assert (actual - wanted).float().norm() <= tiny.TWIN_TOLERANCE * wanted.float().norm()


@pytest.mark.parametrize("case", CASES)
def test_no_extra_pass_over_memory(device, case):
    function, fuse, products, kernels = CASES[case]
    if kernels and device.type == "cpu":
        pytest.skip("the CPU's kernels take a C++ compiler a long time")
    model, x = block(function, fuse, device), tokens(device, BF16)
    out, [code] = run_and_get_code(torch.compile(model, fullgraph=True), x)
    assert_close(out, model(x))
    body = code[code.index("def call(") :]
    assert re.findall(r"\b(torch\.ops\.\w+|extern_kernels)\.[\w.]+\(", body) == ["torch.ops.gemm8"] * products
    assert len(re.findall(r"\b(triton_\w+\.run|cpp_fused\w*)\(", body)) == kernels


def test_a_graph_of_joined_layers_is_recorded_again_when_a_bias_moves(device):
    model, x = block(joined_layers_with_biases, True, device), tokens(device, BF16)
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for _ in range(2):
        for _ in range(3):  # It warms up, is recorded, then is replayed.
            torch.compiler.cudagraph_mark_step_begin()
            assert_close(compiled(x), model(x))
        model.b.bias.data = model.b.bias + 4


def test_compiled_code_goes_round_the_dispatcher(device, monkeypatch):
    """That relies on a private attribute of PyTorch's, and would only be slower without it."""
    compiled, x = torch.compile(block(a_whole_mlp, True, device), fullgraph=True), tokens(device, BF16)
    wanted = compiled(x)
    monkeypatch.setattr(promise.NORMED_MLP, "_function", lambda *_: pytest.fail("the dispatcher called it"))
    with torch.compiler.set_stance(skip_guard_eval_unsafe=True):
        assert torch.equal(compiled(x), wanted)
