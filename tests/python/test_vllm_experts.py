"""The kernel that vLLM's experts call, with stand-ins for vLLM's own objects."""

from types import SimpleNamespace

import torch

import gemm8
from gemm8._vllm.experts import Experts
from support.compare import assert_same_bits
from support.formats import BF16
from support.tensors import normal


def test_an_expert_map_drops_the_experts_of_other_gpus_and_ids_of_minus_one(device):
    up, down = (gemm8.quantize(normal((2, n, 32), BF16, device)) for n in (64, 32))
    x, weights, out = normal((3, 32), BF16, device), torch.ones(3, 2, device=device), normal((3, 32), BF16, device)
    experts = Experts()
    experts.quant_config = SimpleNamespace(w1_scale=up.scale, w2_scale=down.scale, a1_scale=None, a2_scale=None)
    experts.apply(
        output=out,
        hidden_states=x,
        w1=up.data,
        w2=down.data,
        topk_weights=weights,
        topk_ids=torch.tensor([[-1, -1], [0, 3], [2, -1]], device=device),
        activation=SimpleNamespace(value="silu"),
        expert_map=torch.tensor([-1, -1, 0, 1], dtype=torch.int32, device=device),
        apply_router_weight_on_input=False,
    )
    local_ids = torch.tensor([[-1, -1], [-1, 1], [0, -1]], device=device)
    assert_same_bits(out, gemm8.moe(x, up, down, local_ids, weights, activation="swiglu"))
    assert not out[0].any()
