"""torch.compile, torch.export and the operators under them. No graph here holds anything for Inductor to generate."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import gemm8
from gemm8._ops import experts, layers, matmul, quantize
from gemm8._ops.operator import Operator
from support import calls
from support.activity import check_each, doing
from support.compare import assert_equals, assert_same_bits
from support.formats import BF16, E4M3
from support.tensors import assert_guards_intact, normal, ones, poisoned, weight

pytestmark = pytest.mark.slow

# One call of each operator, and each scaling whose shape depends on the number of tokens.
PRODUCTS = ("scaled_mm", "scaled_mm_fp8", "scaled_mm_out", "scaled_mm_two_outputs", "linear", "mlp", "mlp_static")
CASTS = (
    "quantize_row",
    "quantize_group",
    "quantize_block",
    "quantize_static",
    "quantize_out",
    "dequantize",
    "norm",
    "norm_residual_group",
)
NORMED = ("linear_rms_norm", "linear_weight_only_layer_norm", "mlp_layer_norm")
EXPERTS = ("grouped_mm", "grouped_mm_out", "moe", "moe_biases", "moe_groups")
BOUNDED = ("masked_mm", "masked_mm_out", "routed_mm", "segment_sums")
in_parts = pytest.mark.parametrize(
    "names", [PRODUCTS, CASTS, NORMED, EXPERTS], ids=["products", "casts", "normed", "experts"]
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


class Module(torch.nn.Module):
    """A call as a function of its tensors alone."""

    def __init__(self, call):
        super().__init__()
        leaves, self.structure = tree_flatten(call.arguments)
        self.constants = {index: leaf for index, leaf in enumerate(leaves) if not torch.is_tensor(leaf)}
        self.function, self.written = call.function, call.written

    def forward(self, *tensors):
        leaves = list(tensors)
        for index, constant in self.constants.items():
            leaves.insert(index, constant)
        arguments = tree_unflatten(leaves, self.structure)
        return tree_leaves(self.function(**arguments)) + [arguments[name] for name in self.written]


def token_counts(name):
    """PyTorch gives every axis of size 1 a graph of its own: one token, or one row of block scales."""
    return (150, 129, 256, 700) if name == "quantize_block" else (5, 2, 128, 300)


def assert_matches_eager(traced, call):
    wanted = call.run_alone()
    call.reset()
    calls.assert_same_results(traced(*call.tensors), wanted)


@in_parts
def test_one_graph_serves_every_token_count(device, names):
    def check(name):
        torch.compiler.reset()
        counts = token_counts(name)
        first, *others = (calls.make(name, device, m) for m in counts)
        for tensor in first.tensors:
            if len(tensor) == counts[0]:
                torch._dynamo.mark_dynamic(tensor, 0)
        compiled = torch.compile(Module(first), fullgraph=True, backend="aot_eager")
        for call in (first, *others):
            assert_matches_eager(compiled, call)

    check_each(names, check)


@in_parts
def test_export(device, names):
    def check(name):
        counts = token_counts(name)
        first = calls.make(name, device, counts[0])
        tokens = torch.export.Dim("tokens", min=min(counts))
        shapes = tuple({0: tokens} if len(tensor) == counts[0] else None for tensor in first.tensors)
        program = torch.export.export(Module(first), first.tensors, dynamic_shapes=(shapes,))
        assert "gemm8" in str(program.graph)
        assert_matches_eager(program.module(), calls.make(name, device, counts[-1]))

    check_each(names, check)


def test_a_decoder_layer_under_inductor_with_graphs(device):
    gain, square = normal((256,), BF16, device), weight(256, 256, device, "block")
    up, down, operands = weight(768, 256, device), weight(256, 384, device), ones(16, 32, 32, device)

    def layer(x):
        residual = gemm8.linear(gemm8.rms_norm_quantize(x, gain, scaling="group"), square)
        out = gemm8.mlp(gemm8.rms_norm_quantize(x, gain, residual=residual), up, down, residual=residual)
        return gemm8.dequantize(gemm8.quantize(out, "group")), gemm8.scaled_mm(*operands, out_dtype=E4M3, out_scale=2)

    counters = torch._dynamo.utils.counters["inductor"]
    skips = counters["cudagraph_skips"]
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for m in (7, 7, 7, 200, 200, 200, 7):  # each size warms up, is recorded, then is replayed
        x = normal((m, 256), BF16, device)
        torch._dynamo.mark_dynamic(x, 0)
        torch.compiler.cudagraph_mark_step_begin()
        out, sixteens = compiled(x)
        assert_same_bits(out, layer(x)[0])
        assert_equals(sixteens, 16)
    assert device.type == "cpu" or counters["cudagraph_skips"] == skips


def test_norms_that_compiled_code_makes(device):
    gain, shift = normal((256,), BF16, device), normal((256,), BF16, device)
    square, up, down = weight(256, 256, device), weight(768, 256, device), weight(256, 384, device)

    def layer(x):
        x = gemm8.linear(x, square, norm=gemm8.RmsNorm(gain, eps=0.5), residual=x)
        return gemm8.mlp(x, up, down, norm=gemm8.LayerNorm(None, shift), residual=x)

    x = normal((3, 256), BF16, device)
    assert_same_bits(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


def test_compiled_under_autocast_and_inference_mode(device):
    x, w = normal((4, 128), torch.float32, device), weight(32, 128, device)
    compiled = torch.compile(lambda x: gemm8.linear(x, w), fullgraph=True, backend="aot_eager")
    with torch.inference_mode(), torch.autocast(device.type, torch.float16):
        out = compiled(x)
    assert_same_bits(out, gemm8.linear(x, w, out_dtype=torch.float16))


@pytest.mark.parametrize("first_row", [0, 8])
def test_writing_a_slice_of_an_input_that_has_a_storage_offset(device, first_row):
    a, b = ones(16, 32, 64, device)
    buffer = poisoned((40, 32), BF16, device)
    rows = slice(first_row, first_row + 16)
    compiled = torch.compile(lambda out: gemm8.scaled_mm(a, b, out=out[rows]), fullgraph=True, backend="aot_eager")
    assert_equals(compiled(buffer), 64)
    assert_equals(buffer[rows], 64)
    assert_guards_intact(buffer[rows])


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "gemm8":
            self.calls.setdefault(operator, args)
        return operator(*args, **kwargs or {})


@pytest.fixture
def allclose_in_fp8(monkeypatch):
    """opcheck looks for undeclared writes with torch.allclose, which has no FP8 kernel."""
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **options: allclose(a.double(), b.double(), **options))


@pytest.mark.usefixtures("allclose_in_fp8")
def test_opcheck(device):
    made = [calls.make(name, device) for name in PRODUCTS + CASTS + NORMED + EXPERTS + BOUNDED]
    made.append(calls.make("quantize_4bit", device))
    with Recorder() as recorder:
        for call in made:
            call.run()
    # Other modules' operators are checked with those modules.
    members = [member for module in (experts, layers, matmul, quantize) for member in vars(module).values()]
    assert recorder.calls.keys() == {member._overload for member in members if isinstance(member, Operator)}
    for operator, arguments in recorder.calls.items():
        with doing(operator):
            torch.library.opcheck(operator, arguments)


@pytest.mark.usefixtures("allclose_in_fp8")
@pytest.mark.parametrize("name", ["linear_rms_norm", "mlp_layer_norm"])
def test_the_modules_normed_operators_differ_only_in_the_promise(device, name):
    call = calls.make(name, device)
    with Recorder() as recorder:
        (wanted,) = call.run()
    ((public, values),) = recorder.calls.items()
    operator = getattr(torch.ops.gemm8, f"module_normed_{call.function.__name__}").default
    named = zip(public._schema.arguments, values, strict=True)
    arguments = tuple(value for parameter, value in named if not parameter.name.startswith("constant_weight"))
    assert_same_bits(operator(*arguments), wanted)
    torch.library.opcheck(operator, arguments)
