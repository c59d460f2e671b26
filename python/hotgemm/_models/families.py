"""The models of transformers whose decoder layers are known to the last operation, recognised without an import.

A family is a row of `FAMILIES`, and tests/python/test_families.py holds each row to transformers' own logits.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from .. import _activations

Norm = tuple[Tensor, float]


class Around(NamedTuple):
    """A half of a layer is `x + after(block(before(x)))`. These are the names of the layer's children."""

    before: str | None
    after: str | None = None


class Family(NamedTuple):
    attention: Around = Around("input_layernorm")
    feed_forward: Around = Around("post_attention_layernorm")
    gain: Literal["weight", "1 + weight"] = "weight"  # of its RMS norms
    scales_residual: bool = False  # whether each half's result is multiplied by the layer's `residual_multiplier`
    score: Literal["softmax", "sigmoid"] = "softmax"  # of its routers
    has_more_steps: bool = False  # if it is more than two halves, the layer's own `forward` runs, on fused blocks


_LLAMA = Family()
_ZERO_CENTRED = Family(gain="1 + weight")
_GEMMA_2 = Family(
    Around("input_layernorm", "post_attention_layernorm"),
    Around("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    gain="1 + weight",
)
_GLM_4 = Family(
    Around("input_layernorm", "post_self_attn_layernorm"), Around("post_attention_layernorm", "post_mlp_layernorm")
)
_SIGMOID = Family(score="sigmoid")
_OLMO_2 = Family(Around(None, "post_attention_layernorm"), Around(None, "post_feedforward_layernorm"))

# By the name of the family's folder in transformers.models.
FAMILIES = {
    "bitnet": _LLAMA,
    "deepseek_v3": _SIGMOID,
    "ernie4_5": _LLAMA,
    "exaone4": _OLMO_2,
    "gemma": _ZERO_CENTRED,
    "gemma2": _GEMMA_2,
    "gemma3": _GEMMA_2,
    "gemma4": _GEMMA_2._replace(gain="weight", has_more_steps=True),
    "glm": _LLAMA,
    "glm4": _GLM_4,
    "glm4_moe": _SIGMOID,
    "glm4_moe_lite": _SIGMOID,
    "glm4v": _GLM_4,
    "glm4v_moe": _SIGMOID,
    "gpt_oss": _LLAMA,
    "granite": Family(scales_residual=True),
    "granitemoe": Family(scales_residual=True),
    "hunyuan_v1_dense": _LLAMA,
    "llama": _LLAMA,
    "ministral": _LLAMA,
    "ministral3": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": _LLAMA,
    "olmo": _LLAMA,
    "olmo2": _OLMO_2,
    "olmo3": _OLMO_2,
    "olmoe": _LLAMA,
    "phi3": Family(
        Around("input_layernorm", "resid_attn_dropout"), Around("post_attention_layernorm", "resid_mlp_dropout")
    ),
    "qwen2": _LLAMA,
    "qwen2_5_vl": _LLAMA,
    "qwen2_moe": _LLAMA,
    "qwen2_vl": _LLAMA,
    "qwen3": _LLAMA,
    "qwen3_5": _ZERO_CENTRED,
    "qwen3_5_moe": _ZERO_CENTRED,
    "qwen3_moe": _LLAMA,
    "qwen3_next": _ZERO_CENTRED,
    "qwen3_vl": _LLAMA,
    "qwen3_vl_moe": _LLAMA,
    "smollm3": _LLAMA,
}
_BY_MODULE = {f"transformers.models.{name}.modeling_{name}": family for name, family in FAMILIES.items()}

_ACTIVATIONS: dict[str, _activations.Name] = {"ReLU": "relu", "ReLUSquaredActivation": "relu2"}
_GATED_ACTIVATIONS: dict[str, _activations.Name] = {
    "SiLU": "swiglu",
    "SiLUActivation": "swiglu",
    "GELUTanh": "geglu",
    "NewGELUActivation": "geglu",
    "ReLUSquaredActivation": "relu2_glu",
}


def of(kind: type) -> Family:
    return _BY_MODULE[kind.__module__]


def is_a(module: object, *roles: str) -> bool:
    """A role is how a class's name ends, such as "Attention". A subclass has none, since it may compute anything."""
    kind = type(module)
    return kind.__module__ in _BY_MODULE and kind.__name__.endswith(roles)


def is_any_layer(module: object) -> bool:
    """Whether it is a transformer's layer at all: in any family, known or not, or in a model's own code."""
    return any(each.__name__.endswith(("DecoderLayer", "GradientCheckpointingLayer")) for each in type(module).__mro__)


def rms_norm(module: Any) -> Norm:
    """`1 + weight` is computed at each call, since a write through `data` would leave a copy stale without a trace."""
    weight = module._parameters["weight"]
    eps = module.variance_epsilon if "variance_epsilon" in module.__dict__ else module.eps
    return weight if of(type(module)).gain == "weight" else weight.float() + 1, eps


def gated_activation(function: nn.Module) -> _activations.Name | None:
    return _GATED_ACTIVATIONS.get(type(function).__name__)


def activation(function: nn.Module) -> _activations.Name | None:
    return _ACTIVATIONS.get(type(function).__name__)
