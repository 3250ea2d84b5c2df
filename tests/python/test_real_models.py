"""Pretrained models keep their results, and the suites of whole models hold fair contests."""

import copy
import dataclasses
import runpy
import wave
from pathlib import Path

import pytest
import torch

import gemm8
import rounding_twin
from gemm8._bench import architectures, contest
from gemm8._bench.model import Llama, ModelCase
from pretrained import needs

transformers = pytest.importorskip("transformers")

EXAMPLE = Path(__file__).parents[2] / "examples" / "perplexity.py"
SAMPLES = Path(__file__).parent / "fixtures" / "samples"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_perplexity_stays_within_3_percent(device, name):
    needs(name)
    example = runpy.run_path(EXAMPLE)
    batches = example["windows"](name, 4096)  # One window alone moves by as much as the tolerance.
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    baseline = example["perplexity"](original, batches)
    for scaling in ("row", "block"):
        model = gemm8.from_pretrained(name, scaling, device=device, dtype=torch.float32)
        assert example["perplexity"](model, batches) == pytest.approx(baseline, rel=0.03), scaling


def original_and_converted(kind, name, device):
    needs(name)
    original = kind.from_pretrained(name, dtype=torch.float32).to(device).requires_grad_(False)
    return original, gemm8.convert(copy.deepcopy(original), report=None)


def tokenized(name, texts, device):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return tokenizer, tokenizer(texts, return_tensors="pt", padding=True).to(device)


@pytest.mark.slow
@torch.no_grad()
def test_bert_fills_in_the_same_words(device):
    name = "google-bert/bert-base-uncased"
    models = original_and_converted(transformers.AutoModelForMaskedLM, name, device)
    texts = ["The capital of France is [MASK].", "Water boils at one hundred [MASK]."]
    tokenizer, inputs = tokenized(name, texts, device)
    for model in models:
        words = model(**inputs).logits[inputs.input_ids == tokenizer.mask_token_id].argmax(-1)
        assert tokenizer.decode(words) == "paris degrees"


@pytest.mark.slow
def test_t5_translates_to_the_same_text(device):
    name = "google-t5/t5-small"
    models = original_and_converted(transformers.AutoModelForSeq2SeqLM, name, device)
    texts = [f"translate English to German: {text}" for text in ("The house is wonderful.", "Good morning, my friend.")]
    tokenizer, inputs = tokenized(name, texts, device)
    for model in models:
        translated = tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=16), skip_special_tokens=True)
        assert translated == ["Das Haus ist wunderbar.", "Guten Morgen, mein Freund."]


@pytest.mark.slow
@torch.no_grad()
def test_vit_sees_the_same_things(device):
    image = pytest.importorskip("PIL.Image")
    models = original_and_converted(transformers.AutoModelForImageClassification, "google/vit-base-patch16-224", device)
    pictures = [image.open(SAMPLES / f"{name}.jpg").tobytes() for name in ("cat", "coffee", "rocket")]
    pixels = torch.frombuffer(bytearray().join(pictures), dtype=torch.uint8).view(3, 224, 224, 3).to(device)
    for model in models:
        classes = model(pixels.permute(0, 3, 1, 2) / 127.5 - 1).logits.argmax(-1).tolist()
        assert [model.config.id2label[each].split(",")[0] for each in classes] == [
            "Egyptian cat",
            "espresso",
            "missile",
        ]


def recording(name):
    with wave.open(str(SAMPLES / f"{name}.wav")) as file:
        return (torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16) / 32768).numpy()


@pytest.mark.slow
@torch.no_grad()
def test_whisper_hears_the_same_words(device):
    """The original is torn between "round" and "brown" in the last clip, and rounding tips it either way.

    So that clip's odds are compared, and may move about as far as they do in a twin that rounds in plain PyTorch.
    """
    name = "openai/whisper-tiny"
    original, converted = original_and_converted(transformers.AutoModelForSpeechSeq2Seq, name, device)
    layers = [key for key, layer in converted.named_modules() if isinstance(layer, gemm8.nn.Linear)]
    processor = transformers.AutoProcessor.from_pretrained(name)
    clips = processor([recording(each) for each in ("call", "april", "fox")], sampling_rate=16000, return_tensors="pt")
    clips, odds = clips.input_features.to(device), []
    processor.tokenizer.set_prefix_tokens("en", "transcribe", False)
    words = processor.tokenizer(" The quick brown fox jumps over the lazy dog.", return_tensors="pt").input_ids.to(
        device
    )
    for model in (original, converted):
        texts = processor.batch_decode(model.generate(clips[:2], language="en"), skip_special_tokens=True)
        assert texts == [" Please call me tomorrow morning at the office.", " It was a bright cold day in April."]
    for model in (original, converted, rounding_twin.make(original, layers)):
        odds.append(model(clips[2:], decoder_input_ids=words[:, :-1]).logits[0, 3:].softmax(-1))
    ours, twins = ((each - odds[0]).abs().sum() for each in odds[1:])
    assert ours < 2 * twins


@pytest.mark.parametrize(("tokens", "eager"), [(1, False), (16, False), (1, True)])
def test_the_model_suite_checks_and_times_both_sides(device, tokens, eager):
    case = ModelCase(tokens, 16, eager, Llama(4, 128, 256, 2, 1, 64))
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="eager"):
        result = contest.measure(case, device, rounds=1, twin=False)
        assert (result.error, result.peer, list(result.variants)) == (None, "bf16", ["convert"])
        ours = case.contest(device).ours["convert"]
        assert torch.equal(ours.call(0), ours.call(0))  # The cache is wound back.


SMALL_SETTINGS = {
    "siglip_vision_model": ({"image_size": 28, "patch_size": 14}, (3, 28, 28)),
    "vit": ({"image_size": 32}, (3, 32, 32)),
    "bert": ({"vocab_size": 64}, (8,)),
    "whisper": ({"max_source_positions": 8}, (128, 16)),
    "dit": ({}, (8, 64)),
    "qwen3_5_text": ({"linear_key_head_dim": 8, "linear_value_head_dim": 8, "head_dim": 32}, ()),
}


def shrunk(case):
    settings, sample_shape = SMALL_SETTINGS.get(case.shape.kind, ({}, ()))
    if not sample_shape:
        settings = settings | {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    sizes = {"width": 64, "hidden": 128, "depth": 4, "heads": 4, "sample_shape": sample_shape}
    shape = dataclasses.replace(case.shape, **sizes, settings={**case.shape.settings, **settings})
    return dataclasses.replace(case, shape=shape, count=min(case.count, 5))


@pytest.mark.parametrize("case", [*architectures.ENCODERS, *architectures.DECODERS], ids=lambda case: case.name)
def test_the_suites_of_architectures_check_and_time_both_sides(device, case):
    result = contest.measure(shrunk(case), device, rounds=1, twin=False)
    assert (result.error, result.peer, list(result.variants)) == (None, "bf16", ["convert"])
