"""`configure`, and products that share the GPU. Batch invariance has a file of its own."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import gemm8
from support import calls, draw, streams
from support.activity import check_each, doing
from support.compare import assert_same_bits
from support.experts import GroupedProduct, Layer, grouped
from support.faults import assert_refused
from support.formats import BF16, FP32, INT8
from support.late_copy import has_dependent_launch, hold_sms
from support.products import Case, Product, forcing
from support.tensors import ones, weight
from support.walk import path, runs

MORE_THAN_ANY_GPU = 1000
every_limit = pytest.mark.parametrize("limit", [1, 2, 7, 100, MORE_THAN_ANY_GPU])
# With no limit these take one block or thousands, with clusters that split K or share an operand, and with none.
CASES = [
    Case(3, 64, 64),
    Case(40, 200, 256, out_type=BF16),
    Case(1, 4100, 2064),
    Case(16, 264, 8208, scalings=("group", "block")),
    Case(20, 1100, 1040, (BF16, INT8), bias=BF16, activation="swiglu"),
    Case(100, 1100, 1040, (INT8, INT8), addend="out", amax=True),
    Case(700, 1300, 528, out_type=BF16, bias=BF16, activation="gelu"),
    Case(700, 520, 528, scalings=("group", "block"), activation="swiglu"),
    Case(300, 300, 272, accumulate="exact"),
    Case(300, 300, 100, (FP32, FP32)),
    Case(20, 136, 272, batches=((150,), (150,))),
    Case(140, 150, 0, bias=FP32),
]
GROUPED_CASES = [
    grouped(sizes, 520, 1040, 300, scalings=scalings)
    for sizes in [(2, 0, 5, 1), (140, 0, 3, 470)]
    for scalings in [("row", "row"), ("group", "block")]
]


def shown(device):
    """(batch_invariant, max_sms), as `explain` gives them."""
    plan = gemm8.explain(*ones(4, 16, 32, device))
    limit = re.search(r"at most (\d+) SMs", plan)
    return "batch-invariant" in plan, int(limit[1]) if limit else 0


@pytest.fixture(autouse=True)
def _settings_are_put_back():
    with gemm8.configure(batch_invariant=False, max_sms=0):
        yield


def test_settings_take_effect_at_once_and_none_leaves_one_alone(device):
    limit = 5 if device.type == "cuda" else 0
    assert shown(device) == (False, 0)
    gemm8.configure(batch_invariant=True)
    assert shown(device) == (True, 0)
    gemm8.configure(max_sms=5)
    gemm8.configure()
    assert shown(device) == (True, limit)
    gemm8.configure(batch_invariant=False)
    assert shown(device) == (False, limit)
    gemm8.configure(max_sms=0)
    assert shown(device) == (False, 0)


def test_blocks_nest_and_survive_an_error(device):
    with gemm8.configure(batch_invariant=True, max_sms=9):
        outer = shown(device)
        with pytest.raises(KeyError), gemm8.configure(batch_invariant=False, max_sms=3):
            raise KeyError(shown(device))
        assert shown(device) == outer
    assert shown(device) == (False, 0)


def test_settings_hold_for_every_thread(device):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(shown, device).result() == (False, 0)
        with gemm8.configure(batch_invariant=True, max_sms=9):
            assert pool.submit(shown, device).result() == shown(device) != (False, 0)


@pytest.mark.parametrize(
    ("name", "value"),
    [("max_sms", each) for each in (-1, 2**40, 1.5, "8", True)] + [("batch_invariant", each) for each in ("no", 2.5)],
)
def test_a_bad_setting_is_refused_and_changes_neither(device, name, value):
    settings = {"batch_invariant": True, "max_sms": 5} | {name: value}
    assert_refused(lambda: gemm8.configure(**settings), "configure", name)
    assert shown(device) == (False, 0)


@pytest.mark.parametrize(("name", "value"), [("batch_invariant", True), ("max_sms", 5)])
def test_cublaslt_is_refused(device, name, value):
    with gemm8.configure(**{name: value}):
        assert_refused(lambda: gemm8.scaled_mm(*ones(16, 16, 32, device), backend="cublaslt"), "scaled_mm", name)


def test_the_cpu_ignores_the_limit():
    product = Product(Case(20, 300, 1040), torch.device("cpu"))
    wanted = product.check()
    with gemm8.configure(max_sms=1):
        assert_same_bits(product.check(), wanted)


def product_of(case, device):
    return (GroupedProduct if hasattr(case, "sizes") else Product)(case, device)


def check_within(limit, product, config=None):
    with forcing(config):
        plan = gemm8.explain(**product.arguments())
    blocks = re.search(r"blocks=(\d+)", plan)
    has_no_grid = re.search("direct|portable|pipelined", plan)
    assert int(blocks[1]) <= limit if blocks else has_no_grid, plan
    product.check(config)


@every_limit
def test_the_chosen_plan_keeps_to_the_limit(gpu, limit):
    with gemm8.configure(max_sms=limit):
        check_each(CASES + GROUPED_CASES, lambda case: check_within(limit, product_of(case, gpu)))


@pytest.mark.parametrize("limit", [1, 7])
def test_every_kernel_keeps_to_the_limit(gpu, request, limit):
    with gemm8.configure(max_sms=limit):
        chosen = runs(CASES, gpu, request.config.getoption("--kernels"), path)
        check_each(chosen, lambda run: check_within(limit, Product(run.case, gpu), run.config))


def test_any_product_keeps_to_any_limit(gpu, case_numbers):
    def check(rng):
        case, limit = draw.case(rng), rng.choice([1, 2, 3, 5, 8, 13, 64])
        with gemm8.configure(max_sms=limit, batch_invariant=rng.random() < 0.2), doing(f"on {limit} SMs"):
            if 0 not in case.out_shape:
                check_within(limit, Product(case, gpu))

    draw.for_each(case_numbers[::3], check)


@every_limit
def test_expert_layers_under_a_limit(gpu, limit):
    with gemm8.configure(max_sms=limit):
        layers = [Layer(tokens, scaling=scaling) for tokens in (3, 300) for scaling in ("row", "block")]
        check_each(layers, lambda layer: layer.check(gpu))


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_the_launches_themselves_keep_to_the_limit(gpu, tmp_path):
    """The profiler sees the grids. With an 8-bit input and a static hidden scale, an MLP is its two products alone,
    but for the copies that widen FP8 tokens on Ampere."""
    up, down = weight(4096, 1040, gpu), weight(1040, 2048, gpu)
    inputs = [weight(m, 1040, gpu) for m in (1, 50, 700)]
    others = [Case(40, 200, 256).inputs(gpu), Case(300, 300, 100, (FP32, FP32)).inputs(gpu)]
    torch.cuda.synchronize()
    with gemm8.configure(max_sms=7), torch.profiler.profile() as profile:
        for x in inputs:
            gemm8.mlp(x, up, down, hidden_scale=0.01)
        for arguments in others:
            gemm8.scaled_mm(**arguments)
        torch.cuda.synchronize()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"]
    grids = [event["args"]["grid"] for event in events if event.get("cat") == "kernel" and "widen" not in event["name"]]
    if not grids:
        pytest.skip("the profiler cannot see this GPU")
    assert len(grids) == 2 * len(inputs) + len(others)
    assert all(x * y * z <= 7 for x, y, z in grids), grids


def test_a_limit_changes_no_bit_of_a_batch_invariant_call(device):
    def check(name):
        call = calls.make(name, device, 9 if "long" in name else 140)
        with gemm8.configure(batch_invariant=True):
            wanted = call.run_alone()
            with gemm8.configure(max_sms=3):
                calls.assert_same_results(call.run_alone(), wanted)

    check_each(calls.NAMES, check)


def test_a_graph_keeps_the_settings_that_it_captured(gpu):
    call = calls.Call(gemm8.scaled_mm, **Case(2, 264, 8208).inputs(gpu), out_dtype=FP32)
    with gemm8.configure(batch_invariant=True, max_sms=2):
        wanted, replay = call.run_alone(), streams.captured(call.run, gpu)
    calls.assert_same_results(replay(), wanted)


@pytest.mark.parametrize("limited", [False, True], ids=["", "limited"])
@pytest.mark.parametrize("free", [1, 7, 64])
def test_while_another_stream_holds_the_other_sms(gpu, free, limited):
    """Blocks and clusters then start late and in any order, so none may count on another being resident."""
    held = torch.cuda.get_device_properties(gpu).multi_processor_count - free
    if held < 1 or not has_dependent_launch(gpu):
        pytest.skip("needs a large GPU with dependent launch")
    ours, theirs = torch.cuda.Stream(), torch.cuda.Stream()

    def check(case):
        product = product_of(case, gpu)
        alone, arguments = product.check(), [product.arguments() for _ in range(3)]
        multiply = gemm8.grouped_mm if "offsets" in product.inputs else gemm8.scaled_mm
        torch.cuda.synchronize()
        with torch.cuda.stream(theirs):
            hold_sms(gpu, held, nanoseconds=3_000_000)
        with torch.cuda.stream(ours):
            streams.delay(gpu)
            outs = [multiply(**each) for each in arguments]
        torch.cuda.synchronize()
        assert_same_bits(torch.stack(outs), alone.expand(len(outs), *alone.shape))

    large = Case(2100, 4100, 1040, out_type=BF16)
    with gemm8.configure(max_sms=free if limited else 0):
        check_each([*CASES, *GROUPED_CASES, large, replace(large, m=200, k=8208)], check)
