"""The models of transformers whose decoder layers are known to the last operation, recognised without an import."""

from __future__ import annotations

from torch import nn

from .. import _activations

_PREFIXES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3", "bitnet": "BitNet"}
_ROLES = {
    (f"transformers.models.{family}.modeling_{family}", prefix + role): role
    for family, prefix in _PREFIXES.items()
    for role in ("ForCausalLM", "Model", "DecoderLayer", "Attention", "MLP", "RMSNorm")
}
_GATED_ACTIVATIONS: dict[str, _activations.Name] = {
    "SiLU": "swiglu",
    "SiLUActivation": "swiglu",
    "GELUTanh": "geglu",
    "NewGELUActivation": "geglu",
    "ReLUSquaredActivation": "relu2_glu",
}


def role(module: object) -> str | None:
    """Such as "Attention". A subclass has none, since it may compute anything."""
    return _ROLES.get((type(module).__module__, type(module).__name__))


def gated_activation(function: nn.Module) -> _activations.Name | None:
    return _GATED_ACTIVATIONS.get(type(function).__name__)
