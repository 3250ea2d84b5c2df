"""`gemm8 tune`."""

import json
import os
from pathlib import Path

import pytest
import torch

import checkpoints
import gemm8
import tiny_models as tiny
from gemm8 import _cli, _core
from gemm8._ops import planner
from gemm8._timing import data
from gemm8._tuning import Layer
from gemm8._tuning.model_config import decoder_layers
from support.formats import BF16, FP16, FP32, INT8
from support.memory import capped_memory
from support.tensors import normal, weight
from support.walk import is_hopper

pytestmark = pytest.mark.usefixtures("tuning_folder")
LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "torch_dtype": "bfloat16",
}
TINY = LLAMA_8B | {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}
SAMPLES = [torch.arange(32).expand(8, -1)]


@pytest.fixture(autouse=True)
def _few_copies(monkeypatch):
    monkeypatch.setattr(data, "ROTATION_BYTES", 100_000)


def tune(capsys, *argv):
    return _cli.main(["tune", *map(str, argv)]), *capsys.readouterr()


def saved(folder, config, encoding="utf-8"):
    (folder / "config.json").write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode(encoding))
    return folder / "config.json"


def entries(device):
    return json.loads(Path(_core.tuning_path(planner.cuda_index(device))).read_bytes())["entries"]


def test_shapes_and_token_ranges(device, capsys):
    argv = ["64x256", "96X128", "64x256", "--tokens", "5-20, 130,7", "--device", device]
    status, out, progress = tune(capsys, *argv)
    assert (status, "Tuned 8 entries" in out, "0/8" in progress) == (0, True, True)
    found = sorted((entry["n"], entry["k"], entry["m"]) for entry in entries(device))
    assert found == [(n, k, m) for n, k in ((64, 256), (96, 128)) for m in (8, 16, 32, 256)]

    _core.forget_tuning()
    assert "Every entry is already in" in tune(capsys, *argv)[1]
    with gemm8.autotune():
        gemm8.linear(normal((200, 256), BF16, device), weight(64, 256, device))
    assert len(entries(device)) == 8


def test_options_name_the_entry(device, capsys):
    options = "--a fp16 --b int8 --out fp32 --scales block --accumulate fast --gated --constant-b --tokens 1"
    assert tune(capsys, "512x384", *options.split(), "--device", device)[0] == 0
    (entry,) = entries(device)
    traits = [entry[name] for name in ("a", "b", "out", "scales", "accumulate", "gated", "constant_b")]
    assert traits == ["fp16", "int8", "fp32", "block", "fast", True, True]


@pytest.mark.parametrize(
    ("flags", "traits"),
    [
        ("--b int4", ["bf16", "int4", "group128"]),
        ("--b uint4 --scales group32 --out fp16", ["fp16", "uint4", "group32"]),
        ("--b int4 --scales row --a e4m3", ["e4m3", "int4", "row"]),
        ("--b e2m1 --scales group", ["bf16", "e2m1", "group32"]),
        ("--b e2m1 --scales group16", ["bf16", "e2m1", "group16"]),
    ],
)
def test_flags_name_a_4_bit_entry(device, capsys, flags, traits):
    assert tune(capsys, "64x256", *flags.split(), "--tokens", 1, "--device", device)[0] == 0
    (entry,) = entries(device)
    if traits[0] == "e4m3" and device.type == "cuda" and not is_hopper(device):
        traits = ["bf16", *traits[1:]]  # which a plan widens them to
    assert [entry[name] for name in ("a", "b", "scales")] == traits


@pytest.mark.parametrize("flags", ["", "--activated", "--addend", "--activated --addend --out e4m3"])
def test_flags_name_the_kind_of_output(device, capsys, flags):
    assert tune(capsys, "64x128", *flags.split(), "--tokens", 1, "--device", device)[0] == 0
    (entry,) = entries(device)
    assert (entry["activated"], entry["addend"]) == ("--activated" in flags, "--addend" in flags)


def take_cases(device):
    """What the table has entries for. It is then empty."""
    cases = [entry | {"plan": None} for entry in entries(device)]
    Path(_core.tuning_path(planner.cuda_index(device))).unlink()
    _core.forget_tuning()
    return cases


def cases_run_by(model, device):
    with gemm8.autotune(), torch.no_grad():
        model(torch.arange(5, device=device)[None])
    return take_cases(device)


def tiny_model(folder, device, model_type, settings=(), **options):
    transformers = pytest.importorskip("transformers")
    sizes = {name: value for name, value in TINY.items() if isinstance(value, int)} | dict(settings)
    config = transformers.AutoConfig.for_model(model_type, **sizes, head_dim=64, num_hidden_layers=1, vocab_size=300)
    model = gemm8.convert(transformers.AutoModel.from_config(config, dtype=BF16).to(device), **options).eval()
    config.save_pretrained(folder)
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "options", "flags"),
    [
        ("llama", {}, ""),
        ("qwen3", {}, ""),
        ("gemma", {}, ""),
        ("llama", {"weight_dtype": INT8}, "--a int8 --b int8"),
        ("llama", {"input_scaling": None}, "--a bf16"),
        ("llama", {"weight_dtype": torch.int4}, "--b int4"),
    ],
)
def test_a_config_gives_what_the_converted_model_runs(device, capsys, tmp_path, model_type, options, flags):
    run = cases_run_by(tiny_model(tmp_path, device, model_type, **options), device)
    assert tune(capsys, tmp_path, *flags.split(), "--tokens", 5, "--device", device)[0] == 0
    assert take_cases(device) == run
    assert sum(case["addend"] for case in run) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("mixtral", {}), ("qwen3_moe", {"num_experts": 8, "mlp_only_layers": [0]})],
)
def test_a_mixtures_config_covers_its_dense_products(device, capsys, tmp_path, model_type, settings):
    run = cases_run_by(tiny_model(tmp_path, device, model_type, settings), device)
    assert tune(capsys, tmp_path, "--tokens", 5, "--device", device)[0] == 0
    tuned = take_cases(device)
    assert [case for case in run if case not in tuned] == []


@pytest.mark.parametrize(
    "name",
    [
        "compressed-tensors-fp8",
        "compressed-tensors-fp8-block",
        "compressed-tensors-fp8-dynamic",
        "modelopt-block",
        "modelopt-per-channel",
    ],
)
def test_a_quantised_config_covers_what_the_loaded_model_runs(capsys, name):
    pytest.importorskip("transformers")
    folder = Path(__file__).parent / "fixtures" / "checkpoints" / name
    assert tune(capsys, folder, "--tokens", 5, "--device", "cpu")[0] == 0
    tuned = take_cases("cpu")
    assert [
        case for case in cases_run_by(gemm8.from_pretrained(folder, device="cpu"), "cpu") if case not in tuned
    ] == []


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (BF16, {"weight_dtype": torch.int4}),
        (FP32, {"weight_dtype": torch.int4, "scaling": "row"}),
        (FP16, {"weight_dtype": torch.uint4, "group_size": 64}),
        (BF16, {"weight_dtype": torch.int4, "input_scaling": "row"}),
        (BF16, {"weight_dtype": torch.int4, "samples": SAMPLES}),
        (BF16, {"weight_dtype": torch.float4_e2m1fn_x2, "group_size": 16}),
        (BF16, {"weight_dtype": INT8, "samples": SAMPLES}),
        (BF16, {"weight_dtype": INT8, "input_scaling": None}),
        (BF16, {"input_scaling": "group"}),
        (BF16, {"weight_dtype": INT8, "scaling": "tensor", "input_scaling": "group"}),
    ],
)
def test_a_saved_config_gives_what_the_loaded_model_runs(capsys, tmp_path, dtype, options):
    gemm8.convert(tiny.make(dtype=dtype, num_hidden_layers=1), report=None, **options).save_pretrained(tmp_path)
    run = cases_run_by(gemm8.from_pretrained(tmp_path, device="cpu"), "cpu")
    assert tune(capsys, tmp_path, "--tokens", 5, "--device", "cpu")[0] == 0
    assert take_cases("cpu") == run


@pytest.mark.parametrize(
    ("settings", "b", "scales"),
    [
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, "int4", "group128"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 256, "sym": False}, "uint4", "group128"),
        ({"quant_method": "gptq", "bits": 4, "group_size": -1}, "int4", "row"),
        ({"quant_method": "awq", "bits": 4, "group_size": 64}, "uint4", "group64"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "e2m1", "group16"),
    ],
)
def test_a_4_bit_config_gives_4_bit_entries(device, capsys, tmp_path, settings, b, scales):
    path = saved(tmp_path, TINY | {"quantization_config": settings})
    assert tune(capsys, path, "--tokens", 1, "--device", device)[0] == 0
    assert [(entry["a"], entry["b"], entry["scales"]) for entry in entries(device)] == [("bf16", b, scales)] * 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_llama_8b_has_four_products(tmp_path, encoding):
    shapes = [(6144, 4096, {}), (28672, 4096, {"gated": True}), *((4096, k, {"addend": True}) for k in (4096, 14336))]
    wanted = [Layer(n, k, constant_b=True, **traits) for n, k, traits in shapes]
    assert decoder_layers(saved(tmp_path, LLAMA_8B, encoding)) == wanted


def test_a_config_gives_the_types_and_may_nest_the_sizes(tmp_path):
    config = {"text_config": TINY, "dtype": "float16", "quantization_config": checkpoints.BLOCK}
    assert {(layer.out, layer.scales) for layer in decoder_layers(saved(tmp_path, config))} == {(FP16, "block")}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (None, "does not exist"),
        (b"", "is not JSON"),
        (b"\x80\x04binary", "is not JSON"),
        (json.dumps(TINY).encode()[:-9], "is not JSON"),
        ([TINY], "holds no JSON object"),
        ({"n_embd": 768}, "has no hidden_size"),
        (TINY | {"intermediate_size": "384"}, "intermediate_size '384'"),
        (TINY | {"num_attention_heads": 0}, "num_attention_heads 0"),
        (TINY | {"kv_lora_rank": 512}, "latent attention"),
        (TINY | {"quantization_config": {"quant_method": "mxfp4"}}, "quantises only experts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_config_is_named(capsys, tmp_path, tuning_folder, config, cause):
    path = tmp_path / "config.json" if config is None else saved(tmp_path, config)
    status, out, error = tune(capsys, "16x16", path)
    assert (status, out, tuning_folder.exists()) == (1, "", False)
    assert str(path) in error
    assert cause in error


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("0x16", "a weight's shape such as"),
        ("16x16 --device cuda:99", "--device is cuda:99"),
        ("15x16 --gated", "odd number of rows"),
        ("16x16 --gated --activated", "--activated is for a product with no gate"),
        ("16x16 --a int8", "int8"),
        ("16x16 --scales group32", "Set --scales to row or group or block."),
        ("16x16 --b int4 --scales block", "Set --scales to group128 or group64 or group32 or row."),
        ("16x16 --b e2m1 --scales row", "Set --scales to group32 or group16."),
        ("16x16 4096000x4096000", "4096000x4096000 is not tuned for 4096 tokens, because that needs"),
        ("409600x409600 --a fp32 --b fp32 --tokens 999999999", "409600x409600"),
        ("2147483648x1", "2147483648x1 is not tuned for 4096 tokens, because each dimension must be below 2^31"),
    ],
)
def test_bad_arguments(capsys, tuning_folder, argv, cause):
    status, _, error = tune(capsys, *argv.split())
    assert (status, cause in error, tuning_folder.exists()) == (1, True, False)


@pytest.mark.parametrize("tokens", ["0", "9-1", "1..8", "1,", "1-99999999999"])
def test_bad_tokens(capsys, tokens):
    with pytest.raises(SystemExit):
        tune(capsys, "16x16", "--tokens", tokens)
    assert "is not a count above 0" in capsys.readouterr().err


def test_a_shape_that_the_allocator_refuses(capsys):
    with capped_memory(torch.device("cpu")):
        status, out, error = tune(capsys, "16384x16384", "--tokens", 1, "--device", "cpu")
    assert (status, out) == (1, "")
    assert error.endswith(
        "gemm8 tune: 16384x16384 is not tuned for 1 tokens, because cpu has too little free memory.\n"
    )


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("kind", ["a_file", "read_only_folder", "read_only_table", "damaged_table"])
def test_says_that_nothing_was_saved(capsys, tuning_folder, kind):
    table = Path(_core.tuning_path(None))
    if kind == "a_file":
        tuning_folder.touch()
    elif kind == "read_only_folder":
        tuning_folder.mkdir(mode=0o555)
        if os.access(tuning_folder, os.W_OK):
            pytest.skip("this user may write anywhere")
    else:
        tune(capsys, "16x32", "--tokens", 1, "--device", "cpu")
        table.chmod(0o444) if kind == "read_only_table" else table.write_bytes(b"{")
        _core.forget_tuning()
    for _ in range(2):  # The second run finds the entry, but only in memory.
        status, out, error = tune(capsys, "16x16", "--tokens", 1, "--device", "cpu")
        assert (status, out) == (1, "")
        assert f"gemm8 tune: Nothing was saved to {table}, because " in error


def test_says_when_tables_are_ignored(capsys, monkeypatch):
    monkeypatch.setenv("GEMM8_IGNORE_TUNING", "1")
    status, _, error = tune(capsys, "16x16")
    assert (status, "GEMM8_IGNORE_TUNING is set" in error) == (1, True)
