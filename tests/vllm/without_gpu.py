"""Lets vLLM's CUDA wheel run an engine on the CPU: its own CPU platform, with PyTorch for the kernels that it lacks."""

import importlib.util

import bookkeeping
import torch


def platform():
    return None if torch.cuda.is_available() else "without_gpu.Platform"


def __getattr__(name):
    """vLLM asks for the class only once it can be imported."""
    if name != "Platform":
        raise AttributeError(name)
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform

    class Platform(CpuPlatform):
        @classmethod
        def check_and_update_config(cls, config):
            """Compiles as on a GPU."""
            compilation = config.compilation_config
            kept = compilation.mode, compilation.backend
            super().check_and_update_config(config)
            compilation.mode, compilation.backend = kept
            compilation.ir_enable_torch_wrap = True
            compilation.compile_sizes = []
            compilation.pass_config.fuse_norm_quant = compilation.pass_config.fuse_act_quant = False

        @classmethod
        def get_cpu_architecture(cls):
            """On x86, newer versions need a Triton for CPUs."""
            return CpuArchEnum.OTHER

        @classmethod
        def import_kernels(cls):
            pass

        @classmethod
        def get_device_capability(cls, device_id=0):
            from vllm.platforms.interface import DeviceCapability

            return DeviceCapability(9, 0)

        @classmethod
        def get_device_communicator_cls(cls):
            return "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"

    return Platform


def kernels():
    if torch.cuda.is_available():
        return
    from vllm import _custom_ops as ops
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl
    from vllm.v1.worker.workspace import init_workspace_manager

    from gemm8._vllm import hooks

    hooks.why_not_device = lambda device: None
    for name in ("init_cpu_memory_env", "silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"):
        setattr(torch.ops._C, name, lambda *_: None)
    torch.ops._C.compute_slot_mapping_kernel_impl = lambda *_: None
    torch.ops._C.get_scheduler_metadata = lambda *_, **__: None
    torch.ops._C.static_scaled_fp8_quant = lambda out, x, scale, _: out.copy_((x / scale).clamp(-448, 448))
    FixFunctionalizationPass.__call__ = lambda *_: None  # It is for CUDA kernels that write their arguments.
    MoERunner._select_forward = lambda _: torch.ops.vllm.moe_forward
    init_workspace_manager(torch.device("cpu"))
    if importlib.util.find_spec("vllm._cpu_ops"):
        vars(importlib.import_module("vllm._cpu_ops")).update(bookkeeping.KERNELS)
    ops.topk_softmax = _top_k
    CPUAttentionBackendImpl.forward = _attend
    CPUAttentionBackendImpl.do_kv_cache_update = lambda *_: None


def _top_k(weights, ids, _, logits, renormalize=False, *rest, **options):
    values, indices = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(values / values.sum(-1, keepdim=True) if renormalize else values)
    ids.copy_(indices)


def _attend(self, layer, query, key, value, cache, batch, output, **_):
    """Keeps each sequence's keys and values under the number of its first block."""
    if batch is None:
        return output.zero_()
    past, starts = vars(self).setdefault("past", {}), batch.query_start_loc.tolist()
    for index, length in enumerate(batch.seq_lens.tolist()):
        rows, block = slice(*starts[index : index + 2]), int(batch.block_table[index, 0])
        known, both = length - len(key[rows]), torch.stack([key[rows], value[rows]])
        past[block] = torch.cat([past[block][:, :known], both], 1) if known else both
        keys, values = past[block].transpose(1, 2)
        mask = torch.ones(length, length, dtype=torch.bool).tril()[known:]
        output[rows] = torch.nn.functional.scaled_dot_product_attention(
            query[rows].transpose(0, 1), keys, values, mask, scale=self.scale, enable_gqa=True
        ).transpose(0, 1)
    return output
