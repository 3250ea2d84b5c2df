"""Models that accelerate spreads over devices, or offloads."""

import copy
import weakref

import pytest
import torch

import gemm8
import tiny_models as tiny
from support.compare import assert_same_bits

accelerate = pytest.importorskip("accelerate")

FAMILIES = ["Llama", "Qwen3Moe", "GptOss"]


def assert_off_the_device(module):
    stored = [tensor for name, tensor in module.state_dict().items() if "_proj" in name]
    assert {tensor.device.type for tensor in stored} == {"meta"}
    assert any(tensor.element_size() == 1 for tensor in stored)


def static(model):
    return {"samples": [torch.arange(256, device=model.device).view(8, 32) % tiny.VOCABULARY]}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("way", ["cpu", "cpu with buffers", "disk"])
def test_weights_leave_the_device_and_the_logits_stay(device, tmp_path, family, way):
    plain = tiny.small(family).to(device)
    model = gemm8.convert(copy.deepcopy(plain), "group", report=None, **static(plain))
    wanted = tiny.logits(gemm8.convert(plain, "group", fuse=False, report=None, **static(plain)))
    fused, calls = tiny.logits(model), tiny.calls(model)
    joined = weakref.ref(model.model.layers[0].self_attn.q_proj.weight_data.untyped_storage())
    if way == "disk":
        accelerate.disk_offload(model, tmp_path, device)
    else:
        accelerate.cpu_offload(model, device, offload_buffers=way != "cpu")
    for _ in range(2):
        assert_off_the_device(model)
        with torch.no_grad():
            assert_same_bits(model(tiny.ids(plain)).logits, wanted)
    assert joined() is None or (device.type == "cpu" and way != "disk")  # There, the offloaded copy is the same memory.
    accelerate.hooks.remove_hook_from_submodules(model)
    assert tiny.calls(model) == calls
    assert_same_bits(tiny.logits(model), fused)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("stored", ["16 bits", "8 bits", "calibrated"])
def test_a_device_map_with_the_cpu_and_the_disk(device, tmp_path, family, stored):
    original, folder = tiny.small(family, num_hidden_layers=3), tmp_path / "model"
    (gemm8.convert(original, report=None) if stored == "8 bits" else original).save_pretrained(folder)
    options = static(copy.deepcopy(original).to(device)) if stored == "calibrated" else {}
    wanted = gemm8.from_pretrained(folder, device=device, fuse=False, **options)
    main = 0 if device.type == "cuda" else "cpu"
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"], main)
    places |= {"model.layers.1": "cpu", "model.layers.2": "disk"}
    model = gemm8.from_pretrained(folder, device_map=places, offload_folder=tmp_path / "offload", **options)
    assert model.model.layers[0].self_attn.q_proj.weight_data.device == device
    assert_same_bits(tiny.logits(model), tiny.logits(wanted))
    assert_off_the_device(model.model.layers[2])
    model.save_pretrained(tmp_path / "saved")
    tiny.assert_same_state(gemm8.from_pretrained(tmp_path / "saved", device=device), wanted)


def test_an_automatic_map_counts_8_bits_for_each_weight(device, tmp_path):
    original = tiny.make(num_hidden_layers=8)
    original.save_pretrained(tmp_path)
    room = {0 if device.type == "cuda" else "cpu": int(0.7 * original.get_memory_footprint())}
    model = tiny.transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=gemm8.Gemm8Config(), device_map="auto", max_memory=room
    )
    assert {tensor.device for tensor in model.state_dict().values()} == {device}
    assert_same_bits(tiny.logits(model), tiny.logits(gemm8.from_pretrained(tmp_path, device=device)))


def test_a_model_that_has_hooks_already_converts(device):
    wanted = tiny.small("Qwen3Moe").to(device)
    model = accelerate.dispatch_model(copy.deepcopy(wanted), {"model": device, "lm_head": device}, force_hooks=True)
    assert tiny.convert(model).converted == tiny.convert(wanted, fuse=False).converted
    assert_same_bits(tiny.logits(model), tiny.logits(wanted))


@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("argument", ["device", "device_map"])
def test_loading_never_holds_much_more_than_the_model(gpu, tmp_path, family, quantized, argument):
    original = tiny.small(family, num_hidden_layers=8, intermediate_size=1024)
    layer_bytes = sum(parameter.nbytes for parameter in original.model.layers[0].parameters())
    (gemm8.convert(original) if quantized else original).save_pretrained(tmp_path)
    torch.cuda.reset_peak_memory_stats(gpu)
    before = torch.cuda.memory_allocated(gpu)
    model = gemm8.from_pretrained(tmp_path, **{argument: gpu})
    assert torch.cuda.max_memory_allocated(gpu) - before <= 1.15 * model.get_memory_footprint() + layer_bytes
