"""Mixture-of-experts models: converted, loaded and saved."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import load_file

import checkpoints
import gemm8
import tiny_models as tiny
from checkpoints import BLOCK, TENSOR
from support import reference
from support.compare import assert_same_bits
from support.formats import BF16, FP32
from test_bad_checkpoints import assert_refused
from test_from_pretrained import assert_saves_and_loads

transformers = tiny.transformers

EXPERTS, PARTS = 4, ("gate_proj", "up_proj", "down_proj")
# 192 rows end in a ragged block.
SIZES = {
    "Qwen3Moe": {"num_experts": EXPERTS, "moe_intermediate_size": 192, "mlp_only_layers": [0], "norm_topk_prob": True},
    "Mixtral": {"num_local_experts": EXPERTS, "intermediate_size": 192},
    "DeepseekV3": {"n_routed_experts": EXPERTS, "moe_intermediate_size": 192, "first_k_dense_replace": 1}
    | {"n_group": 1, "topk_group": 1, "q_lora_rank": 64, "kv_lora_rank": 64, "num_key_value_heads": 4}
    | {"qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32},
}
NAME = "model.layers.1.mlp.experts"
every_family = pytest.mark.parametrize("family", ["Qwen3Moe", "Mixtral", "DeepseekV3"])


def make(family, device="cpu", dtype=BF16, **changes):
    model = tiny.make(family, device, dtype, num_experts_per_tok=2, **SIZES[family] | changes)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("mlp.gate.weight"):
                parameter.normal_(std=0.02)
            if name.endswith("experts.gate_up_proj"):  # Experts of unlike sizes show a mix-up of scales.
                parameter *= torch.linspace(0.7, 2, EXPERTS, device=device)[:, None, None]
    for module in model.modules():
        if hasattr(module, "e_score_correction_bias"):  # transformers loads it in float32 whatever the model's type
            module.e_score_correction_bias = module.e_score_correction_bias.float()
    return model


def converted(family, device="cpu", dtype=BF16, **options):
    return gemm8.convert(make(family, device, dtype), report=None, **options)


def real_values(experts):
    stacks = [experts.get_submodule(part) for part in PARTS]
    gate, up, down = (reference.real(stack.weight_data, stack.weight_scale) for stack in stacks)
    return torch.cat([gate, up], 1), down


def twins(model):
    """The float64 twin of a model whose experts are dequantised. It follows the model's last choice of experts, since
    a near tie between two of them may fall either way."""
    twin = tiny.twin(model)
    twin.set_experts_implementation("eager")
    for name, experts in model.named_modules():
        if name.endswith(".experts"):
            wide, routes = twin.get_submodule(name), []
            wide.gate_up_proj.data, wide.down_proj.data = real_values(experts)
            experts.register_forward_pre_hook(lambda _, args, routes=routes: routes.append(args[1:]))
            wide.register_forward_pre_hook(lambda _, args, routes=routes: (args[0], *routes[-1]))
    return model, twin


def assert_matches_twin(model):
    (model, twin), calls = twins(model), []
    model.get_submodule(NAME).register_forward_hook(lambda _, args, out: calls.append((args, out)))
    assert tiny.distance(tiny.logits(model), tiny.logits(twin)) < tiny.TWIN_TOLERANCE
    # The logits could hide a weak branch. The twin's experts round no input: e4m3 adds 0.027 in quadrature through each
    # of the gate, the up projection and the hidden layer.
    [((x, *routes), out)] = calls
    assert tiny.distance(out, twin.get_submodule(NAME)(x.double(), *routes)) < 0.06


@every_family
@pytest.mark.parametrize("options", tiny.OPTIONS)
def test_a_converted_model_matches_its_twin_and_loads_back(device, tmp_path, family, options):
    model = make(family, device)
    wanted = [parameter.detach() for parameter in model.get_submodule(NAME).parameters()]
    assert tiny.convert(model, **tiny.OPTIONS[options]).converted[NAME].startswith("experts, ")
    assert max(map(tiny.distance, real_values(model.get_submodule(NAME)), wanted)) < 0.03  # e4m3 rounds to 0.027
    assert "moe" in tiny.calls(model)
    assert_saves_and_loads(model, tmp_path, "fp8" if options == "block" else "compressed-tensors")
    assert_matches_twin(model)


@pytest.mark.parametrize("options", [{"skip": NAME}, {"samples": [torch.arange(32)[None]]}], ids=["skip", "samples"])
def test_experts_that_differ_from_the_other_layers_load_back(tmp_path, options):
    assert_saves_and_loads(converted("Mixtral", **options), tmp_path, "compressed-tensors")


def published(family, folder, settings=BLOCK, scaling="block", **changes):
    return checkpoints.published(make(family, **changes), folder, settings, scaling)


def stored_name(family, index, part):
    if family == "Mixtral":
        return f"model.layers.1.block_sparse_moe.experts.{index}.w{'132'[PARTS.index(part)]}"
    return f"{NAME}.{index}.{part}"


@every_family
@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_experts_stored_one_by_one_are_stacked_with_their_scales(device, tmp_path, family, scale_fmt):
    checkpoint = published(family, tmp_path, BLOCK | {"scale_fmt": scale_fmt})
    model = gemm8.from_pretrained(checkpoint.write(tmp_path, shards=3), device=device)
    for part in PARTS:
        stack = model.get_submodule(f"{NAME}.{part}")
        for index in range(EXPERTS):
            name = stored_name(family, index, part)
            assert_same_bits(stack.weight_data[index].cpu(), checkpoint.tensors[f"{name}.weight"])
            assert_same_bits(stack.weight_scale[index].cpu(), checkpoint.tensors[f"{name}.weight_scale_inv"])
    assert_saves_and_loads(model, tmp_path / "saved", "fp8")
    saved = load_file(tmp_path / "saved" / "model.safetensors")
    assert saved.keys() == checkpoint.tensors.keys()
    assert_matches_twin(model)


def test_the_largest_static_scale_serves_all_experts(device, tmp_path):
    checkpoint = published("Mixtral", tmp_path, TENSOR | {"activation_scheme": "static"}, "tensor")
    for name in [name for name in checkpoint.tensors if name.endswith("_scale_inv")]:
        checkpoint.tensors[name.replace("weight_scale_inv", "input_scale")] = torch.tensor(2**-6)
    checkpoint.tensors[f"{stored_name('Mixtral', 2, 'up_proj')}.input_scale"] = torch.tensor(2**-5)
    checkpoint.tensors[f"{stored_name('Mixtral', 3, 'down_proj')}.input_scale"] = torch.tensor(2**-4)
    model = gemm8.from_pretrained(checkpoint.write(tmp_path), device=device)
    assert [model.get_submodule(f"{NAME}.{part}").input_scale.item() for part in PARTS] == [2**-5, 2**-5, 2**-4]
    assert_saves_and_loads(model, tmp_path / "saved", "compressed-tensors")
    assert_matches_twin(model)


@pytest.mark.parametrize(
    ("member", "tensor", "word"),
    [
        ("weight", None, "lack"),
        ("weight_scale_inv", None, "neither"),
        ("weight_scale_inv", torch.ones(1, 2), "[1, 2]"),
        ("weight", torch.ones(192, 256, dtype=BF16), "BF16"),
        ("weight", torch.ones(256, 192).to(torch.float8_e4m3fn), "[256, 192]"),
    ],
)
def test_a_bad_expert_is_named(tmp_path, member, tensor, word):
    checkpoint, name = published("Qwen3Moe", tmp_path), f"{NAME}.2.up_proj.{member}"
    del checkpoint.tensors[name]
    checkpoint.tensors |= {} if tensor is None else {name: tensor}
    assert_refused(checkpoint.write(tmp_path), name, word)


@pytest.mark.parametrize("family", ["Qwen3Moe", "Mixtral"])
def test_a_missing_expert_is_named_in_any_checkpoint(tmp_path, family):
    checkpoint, name = published(family, tmp_path), f"{stored_name(family, 3, 'down_proj')}.weight"
    del checkpoint.tensors[name]
    assert_refused(checkpoint.write(tmp_path), name, "lack")
    checkpoint.tensors = load_file(tmp_path / "original" / "model.safetensors")
    del checkpoint.tensors[name], checkpoint.config["quantization_config"]
    assert_refused(checkpoint.write(tmp_path), name, "lack")


@every_family
@pytest.mark.parametrize("one_by_one", [False, True])
def test_a_16_bit_checkpoint_loads_as_convert_would_make_it(device, tmp_path, family, one_by_one):
    make(family).save_pretrained(tmp_path, save_original_format=one_by_one)
    model = gemm8.from_pretrained(tmp_path, "block", device=device)
    wanted = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    tiny.assert_same_state(model, gemm8.convert(wanted, "block", report=None))
    model.set_experts_implementation("batched_mm")  # as generate does on a GPU
    assert "moe" in tiny.calls(model)
    assert model.generate(tiny.ids(model), max_new_tokens=3).shape == (2, 15)


@every_family
def test_transformers_reads_saved_blocks(tmp_path, family):
    pytest.importorskip("accelerate")
    model = make(family, **{"intermediate_size": 256} | ({} if family == "Mixtral" else {"moe_intermediate_size": 256}))
    tiny.convert(model, "block", skip="*.self_attn.*")
    model.save_pretrained(tmp_path)
    dequantized = transformers.FineGrainedFP8Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=dequantized)
    pairs = theirs.get_submodule(NAME).parameters(), real_values(model.get_submodule(NAME))
    assert max(map(tiny.distance, *pairs)) < 2**-7


def test_copies_and_casts_keep_every_bit(device):
    model = converted("Qwen3Moe", device, scaling="group").bfloat16()
    wanted, other = tiny.logits(model), converted("Qwen3Moe", device, scaling="group").bfloat16()
    other.load_state_dict(model.state_dict())
    for result in (other, copy.deepcopy(model).float().bfloat16(), pickle.loads(pickle.dumps(model))):
        assert_same_bits(tiny.logits(result), wanted)


def test_gradients_reach_the_tokens_and_the_router(device):
    model = converted("Mixtral", device, FP32)
    experts, wide = model.get_submodule(NAME), make("Mixtral", device, torch.float64)
    wide.set_experts_implementation("eager")
    wide = wide.get_submodule(NAME)
    wide.gate_up_proj.data, wide.down_proj.data = real_values(experts)
    x, grad = torch.randn(2, 9, 256, device=device)
    weights, ids = torch.rand(9, EXPERTS, device=device).topk(2)
    gradients = []
    for module, dtype in ((experts, FP32), (wide, torch.float64)):
        inputs = x.to(dtype).detach().requires_grad_(), weights.to(dtype).detach().requires_grad_()
        gradients.append(torch.autograd.grad(module(inputs[0], ids, inputs[1]), inputs, grad.to(dtype)))
    assert max(map(tiny.distance, *gradients)) < 1e-5


@torch.no_grad()
def test_compiles_whole(device):
    model = converted("Qwen3Moe", device)
    torch.compiler.reset()
    compiled = torch.compile(model.forward, fullgraph=True, backend="eager")
    assert_same_bits(compiled(tiny.ids(model)).logits, tiny.logits(model))
