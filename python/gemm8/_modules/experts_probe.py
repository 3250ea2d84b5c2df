"""Knows a module of experts by its weights and by what it computes."""

import copy
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gemm8._modules.experts_form import Form
from gemm8._ops.activations import clamped_swiglu

_PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}
_GATES = {"swiglu": _PLAIN["silu"], "geglu": _PLAIN["gelu_tanh"], "geglu_erf": _PLAIN["gelu"]}
_LARGE = 1e4  # past any limit that a model clamps at
_POINTS = 4096


def form_of(module: Any) -> Form | None:
    """None unless it holds stacks of experts in 16 or 32 bits, and is called in a way that gemm8 knows."""
    gated = module._parameters.get("gate_up_proj") is not None
    up, down = (module._parameters.get(name) for name in Form(gated=gated).parameters)
    if up is None or down is None or up.dim() != 3 or down.dim() != 3 or len(up) != len(down):
        return None
    if isinstance(form := vars(module).get("_form"), Form):  # `training.convert` has changed its class
        return form
    # transformers' interface for experts: such a module says how it is laid out, and takes each token's choices.
    if hasattr(module, "_apply_gate") and hasattr(module, "is_transposed"):
        return Form(
            type(module),
            gated,
            transposed=module.is_transposed,
            interleaved=gated and not getattr(module, "is_concatenated", True),
            biased=getattr(module, "has_bias", False),
            normed=getattr(module, "has_post_expert_norm", False),
        )
    if len(module._parameters) == 2 and len(inspect.signature(type(module).forward).parameters) == 2:
        forms = (Form(type(module), gated, transposed, batched=True) for transposed in (True, False))
        return next((form for form in forms if _is_batched(module, form)), None)
    return None


def shapes_of(module: Any, form: Form) -> dict[str, torch.Size]:
    """Of each part, as [E, N, K]."""
    stacks = (form.weights(name, getattr(module, name).detach()) for name in form.parameters)
    return {part: weight.shape for parts in stacks for part, weight in parts.items()}


def _is_batched(module: Any, form: Form) -> bool:
    """Tries a copy with two narrow experts."""
    generator = torch.Generator().manual_seed(0)
    width = module.down_proj.shape[2 if form.transposed else 1]
    shapes = (2, 6 if form.gated else 3, width), (2, width, 3), (4, width)
    up, down, x = (torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu") for shape in shapes)
    twin = copy.copy(module)
    twin._parameters = dict(zip(form.parameters, (up.mT, down.mT) if form.transposed else (up, down), strict=True))
    try:
        products = [x.view(2, 2, width) @ part.mT for part in form.split(form.first, up, 1).values()]
        wanted, result = (form.hidden(module, products) @ down.mT).view(4, width), type(module).forward(twin, x)
        return result.shape == wanted.shape and torch.allclose(result, wanted)
    except Exception:  # Whatever it needs, these experts do not.
        return False


def activation_of(module: Any, form: Form) -> Any:
    """The `activation` with which `moe` computes what the module does, or None."""
    if form.normed or any(True for child in module.children() for _ in child.parameters()):
        return None
    width = shapes_of(module, form)["down_proj"][2]
    generator, shape = torch.Generator().manual_seed(0), (2, -(-_POINTS // width), width)
    # Sizes from 0.01 to `_LARGE`, evenly on a logarithmic scale, with either sign.
    draws = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") * 2 - 1
    gate, up = draws.sign() * _LARGE * 1e-6 ** draws.abs()
    candidates: dict[Any, Tensor]
    try:
        with torch.no_grad():
            actual = form.hidden(module, [gate.clone(), up.clone()][: len(form.parts) - 1])
    except Exception:  # It does not run on the CPU, so it is none of these.
        return None
    if form.gated:
        candidates, size = {name: function(gate) * up for name, function in _GATES.items()}, gate.abs() * (up.abs() + 1)
        candidates |= _clamped(module, form, gate, up)
    else:
        candidates, size = {name: function(gate) for name, function in _PLAIN.items()}, gate.abs()
    for activation, wanted in candidates.items():
        if actual.shape == wanted.shape and ((actual - wanted).abs() <= 1e-5 * (size + wanted.abs())).all():
            return activation
    return None


def _clamped(module: Any, form: Form, gate: Tensor, up: Tensor) -> dict[Any, Tensor]:
    """The clamped SwiGLU that the module's gate would have to be, with its result.

    For a small gate, that is a straight line in the up projection until the limit, and flat from there on.
    """
    small = 0.25
    ups = torch.tensor([0, small, _LARGE], dtype=torch.float64, device="cpu")[:, None].repeat(1, gate.shape[1])
    try:
        start, near, far = form.hidden(module, [torch.full_like(ups, small), ups])[:, 0].tolist()
        slope = (near - start) / small
        found = (far - start) / slope, math.log(slope / (small - slope)) / small, start / slope
        limit, alpha, offset = (float(f"{value:.6g}") for value in found)
        activation = clamped_swiglu(math.inf if limit >= _LARGE else limit, alpha, offset)
    except (RuntimeError, ValueError, ZeroDivisionError):  # No settings fit.
        return {}
    gate = gate.clamp(max=limit)
    return {activation: gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + offset)}
