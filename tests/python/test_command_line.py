"""`gemm8 info` and `gemm8 demo`, and what importing the package does."""

import re

import pytest
import torch
from safetensors.torch import save, save_file

import gemm8
from gemm8 import _cli
from gemm8._ops import planner
from support.processes import python


def test_info_lists_versions_and_back_ends(device, capsys):
    assert _cli.main(["info"]) == 0
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert rows["gemm8"] == gemm8.__version__
    assert torch.__version__ in rows["PyTorch"]
    assert "cublaslt" in rows
    assert "not available" not in rows[str(device)]


@pytest.mark.slow
def test_info_says_why_there_is_no_gpu():
    assert re.search(r"^cuda +not available: \w+", python("-m", "gemm8", "info", CUDA_VISIBLE_DEVICES=""), re.MULTILINE)


# Until something has called cuInit, the driver answers 3 (not initialised) to everything.
IMPORT = """
import ctypes, torch, gemm8
assert not torch.cuda.is_initialized()
try:
    driver = ctypes.CDLL("libcuda.so.1")
except OSError:
    pass
else:
    assert driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 3
"""


@pytest.mark.slow
def test_import_starts_no_driver_and_writes_no_file(device, tmp_path):
    visible = {"CUDA_VISIBLE_DEVICES": ""} if device.type == "cpu" else {}
    python("-c", IMPORT, cwd=tmp_path, HOME=str(tmp_path), XDG_CACHE_HOME=str(tmp_path), **visible)
    assert list(tmp_path.iterdir()) == []


def demo(path, capsys):
    status = _cli.main(["demo", str(path)])
    return status, *capsys.readouterr()


@pytest.fixture
def demo_device(device, monkeypatch):
    """The demo takes the GPU if there is one."""
    if device.type == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return device


@pytest.mark.slow
def test_demo_measures_each_shape_of_layer(demo_device, tmp_path, capsys):
    """GPT-2 stores its weights as [K, N], and its embeddings are no layers."""
    tensors = {f"h.{index}.mlp.c_fc.weight": torch.randn(72, 300) for index in range(2)}
    tensors |= {"wte.weight": torch.randn(500, 72), "h.0.mlp.c_fc.bias": torch.randn(300)}
    path = tmp_path / "my modèle.safetensors"
    save_file(tensors, path)
    status, out, _ = demo(path, capsys)
    assert status == 0
    assert re.findall(r"N = \d+, K = \d+", out) == ["N = 300, K = 72"]
    rows = [line.split() for line in out.splitlines() if re.match(r" *\d+ ", line)]
    assert len(rows) >= 3, out
    for _, bf16_error, fp8_error, bf16_time, fp8_time, _, kernel in rows:
        # Rounding both operands to 3 bits of mantissa costs about 3.7%, and to 7 bits about 0.3%.
        assert 0.1 < float(bf16_error.rstrip("%")) < 0.5, out
        assert 2 < float(fp8_error.rstrip("%")) < 5, out
        assert min(float(bf16_time), float(fp8_time)) > 0, out
        assert kernel in planner.kernel_names(demo_device), out


def test_demo_reads_a_folder_of_shards(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for index, (rows, dtype) in enumerate([(24, torch.bfloat16), (40, torch.float16)]):
        save_file(
            {f"layers.{index}.up_proj.weight": torch.randn(rows, 32, dtype=dtype)}, tmp_path / f"{index}.safetensors"
        )
    status, out, _ = demo(tmp_path, capsys)
    assert (status, re.findall(r"N = \d+, K = \d+", out)) == (0, ["N = 24, K = 32", "N = 40, K = 32"])


BAD_FILES = {
    "empty": (b"", "not a safetensors file"),
    "lfs_pointer": (b"version https://git-lfs.github.com/spec/v1\nsize 548105171\n", "not a safetensors file"),
    "cut_off": (save({"fc.weight": torch.ones(32, 32)})[:-100], "cut off"),
    "no_matrix": (save({"norm.weight": torch.ones(32)}), "no weight matrix"),
    "already_8_bit": (save({"fc.weight": torch.ones(32, 32, dtype=torch.int8)}), "16 bits"),
    "missing": (None, "does not exist"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_demo_names_what_is_wrong_with_a_file(tmp_path, capsys, kind):
    contents, cause = BAD_FILES[kind]
    path = tmp_path / "model.safetensors"
    if contents is not None:
        path.write_bytes(contents)
    status, out, error = demo(path, capsys)
    assert (status, out) == (1, "")
    assert str(path) in error
    assert cause in error


def test_demo_on_a_folder_with_no_model(tmp_path, capsys):
    status, _, error = demo(tmp_path, capsys)
    assert status == 1
    assert "no .safetensors file" in error


def test_flags_cannot_be_abbreviated(capsys):
    with pytest.raises(SystemExit):
        _cli.main(["bench", "cpu", "--round", "1"])
    assert "unrecognized arguments: --round" in capsys.readouterr().err
