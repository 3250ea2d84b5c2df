"""Loading through transformers: its options, its names, and what exporters and users write."""

import gc
import sys
import warnings
import weakref

import pytest
import torch
from safetensors.torch import load_file

import checkpoints
import gemm8
import tiny_models as tiny
from checkpoints import TENSOR, UP
from gemm8._checkpoints import files
from support import reference
from support.compare import assert_same_bits
from support.formats import BF16, FP16, FP32, INT8
from support.processes import python
from test_bad_checkpoints import assert_refused
from test_from_pretrained import assert_holds

transformers = tiny.transformers


@pytest.mark.parametrize("family", ["Llama", "Qwen3Moe"])
@pytest.mark.parametrize("stored_as", ["safetensors", "pickle"])
def test_transformers_own_loader_takes_the_config(tmp_path, family, stored_as):
    wanted, reports = tiny.small(family), []
    wanted.save_pretrained(tmp_path)
    if stored_as == "pickle":
        torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
        (tmp_path / "model.safetensors").unlink()
    options = {"skip": lambda name, _: ".0.self_attn" in name}
    config = gemm8.Gemm8Config("block", report=reports.append, **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    assert reports == [tiny.convert(wanted, "block", **options)]
    tiny.assert_same_state(model, wanted)
    model.save_pretrained(tmp_path / "saved")
    assert_same_bits(tiny.logits(gemm8.from_pretrained(tmp_path / "saved", device="cpu")), tiny.logits(model))


def test_a_backbone_gets_a_new_head(tmp_path):
    tiny.small("Bert", "MaskedLM").save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="does not use: cls.predictions"):
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            tmp_path, quantization_config=gemm8.Gemm8Config(), num_labels=5
        )
    assert (type(model.bert.pooler.dense), type(model.classifier)) == (gemm8.nn.Linear, torch.nn.Linear)
    assert tiny.logits(model).shape == (2, 5)


def test_other_options_go_to_transformers(tmp_path):
    original = gemm8.convert(tiny.small("Llama", dtype=FP16), report=None)
    original.save_pretrained(tmp_path / "inner", variant="fp8", max_shard_size="200KB")
    hub = {"token": False, "cache_dir": tmp_path / "cache", "local_files_only": True, "revision": "main"}
    model, info = gemm8.from_pretrained(
        tmp_path,
        device="cpu",
        dtype="auto",
        subfolder="inner",
        variant="fp8",
        use_cache=False,
        attn_implementation="eager",
        output_loading_info=True,
        **hub,
    )
    tiny.assert_same_state(model, original)
    assert (model.dtype, model.config.use_cache, model.config._attn_implementation) == (FP16, False, "eager")
    assert not any(info.values())
    assert tiny.logits(model.float()).dtype == FP32
    assert_refused(tmp_path, "device and device_map", device_map="cpu")


def test_a_name_on_the_hub_is_found_in_the_cache(tmp_path):
    repository, commit = tmp_path / "models--some--model", "0" * 40
    original = gemm8.convert(tiny.small("Llama"), report=None)
    original.save_pretrained(repository / "snapshots" / commit / "inner", max_shard_size="200KB")
    options = {"cache_dir": tmp_path, "local_files_only": True, "revision": commit, "subfolder": "inner"}
    tiny.assert_same_state(gemm8.from_pretrained("some/model", device="cpu", **options), original)
    assert_refused("some/other", "cannot be downloaded", **options)


def test_a_model_is_freed_as_soon_as_it_is_deleted(tmp_path):
    tiny.small("Qwen3Moe").save_pretrained(tmp_path)
    model = gemm8.from_pretrained(tmp_path, device="cpu")
    gc.collect()
    weight = weakref.ref(model.model.layers[1].self_attn.q_proj.weight_data)
    del model
    assert weight() is None


def test_infinity_as_transformers_writes_it(tmp_path):
    tiny.small("Mamba2").save_pretrained(tmp_path)
    assert '"__float__": "Infinity"' in (tmp_path / "config.json").read_text("utf-8")
    model = gemm8.from_pretrained(tmp_path, device="cpu")
    assert model.config.time_step_limit[-1] == torch.inf
    assert tiny.logits(model).isfinite().all()


def test_settings_inside_the_text_config(tmp_path):
    original = tiny.llava()
    checkpoint = checkpoints.published(original, tmp_path, wanted=lambda name: "language_model.model.layers" in name)
    checkpoint.config["text_config"]["quantization_config"] = checkpoint.config.pop("quantization_config")
    model = gemm8.from_pretrained(checkpoint.write(tmp_path), device="cpu", dtype=FP32)
    assert len(tiny.layers(model)) == 14
    assert {each.dtype for each in model.parameters()} == {FP32}
    assert tiny.distance(tiny.logits(model), tiny.logits(original)) < 0.08


def test_older_modelopt_settings(tmp_path):
    settings = {"quant_library": "modelopt", "quant_algo": "FP8"}
    checkpoint = checkpoints.make(settings, "tensor", "weight_scale", input_scale=0.02)
    assert_holds(gemm8.from_pretrained(checkpoint.write(tmp_path), device="cpu"), checkpoint.tensors)


def compressed(*inputs, kind="float"):
    weights = {"num_bits": 8, "type": kind, "strategy": "channel", "symmetric": True}
    groups = [{"targets": ["Linear"], "weights": weights, "input_activations": x and weights | x} for x in inputs]
    return {"quant_method": "compressed-tensors", "config_groups": {f"group_{i}": x for i, x in enumerate(groups)}}


def test_the_last_of_two_groups_with_one_target_applies(tmp_path):
    checkpoint = checkpoints.make(compressed({"strategy": "token", "dynamic": True}, None), "row", "weight_scale")
    model = gemm8.from_pretrained(checkpoint.write(tmp_path), device="cpu")
    assert {layer.input_scaling for layer in tiny.layers(model).values()} == {None}


def test_int8_with_asymmetric_dynamic_inputs(tmp_path):
    original, inputs = tiny.make(num_hidden_layers=1), {"strategy": "token", "dynamic": True, "symmetric": False}
    checkpoint = checkpoints.make(compressed(inputs, kind="int"), "row", "weight_scale", original)
    for name, weight in original.state_dict().items():
        if f"{name}_scale" in checkpoint.tensors:
            scale = checkpoint.tensors[f"{name}_scale"] = reference.dynamic_scale(weight, "row", INT8)
            checkpoint.tensors[name] = reference.quantize(weight, scale, INT8)
    model = gemm8.from_pretrained(checkpoint.write(tmp_path), device="cpu")
    assert_holds(model, checkpoint.tensors)
    assert tiny.distance(tiny.logits(model), tiny.logits(original)) < 0.04
    checkpoint.config["quantization_config"] = compressed(inputs | {"strategy": "tensor", "dynamic": False}, kind="int")
    assert_refused(checkpoint.write(tmp_path), "symmetric is False")


def test_an_expert_that_calibration_never_reached(tmp_path):
    checkpoint = checkpoints.published(
        tiny.small("Qwen3Moe"), tmp_path, TENSOR | {"activation_scheme": "static"}, "tensor"
    )
    scales = [name.replace("weight_scale_inv", "input_scale") for name in checkpoint.tensors if "_scale" in name]
    checkpoint.tensors |= {name: torch.tensor(0.0 if ".experts.0." in name else 0.25) for name in scales}
    experts = gemm8.from_pretrained(checkpoint.write(tmp_path), device="cpu").model.layers[1].mlp.experts
    assert experts.up_proj.input_scale.item() == experts.down_proj.input_scale.item() == 0.25
    checkpoint.tensors |= {name: torch.tensor(0.0) for name in scales if ".experts." in name}
    assert_refused(checkpoint.write(tmp_path), "input_scale is 0")


@pytest.mark.parametrize("scaling", ["tensor", "row", "block"])
@pytest.mark.parametrize("width", [128, 96])
def test_a_stored_matrix_is_split_together_with_its_scales(tmp_path, scaling, width):
    original = tiny.small("NomicBert", "MaskedLM", hidden_size=width, head_dim=width // 2)
    settings = {"tensor": TENSOR, "row": checkpoints.FBGEMM, "block": checkpoints.BLOCK}[scaling]
    checkpoint = checkpoints.published(original, tmp_path, settings, scaling, lambda name: "Wqkv" in name)
    model = gemm8.from_pretrained(checkpoint.write(tmp_path), device="cpu", fuse=False)  # Fusion would join it again.
    name = next(name for name in checkpoint.tensors if name.endswith("1.attn.Wqkv.weight"))
    wanted = reference.real(checkpoint.tensors[name], checkpoint.tensors[f"{name}_scale_inv"])
    layers = list(tiny.layers(model).values())[3:]
    assert torch.equal(torch.cat([reference.real(x.weight_data, x.weight_scale) for x in layers]), wanted)
    assert {layer.scaling for layer in layers} == {scaling} or (scaling, width) == ("block", 96)


@pytest.mark.parametrize(
    "name",
    ["model.layers.7.mlp.up_proj.weight", f"{UP}.bias", "lm_head.weight_scale", f"{UP}.input_scale"],
    ids=["layer", "bias", "scale beside 16 bits", "static scale of a dynamic layer"],
)
def test_a_tensor_that_is_not_used_is_named(tmp_path, name):
    checkpoint = checkpoints.make()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "gemm8")
        gemm8.from_pretrained(checkpoint.write(tmp_path), device="cpu")
    checkpoint.tensors[name] = torch.ones(320, dtype=BF16)
    with pytest.warns(UserWarning, match=f"does not use: {name}.$"):
        gemm8.from_pretrained(checkpoint.write(tmp_path), device="cpu")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{"max_new_tokens": "20"}', ["max_new_tokens is '20'"]),
        ('{"max_new_tokens": [20]}', ["transformers refuses it"]),
        ('{"max_new_tokens": -1}', ["max_new_tokens"]),
        ('{"max_new_tokens": 20,}', ["JSON"]),
        ("[]", ["not an object"]),
    ],
)
def test_bad_generation_settings_name_their_file(tmp_path, content, words):
    (checkpoints.make().write(tmp_path) / "generation_config.json").write_text(content, "utf-8")
    assert_refused(tmp_path, "generation_config.json", *words)


def test_a_quoted_number_that_would_fail_only_in_generate_is_named(tmp_path):
    (checkpoints.make().write(tmp_path) / "generation_config.json").write_text('{"max_length": "20"}', "utf-8")
    with pytest.warns(UserWarning, match="generation_config.json: max_length is '20'"):
        gemm8.from_pretrained(tmp_path, device="cpu")


def many_experts(folder, count):
    model = tiny.small("Qwen3Moe", num_experts=count, num_hidden_layers=1, moe_intermediate_size=16)
    return checkpoints.published(model, folder).write(folder)


def test_the_work_of_loading_grows_with_the_tensors_and_no_faster(tmp_path, monkeypatch):
    """It counts calls, since a time would depend on the machine. Each opening of a file parses all its names."""
    counts, openings, safe_open = [], [], files.safe_open
    monkeypatch.setattr(files, "safe_open", lambda *args, **kwargs: openings.append(1) or safe_open(*args, **kwargs))
    folders = [many_experts(tmp_path / str(count), count) for count in (2, 22, 222)]
    gemm8.from_pretrained(folders[0], device="cpu")  # imports
    for folder in folders:
        calls = []
        sys.setprofile(lambda *_, calls=calls: calls.append(None))
        try:
            gemm8.from_pretrained(folder, device="cpu")
        finally:
            sys.setprofile(None)
        counts.append(len(calls))
    assert (counts[2] - counts[1]) / (counts[1] - counts[0]) < 11
    assert len(openings) == 4


PEAK = """
import re, sys, gemm8
def memory(kind): return int(re.search(kind + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
gemm8.from_pretrained(sys.argv[1], device="cpu")
for folder in sys.argv[2:]:
    open("/proc/self/clear_refs", "w").write("5")
    before = memory("VmRSS")
    model = gemm8.from_pretrained(folder, device="cpu")
    print((memory("VmHWM") - before) / model.get_memory_footprint())
    del model
"""


@pytest.mark.slow
def test_loading_on_the_cpu_peaks_near_the_models_size(tmp_path):
    tiny.small("Mixtral").save_pretrained(tmp_path / "first")
    model = tiny.small("Mixtral", num_hidden_layers=16, intermediate_size=2048)
    model.save_pretrained(tmp_path / "wide")
    gemm8.convert(model, report=None).save_pretrained(tmp_path / "narrow")
    folders = [tmp_path / name for name in ("first", "wide", "narrow")]
    peaks = python("-c", PEAK, *folders, MALLOC_MMAP_THRESHOLD_="65536").split()  # or the heap keeps what was freed
    print(peaks)
    assert [0.9 < float(peak) < 1.3 for peak in peaks] == [True, True]
