"""`gemm8.autotune` and the search behind it. No result here depends on how fast anything runs."""

import itertools
import math
import random
import threading
from dataclasses import replace

import pytest
import torch

import gemm8
from gemm8 import _core
from gemm8._ops import planner
from gemm8._timing import data
from gemm8._tuning import search, session, workload
from gemm8._tuning.workload import Layer, Product, Workload
from support import calls, streams
from support.compare import assert_equals
from support.formats import BF16, E4M3, FP32, MODES, OPERAND_PAIRS, name_of
from support.products import Case
from support.products import Product as CheckedProduct
from support.tensors import full, normal, ones, weight
from support.tuning import case_of, enter_runner_up
from support.walk import SCALING_PAIRS

pytestmark = pytest.mark.usefixtures("tuning_folder")
CPU = torch.device("cpu")
needs_two_cpu_kernels = pytest.mark.skipif(len(planner.kernel_names(CPU)) < 2, reason="needs two CPU kernels")


@pytest.fixture(autouse=True)
def _every_plan_is_a_rival(monkeypatch):
    monkeypatch.setattr(search, "REACH", math.inf)
    monkeypatch.setattr(data, "ROTATION_BYTES", 100_000)


@pytest.fixture
def searches(monkeypatch):
    """The layer and token count of each search."""
    log = []
    monkeypatch.setattr(session, "best_plan", lambda w, m: log.append((w.layer, m)) or search.best_plan(w, m))
    return log


def pretend(monkeypatch, rival=lambda tokens: 0.5, twin=1.0):
    """Replaces the clock. The default plan takes 1."""

    def times(product, plans, rounds):
        return {"default": 1.0} | {name: twin if name == "twin" else rival(product.case["m"]) for name in plans}

    monkeypatch.setattr(search, "_times", times)


def test_a_cold_table_accumulates_once(device, tuning_folder):
    out, amax = torch.ones(16, 32, device=device), torch.zeros(1, device=device)
    with gemm8.autotune():
        gemm8.scaled_mm(*ones(16, 32, 32, device), out=out, addend=out, amax=amax)
    assert_equals(out, 33)
    assert_equals(amax, 33)
    assert [path.suffix for path in tuning_folder.iterdir()] == [".json"]


def test_nearby_token_counts_share_an_entry(device, searches):
    """200 counts that were never seen need one search for each range, and none at all outside the block."""
    a, b = ones(200, 32, 64, device)
    for m in range(1, 201):
        assert_equals(gemm8.scaled_mm(a[:m], b), 64)
    assert searches == []
    with gemm8.autotune():
        for m in range(1, 201):
            assert_equals(gemm8.scaled_mm(a[:m], b), 64)
    assert [m for _, m in searches] == [1, 9, 17, 33, 65, 129]


@pytest.mark.usefixtures("free_planner")
def test_a_winner_is_used_at_once_and_after_a_restart(device, monkeypatch, searches):
    pretend(monkeypatch)
    product = CheckedProduct(Case(16, 512, 1024), device)
    default = gemm8.explain(**product.arguments())
    if len(product.case.configs(device)) < 2:
        pytest.skip("needs two plans")
    with gemm8.autotune():
        product.check()
        tuned = gemm8.explain(**product.arguments())
        _core.forget_tuning()
        product.check()
    assert len(searches) == 1
    assert "tuned" in tuned
    assert tuned.split(" (")[0] != default.split(" (")[0]
    assert gemm8.explain(**product.arguments()) == tuned


@needs_two_cpu_kernels
@pytest.mark.parametrize(
    ("rival", "twin", "speedup"),
    [
        pytest.param(lambda m: 0.8, 1, 1.25, id="clear_win"),
        pytest.param(lambda m: 0.8 if m == 3700 else 1, 1, 1.25, id="ties_elsewhere"),
        pytest.param(lambda m: 0.99, 1, None, id="within_the_usual_noise"),
        pytest.param(lambda m: 0.9, 1.2, None, id="within_the_twins_noise"),
        pytest.param(lambda m: 0.9, 0.9, None, id="a_slow_turn_of_the_default"),
        *(
            pytest.param(lambda m, at=at: 1.01 if m == at else 0.5, 1, None, id=f"loses_at_{at}")
            for at in (3585, 3840, 4096)
        ),
    ],
)
def test_only_wins_above_the_noise_that_lose_nowhere_are_kept(monkeypatch, rival, twin, speedup):
    pretend(monkeypatch, rival, twin)
    winner = search.best_plan(Workload(Layer(16, 32), CPU), 3700)
    assert (winner and winner.speedup) == speedup


@needs_two_cpu_kernels
@pytest.mark.parametrize("spoil", [lambda out: out[0, -1, -1:].add_(1), lambda out: out[0, 0, :1].fill_(math.nan)])
def test_a_fast_but_wrong_plan_is_dropped(monkeypatch, spoil):
    pretend(monkeypatch)
    result = Product.result

    def spoiled(self, config):
        out = result(self, config)
        if config != self.candidates[0].config:
            spoil(out)
        return out

    monkeypatch.setattr(Product, "result", spoiled)
    with pytest.warns(RuntimeWarning, match="disagrees with the default on 16x32"):
        assert search.best_plan(Workload(Layer(16, 32), CPU), 4) is None


@pytest.mark.parametrize("types", OPERAND_PAIRS, ids=name_of)
def test_the_tuners_product_has_the_callers_entry(device, types):
    rng = random.Random(name_of(types))
    for scalings, accumulate in itertools.product(SCALING_PAIRS, MODES):
        case = Case(rng.choice([1, 20, 300]), rng.choice([136, 256]), rng.choice([300, 1024]), types, scalings)
        case = replace(
            case,
            accumulate=accumulate,
            batches=rng.choice([((), ()), ((3,), (3,)), ((2,), ())]),
            activation=rng.choice([None, "swiglu", "relu"]),
            addend=rng.choice([None, BF16]),
            out_type=rng.choice([BF16, E4M3]),
            constant_b=rng.random() < 0.5,
        )
        arguments = case.blank_arguments(device)
        key = case_of(**arguments)
        product = Workload(Layer.of(key), device).product(key["m"])
        assert product.case == key, case


@pytest.mark.usefixtures("free_planner")
@pytest.mark.parametrize("entered", [*itertools.product([None, "gelu", "swiglu"], [False, True])], ids=str)
def test_an_entry_serves_only_its_kind_of_output(device, entered):
    def options(activation, adds):
        addend = full((16, 256 if activation in ("swiglu", "geglu") else 512), 1, device, BF16)
        return {"activation": activation, "addend": addend if adds else None}

    a, b = ones(16, 512, 256, device)
    if len(planner.candidates(a, b, **options(*entered))) < 2:
        pytest.skip("needs two plans")
    enter_runner_up(a, b, **options(*entered))
    _core.forget_tuning()
    assert "tuned" in gemm8.explain(a, b, **options(*entered))
    for activation, timed_as in {None: None, "gelu": "gelu", "relu": "gelu", "geglu": "swiglu"}.items():
        for adds in (False, True):
            served = _core.is_tuned(planner.cuda_index(device), case_of(a, b, **options(activation, adds)))
            assert served == ((timed_as, adds) == entered), (activation, adds)


@pytest.mark.parametrize(("out", "terms"), [(BF16, BF16), (FP32, FP32), (E4M3, BF16)], ids=name_of)
def test_what_is_timed_has_the_entrys_kind_of_output(device, monkeypatch, out, terms):
    product, asked = Workload(Layer(32, 64, out=out, activated=True, addend=True), device).product(4), {}
    monkeypatch.setattr(workload, "ask_planner", lambda *operands, **options: asked.update(options))
    product.launcher(product.candidates[0].config)
    assert (asked["activation"], asked["bias"].shape) == ("gelu", (32,))
    assert (asked["addend"].dtype, asked["addend"].shape) == (terms, (1, 4, 32))


@pytest.mark.parametrize("name", ["scaled_mm_fp8", "scaled_mm_two_outputs", "repack_b", "linear_weight_only", "mlp"])
def test_tuning_leaves_the_caller_as_it_was(device, searches, name):
    call = calls.make(name, device)

    def generators():
        state = torch.cuda.get_rng_state() if device.type == "cuda" else torch.get_rng_state()
        return state.tolist(), random.getstate()

    before = generators()
    with gemm8.autotune(), torch.inference_mode(), torch.autocast(device.type, BF16):
        first = call.run_alone()
    assert len(searches) == (2 if name == "mlp" else 1)
    assert generators() == before
    calls.assert_same_results(first, call.run_alone())


def test_a_compiled_function_is_tuned(device, searches):
    x, w = normal((4, 128), BF16, device), weight(32, 128, device)
    compiled = torch.compile(lambda x: gemm8.linear(x, w), fullgraph=True, backend="aot_eager")
    with gemm8.autotune():
        out = compiled(x)
    assert searches == [(Layer(32, 128), 4)]
    assert torch.equal(out, gemm8.linear(x, w))


def test_nothing_is_tuned_during_capture(gpu, searches, tuning_folder):
    operands = ones(16, 256, 512, gpu)
    with gemm8.autotune():
        replay = streams.captured(lambda: gemm8.scaled_mm(*operands), gpu)
    assert_equals(replay(), 512)
    assert (searches, tuning_folder.exists()) == ([], False)


def test_the_block_nests_survives_an_error_and_holds_for_one_thread(searches):
    def multiply(k):
        gemm8.scaled_mm(full((1, k), 1, CPU), full((k, 8), 1, CPU))

    with gemm8.autotune():
        with pytest.raises(gemm8.Error), gemm8.autotune():
            gemm8.scaled_mm(*ones(1, 8, 16, CPU), bias=torch.ones(3))
        other = threading.Thread(target=multiply, args=(32,))
        other.start()
        other.join()
        multiply(48)
    multiply(64)
    assert [layer.k for layer, _ in searches] == [48]


def test_empty_products_are_not_tuned(device, searches):
    with gemm8.autotune():
        for m, n, k in ((0, 16, 32), (16, 0, 32), (16, 16, 0)):
            assert_equals(gemm8.scaled_mm(*ones(m, n, k, device)), 0)
    assert searches == []


def test_the_switch_stops_tuning(device, monkeypatch, searches, tuning_folder):
    monkeypatch.setenv("GEMM8_IGNORE_TUNING", "1")
    with gemm8.autotune():
        assert_equals(gemm8.scaled_mm(*ones(16, 32, 32, device)), 32)
    assert (searches, tuning_folder.exists()) == ([], False)
