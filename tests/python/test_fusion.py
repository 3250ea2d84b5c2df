"""gemm8.convert on transformers' models."""

import copy
import pickle

import pytest
import safetensors.torch
import torch

import architectures
import gemm8
import tiny_models as tiny
from support import streams
from support.compare import assert_same_bits
from support.formats import BF16, FP16, FP32

transformers = tiny.transformers

FAMILIES = ["Llama", "Mistral", "Qwen2", "Qwen3", "GPT2"]
FUSED_LAYER = ["module_normed_linear", "module_linear", "module_normed_mlp"]
OPTIONS = tiny.OPTIONS | {"static": {"samples": True}}


def converted(family, device, name="row", **changes):
    model, options = tiny.make(family, device, **changes), OPTIONS[name]
    tiny.convert(model, **options | ({"samples": [tiny.ids(model)]} if "samples" in options else {}))
    return model


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", OPTIONS)
def test_matches_its_float64_twin(device, family, options):
    model = converted(family, device, options)
    tiny.assert_matches_twin(model)
    assert tiny.calls(model) == 2 * FUSED_LAYER


@pytest.mark.parametrize("dtype", [FP16, FP32])
@pytest.mark.parametrize("options", ["row", "weight-only"])
def test_other_types_and_biases_everywhere(device, dtype, options):
    model = converted("Llama", device, options, dtype=dtype, attention_bias=True, mlp_bias=True)
    assert tiny.logits(model).dtype == dtype
    tiny.assert_matches_twin(model)
    with torch.autocast(device.type, BF16):
        autocast = tiny.logits(model)
    assert tiny.distance(autocast, tiny.logits(model)) < tiny.TWIN_TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
def test_stays_close_to_the_original_and_keeps_its_names(device, family):
    model = tiny.make(family, device)
    wanted, names = tiny.logits(model), set(model.state_dict())
    report = tiny.convert(model)
    assert list(report.skipped) == ["lm_head"]
    assert set(model.state_dict()) == names | {f"{name}.weight_scale" for name in report.converted}
    assert tiny.distance(tiny.logits(model), wanted) < 0.06
    assert len(report.fused) == (4 if family == "GPT2" else 6)
    assert tiny.calls(model) == 2 * FUSED_LAYER


def test_ragged_blocks_share_an_input_but_no_weight(device):
    model = converted("Llama", device, "block", num_key_value_heads=1, attention_bias=True)
    assert tiny.calls(model)[:5] == ["rms_norm_quantize", *["module_linear"] * 4]
    tiny.assert_matches_twin(model)
    model.model.layers[0].input_layernorm.register_forward_hook(lambda _, args, out: out)
    assert tiny.calls(model)[:5] == ["quantize", *["module_linear"] * 4]
    tiny.assert_matches_twin(model)


CLIPPING = {
    "static": {"q": 2e-3, "k": 2e-3, "v": 2e-3, "gate": 1e-3, "up": 1e-3, "down": 2e-5},
    "static and unequal": {"q": 1.0, "k": 1.0, "v": 5e-4, "gate": 1.0, "up": 5e-4},
    "only the hidden layer": {"down": 2e-5},
}


@pytest.mark.parametrize("scales", CLIPPING)
@pytest.mark.parametrize("option", ["input_scale", "amax_limit"])
def test_each_layer_clips_its_input_as_it_would_alone(device, scales, option):
    model = tiny.converted("Llama", device)
    unclipped = tiny.logits(model)
    for name, layer in tiny.layers(model).items():
        if scale := CLIPPING[scales].get(name.split(".")[-1].removesuffix("_proj")):
            value = scale if option == "input_scale" else scale * 448
            model.set_submodule(name, gemm8.nn.Linear(layer.quantized_weight, **{option: value}))
    tiny.convert(model)  # fuses again
    tiny.assert_matches_twin(model)
    assert tiny.distance(tiny.logits(model), unclipped) > 3 * tiny.TWIN_TOLERANCE


def test_an_unknown_activation_a_skipped_layer_and_fuse_off(device):
    model = converted("Llama", device, hidden_act="mish")
    assert not any("mlp" in name for name in tiny.calls(model))
    tiny.assert_matches_twin(model)
    for pattern in ("*.k_proj", "*.o_proj", "*.up_proj", "*.down_proj"):
        tiny.assert_matches_twin(tiny.converted("Llama", device, skip=pattern))
    assert tiny.calls(tiny.converted("Llama", device, fuse=False)) == ["module_linear"] * 14


@pytest.mark.parametrize("family", ["Qwen3", "GPT2"])
@pytest.mark.parametrize("early", [False, True])
def test_a_hook_on_any_module_runs_and_sees_tensors(family, early):
    model = tiny.make(family, num_hidden_layers=1)
    seen = []

    def watch(module):
        return module.register_forward_hook(lambda _, args, kwargs, out: seen.append((args, kwargs)), with_kwargs=True)

    def visits(model, name):
        seen.clear()
        hook = watch(model.get_submodule(name))
        if early:
            tiny.convert(model)
        tiny.logits(model)
        hook.remove()
        assert all(torch.is_tensor((*args, *kwargs.values())[0]) for args, kwargs in seen)
        return len(seen)

    names = [name for name, _ in model.named_modules() if ".0" in name]
    twin = copy.deepcopy(model)
    if not early:
        tiny.convert(model)
    for name in names:
        assert visits(model, name) == visits(copy.deepcopy(twin), name) == (0 if "attn_dropout" in name else 1), name
    assert any("mlp" in name for name in tiny.calls(model))


def test_global_hooks_and_a_replaced_forward_run():
    model, seen = tiny.converted(), []
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda module, _: seen.append(module)):
        tiny.logits(model)
    assert set(tiny.layers(model).values()) <= set(seen)
    layer = model.model.layers[0].mlp.up_proj
    layer.forward = lambda x: seen.clear() or type(layer).forward(layer, x)
    tiny.logits(model)
    assert not seen


CHANGES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "casts": lambda model: model.float().bfloat16(),
    "by the CPU": lambda model: (device := model.device) and model.cpu().to(device),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("options", ["tensor", "group", "static"])
def test_copies_stay_fused_and_equal(device, change, options):
    model = converted("Qwen2", device, options).bfloat16()
    wanted, calls = tiny.logits(model), tiny.calls(model)
    result = CHANGES[change](model)
    assert tiny.calls(result) == calls
    assert_same_bits(tiny.logits(result), wanted)


@pytest.mark.parametrize("way", ["copy", "assign", "in place", "safetensors"])
def test_the_fused_path_sees_new_weights(device, tmp_path, way):
    model, other = (converted("Qwen2", device, "static") for _ in range(2))
    tiny.logits(model)
    if way == "in place":
        for name, tensor in model.state_dict().items():
            tensor.copy_(other.state_dict()[name])
    elif way == "safetensors":
        safetensors.torch.save_model(other, tmp_path / "model.safetensors")
        safetensors.torch.load_model(model, tmp_path / "model.safetensors")
    else:
        model.load_state_dict(other.state_dict(), assign=way == "assign")
    assert tiny.calls(model) == tiny.calls(other)
    assert_same_bits(tiny.logits(model), tiny.logits(other))


def test_a_replaced_scale_or_layer_is_used(device):
    model = tiny.converted("Llama", device)
    first, second = model.model.layers
    first.self_attn.v_proj.weight_scale = first.self_attn.v_proj.weight_scale * -4
    second.mlp.up_proj = gemm8.convert(torch.nn.Linear(256, 320, False, device, BF16), report=None)
    tiny.assert_matches_twin(model)


def test_joined_weights_take_no_more_memory():
    model = tiny.converted()
    storages = {layer.weight_data.untyped_storage() for layer in tiny.layers(model).values()}
    assert sum(each.nbytes() for each in storages) == sum(x.weight_data.nbytes for x in tiny.layers(model).values())


@pytest.mark.parametrize("family", ["Llama", "GPT2"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@torch.no_grad()
def test_generate_agrees_with_a_whole_pass(device, family, cache):
    with torch.inference_mode():
        model = tiny.converted(family, device)
    options = {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    result = model.generate(tiny.ids(model), max_new_tokens=4, cache_implementation=cache, **options)
    whole = model(result.sequences[:, :-1], attention_mask=torch.ones_like(result.sequences[:, :-1]))
    assert tiny.distance(torch.stack(result.logits, 1), whole.logits[:, -4:]) < tiny.TWIN_TOLERANCE


def test_hidden_states_are_recorded_and_inputs_left_alone(device):
    model = tiny.converted("Llama", device)
    with torch.no_grad():
        embedded = model.model.embed_tokens(tiny.ids(model))
        given = embedded.clone()
        model(inputs_embeds=given)
        assert_same_bits(given, embedded)
        states, wanted = (m(tiny.ids(m), output_hidden_states=True).hidden_states for m in (model, tiny.twin(model)))
    assert max(map(tiny.distance, states, wanted)) < tiny.TWIN_TOLERANCE


@pytest.mark.parametrize("family", ["Qwen2", "GPT2"])
@torch.no_grad()
def test_compiles_whole_and_a_cuda_graph_would_copy_no_weight(device, family):
    model, graphs = converted(family, device, num_hidden_layers=1), []
    torch.compiler.reset()

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(model.forward, fullgraph=True, backend=backend)
    assert_same_bits(compiled(tiny.ids(model)).logits, tiny.logits(model))
    called = [str(node.target).split(".")[1] for node in graphs[0].graph.nodes if str(node.target).startswith("gemm8.")]
    assert [name.replace("joined", "normed") for name in called] == tiny.calls(model)
    inputs = [node.meta for node in graphs[0].graph.find_nodes(op="placeholder")]
    weights = [meta for meta in inputs if meta["example_value"].dtype in (torch.float8_e4m3fn, FP32)]
    assert len(weights) >= 8
    assert all(meta["tensor_dict"].get("_dynamo_static_input_type") for meta in weights)


@torch.no_grad()
def test_recording_hidden_states_leaves_a_model_fused(device):
    model = tiny.converted("Llama", device)
    with tiny.GemmCalls() as calls:
        model(tiny.ids(model), output_hidden_states=True)
    assert calls.names == tiny.calls(model) == 2 * FUSED_LAYER
    torch.compiler.reset()
    assert_same_bits(
        torch.compile(model.forward, fullgraph=True, backend="eager")(tiny.ids(model)).logits, tiny.logits(model)
    )
    model.set_attn_implementation("eager")
    assert len(model(tiny.ids(model), output_attentions=True).attentions) == 2


@torch.no_grad()
def test_a_decoder_layer_runs_in_a_cuda_graph(device):
    model = tiny.converted("Qwen2", device)
    x, layer = torch.randn(1, 5, 256, device=device, dtype=BF16), model.model.layers[0]
    rotation = model.model.rotary_emb(x, torch.arange(5, device=device)[None])
    wanted = layer(x, position_embeddings=rotation)
    streams.synchronize(device)
    assert_same_bits(streams.captured(lambda: layer(x, position_embeddings=rotation), device)(), wanted)


@pytest.mark.parametrize("name", ["gemma3_text", "phi3", "gpt_neox", "siglip_vision_model", "whisper"])
def test_other_architectures_have_three_calls_for_a_layer(name):
    model, inputs = architectures.build(name)
    tiny.convert(model)
    with tiny.GemmCalls() as calls:
        architectures.result(model, inputs)
    assert calls.names[:6] == 2 * FUSED_LAYER


def test_a_parent_that_casts_to_the_weights_type(device):
    config = transformers.T5Config(vocab_size=64, d_model=64, d_kv=16, d_ff=128, num_layers=1, num_heads=4)
    model = transformers.T5EncoderModel(config).to(device).eval()
    wanted = model(tiny.ids(model)).last_hidden_state
    tiny.convert(model)
    assert tiny.distance(model(tiny.ids(model)).last_hidden_state, wanted) < 0.08


def test_what_lora_leaves_alone_stays_fused_and_the_rest_is_fused_after_it(device):
    peft = pytest.importorskip("peft")
    model = tiny.converted("Llama", device)
    wanted = tiny.logits(model)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)).eval()
    assert tiny.calls(adapted) == 2 * ["quantize", *["module_linear"] * 4, "module_normed_mlp"]
    assert tiny.distance(tiny.logits(adapted), wanted) > tiny.TWIN_TOLERANCE
    assert tiny.distance(tiny.logits(adapted), adapted(tiny.ids(model)).logits) < tiny.TWIN_TOLERANCE
    adapted.unload()
    assert tiny.calls(model) == 2 * FUSED_LAYER
    assert_same_bits(tiny.logits(model), wanted)


def test_peft_trains_lora_on_a_converted_model(device):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny.converted("Llama", device), peft.LoraConfig(target_modules="all-linear"))
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 3e-3)

    def loss():
        return model(tiny.ids(model), labels=tiny.ids(model)).loss

    before = loss().item()
    for _ in range(30):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    with torch.no_grad():
        assert loss() < before / 2
    with pytest.raises(gemm8.Error, match="cannot be written"):
        model.merge_and_unload()
