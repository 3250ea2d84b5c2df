"""A checkpoint that cannot be loaded gets an error that names the file and the tensor."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch

import checkpoints
import gemm8
import tiny_models as tiny
from checkpoints import BLOCK, FBGEMM, TENSOR, UP
from support.formats import E4M3

EXPORTED = Path(__file__).parent / "fixtures" / "checkpoints"
WEIGHT, SCALE, WEIGHTS = f"{UP}.weight", f"{UP}.weight_scale_inv", "model.safetensors"


def assert_refused(folder, *words, **options):
    with pytest.raises(gemm8.Error) as refusal:
        gemm8.from_pretrained(folder, **{"device": "cpu"} | options)
    assert all(word in str(refusal.value) for word in words), refusal.value


@pytest.mark.parametrize(
    ("name", "tensor", "words"),
    [
        (SCALE, None, [WEIGHTS, WEIGHT, "neither"]),
        (SCALE, torch.ones(2, 3), [WEIGHTS, SCALE, "[2, 3]", "[3, 2]"]),
        (SCALE, torch.ones(6), [WEIGHTS, SCALE, "[6]"]),
        (SCALE, torch.ones(()), [WEIGHTS, SCALE, "shape []"]),
        (SCALE, torch.ones(3, 2, dtype=torch.int32), [WEIGHTS, SCALE, "I32"]),
        (SCALE, torch.full((3, 2), math.nan), [WEIGHTS, SCALE, "nan"]),
        (WEIGHT, torch.ones(256, 320).to(E4M3), [WEIGHTS, WEIGHT, "[256, 320]"]),
        (WEIGHT, torch.ones(320, 128, dtype=torch.uint8), [WEIGHTS, WEIGHT, "U8"]),
        (WEIGHT, None, [WEIGHT, "lack"]),
        ("model.norm.weight", None, ["model.norm.weight", "lack"]),
        ("model.norm.weight", torch.ones(3), [WEIGHTS, "model.norm.weight", "[3]"]),
        ("model.embed_tokens.weight", torch.ones(64, 256).to(E4M3), [WEIGHTS, "embed_tokens", "F8_E4M3"]),
    ],
)
def test_a_bad_tensor(tmp_path, name, tensor, words):
    checkpoint = checkpoints.make()
    del checkpoint.tensors[name]
    checkpoint.tensors |= {} if tensor is None else {name: tensor}
    assert_refused(checkpoint.write(tmp_path), *words)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "hqq"}, ["config.json", "'hqq'"]),
        (BLOCK | {"weight_block_size": [64, 64]}, ["config.json", "_proj.weight", "[64, 64]"]),
        (TENSOR | {"activation_scheme": "static"}, [WEIGHTS, "_proj.input_scale"]),
        (FBGEMM | {"activation_scale_ub": "1200"}, ["config.json", "activation_scale_ub is '1200'"]),
        ({"quant_method": "modelopt", "quant_algo": "INT8_SQ"}, ["config.json", "'INT8_SQ'"]),
        ({"quant_method": "compressed-tensors"}, ["config.json", "config_groups"]),
        ("fp8", ["config.json", "not an object"]),
        (None, [WEIGHTS, "_proj.weight", "no quantization_config"]),
    ],
)
def test_bad_settings(tmp_path, settings, words):
    assert_refused(checkpoints.make(settings, "tensor").write(tmp_path), *words)


@pytest.mark.parametrize(
    ("part", "change", "word"),
    [
        ("weights", {"num_bits": 6}, "num_bits is 6"),
        ("weights", {"symmetric": False}, "symmetric is False"),
        ("weights", {"strategy": "group", "group_size": 32}, "group_size is 32"),
        ("input_activations", {"dynamic": False}, "strategy is 'token'"),
        ("input_activations", {"type": "int"}, "type is 'int'"),
    ],
)
def test_compressed_tensors_schemes_that_are_not_supported(tmp_path, part, change, word):
    folder = shutil.copytree(EXPORTED / "compressed-tensors-fp8-dynamic", tmp_path / "model")
    config = json.loads((folder / "config.json").read_bytes())
    config["quantization_config"]["config_groups"]["group_0"][part].update(change)
    (folder / "config.json").write_text(json.dumps(config), "utf-8")
    assert_refused(folder, "config.json", "_proj.weight", word)


def test_a_config_that_no_model_can_be_built_from(tmp_path):
    checkpoint = checkpoints.make()
    checkpoint.config["hidden_act"] = "SILU"
    assert_refused(checkpoint.write(tmp_path), "config.json", "'SILU'")


def test_missing_and_cut_off_files(tmp_path):
    checkpoints.make().write(tmp_path, shards=3)
    shard = tmp_path / "model-1.safetensors"
    whole = shard.read_bytes()
    for size in (len(whole) - 1, 100, 0):
        shard.write_bytes(whole[:size])
        assert_refused(tmp_path, shard.name, "cut off", "puts model.")
    shutil.copy(tmp_path / "model-0.safetensors", shard)
    assert_refused(tmp_path, shard.name, "model.embed_tokens.weight is missing")
    shard.unlink()
    assert_refused(tmp_path, shard.name, "is missing", "puts model.")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {WEIGHT: "../model.safetensors"}}), "utf-8")
    assert_refused(tmp_path, index.name, "not a file in its folder")
    index.write_text('{"weight_map": {', "utf-8")
    assert_refused(tmp_path, index.name, "JSON")
    index.rename(tmp_path / "pytorch_model.bin")
    assert_refused(tmp_path, "safetensors only")
    assert_refused(tmp_path / "config.json", "Name the folder")
    assert_refused(tmp_path / "absent", "no such folder")


def test_no_code_from_a_checkpoint_runs(tmp_path):
    checkpoint = checkpoints.make()
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')", "utf-8")
    checkpoint.config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    checkpoint.config["attn_implementation"] = checkpoint.config["_attn_implementation"] = "a kernel of its own"
    model = gemm8.from_pretrained(checkpoint.write(tmp_path), device="cpu")
    assert (type(model), model.config._attn_implementation) == (tiny.transformers.LlamaForCausalLM, "sdpa")
    checkpoint.config["architectures"] = ["Model"]
    assert_refused(checkpoint.write(tmp_path), "config.json", "['Model']")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(tmp_path, encoding):
    checkpoint = checkpoints.make()
    (checkpoint.write(tmp_path) / "config.json").write_text(
        json.dumps(checkpoint.config, indent=2), encoding, None, "\r\n"
    )
    assert len(tiny.layers(gemm8.from_pretrained(tmp_path, device="cpu"))) == 7


@pytest.mark.parametrize("option", [{"device": "gpu"}, {"device": "cuda:99"}, {"dtype": E4M3}, {"scaling": "rows"}])
def test_bad_options(option):
    assert_refused(EXPORTED / "bf16", f"{next(iter(option))} is", **option)
