"""`gemm8 bench vllm`, on a model small enough for any machine."""

import engines

from gemm8._bench import serving

SMALL = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 256}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def test_both_engines_are_timed(processes, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    monkeypatch.setattr(serving, "_WORK", [("decode", 2), ("prefill", 30)])
    small = {"max_model_len": 96, "max_num_batched_tokens": 96, "max_num_seqs": 2, "kv_cache_memory_bytes": 2**24}
    compilation = {} if engines.HAS_GPU else {"compilation_config": {"mode": 0, "custom_ops": ["none"]}}
    monkeypatch.setattr(serving, "OPTIONS", serving.OPTIONS | small | compilation)

    (report,) = serving.reports(1, [serving.Model("a small model", serving.MODELS[0].config | SMALL)])

    assert [result.error for result in report.results] == [None, None], report.text()
    assert [result.shape for result in report.results] == ["a step of batch 2", "a prefill of 30"]
    assert "plugin: geometric mean" in report.text()
    assert "took 4 FP8 layers" in capsys.readouterr().err
