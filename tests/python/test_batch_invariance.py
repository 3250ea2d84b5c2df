"""Under `configure(batch_invariant=True)`, a token's result has the same bits whatever else is in the batch."""

from dataclasses import replace

import pytest
import torch
from torch.utils._pytree import tree_map

import gemm8
from gemm8._ops import planner
from gemm8.compat import flashrt
from support import draw
from support.activity import check_each, doing
from support.compare import assert_same_bits
from support.experts import GroupedProduct, Layer, grouped
from support.faults import assert_refused
from support.formats import ACTIVATIONS, BF16, E4M3, E5M2, FP16, FP32, INT8, MODES, OPERAND_PAIRS, SPANS, name_of
from support.invariance import assert_invariant, check_product, rows_of
from support.layers import NORMS, LayerCase
from support.products import Case, Product
from support.tensors import ALIGNED, LAYOUTS, normal, ones, weight
from support.tuning import enter_runner_up

N, K = 264, 2064  # with few tokens, a planner would split this K
# How an activation may be scaled without one token's values reaching another's scale.
OWN_SCALINGS = ("row", "group", "tensor", "step", "number", None)
EXPERT_SCALINGS = pytest.mark.parametrize("scalings", [("row", "row"), ("group", "block")], ids=name_of)


@pytest.fixture(autouse=True)
def _batch_invariant():
    with gemm8.configure(batch_invariant=True):
        yield


@pytest.fixture
def tokens(device):
    return 3000 if device.type == "cuda" else 35


def check_cases(cases, device):
    check_each(cases, lambda case: check_product(Product(case, device)))


@pytest.mark.usefixtures("free_planner")
def test_without_the_setting_the_bits_differ(device, tokens):
    """Without this, the other tests could pass for want of any rounding."""
    with gemm8.configure(batch_invariant=False), pytest.raises(AssertionError, match="in a batch of"):
        check_cases([Case(tokens, N, 4 * K, (BF16, BF16))], device)  # FP8's short sums mostly add up exactly


@pytest.mark.parametrize("types", OPERAND_PAIRS, ids=name_of)
@pytest.mark.parametrize("accumulate", MODES)
def test_every_type_and_mode(device, tokens, accumulate, types):
    scalings = [("row", "row"), ("group", "block"), ("group", "group")]
    check_cases([Case(tokens, N, K, types, each, accumulate=accumulate) for each in scalings], device)


@pytest.mark.parametrize("of_a", OWN_SCALINGS)
def test_every_pair_of_scalings(device, tokens, of_a):
    check_cases([Case(tokens, N, K, scalings=(of_a, of_b)) for of_b in (*SPANS, "number", None)], device)


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
@pytest.mark.parametrize("accumulate", ["precise", "exact"])
def test_every_epilogue(device, tokens, accumulate, activation):
    base = Case(tokens, N, K, activation=activation, accumulate=accumulate)
    changes = [
        {},
        {"out_type": BF16},
        {"bias": FP32},
        {"bias": BF16, "scalings": ("group", "block")},
        {"bias": BF16, "addend": FP32, "out_scale": 0.7, "scalings": ("tensor", "tensor")},
        {"addend": BF16, "out_type": FP16},
        {"bias": FP16, "out_type": E4M3, "out_scale": 0.3},
    ]
    check_cases([replace(base, **change) for change in changes], device)


@pytest.mark.parametrize("types", [(E4M3, E4M3), (BF16, INT8), (BF16, BF16)], ids=name_of)
def test_tiny_and_awkward_products(device, tokens, types):
    cases = [Case(tokens, n, k, types) for n, k in [(64, 64), (256, 256), (5, 1000), (1000, 7)]]
    cases += [Case(tokens, 320, 1043, types, layouts=(LAYOUTS["dense"],) * 2)]
    cases += [Case(tokens, 320, 1040, types, layouts=(ALIGNED, LAYOUTS["transposed"]))]
    check_cases(cases, device)


@pytest.mark.parametrize(("n", "k"), [(6144, 4096), (4096, 14336), (256, 16384)])
def test_the_shapes_of_models(gpu, n, k):
    base = Case(4100, n, k, out_type=BF16)
    check_cases([base, replace(base, scalings=("group", "block"), out_type=FP32)], gpu)


def test_an_entry_of_a_batched_product(device):
    def check(m):
        product = Product(Case(m, N, K, batches=((9,), (9,))), device)
        entry = {name: product.inputs[name][4] for name in ("a", "b", "scale_a", "scale_b")}
        assert_same_bits(gemm8.scaled_mm(**entry, out_dtype=FP32), product.check()[4])

    check_each([1, 20, 140], check)


def test_any_product(device, case_numbers):
    def check(rng):
        case = draw.case(rng)
        changes = {"m": max(case.m, 2), "scalings": (rng.choice(OWN_SCALINGS), case.scalings[1])}
        check_product(Product(replace(case, **changes), device))

    draw.for_each(case_numbers[::3], check)


def check_function(function, per_token, **shared):
    """`per_token` holds the arguments that have a row for each token. The function may write them."""
    tokens, device = per_token["x"].shape[0], per_token["x"].device

    def run(rows):
        chosen = tree_map(lambda value: rows_of(value, rows), per_token)
        return function(**chosen, **shared), chosen

    assert_invariant(run, run(torch.arange(tokens, device=device)), tokens)


LAYER_KINDS = {
    "rows": (("row", E4M3), {}),
    "blocks": (("block", E4M3), {}),
    "groups_for_rows": (("row", E4M3), {"input_scaling": "group"}),
    "static": (("tensor", E4M3), {"input_scale": 0.02}),
    "int8": (("row", INT8), {}),
    "weight_only": (("row", INT8), {"input_scaling": None}),
}
every_kind_of_layer = pytest.mark.parametrize("kind", LAYER_KINDS)
both_outputs = pytest.mark.parametrize("out_type", [FP32, BF16], ids=name_of)


@every_kind_of_layer
@both_outputs
def test_linear(device, tokens, out_type, kind):
    stored, options = LAYER_KINDS[kind]
    per_token = {"x": normal((tokens, K), BF16, device), "residual": normal((tokens, N), BF16, device)}
    shared = {"weight": weight(N, K, device, *stored), "bias": normal((N,), BF16, device), "out_dtype": out_type}
    check_function(gemm8.linear, per_token, **shared, **options)


def test_linear_with_any_leading_axes(device):
    x, w = normal((6, 40, K), BF16, device), weight(N, K, device)
    whole = gemm8.linear(x, w, out_dtype=FP32)
    for index in [(2, 7), (2,), (slice(None), slice(1)), (slice(1, 4), slice(3, 30))]:
        assert_same_bits(gemm8.linear(x[index], w, out_dtype=FP32), whole[index])


@every_kind_of_layer
@both_outputs
@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
def test_mlp(device, tokens, activation, out_type, kind):
    stored, options = LAYER_KINDS[kind]
    up, down = (
        weight(1040 * (2 if activation == "swiglu" else 1), 1040, device, *stored),
        weight(N, 1040, device, *stored),
    )
    options = options | {"hidden_scale": options.get("input_scale"), "activation": activation, "out_dtype": out_type}
    check_function(gemm8.mlp, {"x": normal((tokens, 1040), BF16, device)}, up=up, down=down, **options)


@pytest.mark.parametrize("scaling", ["row", "group"])
@pytest.mark.parametrize("names", [["x"], ["x", "residual"]], ids=["alone", "residual"])
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=name_of)
def test_norm(device, tokens, dtype, names, scaling):
    def check(k):
        per_token = {name: normal((tokens, k), dtype, device) for name in names}
        check_function(gemm8.rms_norm_quantize, per_token, weight=normal((k,), dtype, device), scaling=scaling)

    check_each([77, 896, 4096, 8192, 16_392], check)


@every_kind_of_layer
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.usefixtures("planned_and_streamed")
def test_layers_with_a_norm(device, tokens, norm, kind):
    (scaling, weight_type), options = LAYER_KINDS[kind]
    input_scaling = "static" if "input_scale" in options else options.get("input_scaling", "auto")
    stored = {"weight_type": weight_type, "scaling": scaling, "input_scaling": input_scaling}
    base = LayerCase((tokens,), K, N, norm=norm, residual=BF16, **stored)

    def check(case):
        shared = case.arguments(device)
        check_function(case.function, {name: shared.pop(name) for name in ("x", "residual")}, **shared)

    check_each([base, replace(base, k=1043, hidden=144, activation="swiglu", x_type=FP16)], check)


@EXPERT_SCALINGS
@both_outputs
@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_grouped_mm(device, tokens, activation, out_type, scalings):
    sizes = [tokens // 2, 0, 1, tokens // 3, tokens // 20]
    case = grouped(sizes, N, K, scalings=scalings, activation=activation, out_type=out_type, bias=BF16, bias_axes=(5,))
    product = GroupedProduct(case, device)

    def run(rows):
        rows, order = rows.sort()
        inputs = product.inputs | {name: rows_of(product.inputs[name], rows) for name in ("a", "scale_a")}
        inputs["offsets"] = (rows < inputs["offsets"][:, None]).sum(1)
        return gemm8.grouped_mm(**inputs, out_dtype=out_type)[order.argsort()]

    with doing(case):
        assert_invariant(run, product.check(), case.m)


@both_outputs
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scaling": "block", "routing": "skewed"},
        {"scaling": "tensor", "static": True, "routing": "dropped"},
        {"weight_type": INT8, "experts": 20, "top_k": 4},
        {"weight_type": E5M2, "input_scaling": None},
    ],
    ids=["rows", "blocks", "static", "int8", "weight_only"],
)
def test_moe(device, tokens, options, out_type):
    layer = Layer(tokens, k=1040, hidden=528, residual=BF16, out_type=out_type, **options)
    arguments = layer.arguments(device)
    layer.check(device, lambda _: arguments)
    per_token = {name: arguments.pop(name) for name in ("x", "expert_ids", "expert_weights", "residual")}
    check_function(gemm8.moe, per_token, **arguments)


@pytest.mark.parametrize("input_scaling", ["tensor", "block"])
def test_a_layer_refuses_to_compute_a_scale_that_tokens_share(device, input_scaling):
    x, w = normal((4, 64), BF16, device), weight(64, 64, device)
    options = {"input_scaling": input_scaling, "activation": None}
    assert_refused(lambda: gemm8.linear(x, w, **options), "linear", "batch_invariant", "input_scale")
    assert_refused(lambda: gemm8.mlp(x, w, w, input_scale=0.02, **options), "mlp", "batch_invariant", "hidden_scale")
    check_function(gemm8.mlp, {"x": x}, up=w, down=w, input_scale=0.02, hidden_scale=0.02, **options)


def test_the_drop_in_that_sums_few_tokens_exactly(device, tokens):
    x, w = weight(tokens, K, device, "tensor"), weight(N, K, device, "tensor")
    check_function(lambda x: flashrt.fp8_gemm_bf16(x, w.data, 1 / w.scale, w.scale), {"x": x.data})


def test_compiled_code_of_that_drop_in_follows_the_setting(device):
    """The CPU sums alike in both modes, so this looks at the mode itself."""
    modes = []

    def record(graph, _):
        modes.extend(value for node in graph.graph.nodes for value in node.args if value in ("exact", "precise"))
        return graph

    (a, b), scale = ones(4, 16, 32, device), torch.ones(1, device=device)
    compiled = torch.compile(flashrt.fp8_gemm_bf16, backend=record, fullgraph=True)
    for setting in (False, True):
        with gemm8.configure(batch_invariant=setting):
            compiled(a, b.mT, scale, scale)
    assert modes == ["exact", "precise"]


def test_a_converted_model(device, tokens):
    layers = torch.nn.Linear(K, 528), torch.nn.ReLU(), torch.nn.Linear(528, N)
    model = gemm8.convert(torch.nn.Sequential(*layers).to(device))
    with torch.no_grad():
        check_function(lambda x: model(x), {"x": normal((tokens, K), FP32, device)})


def test_compiled_code_follows_the_setting(device, tokens):
    w = weight(N, 4 * K, device)
    compiled = torch.compile(lambda x: gemm8.linear(x, w), backend="aot_eager", fullgraph=True)
    x = normal((tokens, 4 * K), FP32, device)
    with gemm8.configure(batch_invariant=False):
        compiled(x[:2])
    assert_same_bits(compiled(x[:2]), gemm8.linear(x, w)[:2])


def test_a_tuned_plan_is_not_used(device, tuning_folder):
    """An entry serves a range of token counts, and may round differently from the next."""
    operands = ones(16, 512, 256, device)
    wanted = gemm8.explain(*operands)
    with gemm8.configure(batch_invariant=False):
        if len(planner.candidates(*operands)) < 2:
            pytest.skip("needs two plans")
        enter_runner_up(*operands)
    assert gemm8.explain(*operands) == wanted
