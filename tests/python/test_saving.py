"""What is saved: settings that match the file, projections as checkpoints join them, and a save that is whole."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

import gemm8
import tiny_models as tiny
from support.compare import assert_same_bits
from test_bad_checkpoints import assert_refused

transformers = tiny.transformers

MODELS = {
    "Llava": (tiny.llava, "*vision_tower*"),
    "Qwen3Moe": (lambda: tiny.small("Qwen3Moe"), ()),
    "16-bit experts": (lambda: tiny.small("Mixtral"), "*.0.mlp.experts"),
    "NomicBert": (lambda: tiny.small("NomicBert", "MaskedLM"), "*.0.self_attn.k_proj"),
}


def is_declared_quantized(settings, name):
    """As compressed-tensors' own code reads them, or as servers read the list of the `fp8` format."""
    if settings["quant_method"] == "fp8":
        return name not in settings["modules_to_not_convert"]
    library = pytest.importorskip("compressed_tensors")
    config = library.QuantizationConfig.model_validate(settings)
    targets = [target for group in config.config_groups.values() for target in group.targets]
    return library.utils.is_match(name, torch.nn.Linear(1, 1), targets, config.ignore)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("scaling", ["row", "block"])
def test_a_matrix_is_declared_quantised_exactly_if_it_is(tmp_path, kind, scaling):
    make, skip = MODELS[kind]
    model = make()
    tiny.convert(model, scaling, skip=skip)
    model.save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_bytes())["quantization_config"]
    for tensors in (load_file(tmp_path / "model.safetensors"), model.state_dict()):
        matrices = {name[:-7]: x for name, x in tensors.items() if name.endswith(".weight") and x.dim() == 2}
        declared = {name for name in matrices if is_declared_quantized(settings, name)}
        assert declared == {name for name, x in matrices.items() if x.element_size() == 1}
    tiny.assert_same_state(gemm8.from_pretrained(tmp_path, device="cpu"), model)


def test_compressed_tensors_gives_each_layer_its_own_scheme(tmp_path):
    library = pytest.importorskip("compressed_tensors.quantization")
    model, plain = tiny.llava(), tiny.llava()
    tiny.convert(model, "group", weight_dtype=torch.int8, skip="*.self_attn.*")
    tiny.convert(model, input_scaling=None, skip="*vision_tower*")
    model.save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_bytes())["quantization_config"]
    library.apply_quantization_config(plain, library.QuantizationConfig.model_validate(settings))
    schemes = {name: x.quantization_scheme for name, x in plain.named_modules() if hasattr(x, "quantization_scheme")}
    assert schemes.keys() == tiny.layers(model).keys()
    for name, scheme in schemes.items():
        wanted = ("float", "channel", True) if "self_attn" in name else ("int", "group", False)
        assert (scheme.weights.type, scheme.weights.strategy, scheme.input_activations is None) == wanted


JOINED = {
    "NomicBert": lambda: tiny.small("NomicBert", "MaskedLM"),
    "NomicBert with ragged blocks": lambda: tiny.small("NomicBert", "MaskedLM", hidden_size=96, head_dim=48),
    "Dinov2": lambda: tiny.small("Dinov2", "", use_swiglu_ffn=True, image_size=28),
}


@pytest.mark.parametrize("kind", JOINED)
@pytest.mark.parametrize("scaling", ["tensor", "row", "group", "block"])
def test_projections_that_checkpoints_join_load_back(tmp_path, kind, scaling):
    model = JOINED[kind]()
    tiny.convert(model, scaling)
    model.save_pretrained(tmp_path)
    if kind.startswith("NomicBert"):  # Blocks are never cut, so ragged ones stay apart.
        joined = any("Wqkv" in name for name in load_file(tmp_path / "model.safetensors"))
        assert joined == (kind == "NomicBert" or scaling != "block")
    tiny.assert_same_state(gemm8.from_pretrained(tmp_path, device="cpu"), model)


def test_an_untied_head_leaves_the_other_ties_whole(tmp_path):
    model = tiny.small("Bert", "MaskedLM")
    tiny.convert(model, head=True)
    model.save_pretrained(tmp_path)
    assert_same_bits(tiny.logits(gemm8.from_pretrained(tmp_path, device="cpu")), tiny.logits(model))


@pytest.fixture
def old_and_new():
    return [gemm8.convert(tiny.small("Llama"), scaling, report=None) for scaling in ("row", "block")]


def assert_holds(folder, model):
    tiny.assert_same_state(gemm8.from_pretrained(folder, device="cpu"), model)


@pytest.mark.parametrize("sizes", [("1GB", "100KB"), ("100KB", "1GB"), ("100KB", "150KB")], ids=str)
def test_a_save_replaces_the_one_before(tmp_path, old_and_new, sizes):
    (tmp_path / "over").mkdir()
    (tmp_path / "over" / "tokenizer.json").write_text("{}", "utf-8")
    for model, size in zip(old_and_new, sizes, strict=True):
        model.save_pretrained(tmp_path / "over", max_shard_size=size)
    assert_holds(tmp_path / "over", model)
    model.save_pretrained(save_directory=str(tmp_path / "fresh"), max_shard_size=size)
    assert set(os.listdir(tmp_path / "over")) == {*os.listdir(tmp_path / "fresh"), "tokenizer.json"}


def test_a_save_that_is_killed_at_any_step_leaves_one_whole_model(tmp_path, monkeypatch, old_and_new):
    """A copy of the folder before each step is what a killed process would have left."""
    (old, new), folder, copies = old_and_new, tmp_path / "model", []
    old.save_pretrained(folder, max_shard_size="200KB")

    def watched(step):
        def call(*args, **kwargs):
            copies.append(shutil.copytree(folder, tmp_path / str(len(copies))))
            return step(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for owner, step in ((transformers.modeling_utils, "safe_save_file"), (os, "replace"), (os, "unlink")):
            patch.setattr(owner, step, watched(getattr(owner, step)))
        new.save_pretrained(folder, max_shard_size="200KB")
    found = []
    for left in copies:
        loaded = gemm8.from_pretrained(left, device="cpu")
        found.append(loaded.model.layers[0].mlp.up_proj.scaling)
        tiny.assert_same_state(loaded, new if found[-1] == "block" else old)
    assert found == sorted(found, reverse=True)
    assert min(found.count("row"), found.count("block")) >= 2
    new.save_pretrained(copies[1])
    assert not [name for name in os.listdir(copies[1]) if name.startswith(".")]


def test_a_save_that_fails_leaves_the_old_one(tmp_path, old_and_new):
    old_and_new[0].save_pretrained(tmp_path)
    files = os.listdir(tmp_path)
    with pytest.raises(ValueError, match="Unit"):
        old_and_new[1].save_pretrained(tmp_path, max_shard_size="1 parsec")
    assert os.listdir(tmp_path) == files
    assert_holds(tmp_path, old_and_new[0])


def test_two_saves_in_one_folder_are_refused(tmp_path):
    for name in ("first", "second"):
        gemm8.convert(tiny.small("Llama"), report=None).save_pretrained(tmp_path / name, max_shard_size="200KB")
    shard = sorted((tmp_path / "second").glob("*.safetensors"))[-1]
    shutil.copy(shard, tmp_path / "first")
    assert_refused(tmp_path / "first", shard.name, "two different saves")
    shutil.copy(shard, tmp_path / "second" / "model.safetensors")
    assert_refused(tmp_path / "second", "two saves", "model.safetensors.index.json")
