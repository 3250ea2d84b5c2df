"""Loading the published formats, and saving in them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import checkpoints
import gemm8
import tiny_models as tiny
from checkpoints import BLOCK, FBGEMM, TENSOR, UP
from support import reference
from support.compare import assert_same_bits
from support.formats import BF16, E5M2, FP16, FP32, INT8

transformers = tiny.transformers

EXPORTED = Path(__file__).parent / "fixtures" / "checkpoints"


def assert_holds(model, tensors):
    """Every 8-bit tensor's bytes and scales are in the model, and no other layer is quantised."""
    stored = {name.removesuffix(".weight") for name, tensor in tensors.items() if tensor.element_size() == 1}
    layers = tiny.layers(model)
    assert set(layers) == {name for name in stored if "scale" not in name}
    for name, layer in layers.items():
        scale = tensors.get(f"{name}.weight_scale", tensors.get(f"{name}.weight_scale_inv")).float().flatten()
        assert_same_bits(layer.weight_data.cpu(), tensors[f"{name}.weight"])
        assert_same_bits(layer.weight_scale.cpu().flatten(), scale.expand(layer.weight_scale.numel()))
        for key in (f"{name}.input_scale", f"{name}.activation_scale"):
            if key in tensors:
                assert layer.input_scale.item() == tensors[key].item()


def inputs_of(model):
    layer = model.get_submodule(UP)
    return layer.input_scaling if layer.input_scale is None else "static", layer.power_of_two, layer.amax_limit


def assert_saves_and_loads(model, folder, method, **options):
    model.save_pretrained(folder, **options)
    assert json.loads((folder / "config.json").read_bytes())["quantization_config"]["quant_method"] == method
    loaded = gemm8.from_pretrained(folder, device=model.device)
    tiny.assert_same_state(loaded, model)
    assert_same_bits(tiny.logits(loaded), tiny.logits(model))
    return loaded


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("compressed-tensors-fp8", "static"),
        ("compressed-tensors-fp8-dynamic", "row"),
        ("compressed-tensors-fp8-block", "group"),
        ("modelopt-fp8", "static"),
        ("modelopt-per-channel", "row"),
        ("modelopt-block", None),
        ("gemm8-v1", "static"),
    ],
)
def test_files_that_the_exporters_wrote(device, tmp_path, name, inputs):
    model = gemm8.from_pretrained(EXPORTED / name, device=device)
    assert_holds(model, load_file(EXPORTED / name / "model.safetensors"))
    assert inputs_of(model) == (inputs, False, None)
    original = transformers.AutoModelForCausalLM.from_pretrained(EXPORTED / "bf16")
    for key, layer in tiny.layers(model).items():
        real = reference.real(layer.weight_data, layer.weight_scale).cpu()
        assert tiny.distance(real, original.get_submodule(key).weight) < 0.03  # e4m3 rounds to 0.027
    if name.startswith("modelopt"):
        folder = shutil.copytree(EXPORTED / name, tmp_path / "older")
        shutil.copy(EXPORTED / "bf16" / "config.json", folder)  # leaves only hf_quant_config.json to go by
        assert_same_bits(tiny.logits(gemm8.from_pretrained(folder, device=device)), tiny.logits(model))


KINDS = {
    "block": (lambda: checkpoints.make(), ("group", False, None), "fp8"),
    "ue8m0": (lambda: checkpoints.make(BLOCK | {"scale_fmt": "ue8m0"}), ("group", True, None), "fp8"),
    "tensor": (lambda: checkpoints.make(TENSOR, "tensor"), ("row", False, None), "compressed-tensors"),
    "input_scale": (
        lambda: checkpoints.make(TENSOR | {"activation_scheme": "static"}, "tensor", "weight_scale", input_scale=0.02),
        ("static", False, None),
        "compressed-tensors",
    ),
    "activation_scale": (
        lambda: checkpoints.make({"quant_method": "fp8"}, "tensor", activation_scale=[0.02]),
        ("static", False, None),
        "compressed-tensors",
    ),
    "fbgemm": (lambda: checkpoints.make(FBGEMM, "row", "weight_scale"), ("row", False, 2.0), "fbgemm_fp8"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_loads_and_saves(device, tmp_path, kind):
    make, inputs, saved_as = KINDS[kind]
    checkpoint = make()
    model = gemm8.from_pretrained(checkpoint.write(tmp_path), device=device)
    assert_holds(model, checkpoint.tensors)
    assert inputs_of(model) == inputs
    tiny.assert_matches_twin(model)
    assert_saves_and_loads(model, tmp_path, saved_as)  # over the files that it came from


def test_the_closest_config_group_applies(tmp_path):
    def group(target, inputs):
        weights = {"num_bits": 8, "type": "float", "strategy": "channel"}
        return {"targets": [target], "weights": weights, "input_activations": inputs and weights | inputs}

    groups = {
        "class": group("Linear", {"strategy": "token", "dynamic": True}),
        "pattern": group("re:.*mlp", None),
        "name": group(UP, {"strategy": "tensor", "dynamic": True}),
    }
    checkpoint = checkpoints.make(
        {"quant_method": "compressed-tensors", "config_groups": groups}, "row", "weight_scale"
    )
    model = gemm8.from_pretrained(checkpoint.write(tmp_path), device="cpu")
    assert [layer.input_scaling for layer in tiny.layers(model).values()] == [*["row"] * 4, None, "tensor", None]
    assert_saves_and_loads(model, tmp_path, "compressed-tensors")


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_blocks_that_transformers_quantised(tmp_path, scale_fmt):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    class Quantizer:
        quantization_config = transformers.FineGrainedFP8Config(scale_fmt=scale_fmt)

    original = tiny.make(intermediate_size=384)
    checkpoint = checkpoints.make(Quantizer.quantization_config.to_dict(), model=original)
    weights = {name: tensor for name, tensor in original.state_dict().items() if name.endswith("proj.weight")}
    checkpoint.tensors |= Fp8Quantize(Quantizer).convert(weights)
    model = gemm8.from_pretrained(checkpoint.write(tmp_path), device="cpu")
    assert_holds(model, checkpoint.tensors)
    assert tiny.distance(tiny.logits(model), tiny.logits(original)) < 0.06


@pytest.mark.parametrize("dtype", [FP32, BF16, FP16, torch.float8_e8m0fnu])
def test_scales_of_any_type_are_widened_once(tmp_path, dtype):
    checkpoint = checkpoints.make(power_of_two=dtype != FP32)
    checkpoint.tensors |= {name: scale.to(dtype) for name, scale in checkpoint.tensors.items() if "scale" in name}
    model = gemm8.from_pretrained(checkpoint.write(tmp_path), device="cpu").to(BF16)
    assert_holds(model, checkpoint.tensors)


def test_a_ragged_last_block(device, tmp_path):
    checkpoint = checkpoints.make(model=tiny.make(num_hidden_layers=1, intermediate_size=576))
    model = gemm8.from_pretrained(checkpoint.write(tmp_path), device=device)
    scale = checkpoint.tensors[f"{UP}.weight_scale_inv"]
    assert scale.shape == (5, 2)
    wanted = checkpoint.tensors[f"{UP}.weight"][:, 0].float() * scale[torch.arange(576) // 128, 0]
    assert_same_bits(model.get_submodule(UP).weight[:, 0].cpu(), wanted.bfloat16())
    tiny.assert_matches_twin(model)


def test_projections_joined_from_parts_with_a_scale_each(device, tmp_path):
    original = tiny.make("Phi3", num_hidden_layers=1)
    checkpoint = checkpoints.make(TENSOR, "tensor", "weight_scale", original, input_scale=0.02)
    wanted = {}
    for name, rows in {"self_attn.qkv_proj": [256, 128, 128], "mlp.gate_up_proj": [320, 320]}.items():
        name = f"model.layers.0.{name}"
        parts = original.get_submodule(name).weight.detach().split(rows)
        parts = [checkpoints.quantize(part / (1 + index), "tensor") for index, part in enumerate(parts)]
        checkpoint.tensors[f"{name}.weight"] = torch.cat([data for data, _ in parts])
        checkpoint.tensors[f"{name}.weight_scale"] = torch.cat([scale[0] for _, scale in parts])
        checkpoint.tensors[f"{name}.input_scale"] = torch.tensor([0.01, 0.5, 0.02])[: len(rows)]
        wanted[name] = torch.cat([reference.real(*part) for part in parts])
    model = gemm8.from_pretrained(checkpoint.write(tmp_path), device=device)
    for name, values in wanted.items():
        layer = model.get_submodule(name)
        assert torch.equal(reference.real(layer.weight_data, layer.weight_scale).cpu(), values)
        assert layer.input_scale.item() == 0.5


@pytest.mark.parametrize("key", ["modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"])
def test_types_are_trusted_over_skip_lists(tmp_path, key):
    checkpoint = checkpoints.make(BLOCK | {key: ["mlp.gate", "lm_head"]})
    checkpoint.tensors[f"{UP}.weight"] = torch.ones(320, 256, dtype=BF16)
    del checkpoint.tensors[f"{UP}.weight_scale_inv"]
    model = gemm8.from_pretrained(checkpoint.write(tmp_path), device="cpu")
    assert_holds(model, checkpoint.tensors)
    assert (model.get_submodule(UP).weight == 1).all()


@pytest.mark.parametrize(
    "options",
    [
        {"scaling": "group", "weight_dtype": torch.int4, "group_size": 64, "skip": "*.up_proj"},
        {"scaling": "row"},
        {"input_scaling": None},
        {"skip": lambda name, layer: True},
        {"head": True},
    ],
    ids=" ".join,
)
def test_a_quantised_checkpoint_warns_of_the_arguments_that_it_ignores(tmp_path, options):
    checkpoint = checkpoints.make()
    with pytest.warns(UserWarning, match=rf"is quantised already .* ignores {', '.join(options)}\. "):
        assert_holds(gemm8.from_pretrained(checkpoint.write(tmp_path), device="cpu", **options), checkpoint.tensors)


@pytest.mark.filterwarnings("error:gemm8")
def test_arguments_that_count_or_ask_for_nothing_give_no_warning(tmp_path):
    gemm8.from_pretrained(checkpoints.make().write(tmp_path), device="cpu", dtype=FP16, fuse=False, skip=[])
    gemm8.from_pretrained(EXPORTED / "bf16", "block", device="cpu", skip="*.up_proj")


def test_shards_and_spare_tensors(tmp_path):
    checkpoint = checkpoints.make()
    wanted = dict(checkpoint.tensors)
    checkpoint.tensors["model.layers.0.self_attn.k_scale"] = torch.ones(())
    checkpoint.tensors["model.layers.1.mlp.up_proj.weight"] = wanted[f"{UP}.weight"].clone()
    with pytest.warns(UserWarning, match="k_scale, model.layers.1.mlp.up_proj.weight"):
        assert_holds(gemm8.from_pretrained(checkpoint.write(tmp_path, shards=3), device="cpu"), wanted)


@pytest.mark.parametrize("family", ["Qwen2", "GPT2", "Mixtral"])
@pytest.mark.parametrize("options", [{}, {"scaling": "block", "skip": "*.1.*"}, {"head": True}], ids=str)
def test_a_16_bit_checkpoint_loads_as_convert_would_make_it(device, tmp_path, family, options):
    original = tiny.make(family, dtype=FP32, **{"num_local_experts": 2} if family == "Mixtral" else {})
    original.generation_config.max_new_tokens = 3
    original.save_pretrained(tmp_path, max_shard_size="2MB")
    model = gemm8.from_pretrained(str(tmp_path), device=device, dtype=BF16, **options)
    wanted = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=BF16).to(device)
    tiny.convert(wanted, **options)
    tiny.assert_same_state(model, wanted)
    assert_same_bits(tiny.logits(model), tiny.logits(wanted))
    assert model.generate(tiny.ids(model)).shape == (2, 15)


def test_a_file_whose_tensors_are_at_odd_addresses(tmp_path):
    original = tiny.make("Qwen2")
    original.save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    content = file.read_bytes()
    size = int.from_bytes(content[:8], "little")
    file.write_bytes((size + 1).to_bytes(8, "little") + content[8 : 8 + size] + b" " + content[8 + size :])
    tiny.convert(original)
    mapped = gemm8.convert(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), report=None)
    for model in (mapped, gemm8.from_pretrained(tmp_path, device="cpu")):
        assert_same_bits(tiny.logits(model), tiny.logits(original))


SAVED = {
    "row": {},
    "tensor": {"scaling": "tensor", "input_scaling": "tensor"},
    "group": {"scaling": "group"},
    "block": {"scaling": "block", "skip": "*.1.mlp.*"},
    "int8": {"weight_dtype": INT8},
    "weight-only": {"input_scaling": None},
    "static": {"scaling": "tensor", "samples": [torch.arange(32)[None]]},
    "head": {"head": True},
}


@pytest.mark.parametrize("family", ["Qwen2", "GPT2"])
@pytest.mark.parametrize("options", SAVED)
def test_a_converted_model_loads_back_bit_for_bit(device, tmp_path, family, options):
    model = tiny.converted(family, "cpu", **SAVED[options]).to(device)
    method = "fp8" if options == "block" else "compressed-tensors"
    loaded = assert_saves_and_loads(model, tmp_path, method, max_shard_size="500KB")
    tied = loaded.lm_head.weight is loaded.get_input_embeddings().weight
    assert tied == (family == "GPT2" and options != "head")


@pytest.mark.parametrize("options", [name for name in SAVED if name != "head"])
def test_transformers_reads_what_is_saved(tmp_path, options):
    pytest.importorskip("accelerate" if options == "block" else "compressed_tensors")
    model = tiny.make("Qwen2", intermediate_size=384)
    tiny.convert(model, **SAVED[options])
    model.save_pretrained(tmp_path)
    dequantized = transformers.FineGrainedFP8Config if options == "block" else transformers.CompressedTensorsConfig
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=dequantized(dequantize=True)
    )
    for name, layer in tiny.layers(model).items():
        assert tiny.distance(theirs.get_submodule(name).weight.cpu(), layer.weight) < 2**-7


def test_what_no_format_holds_is_not_saved(tmp_path):
    with pytest.raises(gemm8.Error, match="q_proj, with an e5m2 weight"):
        tiny.converted(weight_dtype=E5M2).save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
