"""Published 4-bit layouts, written with none of gemm8's code, and what gemm8 saves."""

import copy
import json
import warnings

import pytest
import torch
from safetensors.torch import load_file

import gemm8
import tiny_models as tiny
from checkpoints import UP, Checkpoint
from support import four_bits
from support.compare import assert_same_bits
from support.formats import BF16, E4M3, FP16, ceil_div
from test_bad_checkpoints import assert_refused
from test_four_bit_models import OPTIONS

packers = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
float_packers = pytest.importorskip("compressed_tensors.compressors.nvfp4.helpers")

E2M1_VALUES = torch.tensor(four_bits.E2M1_VALUES)
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def words(codes):
    """Eight along the last axis in each int32, the first lowest. A code of -1 borrows from the next."""
    total = (codes.long().unflatten(-1, (-1, 8)) << 4 * torch.arange(8)).sum(-1)
    return ((total + 2**31) % 2**32 - 2**31).int().contiguous()


def every_nibble_everywhere(n, k):
    codes = torch.randint(16, (n, k))
    codes[:16, :32] = torch.arange(16)[:, None]
    codes[16:48, :16] = torch.arange(16)
    return codes


class Integers:
    """A random weight whose scales have any sign, or are 0, and whose last group may be partial."""

    def __init__(self, n, k, size, symmetric, scattered=False):
        count = 1 if size == -1 else ceil_div(k, size)
        self.codes, self.scale = every_nibble_everywhere(n, k), (torch.randn(n, count) * 0.25 / k**0.5).to(FP16)
        self.scale[3, 0] = 0
        self.zeros = torch.full((n, count), 8) if symmetric else torch.randint(16, (n, count))
        self.groups = torch.arange(k) // (k if size == -1 else size)
        if scattered:  # Layers that read one input have one order, as calibration gives them.
            self.groups = self.groups[torch.randperm(k, generator=torch.Generator().manual_seed(k))]
        self.real = (self.codes - self.zeros[:, self.groups]) * self.scale.double()[:, self.groups]


def gptq(size=128, sym=True, version="gptq", desc_act=False, stored_as=None):
    def write(n, k):
        w = Integers(n, k, size, sym, desc_act)
        zeros = words(w.zeros.T - int((stored_as or version) == "gptq"))
        tensors = {"qweight": words(w.codes).T, "qzeros": zeros, "scales": w.scale.T, "g_idx": w.groups.int()}
        return w.real, tensors | {"bias": torch.zeros(n, dtype=FP16)}

    settings = {"bits": 4, "group_size": size, "sym": sym, "desc_act": desc_act, "checkpoint_format": version}
    return {"quant_method": "gptq", **settings}, write


def awq(size=64):
    def write(n, k):
        w = Integers(n, k, size, False)
        codes, zeros = (words(x.T.unflatten(-1, (-1, 8))[..., AWQ_ORDER].flatten(-2)) for x in (w.codes, w.zeros))
        return w.real, {"qweight": codes, "qzeros": zeros, "scales": w.scale.T}

    return {"quant_method": "awq", "bits": 4, "group_size": size, "zero_point": True, "version": "GEMM"}, write


def compressed(layout, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, **weights}, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"all": group}}


def compressed_integers(size=128, symmetric=True, actorder=None, unpacked=False):
    def write(n, k):
        w = Integers(n, k, size, symmetric, actorder == "group")
        signed, zeros = (w.codes - 8).to(torch.int8), (w.zeros - 8).to(torch.int8)
        if unpacked:
            return w.real, {"weight": signed, "weight_scale": w.scale}
        tensors = {"weight_packed": packers.pack_to_int32(signed, 4), "weight_scale": w.scale}
        tensors |= {} if symmetric else {"weight_zero_point": packers.pack_to_int32(zeros, 4, packed_dim=0)}
        tensors |= {"weight_g_idx": w.groups.int()} if actorder == "group" else {}
        return w.real, tensors | {"weight_shape": torch.tensor([n, k])}

    strategy = {"strategy": "channel"} if size == -1 else {"strategy": "group", "group_size": size}
    weights = {"type": "int", "symmetric": symmetric, "actorder": actorder, **strategy}
    inputs = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True} if unpacked else None
    return compressed("int-quantized" if unpacked else "pack-quantized", weights, inputs), write


def floats(n, k, size):
    """The packed codes, the stored scales, and the values that those two make."""
    values = E2M1_VALUES[every_nibble_everywhere(n, k)]
    if size == 32:
        scale = torch.randint(119, 122, (n, k // 32), dtype=torch.uint8)
        scale[3, 0] = 0  # 2^-127
        steps = 2 ** (scale.double() - 127)
    else:
        scale = (torch.rand(n, k // 16) * 448).to(E4M3)
        scale[3, 0] = 2**-9  # subnormal
        steps = scale.double()
    return float_packers.pack_fp4_to_uint8(values), scale, values * steps.repeat_interleave(size, 1)


def compressed_floats(size):
    def write(n, k):
        codes, scale, real = floats(n, k, size)
        tensors = {"weight_packed": codes, "weight_scale": scale}
        if size == 32:
            return real, tensors
        number = 2.0 ** torch.randint(14, 17, (1,))
        return real / number, tensors | {"weight_global_scale": number, "input_global_scale": torch.ones(1)}

    weights = {"type": "float", "strategy": "group" if size == 32 else "tensor_group", "group_size": size}
    inputs = {"num_bits": 4, "dynamic": "local", **weights}
    return compressed(f"{'mx' if size == 32 else 'nv'}fp4-pack-quantized", weights, inputs), write


def modelopt():
    def write(n, k):
        (codes, scale, real), number = floats(n, k, 16), 2.0 ** torch.randint(-16, -13, ())
        tensors = {"weight": codes, "weight_scale": scale, "weight_scale_2": number, "input_scale": torch.ones(())}
        return real * number, tensors

    return {"quant_method": "modelopt", "quant_algo": "NVFP4"}, write


FORMATS = {
    "gptq": gptq(),
    "gptq with zeros": gptq(32, sym=False),
    "gptq_v2 with zeros": gptq(64, sym=False, version="gptq_v2"),
    "gptq_v2 under the name gptq": gptq(stored_as="gptq_v2"),
    "gptq by rows": gptq(-1, sym=False),
    "gptq in groups of 256": gptq(256, sym=False),
    "gptq with desc_act": gptq(128, sym=False, desc_act=True),
    "awq": awq(),
    "symmetric": compressed_integers(),
    "asymmetric": compressed_integers(32, symmetric=False, actorder="weight"),
    "channel": compressed_integers(-1),
    "actorder": compressed_integers(64, actorder="group"),
    "w4a8": compressed_integers(unpacked=True),
    "mxfp4": compressed_floats(32),
    "nvfp4": compressed_floats(16),
    "modelopt": modelopt(),
}


def publish(model, folder, settings, write):
    """Returns the checkpoint, and a model of transformers' own with the real values."""
    model.save_pretrained(folder / "real")
    config = json.loads((folder / "real" / "config.json").read_bytes())
    real, tensors = load_file(folder / "real" / "model.safetensors"), {}
    for name, weight in real.items():
        if weight.dim() == 2 and name.endswith("_proj.weight"):
            real[name], members = write(*weight.shape)
            stem = name.removesuffix("weight")
            tensors |= {stem + key: x.contiguous() for key, x in members.items() if stem + key not in tensors}
        else:
            tensors[name] = weight
    Checkpoint(config, real).write(folder / "real")
    wide = type(model).from_pretrained(folder / "real", dtype=torch.float64, experts_implementation="eager")
    return Checkpoint(config | {"quantization_config": copy.deepcopy(settings)}, tensors), wide


def load(folder, device="cpu", **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "gemm8")  # Every tensor has a use.
        return gemm8.from_pretrained(folder, device=device, **options)


@pytest.mark.parametrize("name", FORMATS)
def test_each_layout_loads_exactly_and_saves_back(device, tmp_path, name):
    checkpoint, wide = publish(tiny.make(num_hidden_layers=1), tmp_path, *FORMATS[name])
    model = load(checkpoint.write(tmp_path, shards=2), device)
    assert len(tiny.layers(model)) == 7
    for layer_name, layer in tiny.layers(model).items():
        assert torch.equal(layer._real_weight(torch.float32).cpu(), wide.get_submodule(layer_name).weight.float())
    assert tiny.distance(tiny.logits(model).cpu(), tiny.logits(wide)) < (0.1 if name == "w4a8" else 0.02)
    model.save_pretrained(tmp_path / "saved")
    tiny.assert_same_state(load(tmp_path / "saved"), model)


@pytest.mark.parametrize("name", ["gptq with desc_act", "awq", "modelopt", "mxfp4"])
@pytest.mark.parametrize("family", ["Qwen3Moe", "Phi3", "Qwen2"])
def test_experts_joined_projections_and_biases(device, tmp_path, family, name):
    changes = {"num_experts_per_tok": tiny.EXPERTS} if family == "Qwen3Moe" else {}  # so that no choice can flip
    checkpoint, wide = publish(tiny.small(family, **changes), tmp_path, *FORMATS[name])
    model = load(checkpoint.write(tmp_path), device)
    assert tiny.distance(tiny.logits(model).cpu(), tiny.logits(wide)) < 0.03
    model.save_pretrained(tmp_path / "saved")
    tiny.assert_same_state(load(tmp_path / "saved"), model)


@pytest.mark.parametrize("factors", [(1, 1, 1), (1, 1, 2), (1, 2, 2), (1, 2, 1), (1, 2, 4)], ids=str)
@pytest.mark.parametrize("family", ["NomicBert", "Phi3"])
def test_joined_projections_save_their_nvfp4_factors_even_where_they_tie(tmp_path, family, factors):
    """NomicBert's are joined only in the file, and Phi3's in the model too."""
    model = gemm8.convert(tiny.small(family, task=""), report=None, **OPTIONS["nvfp4"])
    attention = model.layers[0].self_attn
    if family == "Phi3":
        parts = attention.qkv_proj.weight_factor.chunk(3)
    else:
        parts = [layer.weight_factor for layer in (attention.q_proj, attention.k_proj, attention.v_proj)]
    for layer in tiny.layers(model).values():
        layer.weight_factor.fill_(2**-14)
    for part, factor in zip(parts, factors, strict=True):
        part *= factor
    model.save_pretrained(tmp_path)
    tiny.assert_same_state(load(tmp_path), model)


def test_an_nvfp4_factor_moves_by_at_most_one_bit_and_only_in_the_first_save(tmp_path):
    """The format holds its reciprocal, and some float32 numbers are the reciprocal of none."""
    model = tiny.converted(**OPTIONS["nvfp4"])
    model.save_pretrained(tmp_path / "first")
    first = load(tmp_path / "first")
    for name, layer in tiny.layers(model).items():
        before, after = (each.weight_factor.view(torch.int32) for each in (layer, first.get_submodule(name)))
        assert (before - after).abs().max() <= 1
    first.save_pretrained(tmp_path / "second")
    tiny.assert_same_state(load(tmp_path / "second"), first)


@pytest.mark.parametrize(
    ("family", "kind", "skip", "phrase"),
    [
        ("Llama", "nvfp4", [], "factors that differ within a projection"),
        ("Llama", "mxfp4", [], "a factor beside MXFP4"),
        ("GptOss", "mxfp4", ["*self_attn*"], "a factor beside MXFP4"),
    ],
)
def test_factors_that_no_format_holds_are_not_saved(tmp_path, family, kind, skip, phrase):
    model = gemm8.convert(tiny.small(family), report=None, skip=skip, **OPTIONS[kind])
    mlp = model.model.layers[0].mlp
    layer = getattr(mlp, "experts", mlp).up_proj
    layer.weight_factor = torch.rand(*layer.weight_data.shape[:-1], 1)
    with pytest.raises(gemm8.Error, match=phrase):
        model.save_pretrained(tmp_path)


def test_gradients_return_to_the_inputs_own_order(tmp_path):
    checkpoint, wide = publish(tiny.make(num_hidden_layers=1), tmp_path, *FORMATS["actorder"])
    x = torch.randn(3, 256, dtype=BF16, requires_grad=True)
    load(checkpoint.write(tmp_path)).get_submodule(UP)(x).sum().backward()
    assert tiny.distance(x.grad, wide.get_submodule(UP).weight.sum(0).expand(3, -1)) < 0.01


def test_gpt_oss(device, tmp_path):
    wide = tiny.small("GptOss", num_experts_per_tok=tiny.EXPERTS)
    tensors = dict(wide.state_dict())
    for name, parameter in wide.double().named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, k, n = tensors.pop(name).shape
            codes, scales, real = floats(experts * n, k, 32)
            tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = (
                codes.view(experts, n, -1, 16),
                scales.view(experts, n, -1) + 3,
            )
            parameter.data = 8 * real.view(experts, n, k).mT  # large enough to meet the clamps
    config = wide.config.to_dict() | {"architectures": ["GptOssForCausalLM"], "dtype": "bfloat16"}
    model = load(
        Checkpoint(config | {"quantization_config": {"quant_method": "mxfp4"}}, tensors).write(tmp_path), device
    )
    wide.config._experts_implementation = "eager"
    assert tiny.distance(tiny.logits(model).cpu(), tiny.logits(wide)) < 0.03
    assert "moe_with_biases_4bit" in tiny.calls(model)
    model.save_pretrained(tmp_path / "saved")
    saved = load_file(tmp_path / "saved" / "model.safetensors")
    assert saved.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert_same_bits(saved[name], tensor)


@pytest.mark.parametrize("kind", [kind for kind in OPTIONS if kind != "fp8 inputs"])
def test_transformers_and_compressed_tensors_read_what_is_saved(tmp_path, kind):
    model = tiny.make(intermediate_size=384)
    tiny.convert(model, **OPTIONS[kind])
    model.save_pretrained(tmp_path)
    theirs = tiny.transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=BF16)
    assert tiny.distance(tiny.logits(theirs), tiny.logits(model)) < 0.02


def test_a_16_bit_checkpoint_loads_as_convert_would_make_it(tmp_path):
    model = tiny.small("Qwen3Moe")
    model.save_pretrained(tmp_path)
    options = {"weight_dtype": torch.uint4, "group_size": 64}
    tiny.assert_same_state(load(tmp_path, **options), gemm8.convert(model, report=None, **options))


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_offloading(tmp_path, place):
    checkpoint, _ = publish(tiny.make(), tmp_path, *FORMATS["gptq with desc_act"])
    parts = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    places = dict.fromkeys(parts, "cpu") | {"model.layers.1": place}
    model = load(checkpoint.write(tmp_path), None, device_map=places, offload_folder=tmp_path / "offload", fuse=False)
    assert_same_bits(tiny.logits(model), tiny.logits(load(tmp_path, fuse=False)))


def test_old_gptq_exports_keep_their_settings_in_a_file_of_their_own(tmp_path):
    checkpoint, _ = publish(tiny.make(num_hidden_layers=1), tmp_path, *FORMATS["gptq with zeros"])
    wanted, settings = load(checkpoint.write(tmp_path)), checkpoint.config.pop("quantization_config")
    (tmp_path / "quantize_config.json").write_text(
        json.dumps({key: settings[key] for key in ("bits", "group_size", "sym")})
    )
    tiny.assert_same_state(load(checkpoint.write(tmp_path)), wanted)


@pytest.mark.parametrize(
    ("name", "settings", "tensors", "phrase"),
    [
        ("gptq", {"bits": 8}, {}, "bits is 8"),
        ("gptq", {"checkpoint_format": "marlin"}, {}, "'marlin'"),
        ("gptq", {"group_size": 96}, {}, "group_size is 96"),
        ("gptq", {"group_size": 64}, {}, "scales has shape"),
        ("gptq", {"dynamic": {r"+:.*up_proj": {"bits": 3}}}, {}, "bits is 3"),
        ("gptq", {}, {"g_idx": torch.zeros(256, dtype=torch.int32)}, "g_idx"),
        ("gptq", {}, {"scales": torch.full((2, 320), torch.nan)}, "not finite"),
        ("awq", {"version": "gemv"}, {}, "'gemv'"),
        ("awq", {}, {"qzeros": None}, "there is no"),
        ("symmetric", {"format": "marlin-24"}, {}, "'marlin-24'"),
        ("w4a8", {}, {"weight": torch.full((320, 256), 8, dtype=torch.int8)}, "outside -8 to 7"),
        ("mxfp4", {}, {"weight_scale": torch.full((320, 8), 255, dtype=torch.uint8)}, "not finite"),
        ("modelopt", {"quant_algo": "NVFP4_AWQ"}, {}, "'NVFP4_AWQ'"),
        ("modelopt", {}, {"pre_quant_scale": torch.ones(256)}, "pre_quant_scale"),
    ],
)
def test_what_is_unknown_or_damaged_is_refused(tmp_path, name, settings, tensors, phrase):
    checkpoint, _ = publish(tiny.make(num_hidden_layers=1), tmp_path, *FORMATS[name])
    checkpoint.config["quantization_config"] |= settings
    changed = checkpoint.tensors | {f"{UP}.{key}": value for key, value in tensors.items()}
    checkpoint.tensors = {key: value for key, value in changed.items() if value is not None}
    assert_refused(checkpoint.write(tmp_path), phrase)
