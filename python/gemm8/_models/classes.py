"""The classes that fusion knows, recognised without importing transformers."""

_PACKAGES = {"Qwen3Moe": "qwen3_moe", "DeepseekV3": "deepseek_v3"}
_ACTIVATIONS = {
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.SiLU": "silu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
}
_GATED = {"silu": "swiglu", "gelu_tanh": "geglu"}


def path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def paths(block: str, *families: str) -> list[str]:
    """Of one kind of block, such as "MLP", in each family."""
    packages = [_PACKAGES.get(family, family.lower()) for family in families]
    return [
        f"transformers.models.{package}.modeling_{package}.{family}{block}"
        for package, family in zip(packages, families, strict=True)
    ]


def activation_of(module: object, *, gated: bool) -> str | None:
    """gemm8's name for it, if it has one."""
    name = _ACTIVATIONS.get(path(type(module)))
    return _GATED.get(name) if name and gated else name
