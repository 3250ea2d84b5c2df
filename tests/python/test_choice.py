"""Which layers are quantised: never routers, adapters or task heads, and the report gives each reason."""

import copy
import warnings

import pytest
import torch
from torch import nn

import gemm8
import tiny_models as tiny
from support.compare import assert_same_bits
from support.formats import FP32

transformers = tiny.transformers


def convert_for_training(model):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "gemm8.training.convert")
        gemm8.training.convert(model)


CONVERTS = pytest.mark.parametrize("convert", [tiny.convert, convert_for_training], ids=["inference", "training"])


@pytest.mark.parametrize(
    ("family", "router"),
    [
        ("Gemma4Text", "router.proj"),
        ("HunYuanMoEV1", "mlp.gate.wg"),
        ("Qwen3Moe", "mlp.gate"),
        ("Llama4Text", "feed_forward.router"),
        ("Qwen2Moe", "mlp.shared_expert_gate"),
    ],
)
def test_a_router_is_left_alone(family, router):
    model, name = tiny.small(family), f"model.layers.1.{router}"
    before = model.get_submodule(name).weight.clone()
    report = tiny.convert(model)
    assert "router" in report.skipped[name]
    assert_same_bits(model.get_submodule(name).weight, before)
    assert "model.layers.1.self_attn.k_proj" in report.converted


def test_a_users_own_router_is_known_by_its_place():
    def mlp():
        return nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 8))

    parts = {"pick": nn.Linear(8, 8), "experts": nn.ModuleList(mlp() for _ in range(8)), "shared": mlp()}
    assert list(tiny.convert(nn.ModuleDict(parts)).skipped) == ["pick"]


@pytest.mark.parametrize("family", ["Dbrx", "JetMoe", "Mamba2", "Qwen3Moe"])
def test_every_matrix_that_stays_in_16_bits_is_in_the_report(family):
    model = tiny.small(family)
    report = tiny.convert(model)
    tables = {f"{name}.weight" for name, each in model.named_modules() if isinstance(each, nn.Embedding)}
    wide = {name for name, each in model.named_parameters() if each.squeeze().dim() > 1} - tables
    assert wide
    assert {name.rpartition(".")[0] for name in wide} <= report.skipped.keys()


def classifier(family="Llama"):
    return tiny.small(family, "SequenceClassification", FP32, num_labels=3)


def train_one_step(model):
    """Returns the names of the parameters that changed."""
    before = {name: each.detach().clone() for name, each in model.named_parameters()}
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1)
    model(input_ids=tiny.ids(model), labels=torch.tensor([0, 2])).loss.backward()
    optimizer.step()
    return {name for name, each in model.named_parameters() if not torch.equal(each, before[name])}


@CONVERTS
@pytest.mark.parametrize(("family", "head"), [("Llama", "score"), ("Roberta", "classifier.dense")])
def test_a_task_head_stays_trainable(convert, family, head):
    model = classifier(family)
    convert(model)
    assert type(model.get_submodule(head)) is nn.Linear
    assert f"{head}.weight" in train_one_step(model)


def test_head_converts_a_task_head_too():
    assert "task head" in tiny.convert(classifier()).skipped["score"]
    assert "score" in tiny.convert(classifier(), head=True).converted


@CONVERTS
@pytest.mark.parametrize("adapter_first", [False, True])
def test_an_adapter_trains_and_saves_in_either_order(tmp_path, convert, adapter_first):
    peft = pytest.importorskip("peft")
    base = classifier()
    fresh = copy.deepcopy(base)
    if not adapter_first:
        convert(base)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False, r=4))
    if adapter_first:
        convert(model)
    assert type(base.model.layers[0].self_attn.q_proj.base_layer) is not nn.Linear
    added = [each for name, each in model.named_modules() if "default" in name and isinstance(each, nn.Linear)]
    assert [type(each) for each in added] == [nn.Linear] * 9
    assert len(train_one_step(model)) == 9

    model.save_pretrained(tmp_path)
    convert(fresh)
    assert_same_bits(tiny.logits(peft.PeftModel.from_pretrained(fresh, tmp_path)), tiny.logits(model))


def test_training_convert_names_what_it_leaves_alone():
    with pytest.warns(UserWarning, match="score: it is in a task head"):
        gemm8.training.convert(classifier())


@pytest.mark.parametrize("recipe", ["row", "delayed"])
def test_a_layer_that_is_skipped_after_training_is_plain_again(recipe):
    plain = tiny.small("Llama")
    trained = gemm8.training.convert(copy.deepcopy(plain), recipe)
    assert type(trained.lm_head) is gemm8.training.Linear
    assert tiny.convert(trained, skip="*.1.mlp.*") == tiny.convert(plain, skip="*.1.mlp.*")
    assert type(trained.lm_head) is type(trained.model.layers[1].mlp.up_proj) is nn.Linear
    tiny.assert_same_state(trained, plain)
    assert_same_bits(tiny.logits(trained), tiny.logits(plain))
