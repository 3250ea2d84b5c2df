"""A copy of a model that rounds as gemm8 does by default, in plain PyTorch and with transformers' own classes."""

import copy

import torch

from support.formats import E4M3


def rounded(x):
    """To e4m3, with a scale for each row."""
    scale = (x.abs().amax(-1, keepdim=True).float() / 448).clamp(min=1e-30) if x.numel() else 1
    return ((x / scale).clamp(-448, 448).to(E4M3).float() * scale).to(x.dtype)


def make(model, names):
    """`model` is in 16 or 32 bits, and `names` are the layers to round."""
    twin = copy.deepcopy(model)
    for name in names:
        layer = twin.get_submodule(name)
        layer.register_forward_pre_hook(lambda _, args: (rounded(args[0]), *args[1:]) if args else None)
        if hasattr(layer, "weight"):
            weights, transposed = ["weight"], not isinstance(layer, torch.nn.Linear)
        else:
            weights = [each for each in ("gate_up_proj", "up_proj", "down_proj") if hasattr(layer, each)]
            transposed = getattr(layer, "is_transposed", True)
            _round_the_hidden_layer(layer)
        for key in weights:
            weight = getattr(layer, key).detach()
            setattr(layer, key, torch.nn.Parameter(rounded(weight.mT).mT if transposed else rounded(weight)))
    return twin


def _round_the_hidden_layer(experts):
    def batched(x):
        gate, up = (x.view(len(experts.down_proj), -1, x.shape[-1]) @ experts.gate_up_proj).chunk(2, -1)
        return (rounded(experts.act_fn(gate) * up) @ experts.down_proj).flatten(0, 1)

    if not hasattr(experts, "_apply_gate"):  # Llama 4's offer no place for it.
        experts.forward = batched
        return
    experts.config = copy.copy(experts.config)
    experts.config._experts_implementation_internal = "batched_mm"  # which calls the gate as a method
    if experts.has_gate:
        gate = experts._apply_gate
        experts._apply_gate = lambda x: rounded(gate(x))
    else:
        experts.act_fn = copy.deepcopy(experts.act_fn)
        experts.act_fn.register_forward_hook(lambda _, args, out: rounded(out))


def median_error(actual, wanted):
    """Of the rows, since a few tokens change experts."""
    actual, wanted = (each.double().flatten(0, -2) for each in (actual, wanted))
    return ((actual - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp(min=1e-30)).median().item()
