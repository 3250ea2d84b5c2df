"""Every place where the plugin changes vLLM, and all that differs between its versions."""

import functools
import hashlib
import importlib
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import gemm8
from gemm8._ops import planner
from gemm8._vllm import experts, fusion, linears, products, report
from gemm8._vllm.log import LOG

_LINEAR = "vllm.model_executor.kernels.linear"
_LISTS = {
    linears.Fp8: "_POSSIBLE_FP8_KERNELS",
    linears.Fp8Block: "_POSSIBLE_FP8_BLOCK_KERNELS",
    linears.Int8: "_POSSIBLE_INT8_KERNELS",
    linears.Int4: "_POSSIBLE_KERNELS",
}
# For each known version, the kernels that go behind the 8-bit ones of `_LISTS`.
_BASES = {
    "0.26": ("CutlassFP8ScaledMMLinearKernel", "CutlassFp8BlockScaledMMKernel", "CutlassInt8ScaledMMLinearKernel"),
    "0.36": ("CutlassFp8LinearKernel", "CutlassFp8BlockLinearKernel", "CutlassInt8LinearKernel"),
}
_WRITE_WEIGHTS = ("load_model", "reload_weights", "wake_up", "update_weights", "finish_weight_update")


def install() -> None:
    """Waits for a worker, so that a process that only serves requests imports no kernels and touches no GPU."""
    if _series() not in _BASES:
        LOG.warning("gemm8 is off: it knows vLLM %s, but this is %s.", " and ".join(_BASES), _version())
        return
    _after(_module("vllm.v1.worker.worker_base").WorkerWrapperBase, "init_device", lambda self: _adopt(self.worker))


def why_not_device(device: torch.device) -> str | None:
    try:
        is_fast = device.type == "cuda" and any(name.startswith("wide") for name in planner.kernel_names(device))
    except gemm8.Error as error:
        return str(error).rstrip(".")
    return None if is_fast else f"it speeds up only Hopper GPUs, such as the H100, and {device} is none"


def _adopt(worker: Any) -> None:
    config = worker.vllm_config
    if reason := why_not_device(worker.device):
        LOG.warning("gemm8 is off: %s.", reason)
        return
    _offer_kernels()
    _separate_compile_cache(config)
    if _module("vllm.envs").VLLM_BATCH_INVARIANT:
        gemm8.configure(batch_invariant=True)

    offload = config.offload_config
    products.PROMISES.constant_weights = not (offload.prefetch.offload_group_size or offload.uva.cpu_offload_gb)
    is_sharded = config.parallel_config.tensor_parallel_size > 1
    products.PROMISES.impatient_all_reduce = is_sharded and importlib.util.find_spec("flashinfer") is not None
    for name in _WRITE_WEIGHTS:
        _after(worker, name, lambda *_, **__: torch.accelerator.synchronize())

    report.NOTES = report.Notes()
    _after(worker, "compile_or_warm_up_model", lambda: _log(worker.get_model()))


@functools.cache
def _offer_kernels() -> None:
    linear, platform = _module(_LINEAR), _module("vllm.platforms").current_platform
    for (ours, list_name), base in zip(_LISTS.items(), (*_BASES[_series()], "MPLinearKernel"), strict=True):
        kernel = _subclass(ours, getattr(linear, base))
        getattr(linear, list_name).setdefault(platform._enum, []).insert(0, kernel)

    oracle = _module("vllm.model_executor.layers.fused_moe.oracle.fp8")
    triton, classes_of, ranked = (
        oracle.Fp8MoeBackend.TRITON,
        oracle.backend_to_kernel_cls,
        oracle._get_priority_backends,
    )
    kernel = _subclass(experts.Experts, classes_of(triton)[-1])
    oracle.backend_to_kernel_cls = lambda backend: [kernel] * (backend == triton) + classes_of(backend)

    def ours_first(*layer: Any) -> list[Any]:
        backends = ranked(*layer)
        return backends if experts.why_not(*layer) else sorted(backends, key=lambda backend: backend != triton)

    oracle._get_priority_backends = ours_first

    backend = _module("vllm.compilation.backends").VllmBackend
    compile_graph = backend.__call__

    def fuse_and_compile(self: Any, graph: torch.fx.GraphModule, *rest: Any, **options: Any) -> Any:
        is_whole = self.vllm_config.parallel_config.tensor_parallel_size == 1
        report.NOTES.fused += fusion.fuse(graph, residual_stream=is_whole)
        report.NOTES.traced = True
        return compile_graph(self, graph, *rest, **options)

    backend.__call__ = fuse_and_compile


def _subclass(ours: type, base: type) -> type:
    kernel = type(f"Gemm8{ours.__name__}", (ours, base), {"__module__": __name__})
    globals()[kernel.__name__] = kernel  # The compile cache pickles classes by name.
    return kernel


def _separate_compile_cache(config: Any) -> None:
    """vLLM's key ignores plugins, so each engine would load the other's graph."""
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    tag = f"gemm8-{gemm8.__version__}-{hashlib.sha256(source).hexdigest()[:12]}"
    config.additional_config = {**config.additional_config, "gemm8": tag}
    if folder := config.compilation_config.cache_dir:  # A folder that the user names has no key.
        config.compilation_config.cache_dir = os.path.join(folder, tag)


def _log(model: torch.nn.Module) -> None:
    is_compiled = any(not getattr(module, "do_not_compile", True) for module in model.modules())
    LOG.info("gemm8 %s %s.", gemm8.__version__, report.summary(model, is_compiled))


def _after(owner: Any, name: str, action: Callable[..., object]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        action(*args, **kwargs)
        return result

    setattr(owner, name, method)


_module: Callable[[str], Any] = importlib.import_module


def _version() -> str:
    return str(_module("vllm").__version__)


def _series() -> str:
    return ".".join(_version().split(".")[:2])
