"""Any architecture converts, matches a twin that rounds in plain PyTorch, fuses with no change, saves and loads back.

A sample runs by default. `--architectures all` sweeps every one that the installed transformers has.
"""

import contextlib
import copy
import functools
import resource
import signal
import warnings

import huggingface_hub
import pytest
import torch
from torch.utils._pytree import tree_leaves

import architectures
import gemm8
import rounding_twin
import tiny_models as tiny
from support.compare import assert_same_bits

SAMPLE = "bart,deepseek_v3,ernie4_5_moe,falcon,gemma3,jamba,mamba2,modernbert,swin,switch_transformers,t5,whisper"
FUSION_TOLERANCE = 2**-8  # one rounding to bfloat16
SECONDS, BYTES = 60, 6 * 2**30


class TooSlow(BaseException):
    """No handler of a model's own failures catches it."""


def pytest_generate_tests(metafunc):
    wanted = metafunc.config.getoption("--architectures") or SAMPLE
    metafunc.parametrize("name", architectures.names() if wanted == "all" else wanted.split(","))


@contextlib.contextmanager
def limited(seconds):
    """Of CPU time, and to `BYTES` of memory. Some models would take any amount of either."""

    def stop(*_):
        raise TooSlow

    limits, handler = resource.getrlimit(resource.RLIMIT_DATA), signal.signal(signal.SIGPROF, stop)
    try:
        resource.setrlimit(resource.RLIMIT_DATA, (BYTES, limits[1]))
        signal.setitimer(signal.ITIMER_PROF, seconds)
        yield
    finally:
        signal.signal(signal.SIGPROF, signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def test_converts_saves_and_loads(request, name, tmp_path, monkeypatch, record_property):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)  # Some configs would download a backbone.
    if not request.config.getoption("--architectures"):
        original, inputs = architectures.build(name)
        assert inputs is not None
        check(original, inputs, tmp_path, record_property)
        assert_fusion_changes_nothing(original, inputs)
        return
    try:
        with limited(SECONDS / 10):
            original, inputs = architectures.build(name)
    except (Exception, TooSlow):
        original = None
    if original is None:
        pytest.skip("it cannot be built small")
    record_property("runs", inputs is not None)
    try:
        with limited(SECONDS):
            check(original, inputs, tmp_path, record_property)
        if inputs is not None:
            with limited(SECONDS):
                assert_fusion_changes_nothing(original, inputs)
    except TooSlow:
        pytest.fail(f"it takes more than {SECONDS} seconds")


def check(original, inputs, tmp_path, record_property):
    if not any(isinstance(each, (torch.nn.Linear, tiny.transformers.Conv1D)) for each in original.modules()):
        pytest.skip("it has no linear layers")
    model = copy.deepcopy(original)
    report = tiny.convert(model)
    if not report.converted:
        pytest.skip("its only linear layers are heads, or tied")
    record_property("fused", bool(report.fused))
    if inputs is not None:
        assert_matches_twin(model, original, report.converted, inputs)

    for saved, folder in ((original, tmp_path / "wide"), (model, tmp_path / "narrow")):
        saved.save_pretrained(folder)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "gemm8")
            loaded = gemm8.from_pretrained(folder, device="cpu")
        tiny.assert_same_state(loaded, model)
    if inputs is not None:
        assert_same_bits(architectures.result(loaded, inputs), architectures.result(model, inputs))


@torch.no_grad()
def assert_fusion_changes_nothing(original, inputs):
    """Block by block, with inputs in 16 bits: a value that tips over to the next of 8 bits would hide a fault."""
    unfused, seen = copy.deepcopy(original), {}
    for parameter in unfused.parameters():
        if parameter.dim() == 1 and parameter.is_floating_point():  # Ones and zeros would hide a mix-up.
            parameter += torch.randn_like(parameter) / 8
    fused = copy.deepcopy(unfused)
    tiny.convert(unfused, input_scaling=None, fuse=False)

    def record(name, module, args, kwargs):
        if name not in seen:
            seen[name] = copy.deepcopy((args, kwargs))

    for name in tiny.convert(fused, input_scaling=None).fused:
        unfused.get_submodule(name).register_forward_pre_hook(functools.partial(record, name), with_kwargs=True)
    architectures.result(unfused, inputs)
    for name, given in seen.items():
        results = []
        for model in (fused, unfused):
            args, kwargs = copy.deepcopy(given)
            torch.manual_seed(0)
            results.append(filter(torch.is_tensor, tree_leaves(model.get_submodule(name)(*args, **kwargs))))
        for actual, wanted in zip(*results, strict=True):
            assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype), name
            actual, wanted = actual.nan_to_num(), wanted.nan_to_num()
            assert torch.equal(actual, wanted) or tiny.distance(actual, wanted) < FUSION_TOLERANCE, name


def assert_matches_twin(model, original, layers, inputs):
    twin = rounding_twin.make(original, layers)
    actual, wanted, exact = (architectures.result(each, inputs) for each in (model, twin, original))
    # In some random models, one value that tips over to the next of 8 bits spreads to all the others. Those are held to
    # what the rounding itself costs them, and the check of each layer is the sharp one.
    tolerance = max(tiny.TWIN_TOLERANCE, rounding_twin.median_error(exact, wanted))
    assert rounding_twin.median_error(actual, wanted) < tolerance
    if not torch.equal(wanted, exact):  # Else these inputs reach no quantised layer.
        assert max(gemm8.compare(twin, model, [inputs]).values()) < 0.01
