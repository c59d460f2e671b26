"""Moves an MLP's activation into its first product where the graph pass cannot, since vLLM never compiles Qwen3.5."""

from __future__ import annotations

from torch import nn

from . import linear

# Its forward passes `gate_up_proj`'s result through `act_fn`, a SwiGLU, to `down_proj`, and nowhere else.
_KNOWN_CLASS = "vllm.model_executor.models.qwen3_moe", "Qwen3MoeMLP"


def take(model: nn.Module) -> None:
    for mlp in [each for each in model.modules() if (type(each).__module__, type(each).__name__) == _KNOWN_CLASS]:
        if linear.is_taken(mlp.gate_up_proj) and linear.is_taken(mlp.down_proj):
            mlp.gate_up_proj.quant_method.activation = "swiglu"
            mlp.act_fn = nn.Identity()
