"""vLLM's own engine with the plugin, against transformers in float64."""

import json

import engines
import pytest
import torch
from safetensors.torch import load_file, save_file

import checkpoints
import gemm8
from checkpoints import quantized, random_model

needs_gpu = pytest.mark.skipif(not engines.HAS_GPU, reason="needs a GPU")
OFF = {"GEMM8_VLLM": "0"}
# Eight bits move these models' logits by up to a tenth. A lost norm weight, bias or residual moves them by 0.3 or more.
TOLERANCE = 0.14


def batches_of(tokens):
    """Prefills and decoding steps of few tokens and of many, with CUDA graphs and without."""
    shapes = [(1, 5), (2, 20), (7, 6), (40 if engines.HAS_GPU else 9, 9), (1, 600 if engines.HAS_GPU else 70)]
    return [[tokens[11 * index :][:length] for index in range(count)] for count, length in shapes]


BATCHES = batches_of(
    torch.randint(3, checkpoints.VOCABULARY, (1000,), generator=torch.Generator().manual_seed(0)).tolist()
)


def error(logits, folder, batches=BATCHES):
    wanted = checkpoints.reference_logits(folder, batches, engines.STEPS)
    value = float((torch.from_numpy(logits) - wanted).norm() / wanted.norm())
    print(f"error against {folder.name}: {value:.4f}")
    return value


@pytest.fixture
def llama(tmp_path):
    return random_model(tmp_path / "bf16", "llama")


@pytest.fixture
def fp8_llama(llama, tmp_path):
    return quantized(llama, tmp_path / "fp8", "row")


ALL_FUSED = "fused 2 activations, 2 MLPs, 4 residuals, 4 norms"


@pytest.mark.parametrize(
    ("family", "scheme", "said"),
    [
        ("qwen2", "tensor", f"took 8 FP8 layers; {ALL_FUSED}"),
        ("qwen3", "block", f"took 8 block-scaled FP8 layers; {ALL_FUSED}"),
        ("llama", "int8", f"took 8 int8 layers; {ALL_FUSED}"),
        ("gemma3_text", "row", "took 8 FP8 layers; fused 2 activations, 2 MLPs"),
        ("qwen3_moe", "block", "took 4 block-scaled FP8 layers, 2 layers of experts; fused 2 residuals, 2 norms"),
        ("qwen3_moe", "row", "took 4 FP8 layers, 2 layers of experts"),
        ("qwen3_moe", "tensor", "took 4 FP8 layers, 2 layers of experts"),
    ],
    ids=lambda value: "" if " " in value else value,
)
def test_families_and_formats(run, tmp_path, family, scheme, said):
    model = random_model(tmp_path / "bf16", family)
    logits, (line,) = run(engines.serve, quantized(model, tmp_path / scheme, scheme), BATCHES)
    assert error(logits, model) < TOLERANCE
    assert said in line


@pytest.mark.parametrize(("dtype", "group_size"), [(torch.int4, 128), (torch.uint4, 64)], ids=str)
def test_int4_as_gemm8_saves_it(run, tmp_path, dtype, group_size):
    """The reference has the rounded weights, so only 16-bit sums differ."""
    folder = random_model(tmp_path / "bf16", "qwen2")
    model = gemm8.from_pretrained(folder, device="cpu", weight_dtype=dtype, group_size=group_size)
    model.save_pretrained(tmp_path / "int4")
    weights = load_file(folder / "model.safetensors")
    rounded = {f"{name}.weight": layer.weight + 0 for name, layer in model.named_modules() if name.endswith("_proj")}
    save_file(weights | rounded, folder / "model.safetensors", {"format": "pt"})
    logits, (line,) = run(engines.serve, tmp_path / "int4", BATCHES)
    assert error(logits, folder) < TOLERANCE / 4
    assert f"took 8 int4 layers; {ALL_FUSED}" in line


def test_transformers_own_model(run, llama, fp8_llama):
    logits, (line,) = run(engines.serve, fp8_llama, BATCHES, model_impl="transformers")
    assert error(logits, llama) < TOLERANCE
    assert f"took 8 FP8 layers; {ALL_FUSED}" in line


def test_without_compilation(run, llama, fp8_llama):
    logits, (line,) = run(engines.serve, fp8_llama, BATCHES, enforce_eager=True)
    assert error(logits, llama) < TOLERANCE
    assert "took 8 FP8 layers; fused nothing, since vLLM does not compile" in line


@pytest.mark.parametrize(("family", "scheme"), [("llama", "row"), ("qwen3_moe", "block")])
def test_a_reload_and_sleep(run, tmp_path, family, scheme):
    models = [random_model(tmp_path / f"bf16-{seed}", family, seed) for seed in (0, 1)]
    stored = [quantized(model, tmp_path / f"fp8-{model.name}", scheme) for model in models]
    results, _ = run(engines.reload, *stored, BATCHES)
    assert error(results["first"], models[0]) < TOLERANCE
    assert error(results["other"], models[1]) < TOLERANCE
    assert (results["first again"] == results["first"]).all()
    assert (results.get("other, woken", results["other"]) == results["other"]).all()


def test_lora(run, llama, fp8_llama, tmp_path):
    adapter, merged = checkpoints.adapter(llama, tmp_path / "adapter", tmp_path / "merged")
    (adapted, plain), (line,) = run(engines.with_and_without_adapter, fp8_llama, adapter, BATCHES)
    assert error(adapted, merged) < TOLERANCE < error(adapted, llama) / 2
    assert error(plain, llama) < TOLERANCE
    assert "took 8 FP8 layers; fused nothing" in line


@needs_gpu
def test_offloading(run, tmp_path):
    """Two layers share the buffers that their weights are copied to in each step."""
    model = random_model(tmp_path / "bf16", "llama", num_hidden_layers=4)
    logits, (line,) = run(engines.serve, quantized(model, tmp_path / "fp8", "row"), BATCHES, offload_group_size=2)
    assert error(logits, model) < TOLERANCE * 2**0.5  # twice the layers
    assert "took 16 FP8 layers" in line


@needs_gpu
def test_batch_invariance(run, llama, fp8_llama):
    prompt = BATCHES[1][0]
    batches = [[prompt], *([prompt, *batch] for batch in BATCHES)]
    options = {"environment": {"VLLM_BATCH_INVARIANT": "1"}, "attention_backend": "FLASH_ATTN"}
    logits, (line,) = run(engines.serve, fp8_llama, batches, **options)
    assert error(logits, llama, batches) < TOLERANCE
    start = 0
    for batch in batches:
        assert (logits[start : start + engines.STEPS] == logits[: engines.STEPS]).all()
        start += len(batch) * engines.STEPS
    assert "took 8 FP8 layers" in line


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
@pytest.mark.parametrize(
    ("family", "scheme", "said", "options"),
    [
        ("qwen2", "row", "took 8 FP8 layers; fused 2 activations, 2 MLPs.", {}),
        ("qwen3_moe", "block", "2 layers of experts", {"enable_expert_parallel": True}),
    ],
    ids=["dense", "experts"],
)
def test_two_shards(run, tmp_path, family, scheme, said, options):
    model = random_model(tmp_path / "bf16", family)
    logits, lines = run(
        engines.serve, quantized(model, tmp_path / scheme, scheme), BATCHES, tensor_parallel_size=2, **options
    )
    assert error(logits, model) < TOLERANCE
    assert [said in line for line in lines] == [True, True]


def test_the_compile_cache_keeps_the_plugin_apart(run, tmp_path):
    """The stock engine runs first. The last batch has no CUDA graph, so its calls can be counted."""
    model = random_model(tmp_path / "bf16", "qwen3")  # vLLM 0.36 takes Llama from transformers, and caches none of it.
    arguments = quantized(model, tmp_path / "fp8", "row"), BATCHES[-1:]
    options = {"compilation_config": {"backend": "inductor"}}
    (_, called, cached), lines = run(engines.serve_and_watch, *arguments, environment=OFF, **options)
    assert (called, cached, lines) == (False, False, [])
    (first, called, cached), (line,) = run(engines.serve_and_watch, *arguments, **options)
    assert (called, cached) == (True, False)
    assert ALL_FUSED in line
    assert error(first, model, BATCHES[-1:]) < TOLERANCE
    (second, called, cached), _ = run(engines.serve_and_watch, *arguments, **options)
    assert (called, cached) == (True, True)
    assert (second == first).all()


@pytest.mark.parametrize("environment", [{}, OFF], ids=["plugin", "stock"])
def test_real_weights(run, request, tmp_path, environment):
    model = request.config.getoption("--real-model")
    if model is None:
        pytest.skip("needs --real-model")
    batches = batches_of(json.loads((model / "tokens.json").read_text()))
    logits, _ = run(engines.serve, quantized(model, tmp_path / "fp8", "row"), batches, environment=environment)
    assert error(logits, model, batches) < TOLERANCE


def test_a_layer_that_gemm8_declines(run, tmp_path):
    model = random_model(tmp_path / "bf16", "llama", intermediate_size=520)
    logits, (line,) = run(engines.serve, quantized(model, tmp_path / "fp8", "row"), BATCHES)
    assert error(logits, model) < TOLERANCE
    assert "took 6 FP8 layers" in line
    assert "left 2 quantised layers to vLLM, because of a size that is no multiple of 16" in line


@pytest.mark.parametrize(
    ("value", "version", "said"),
    [("", None, None), ("0", None, None), ("yes", None, "GEMM8_VLLM is 'yes'"), ("1", "0.99.1", "this is 0.99.1")],
)
def test_the_plugin_stays_out(run, value, version, said):
    (is_unchanged, imported_hooks), lines = run(engines.load_plugins, version, environment={"GEMM8_VLLM": value})
    assert is_unchanged
    assert imported_hooks == (value == "1")
    assert [said in line for line in lines] == ([True] if said else [])
