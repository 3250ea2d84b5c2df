"""Experts of any architecture and layout run in 8 bits, save and load."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import load_file

import checkpoints
import gemm8
import rounding_twin
import tiny_models as tiny
from support import streams
from support.compare import assert_same_bits
from support.formats import BF16, FP32
from test_from_pretrained import assert_saves_and_loads

# Stacked, transposed, with biases and interleaved rows, ungated, and with a gate that `moe` lacks.
LAYOUTS = ["Gemma4Text", "Llama4Text", "GptOss", "NemotronH", "mish"]
FAMILIES = ["Glm4Moe", "Qwen2Moe", "Olmoe", "MiniMaxM2", "KimiLinear", *LAYOUTS]


def make(family, dtype=BF16, **changes):
    if family == "mish":
        return tiny.small("Mixtral", dtype=dtype, hidden_act="mish", **changes)
    return tiny.small(family, dtype=dtype, **changes)


def last_experts(model):
    return [name for name, _ in model.named_modules() if name.endswith(".experts")][-1]


def arguments(family, device, dtype):
    x = torch.randn(12, 128, device=device, dtype=dtype)
    weights, ids = torch.rand(12, tiny.EXPERTS, device=device, dtype=dtype).topk(2)
    return (x,) if family == "Llama4Text" else (x, ids, weights)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_they_match_a_twin(device, family):
    original = make(family, FP32).to(device)
    model, name = copy.deepcopy(original), last_experts(original)
    note = tiny.convert(model).converted[name]
    assert note.startswith("experts, float8_e4m3fn")
    assert ("not fused" in note) == (family == "mish")
    inputs = arguments(family, device, FP32)
    with tiny.GemmCalls() as calls:
        actual = model.get_submodule(name)(*inputs)
    assert calls.names[-1].startswith("grouped_mm" if family == "mish" else "moe")
    wanted = rounding_twin.make(original, [name]).get_submodule(name)(*inputs)
    assert tiny.distance(actual, wanted) < 0.015  # One rounding more or less would make 0.027.


@pytest.mark.parametrize("family", ["GptOss", "NemotronH", "Llama4Text"])
@torch.no_grad()
def test_any_layout_also_runs_around_its_own_gate(device, family):
    model, inputs = make(family, FP32).to(device), arguments(family, device, FP32)
    tiny.convert(model)
    experts = model.get_submodule(last_experts(model))
    fused, experts.activation = experts(*inputs), None
    assert tiny.distance(experts(*inputs), fused) < 0.015


@pytest.mark.parametrize(
    ("family", "changes", "activation"),
    [
        ("Mixtral", {"hidden_act": "gelu"}, "geglu_erf"),
        ("Mixtral", {"hidden_act": "gelu_fast"}, "geglu"),
        ("Mixtral", {"hidden_act": "gelu_10"}, None),
        ("Mixtral", {"hidden_act": "relu"}, None),
        ("Mixtral", {"hidden_act": "prelu"}, None),
        ("GptOss", {}, gemm8.clamped_swiglu(7.0, 1.702, 1.0)),
        ("Mixtral", {"hidden_act": "quick_gelu"}, gemm8.clamped_swiglu(torch.inf, 1.702)),
        ("NemotronH", {"mlp_hidden_act": "quick_gelu"}, "quick_gelu"),
        ("NemotronH", {"mlp_hidden_act": "relu6"}, None),
    ],
)
def test_a_gate_is_known_by_its_values(family, changes, activation):
    model = make(family, **changes)
    tiny.convert(model)
    assert model.get_submodule(last_experts(model)).activation == activation


@pytest.mark.parametrize("limit", [3.0, 100.0])
@pytest.mark.parametrize("clamp_first", [False, True])
def test_a_clamp_after_the_activation_is_not_taken_for_one_before(limit, clamp_first):
    model = make("Mixtral")
    experts = model.get_submodule(last_experts(model))

    class Clamped(type(experts)):
        def _apply_gate(self, both):
            gate, up = both.chunk(2, -1)
            gate = self.act_fn(gate.clamp(max=limit)) if clamp_first else self.act_fn(gate).clamp(max=limit)
            return gate * up.clamp(-limit, limit)

    experts.__class__ = Clamped
    tiny.convert(model)
    # At 100, the two are the same in float32.
    assert experts.activation == (gemm8.clamped_swiglu(limit) if clamp_first or limit == 100 else None)


@pytest.mark.parametrize("family", FAMILIES)
def test_they_load_as_they_convert_and_load_back(device, tmp_path, family):
    make(family).save_pretrained(tmp_path)
    wanted = tiny.transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    tiny.convert(wanted, "block")
    model = gemm8.from_pretrained(tmp_path, "block", device=device)
    assert model.get_submodule(last_experts(model)).down_proj.weight_data.dim() == 3
    tiny.assert_same_state(model, wanted)
    assert_saves_and_loads(model, tmp_path, "fp8")


@pytest.mark.parametrize("family", ["GptOss", "mish"])
@pytest.mark.parametrize("options", tiny.OPTIONS)
def test_each_scheme_stays_close_and_loads_back(device, tmp_path, family, options):
    original = make(family).to(device)
    model, name = copy.deepcopy(original), last_experts(original)
    tiny.convert(model, **tiny.OPTIONS[options])
    assert gemm8.compare(original, model, [tiny.ids(model)])[name] < 0.08  # Six roundings of 0.027 make 0.066.
    assert_saves_and_loads(model, tmp_path, "fp8" if options == "block" else "compressed-tensors")
    assert_same_bits(tiny.logits(pickle.loads(pickle.dumps(model))), tiny.logits(model))


@pytest.mark.parametrize("family", ["Glm4Moe", "Qwen2Moe", "Olmoe"])
def test_published_blocks_load_with_the_same_bytes(tmp_path, family):
    model = make(family)
    checkpoint, name = checkpoints.published(model, tmp_path), last_experts(model)
    experts = gemm8.from_pretrained(checkpoint.write(tmp_path), device="cpu").get_submodule(name)
    for part, stack in experts.named_children():
        for index in range(tiny.EXPERTS if part.endswith("_proj") else 0):
            assert_same_bits(stack.weight_data[index], checkpoint.tensors[f"{name}.{index}.{part}.weight"])
            assert_same_bits(stack.weight_scale[index], checkpoint.tensors[f"{name}.{index}.{part}.weight_scale_inv"])


@pytest.mark.parametrize("family", ["Gemma4Text", "Llama4Text", "GptOss"])
@pytest.mark.parametrize("scaling", ["row", "block"])
def test_experts_that_are_stored_stacked_in_8_bits(tmp_path, family, scaling):
    """The gate ends in a ragged block, which it shares with the up projection."""
    model = make(family)
    name, transposed, wanted = last_experts(model), family != "Gemma4Text", {}
    model.save_pretrained(tmp_path)
    checkpoint = checkpoints.make(checkpoints.BLOCK if scaling == "block" else checkpoints.FBGEMM, model=model)
    checkpoint.tensors = load_file(tmp_path / "model.safetensors")
    for key in ("gate_up_proj", "down_proj"):
        stack = checkpoint.tensors[f"{name}.{key}"]
        quantized = [checkpoints.quantize(each, scaling) for each in (stack.mT if transposed else stack)]
        wanted[key] = torch.stack([checkpoints.reference.real(*each) for each in quantized])
        for suffix, parts in zip(("", "_scale"), zip(*quantized, strict=True), strict=True):
            checkpoint.tensors[f"{name}.{key}{suffix}"] = torch.stack([x.mT if transposed else x for x in parts])
    experts = gemm8.from_pretrained(checkpoint.write(tmp_path), device="cpu").get_submodule(name)
    joined = wanted["gate_up_proj"]
    halves = (joined[:, ::2], joined[:, 1::2]) if family == "GptOss" else joined.chunk(2, 1)
    for part, values in zip(("gate_proj", "up_proj", "down_proj"), (*halves, wanted["down_proj"]), strict=True):
        stack = experts.get_submodule(part)
        assert torch.equal(checkpoints.reference.real(stack.weight_data, stack.weight_scale), values)


@pytest.mark.parametrize("family", LAYOUTS)
def test_gradients_reach_the_tokens_the_router_and_the_biases(device, family):
    model = make(family, FP32).to(device)
    name, inputs = last_experts(model), arguments(family, device, FP32)
    model.set_experts_implementation("eager")
    wide = copy.deepcopy(model.get_submodule(name))
    with torch.no_grad():
        for key, weight in wide.named_parameters():
            if key.endswith("_proj"):
                rows = weight.mT if getattr(wide, "is_transposed", True) else weight
                rows.copy_(rounding_twin.rounded(rows))
                weight.requires_grad_(False)
    tiny.convert(model)
    wanted = [each.requires_grad_() for each in inputs if each.is_floating_point()]
    grad, gradients = torch.randn_like(inputs[0]), []
    for module in (model.get_submodule(name), wide):
        biases = [each for each in module.parameters() if each.requires_grad]
        gradients.append(torch.autograd.grad(module(*inputs), [*wanted, *biases], grad))
    assert len(gradients[0]) == len(gradients[1])
    assert max(map(tiny.distance, *gradients)) < 1e-3


@torch.no_grad()
def test_unfused_experts_ignore_unknown_ids_and_run_in_a_graph_or_compiled(device):
    model = make("mish").to(device)
    tiny.convert(model)
    experts, (x, ids, weights) = model.get_submodule(last_experts(model)), arguments("mish", device, BF16)
    wanted = experts(x, ids[:, :1], weights[:, :1])
    ids[::2, 1], ids[1::2, 1], weights[:, 1] = -1, tiny.EXPERTS, torch.nan
    actual = experts(x, ids, weights)
    assert tiny.distance(actual, wanted) < 2**-7
    streams.synchronize(device)
    assert_same_bits(streams.captured(lambda: experts(x, ids, weights), device)(), actual)
    torch.compiler.reset()
    assert_same_bits(torch.compile(experts, fullgraph=True, backend="eager")(x, ids, weights), actual)
    assert experts(x[:0], ids[:0], weights[:0]).shape == (0, 128)
