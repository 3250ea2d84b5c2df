"""The benchmarks' own code, at toy sizes. Nothing here depends on how fast anything runs."""

import argparse
import csv
import dataclasses
import importlib.util
import json
import math
from pathlib import Path

import pytest
import torch

import gemm8
from gemm8 import _core
from gemm8._bench import command, drawn, products, quick, sweep, torch_fp8
from gemm8._bench import contest as contest_module
from gemm8._bench.architectures import ArchitectureCase
from gemm8._bench.contest import Result, Times
from gemm8._bench.cpu import CpuCase
from gemm8._bench.drop_ins import DeepSpeedCase, DropInCase, NanotronCase
from gemm8._bench.experts import GroupedCase, MoeCase
from gemm8._bench.host import ModuleHostCase
from gemm8._bench.layers import DecoderLayer, LinearCase
from gemm8._bench.model import ModelCase
from gemm8._bench.operands import Operands, Product
from gemm8._bench.products import HostCase, InvariantCase, ProductCase
from gemm8._bench.quantization import QuantizeCase
from gemm8._bench.reference import real
from gemm8._bench.report import Report
from gemm8._bench.suites import SUITES, Table, tables_of
from gemm8._bench.training import TrainingCase
from gemm8._bench.training_models import MoeBlockCase, StepCase
from gemm8._ops import planner
from gemm8._timing import data, timing
from support import tuning
from support.walk import is_hopper

CPU = torch.device("cpu")
ON_CPU = pytest.mark.parametrize("device", ["cpu"], indirect=True)
WHOLE_MODELS = ("model", "encoders", "decoders")  # They have their own tests.


def shrink(case):
    match case:
        case HostCase() | ModelCase() | ArchitectureCase():
            return case
        case ModuleHostCase():
            return dataclasses.replace(case, tokens=min(case.tokens, 4), layers=2)
        case ProductCase() | InvariantCase() | DropInCase() | NanotronCase() | DeepSpeedCase():
            p = case.product
            small = dataclasses.replace(p, m=min(p.m, 20), n=256, k=384 + p.k % 16, batch=min(p.batch, 2))
            return dataclasses.replace(case, product=small)
        case CpuCase() | LinearCase():
            return dataclasses.replace(case, m=min(case.m, 20), n=256, k=384)
        case QuantizeCase():
            return dataclasses.replace(case, rows=200, columns=384)
        case TrainingCase():
            return dataclasses.replace(case, m=160, n=256, k=384)
        case MoeBlockCase():
            return dataclasses.replace(case, tokens=40, experts=5, top_k=2, width=128, hidden=64)
        case StepCase():
            sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
            return StepCase(1, 16, dataclasses.replace(case.shape, num_hidden_layers=2, vocab_size=64, **sizes))
        case GroupedCase():
            return dataclasses.replace(case, tokens=min(case.tokens, 40), experts=9, n=128, k=256)
        case MoeCase():
            return dataclasses.replace(case, tokens=case.tokens // 128 or 1, experts=9, width=256, hidden=256)
        case DecoderLayer():
            return dataclasses.replace(case, width=256, qkv=192, queries=128, hidden=256)
        case _:
            return dataclasses.replace(case, m=min(case.m, 20), k=128, hidden=272)


def scaled_mm_on_the_cpu(a, b, scale_a, scale_b, *, bias=None, out_dtype):
    """PyTorch's own takes no row scales there. This one keeps the GPU's rules on layout."""
    assert a.stride(1) == b.stride(0) == 1
    assert scale_a.dtype == scale_b.dtype == torch.float32
    assert (scale_a.shape, scale_b.shape) in [((1, 1), (1, 1)), ((a.shape[0], 1), (1, b.shape[1]))]
    assert scale_a.stride(0) == scale_b.stride(1) == 1
    return ((a.float() * scale_a) @ (b.float() * scale_b) + (0 if bias is None else bias)).to(out_dtype)


def scaled_grouped_mm_on_the_cpu(a, b, scale_a, scale_b, *, offs, out_dtype, use_fast_accum):
    """PyTorch has none there. This one keeps the GPU's rules on layout."""
    assert (scale_a.shape, scale_b.shape, offs.dtype) == (a.shape[:1], b.shape[::2], torch.int32)
    groups = zip(a.tensor_split(offs[:-1].tolist()), scale_a.tensor_split(offs[:-1].tolist()), b, scale_b, strict=True)
    return torch.cat(
        [scaled_mm_on_the_cpu(x, w, sx[:, None], sw[None], out_dtype=out_dtype) for x, sx, w, sw in groups]
    )


@pytest.fixture
def toy_suites(monkeypatch, device):
    """The first and last shapes of every table, shrunk. gemm8's own kernels stand in for cuBLASLt on the CPU."""
    for name in SUITES:
        tables = tables_of(name, seed=0)
        ends = [dict.fromkeys(map(shrink, (table.cases[0], table.cases[-1]))) for table in tables]
        toys = [dataclasses.replace(table, cases=list(cases)) for table, cases in zip(tables, ends, strict=True)]
        monkeypatch.setitem(SUITES, name, toys)
    monkeypatch.setattr(quick, "MODEL_LAYERS", [shrink(quick.MODEL_LAYERS[0])])
    draw = drawn.products
    monkeypatch.setattr(drawn, "products", lambda *args: [dataclasses.replace(p, n=256, k=384) for p in draw(*args)])
    monkeypatch.setattr(data, "ROTATION_BYTES", 200_000)
    monkeypatch.setattr(torch_fp8, "COMPILER", "eager")
    if device.type == "cpu":
        monkeypatch.setattr(products, "PEER_BACKEND", "native")
        monkeypatch.setattr(torch, "_scaled_mm", scaled_mm_on_the_cpu)
        monkeypatch.setattr(torch, "_scaled_grouped_mm", scaled_grouped_mm_on_the_cpu)


def parse(*argv):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return parser.parse_args(argv)


def printed(capsys, device):
    output = capsys.readouterr().out
    if device.type == "cuda" and not is_hopper(device) and "no peer: cuBLASLt has no algorithm" in output:
        pytest.skip("the peer needs Hopper's cuBLASLt")
    return output


def bench(capsys, device, *argv):
    status = command.run(parse(*argv, "--rounds", "2"), device)
    return status, printed(capsys, device)


def swept(tmp_path, device, *argv):
    path = tmp_path / "plans.csv"
    status = sweep.run(sweep.parse_arguments([*argv, "--csv", str(path), "--rounds", "1", "--turn-ms", "0.1"]), device)
    with path.open() as file:
        return status, list(csv.DictReader(file))


def spoil_products(monkeypatch, when):
    """Doubles the result of the calls whose `a` and keyword arguments `when` picks."""
    scaled_mm = gemm8.scaled_mm
    monkeypatch.setattr(
        gemm8, "scaled_mm", lambda a, b, **options: scaled_mm(a, b, **options).mul_(2 if when(a, options) else 1)
    )


def test_rotation_covers_256_mb_with_distinct_copies_of_one_layout():
    assert data.copies_needed(torch.empty(28672, 4096, dtype=torch.int8, device="meta")) == 3
    weight = gemm8.quantize(torch.randn(130, 256), "group").mT
    copies = data.rotation(weight, 3)
    for part in ("data", "scale"):
        assert len({getattr(each, part).data_ptr() for each in [weight, *copies]}) == 4
        assert {getattr(each, part).stride() for each in copies} == {getattr(weight, part).stride()}
    torch.testing.assert_close(real(copies[2]), gemm8.dequantize(weight.mT).mT.double())


def test_floor_is_the_larger_of_memory_time_and_tensor_core_time():
    assert Product(64, 28672, 4096).floor_us == pytest.approx(38.5, abs=0.05)
    assert Product(4096, 4096, 4096).floor_us == pytest.approx(80.8, abs=0.05)


def test_suites_have_their_published_sizes():
    sizes = {name: len({case.name for table in tables_of(name, 0) for case in table.cases}) for name in SUITES}
    products = {"decode": 48, "mid": 32, "large": 32, "block": 54, "batched": 3, "weight-only": 56, "16-bit": 24}
    others = {
        "host": 9,
        "quantize": 4,
        "repack": 4,
        "mlp": 9,
        "layer": 30,
        "layer-torch": 6,
        "small": 48,
        "encoders": 20,
        "decoders": 16,
        "epilogue": 26,
        "ragged": 24,
        "drop-ins": 71,
        "invariant": 40,
        "moe-train": 6,
        "moe-triton": 12,
        "four-bits": 52,
        "fp32": 24,
        "elsewhere": 32,
    }
    assert sizes == products | others | {"train": 4, "train-bf16": 3, "model": 3, "grouped": 9, "moe": 28, "cpu": 12}


def test_repack_operands_have_the_awkward_layouts(monkeypatch):
    monkeypatch.setattr(data, "ROTATION_BYTES", 1)
    assert Product(4, 32, 64, row_major=True).operands(CPU).weights[0].data.stride() == (32, 1)
    ragged = Product(4, 32, 68).operands(CPU)
    assert (ragged.a.data.stride(), ragged.weights[0].data.stride()) == ((68, 1), (1, 68))


@pytest.mark.parametrize(
    ("overhead", "mean", "worst"), [(False, math.sqrt(2), ("slow", 0.5)), (True, math.sqrt(0.5), ("slow", 2))]
)
def test_summary_is_the_geometric_mean_with_the_worst_shape(overhead, mean, worst):
    results = [
        Result("fast", {"default": Times(1, 4)}, twin_ratio=1.01),
        Result("slow", {"default": Times(6, 3)}),
        Result("lonely", {"default": Times(5, None)}, error="no peer"),
    ]
    report = Report("toy", "title", overhead, 2, results)
    summary = report.json()["summary"]["default"]
    assert summary["geometric_mean"] == pytest.approx(mean)
    assert (summary["worst_shape"], summary["worst_ratio"]) == worst
    assert report.text().splitlines()[-3:] == [
        f"default: geometric mean {mean:.3f} over 2 of 3 shapes, worst {worst[1]:.3f} at slow",
        "twin: 1.010, from 1.010 to 1.010",
        "FAILED lonely: no peer",
    ]


@pytest.mark.usefixtures("toy_suites")
class TestSuites:
    @pytest.mark.slow
    @pytest.mark.parametrize("suite", [name for name in SUITES if name not in WHOLE_MODELS])
    def test_every_suite_passes_its_checks_and_is_timed(self, capsys, device, suite):
        if suite == "moe-triton" and not (device.type == "cuda" and importlib.util.find_spec("vllm")):
            pytest.skip("needs vLLM and a GPU")
        status, output = bench(capsys, device, suite, "--json")
        document = json.loads(output)
        shapes = [shape for table in document["tables"] for shape in table["shapes"]]
        assert [shape["error"] for shape in shapes if shape["error"]] == []
        assert status == 0
        assert [shape["shape"] for shape in shapes] == [case.name for table in SUITES[suite] for case in table.cases]
        assert all(shape["variants"] and all(v["ratio"] > 0 for v in shape["variants"].values()) for shape in shapes)
        assert all(table["twin_ratio"] > 0 for table in document["tables"])
        assert document["versions"]["torch"] == torch.__version__
        assert document["hardware"]["device"]

    @pytest.mark.slow
    def test_quick_times_every_gpu_suite_with_no_peer(self, capsys, monkeypatch, tmp_path, device):
        monkeypatch.setattr(contest_module, "best_peer", lambda *_: pytest.fail("it looked for a peer"))
        monkeypatch.setattr(torch, "compile", lambda *_, **__: pytest.fail("it compiled"))
        monkeypatch.setattr(timing, "TURN_SECONDS", 1e-4)
        status, output = bench(capsys, device, "quick", "--json")
        tables = json.loads(output)["tables"]
        shapes = [shape for table in tables for shape in table["shapes"]]
        assert ([shape["error"] for shape in shapes if shape["error"]], status) == ([], 0)
        unsampled = {"cpu", "layer-torch", "encoders", "decoders", "moe-train", "elsewhere"}
        assert {table["title"].split(",")[0] for table in tables} == SUITES.keys() - unsampled
        times = [each for shape in shapes for each in shape["variants"].values()]
        assert all(each["gemm8_us"] > 0 and each["spread"] >= 0 and each["peer_us"] is None for each in times)

        saved = tmp_path / "quick.json"
        saved.write_text(output)
        assert command.main(parse("quick", "--load", str(saved), "--against", str(saved))) == 0
        text = capsys.readouterr().out
        assert f"0 slower, 0 faster, {len(times)} within noise" in text
        assert "peer" not in text

    @pytest.mark.parametrize("kind", dict.fromkeys(drawn.COMMON_OUTPUTS), ids=lambda kind: kind.types)
    def test_each_drawn_output_is_checked_against_the_plain_product(self, monkeypatch, device, kind):
        case = ProductCase(dataclasses.replace(kind, m=20, n=256, k=384), products.plain_twin)
        result = contest_module.measure(case, device, rounds=1, twin=False)
        assert (result.error, result.peer) == (None, "gemm8 20x256x384")
        monkeypatch.setattr(Operands, "multiply", lambda self, *_, **__: gemm8.scaled_mm(self.a, self.weights[0]))
        assert contest_module.measure(case, device, rounds=1, twin=False).variants == {}

    @ON_CPU
    def test_apart_puts_a_kernel_before_each_timed_call_of_both_sides(self, monkeypatch, device):
        log, multiply, add = [], gemm8.scaled_mm, torch.Tensor.add_

        def run_once(calls, *_):
            log.clear()
            return {name: [call(0) and 1] for name, call in calls.items()}

        monkeypatch.setattr(gemm8, "scaled_mm", lambda *args, **options: log.append("mm") or multiply(*args, **options))
        monkeypatch.setattr(torch.Tensor, "add_", lambda *args: log.append("kernel") or add(*args))
        monkeypatch.setattr(timing, "time_rounds", run_once)
        result = contest_module.measure(SUITES["decode"][1].cases[0], device, rounds=1, twin=False)
        assert (result.error, list(result.variants), log) == (None, ["default", "constant_b"], ["kernel", "mm"] * 3)

    def test_any_exception_ends_only_its_shape(self, capsys, monkeypatch, device):
        spoil_products(monkeypatch, lambda a, options: a.shape[0] == 1 and options["absent"])
        status, output = bench(capsys, device, "decode", "--json")
        errors = [shape["error"] for shape in json.loads(output)["tables"][0]["shapes"]]
        assert (status, errors) == (1, ["KeyError('absent')", None])

    def test_saved_results_give_the_same_output_again(self, capsys, tmp_path, device):
        saved = tmp_path / "results.json"
        saved.write_text(bench(capsys, device, "decode", "repack", "--json")[1])
        assert command.main(parse("decode", "repack", "--load", str(saved), "--json")) == 0
        assert capsys.readouterr().out == saved.read_text()

    def test_only_gemm8s_side_of_the_invariant_suite_is_invariant(self, monkeypatch, device):
        contest, plans = SUITES["invariant"][0].cases[0].contest(device), []
        monkeypatch.setattr(gemm8, "scaled_mm", lambda a, b: plans.append(gemm8.explain(a, b)))
        for contender in (*contest.ours.values(), *contest.peers().values()):
            contender.call(0)
        assert ["batch-invariant" in plan for plan in plans] == [True, False]

    def test_decode_table_has_every_variant(self, capsys, device):
        status, output = bench(capsys, device, "decode")
        assert status == 0
        summaries = [line.split(":")[0] for line in output.splitlines() if "geometric mean" in line]
        promises = ["default", "constant_b"]
        assert summaries == [*promises, "default, kernel between", "constant_b, kernel between", *promises]
        assert "\n1x256x384 " in output

    def test_the_cpu_suite_stays_on_the_cpu_and_says_what_ran(self, capsys, device):
        status, output = bench(capsys, device, "cpu")
        processor = torch.cpu.get_capabilities()["cpu_name"]
        assert status == 0
        assert f"{processor}, microkernel cpu_" in output.splitlines()[0]
        assert f", {torch.get_num_threads()} threads, " in output.splitlines()[0]
        assert all(" cpu_" in line for line in output.splitlines() if "x256x384 " in line and "mean" not in line)
        summaries = [line.split(":")[0] for line in output.splitlines() if "geometric mean" in line]
        assert summaries == ["e4m3*e4m3", "int8*int8", "bf16*int8", "bf16*e4m3"] * 3 + ["default"]

    @ON_CPU
    def test_the_cpu_suite_needs_no_gpu_and_checks_each_type(self, capsys, monkeypatch, device):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        spoil_products(monkeypatch, lambda a, options: a.shape[0] > 1 and a.data.dtype == torch.int8)
        assert command.main(parse("cpu", "--rounds", "1")) == 1
        assert "FAILED 20x256x384: int8*int8 is 1 off float64" in capsys.readouterr().out

    @ON_CPU
    def test_each_call_of_the_cpu_suite_takes_another_copy(self, monkeypatch, device):
        contest, addresses = CpuCase(20, 256, 384).contest(device), []
        monkeypatch.setattr(gemm8, "scaled_mm", lambda a, b: addresses.append(b.data.data_ptr()))
        for variant in ["e4m3*e4m3", "bf16*e4m3"] * 3:
            contest.ours[variant].call(0)
        assert len(set(addresses)) == math.ceil(data.ROTATION_BYTES / (256 * 384)) == 3
        assert addresses[:3] == addresses[3:]

    @ON_CPU
    @pytest.mark.parametrize(
        ("m", "bf16_us", "types"),
        [(20, 9, ["fp32"]), (20, 1.5, ["bf16", "fp32"]), (20, 0.2, ["bf16"]), (1, 9, ["bf16", "fp32"])],
    )
    def test_only_a_hopeless_type_of_the_cpu_peer_is_left_out(self, monkeypatch, device, m, bf16_us, types):
        monkeypatch.setattr(timing, "compare", lambda *_, **__: {"bf16": bf16_us, "fp32": 1})
        peers = CpuCase(m, 256, 384).contest(device).peers()
        assert {name.removesuffix(", swapped") for name in peers} == {f"PyTorch {name}" for name in types}

    @pytest.mark.usefixtures("tuning_folder")
    @pytest.mark.usefixtures("free_planner")
    def test_a_tuned_plan_has_a_column_of_its_own(self, capsys, monkeypatch, device):
        operands = SUITES["large"][0].cases[0].product.operands(device)
        default, other = operands.default_plan().config, tuning.enter_runner_up(operands.a, operands.weights[0])
        table = Path(_core.tuning_path(planner.cuda_index(device)))
        stored, multiply, plans = table.read_bytes(), gemm8.scaled_mm, set()

        def watched(*arguments, **options):
            if "backend" not in options:
                plans.add(str(gemm8.explain(*arguments, **options)).split(" (")[0])
            return multiply(*arguments, **options)

        monkeypatch.setattr(gemm8, "scaled_mm", watched)
        status, output = bench(capsys, device, "large", "--json")
        shape = json.loads(output)["tables"][0]["shapes"][0]
        assert (status, list(shape["variants"]), shape["kernel"]) == (0, ["default", "tuned"], str(default))
        assert plans == {str(default), str(other)}
        assert table.read_bytes() == stored
        assert "tuned" in operands.explain()

    def test_a_wrong_result_is_not_timed_and_the_rest_goes_on(self, capsys, monkeypatch, device):
        spoil_products(monkeypatch, lambda a, options: a.shape[0] == 1 and options.get("constant_b"))
        status, output = bench(capsys, device, "decode", "--json")
        wrong, right = json.loads(output)["tables"][0]["shapes"]
        assert status == 1
        assert wrong["error"].startswith("constant_b is 1 off float64")
        assert wrong["variants"] == {}
        assert right["error"] is None

    def test_a_wrong_peer_is_reported(self, capsys, monkeypatch, device):
        spoil_products(monkeypatch, lambda a, options: "backend" in options)
        status, output = bench(capsys, device, "large")
        assert status == 1
        assert "FAILED 20x256x384: no peer: cuBLASLt #0, tensor scales is 1 off float64" in output


def test_a_refused_peer_is_reported_and_gemm8_is_still_timed(capsys, monkeypatch):
    monkeypatch.setattr(data, "ROTATION_BYTES", 1)
    monkeypatch.setitem(SUITES, "large", [Table("title", [ProductCase(Product(4, 32, 64))])])
    status, output = bench(capsys, CPU, "large", "--json")
    (shape,) = json.loads(output)["tables"][0]["shapes"]
    assert status == 1
    assert shape["error"].startswith("no peer: cuBLASLt has no algorithm")
    assert shape["variants"]["default"]["gemm8_us"] > 0
    assert shape["variants"]["default"]["ratio"] is None


def test_says_when_a_gpu_is_needed(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert command.main(parse("decode", "cpu", "host")) == 2
    output = capsys.readouterr()
    assert output.out == ""
    assert "an NVIDIA GPU is needed for decode, host" in output.err


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["decod"], "invalid choice: 'decod'"),
        (["mid", "--rounds", "0"], "whole number above 0"),
        (["mid", "--rounds", "2", "--load", "results.json"], "not allowed with"),
    ],
)
def test_refuses_bad_arguments(capsys, argv, message):
    with pytest.raises(SystemExit):
        parse(*argv)
    assert message in capsys.readouterr().err


@pytest.mark.usefixtures("toy_suites")
class TestSweep:
    @pytest.mark.slow
    @pytest.mark.parametrize("suite", ["decode", "block", "batched", "weight-only", "four-bits", "repack", "epilogue"])
    def test_writes_a_row_for_each_plan(self, capsys, tmp_path, device, suite):
        status, rows = swept(tmp_path, device, suite, "--constant-b")
        output = printed(capsys, device)
        assert status == 0, output
        cases = [case for table in SUITES[suite] for case in table.cases if isinstance(case, ProductCase)]
        assert sum(row["is_default"] == "1" for row in rows) == len(cases)
        assert all(row["ok"] == "1" and float(row["measured_us"]) > 0 and float(row["peer_us"]) > 0 for row in rows)
        assert f"{suite}: peer / default " in output

    @pytest.mark.slow
    @pytest.mark.parametrize("suite", ["random-outputs", "random-block-outputs"])
    def test_sweeps_every_kind_of_output(self, capsys, tmp_path, device, suite):
        kinds = [*drawn.COMMON_OUTPUTS, *drawn.OTHER_OUTPUTS]
        status, rows = swept(tmp_path, device, suite, "--random-shapes", str(len(kinds)), "--tokens", "1-30", "--apart")
        assert status == 0, capsys.readouterr().out
        assert {(row["apart"], row["ok"], "block" in row["types"]) for row in rows} == {("1", "1", "block" in suite)}
        assert {(row["activation"], row["bias"], row["addend"], row["out"]) for row in rows} == {
            (kind.activation or "none", str(int(kind.bias)), str(int(kind.addend)), kind.out) for kind in kinds
        }

    @pytest.mark.parametrize("argv", [["random", "--no-peer"], ["random-block", "--tokens", "7"]])
    def test_needs_no_peer(self, tmp_path, device, argv):
        status, rows = swept(tmp_path, device, "--tokens", "8", *argv, "--random-shapes", "2")
        assert (status, {(row["apart"], row["ok"], row["peer_us"]) for row in rows}) == (0, {("0", "1", "")})

    @pytest.fixture
    def two_stages_allowed(self, monkeypatch):
        """The CPU's kernels have no settings. This makes them accept, and ignore, `stages=2`."""
        force = planner.force
        monkeypatch.setattr(planner, "force", lambda c: force(c.replace(stages=0) if c.stages == 2 else c))

    @ON_CPU
    @pytest.mark.usefixtures("two_stages_allowed")
    def test_varies_the_fastest_plans_and_skips_what_is_refused(self, tmp_path, device):
        status, rows = swept(tmp_path, device, "mid", "--within", "1e9", "--vary", "stages=0,2,3", "--vary", "band=4")
        estimated = sorted((row for row in rows if row["estimate_us"]), key=lambda row: float(row["measured_us"]))
        varied = [(row["kernel"], row["stages"], row["band"]) for row in rows if not row["estimate_us"]]
        assert status == 0
        assert {row["kernel"] for row in estimated} == set(planner.kernel_names(device))
        assert varied == [(row["kernel"], "2", "1") for row in estimated[:2]]

    @ON_CPU
    @pytest.mark.usefixtures("two_stages_allowed")
    def test_marks_a_plan_that_differs_from_the_default(self, capsys, monkeypatch, tmp_path, device):
        multiply = Operands.multiply

        def off_when_forced(self, copy, config=None, **options):
            result = multiply(self, copy, config, **options)
            result[-1, -1:].add_(int(config is not None and "backend" not in options))
            return result

        monkeypatch.setattr(Operands, "multiply", off_when_forced)
        status, rows = swept(tmp_path, device, "large", "--vary", "stages=2")
        assert status == 1
        assert {(row["is_default"], row["ok"]) for row in rows} == {("1", "1"), ("0", "0")}
        assert "differs from the default plan" in capsys.readouterr().out


@pytest.mark.parametrize("variation", ["kernel=wide", "stages", "stages=two", "share=all", "colour=2"])
def test_sweep_refuses_a_variation_that_it_cannot_apply(capsys, variation):
    with pytest.raises(SystemExit):
        sweep.parse_arguments(["mid", "--csv", "plans.csv", "--vary", variation])
    assert f"cannot vary {variation!r}" in capsys.readouterr().err
