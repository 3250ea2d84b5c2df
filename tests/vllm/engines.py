"""What the tests do with vLLM's engine. Each function runs in a process of its own."""

import os
from unittest import mock

import torch

STEPS = 3
HAS_GPU = torch.cuda.is_available()
TOKENS = 768 if HAS_GPU else 96


def start(folder, **options):
    from vllm import LLM
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # saves importing vLLM again
    # Inductor takes long on a CPU, so there only the test of the cache asks for it.
    compilation = {"cudagraph_capture_sizes": [1, 2, 8, 48]} if HAS_GPU else {"backend": "eager"}
    defaults = {"max_model_len": TOKENS, "max_num_batched_tokens": TOKENS, "max_num_seqs": 48, "max_logprobs": -1}
    defaults |= {"kv_cache_memory_bytes": 2**27, "gpu_memory_utilization": 0.02, "enable_prefix_caching": False}
    compilation |= {"custom_ops": ["none"]} if not HAS_GPU else {}
    compilation |= options.pop("compilation_config", {})
    return LLM(str(folder), skip_tokenizer_init=True, compilation_config=compilation, **defaults | options)


def logits(engine, batches, **options):
    """A row for each prompt and step, less its mean. A prompt goes on with its own first token."""
    from vllm import SamplingParams

    rows = []
    for batch in batches:
        settings = {"max_tokens": STEPS, "temperature": 0, "logprobs": -1, "ignore_eos": True, "detokenize": False}
        sampling = [SamplingParams(allowed_token_ids=prompt[:1], **settings) for prompt in batch]
        prompts = [{"prompt_token_ids": prompt} for prompt in batch]
        for result in engine.generate(prompts, sampling, use_tqdm=False, **options):
            rows += [[step[token].logprob for token in range(len(step))] for step in result.outputs[0].logprobs]
    table = torch.tensor(rows, dtype=torch.float64)
    return (table - table.mean(1, keepdim=True)).numpy()


def serve(folder, batches, **options):
    return logits(start(folder, **options), batches)


def reload(folder, other, batches):
    """Before and after a reload. On a GPU also after each level of sleep, the deeper of which loses the weights."""
    engine = start(folder, enable_sleep_mode=HAS_GPU)
    results = {"first": logits(engine, batches)}
    engine.collective_rpc("reload_weights", kwargs={"weights_path": str(other)})
    results["other"] = logits(engine, batches)
    if HAS_GPU:
        torch.accelerator.get_memory_info = lambda *_: (0, 0)  # Sleep checks a figure that other tests change.
        engine.sleep(1)
        engine.wake_up()
        results["other, woken"] = logits(engine, batches)
        engine.sleep(2)
        engine.wake_up()
    engine.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
    results["first again"] = logits(engine, batches)
    return results


def with_and_without_adapter(folder, adapter, batches):
    from vllm.lora.request import LoRARequest

    engine = start(folder, enable_lora=True, max_lora_rank=8, **({} if HAS_GPU else {"enforce_eager": True}))
    return logits(engine, batches, lora_request=LoRARequest("adapter", 1, str(adapter))), logits(engine, batches)


def serve_and_watch(folder, batches, **options):
    """The logits, whether gemm8 was called for them, and whether the graph came from the compile cache."""
    from vllm.compilation.counter import compilation_counter

    from gemm8 import _core

    engine = start(folder, **options)
    with mock.patch.object(_core, "mlp", wraps=_core.mlp) as mlp:
        return logits(engine, batches), mlp.called, compilation_counter.num_aot_artifacts_loaded > 0


def load_plugins(version=None):
    """Whether that left the workers' class as it was, and whether it imported more than the entry point's file."""
    import sys

    import vllm
    from vllm.plugins import load_general_plugins
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    os.environ["VLLM_PLUGINS"] = "gemm8"
    vllm.__version__ = version or vllm.__version__
    before = dict(vars(WorkerWrapperBase))
    load_general_plugins()
    return before == dict(vars(WorkerWrapperBase)), "gemm8._vllm.hooks" in sys.modules
