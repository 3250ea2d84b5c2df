"""What the first release stored still opens, and computes what it did."""

import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import gemm8
import tiny_models as tiny
from support.compare import assert_same_bits
from support.formats import BF16

transformers = tiny.transformers

STORED = Path(__file__).parent / "fixtures" / "models-v1"
MIXTURES = ("qwen3-moe", "qwen2-moe", "hunyuan", "mixtral")


@torch.no_grad()
def assert_computes(model, logits):
    """Another CPU may round its 16-bit sums differently."""
    assert tiny.distance(model(torch.arange(1, 9)[None]).logits, logits) < 0.02


def run_norms_apart(model):
    """As the first release did with static scales or experts. It rounded their results to 16 bits before 8."""
    for name, module in model.named_modules():
        if name.endswith("_layernorm"):
            module.register_forward_hook(lambda _, args, out: out)


@pytest.mark.skipif(
    not transformers.__version__.startswith("5.17."),
    reason="transformers' own pickles fit one version",
)
@pytest.mark.parametrize("name", ["llama", "static", "gpt2", "qwen3-moe", "loaded"])
def test_a_pickled_model_runs_fused_and_saves(tmp_path, name):
    saved = torch.load(STORED / "pickles.pt", weights_only=False)[name]
    model = saved["model"]
    if name == "static":
        tiny.assert_matches_twin(model)
        run_norms_apart(model)
    assert_computes(model, saved["logits"])
    with tiny.GemmCalls() as calls:
        assert_computes(model, saved["logits"])
    assert {"module_mlp", "module_normed_mlp", "moe"} & set(calls.names)
    model.save_pretrained(tmp_path)
    tiny.assert_same_state(gemm8.from_pretrained(tmp_path, device="cpu"), model)
    model(torch.arange(1, 9)[None]).logits.sum().backward()
    assert model.get_input_embeddings().weight.grad.any()


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("qwen3-moe", None),
        ("classifier", "score"),
        ("qwen2-moe", "mlp.experts"),
        ("hunyuan", "gate.wg"),
        ("falcon", "query_key_value"),
        ("lora", "lora_A"),
    ],
)
def test_a_state_dict_loads_though_convert_now_picks_other_layers(name, changed):
    saved = torch.load(STORED / "states.pt")[name]
    kind = getattr(transformers, saved["class"])
    model = kind._from_config(kind.config_class(**saved["config"]), dtype=BF16).eval()
    if name == "lora":
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj"])).eval()
    tiny.convert(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.load_state_dict(saved["state"])
    assert [changed in str(each.message) for each in caught] == ([True] if changed else [])
    state = model.state_dict()
    assert state.keys() == saved["state"].keys()
    for key, tensor in saved["state"].items():
        assert_same_bits(state[key], tensor)
    if name in MIXTURES:
        run_norms_apart(model)
    assert_computes(model, saved["logits"])


@pytest.mark.parametrize("name", ["mixtral", "qwen2-moe", "classifier", "nomic"])
def test_a_checkpoint_keeps_its_choice_of_layers(name):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "gemm8")
        model = gemm8.from_pretrained(STORED / name, device="cpu")
    stored = load_file(STORED / name / "model.safetensors").values(), model.state_dict().values()
    in_the_file, in_the_model = (sum(x.numel() for x in each if x.element_size() == 1) for each in stored)
    assert in_the_model == in_the_file
    if name in MIXTURES:
        run_norms_apart(model)
    assert_computes(model, torch.load(STORED / "checkpoint-logits.pt")[name])
